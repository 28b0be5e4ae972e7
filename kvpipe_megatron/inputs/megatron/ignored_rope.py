"""The RoPE arguments that a host parses and saves, but does not pass to the model."""

from collections.abc import Mapping
from typing import Any

DEFAULT_ROPE_FACTOR = 8.0
_MEGATRON_0_20_CHECKPOINT_VERSION = 3.1


def get_effective_rope_values(
    arguments: Mapping[str, Any], series: tuple[int, int]
) -> dict[str, Any]:
    """Return the value that takes effect for each argument that megatron-core `series` ignores."""
    effective: dict[str, Any] = {}
    is_mindspeed = "rope_scaling_type" in arguments
    if arguments.get("use_rope_scaling"):
        if is_mindspeed:  # its GPTModel discards the `rope_scaling` parameter
            effective["use_rope_scaling"] = False
        elif series < (0, 20):
            effective["rope_scaling_factor"] = DEFAULT_ROPE_FACTOR
    linear_factor = arguments.get("rotary_seq_len_interpolation_factor")
    if (is_mindspeed or series < (0, 19)) and linear_factor != 1:
        effective["rotary_seq_len_interpolation_factor"] = None
    return {name: value for name, value in effective.items() if arguments.get(name) != value}


def get_rope_overrides(arguments: Mapping[str, Any], checkpoint_version: float) -> dict[str, Any]:
    """Return `get_effective_rope_values` for the host that saved these `arguments`."""
    if checkpoint_version >= _MEGATRON_0_20_CHECKPOINT_VERSION:
        return get_effective_rope_values(arguments, (0, 20))
    return get_effective_rope_values(arguments, (0, 19 if "yarn_beta_fast" in arguments else 18))
