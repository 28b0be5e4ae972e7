"""`kvpipe profile`: the time and memory of a model's parts, in Megatron's own loop."""
