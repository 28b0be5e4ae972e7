"""What megatron-core runs: shared attention, its layers and the stage boundary."""
