"""Patches on megatron.training."""
