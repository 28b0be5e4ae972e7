"""Perplexity and retrieval metrics."""

import kvpipe_megatron.hf  # noqa: F401  # validates the dependencies
