"""Workarounds for upstream bugs."""
