"""Keeps MindSpeed's choice of recomputed layers independent of KV-Pipe's layer numbers.

MindSpeed takes `(layer_number - 1) % even_stage_size` for a layer's index in its stage. That holds
for its own numbering, but not for global numbers on uneven stages, so its functions get the index.
"""

import functools
import importlib
import inspect
from dataclasses import dataclass, field
from typing import Any

from megatron.training import get_args

from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.inputs.megatron.partition import LAYOUT_ARGUMENT

_COMMON_MODULE = "mindspeed.core.memory.recompute.recompute_common"
_PRIORITY_FUNCTION = "get_recompute_priority"  # from 26.2, every decision goes through it


@dataclass
class _BuiltStages:
    layer_offsets: set[int] = field(default_factory=set)  # of this rank's virtual stages
    clamps_index: bool = False


_built_stages = _BuiltStages()


def has_priority_function() -> bool:
    return hasattr(importlib.import_module(_COMMON_MODULE), _PRIORITY_FUNCTION)


def patch_recompute_selection() -> None:
    if has_priority_function():
        apply_patch("mindspeed_recompute", _wrap_with_stage_index)
    else:
        apply_patch("mindspeed_legacy_recompute", _wrap_with_stage_index, lazy=True)


def register_layer_offset(layer_offset: int) -> None:
    _built_stages.layer_offsets.add(layer_offset)


def clamp_stage_index() -> None:
    """Recompute only the first layers of a stage that KV-Pipe has made longer than an even one.

    The modulo would also select the layers past `even_stage_size`, which the plan does not count.
    """
    _built_stages.clamps_index = True


def _wrap_with_stage_index(original: Function) -> Function:
    position = list(inspect.signature(original).parameters).index("layer_number")
    reads_layouts = original.__name__ == _PRIORITY_FUNCTION

    @functools.wraps(original)
    def call_with_stage_index(*args: Any, **kwargs: Any) -> Any:
        if reads_layouts and getattr(get_args(), LAYOUT_ARGUMENT, None):  # needs global numbers
            return original(*args, **kwargs)
        if "layer_number" in kwargs:
            kwargs["layer_number"] = _get_stage_local_number(kwargs["layer_number"])
        else:
            local_number = _get_stage_local_number(args[position])
            args = (*args[:position], local_number, *args[position + 1 :])
        return original(*args, **kwargs)

    return call_with_stage_index


def _get_stage_local_number(layer_number: int | None) -> int | None:
    if layer_number is None:
        return None
    offsets = (offset for offset in _built_stages.layer_offsets if offset < layer_number)
    local_number = layer_number - max(offsets, default=0)
    if not _built_stages.clamps_index:
        return local_number
    args = get_args()
    vp_size = args.virtual_pipeline_model_parallel_size or 1
    return min(local_number, args.num_layers // (args.pipeline_model_parallel_size * vp_size))
