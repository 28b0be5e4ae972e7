"""Attention that reads the K/V of an earlier layer."""
