"""FLOP, time and memory models of a pipeline stage."""
