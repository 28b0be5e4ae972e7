"""`kvpipe train`: Megatron's own training loop, started from the wheel."""
