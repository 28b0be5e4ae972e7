"""Maps slices to the keys, shapes and offsets of whole blocks in a distributed checkpoint.

Megatron and the SwiGLU and shared-K/V factories describe a slice as a block of a smaller model.
Each of those shards is then moved into the whole block's tensor. Megatron does not check that such
irregular shards cover a tensor on load, so a wrong offset here would raise no error.
"""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensorFactory,
)
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.partition import BlockName
from kvpipe_megatron.runtime.slices.modules import BlockSlice

# The block of each tensor that a slice divides, and the axis of its KV groups or FFN columns.
_SLICED_AXES: dict[str, tuple[BlockName, int]] = {
    "self_attention.linear_qkv.weight": ("attention", 0),
    "self_attention.linear_qkv.bias": ("attention", 0),
    "self_attention.core_attention.softmax_offset": ("attention", 0),
    "self_attention.linear_proj.weight": ("attention", 1),
    "mlp.linear_fc1.weight": ("mlp", 0),
    "mlp.linear_fc1.bias": ("mlp", 0),
    "mlp.linear_fc2.weight": ("mlp", 1),
}
_MODULE_NAMES: dict[BlockName, str] = {"attention": "self_attention", "mlp": "mlp"}
_WHOLE_BLOCK = BlockSlice(0, 1, 1)


class SlicedModelLayer(torch.nn.Module):
    """A mixin for every layer, cut or not, of a model in which any of `sliced_blocks` is cut.

    All layers share one key, and Megatron rejects a key with both regular and irregular shards.
    """

    def __init__(self, *args: Any, sliced_blocks: Collection[BlockName], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sliced_blocks = sliced_blocks

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        state_dict = super().sharded_state_dict(prefix, *args, **kwargs)  # type: ignore[misc]
        slices: dict[BlockName, BlockSlice] = getattr(self, "slices", {})
        for name, (block, axis) in _SLICED_AXES.items():
            if block in self.sliced_blocks and (entry := state_dict.get(prefix + name)):
                block_slice = slices.get(block, _WHOLE_BLOCK)
                state_dict[prefix + name] = _create_slice_factory(entry, block_slice, axis)
        # The first slice stores a block's extra states, and a fused norm has none of its own.
        modules = [_MODULE_NAMES[block] for block, each in slices.items() if each.start > 0]
        modules += getattr(self, "unfused_norms", ())
        unstored_prefixes = tuple(f"{prefix}{module}." for module in modules)
        for name, entry in state_dict.items():
            if isinstance(entry, ShardedObject) and name.startswith(unstored_prefixes):
                state_dict[name] = LocalNonpersistentObject(entry.data)
        return state_dict


def _create_slice_factory(entry: Any, block_slice: BlockSlice, axis: int) -> Any:
    """Wrap `entry`, a ShardedTensor or a factory. Optimizers apply the result to their state."""
    is_factory = isinstance(entry, ShardedTensorFactory)

    @torch.no_grad()
    def build_shards(key: str, data: Tensor, replica_id: Any, flat: slice | None) -> Any:
        if flat is not None:
            raise KVPipeError(
                f"{key} may be sliced, so flattened_range={flat} is unsupported. Use the optimizer "
                "sharding type fully_reshardable or dp_reshardable, or repartition halves."
            )
        if is_factory:
            shards = entry.build_fn(key, data, replica_id, None)
        else:
            shards = replace(entry, key=key, data=data, dtype=data.dtype, replica_id=replica_id)
        move = functools.partial(_move_shard, block_slice=block_slice, axis=axis)
        return {"shards": dict_list_map_outplace(move, shards)}

    @torch.no_grad()
    def merge_shards(loaded: dict[str, Any]) -> Tensor:
        def remove_layer_axis(data: Tensor) -> Tensor:
            return data.reshape(data.shape[-entry.data.ndim :])

        shards = dict_list_map_outplace(remove_layer_axis, loaded["shards"])
        return entry.merge_fn(shards) if is_factory else shards

    return ShardedTensorFactory(entry.key, entry.data, build_shards, merge_shards, entry.replica_id)


def _move_shard(shard: Any, block_slice: BlockSlice, axis: int) -> Any:
    """Return `shard` of the smaller model as a part of the same shard of the whole block."""
    start, stop, width = block_slice
    global_axis = shard.prepend_axis_num + axis
    shape, offset = list(shard.global_shape), list(shard.global_offset)
    shape[global_axis] = shape[global_axis] * width // (stop - start)
    # Each TP rank cuts its own shard, and SwiGLU's gate and up rows are separate shards.
    whole_offset = offset[global_axis] * width // (stop - start)
    offset[global_axis] = whole_offset + shard.local_shape[axis] * start // (stop - start)
    # Before 0.20, Megatron cannot save an irregular shard that has a prepended layer axis.
    data = shard.data[(None,) * shard.prepend_axis_num]
    return replace(
        shard,
        data=data,
        local_shape=tuple(data.shape),
        global_shape=tuple(shape),
        global_offset=tuple(offset),
        axis_fragmentations=None,
        prepend_axis_num=0,
    )
