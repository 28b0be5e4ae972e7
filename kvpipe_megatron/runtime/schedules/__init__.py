"""The Seq1F1B runtime."""
