"""Patches on megatron.core."""
