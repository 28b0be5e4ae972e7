"""Blocks that are divided between stages, by KV groups or FFN columns."""
