"""transformers models with shared K/V. Importing this registers them with the Auto classes."""

from kvpipe_megatron.hf.requirements import validate_dependencies

validate_dependencies("torch")

from kvpipe_megatron.hf.modeling import register_auto_classes  # noqa: E402
from kvpipe_megatron.hf_config import get_shared_layers, shared_config  # noqa: E402

__all__ = ["get_shared_layers", "shared_config"]

register_auto_classes()
