"""Readers of Hugging Face model configs."""
