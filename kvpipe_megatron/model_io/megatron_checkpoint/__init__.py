"""Megatron's checkpoint files, read and written without Megatron."""
