"""Workarounds for two bugs that occur where the distributed optimizer pads a gradient bucket.

Padding depends on the sizes of a stage's weights, so a plan can trigger either.
"""

import functools
import inspect
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function, override_attributes
from kvpipe_megatron.hosts.rank_validation import validate_across_ranks


def patch_bucket_padding() -> None:
    apply_patch("tied_embedding_bucket", _wrap_ddp_init)
    apply_patch("optimizer_state_offsets", _wrap_sharded_state, condition=_uses_padded_offsets)


def _uses_padded_offsets(module: Any) -> bool:
    """Inspect the code, not the version: with a backported fix, the patch would shift twice."""
    method = getattr(module.DistributedOptimizer, "sharded_param_state_fully_reshardable", None)
    return method is not None and "missing_elems_num" in inspect.unwrap(method).__code__.co_varnames


def _wrap_ddp_init(original: Function) -> Function:
    @functools.wraps(original)
    def init_ddp_and_validate_buckets(ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        # Another kind of model may not be built on every pipeline rank.
        if any(isinstance(module, LanguageModule) for module in ddp.modules()):
            group = parallel_state.get_pipeline_model_parallel_group()
            validate_across_ranks(functools.partial(_validate_buckets, ddp.buffers), group)

    return init_ddp_and_validate_buckets


def _validate_buckets(buffers: list[Any]) -> tuple[None, str]:
    for buffer in buffers:
        for start, _, bucket_id in buffer.param_index_map.values():
            if (outside_count := buffer.bucket_indices[bucket_id][0] - start) > 0:
                raise KVPipeError(
                    f"With these layers on the first stage, this Megatron puts {outside_count} "
                    "values of the tied embedding outside its gradient bucket, so their gradients "
                    "would be wrong. Remove --use-distributed-optimizer, untie the embeddings, or "
                    "use megatron-core 0.13 or later."
                )
    return None, "valid buckets"


def _wrap_sharded_state(original: Function) -> Function:
    @functools.wraps(original)
    def get_state_at_unpadded_offsets(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for buffer in optimizer.buffers:
                index_map = _compute_unpadded_index_map(buffer)
                stack.enter_context(override_attributes(buffer, param_index_map=index_map))
            return original(optimizer, *args, **kwargs)

    return get_state_at_unpadded_offsets


def _compute_unpadded_index_map(buffer: Any) -> dict[Any, tuple[int, int, int]]:
    paddings = (bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets)
    shifts = list(accumulate(paddings, initial=0))
    return {
        parameter: (start - shifts[bucket_id], end - shifts[bucket_id], bucket_id)
        for parameter, (start, end, bucket_id) in buffer.param_index_map.items()
    }
