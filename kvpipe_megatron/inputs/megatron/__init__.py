"""Readers of Megatron-LM and MindSpeed-LLM arguments, configs and checkpoint directories."""
