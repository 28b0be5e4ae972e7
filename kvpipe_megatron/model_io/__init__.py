"""Import, export and loading of model weights."""

import kvpipe_megatron.hf  # noqa: F401  # validates the dependencies and registers the Auto classes
