"""Maps a shared layer to the keys and shapes of an unshared one in a distributed checkpoint.

Megatron stacks all layers under one key, so the K/V rows and the K-norm need padding. It is NaN,
so a model that loads it as weights fails at once, whereas zeros would train without an error.
"""

from dataclasses import replace
from math import prod
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError

_PROJECTION_KEYS = ("linear_qkv.weight", "linear_qkv.bias")
_QUERY_NORM, _KEY_NORM = "q_layernorm.", "k_layernorm."


class SharedKVStateDictAdapter:
    """For a shared `attention`. Unshared rows are `[queries | gates | K | V]` for each KV group."""

    def __init__(self, attention: Any, *, drop_kv_weights: bool) -> None:
        config = attention.config
        tp = config.tensor_model_parallel_size
        self.drop_kv_weights = drop_kv_weights
        # With fewer groups than ranks, a rank's unshared rows are not those of its own heads.
        self.spans_ranks = config.num_query_groups < tp
        self.tp_group = (
            getattr(attention, "tp_group", None) or parallel_state.get_tensor_model_parallel_group()
        )
        self.rows = attention.linear_qkv.weight.shape[0]
        self.unshared_rows = self.rows + 2 * config.kv_channels * config.num_query_groups // tp
        self.query_rows = self.rows * tp // config.num_query_groups  # per group
        self.group_rows = self.query_rows + 2 * config.kv_channels

    def add_padding(self, sharded: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Pad the entries of `sharded` under `prefix`. The factories also pad optimizer state."""
        for name, entry in list(sharded.items()):
            if name.removeprefix(prefix) in _PROJECTION_KEYS:
                sharded[name] = self._create_projection_factory(entry)
            elif name.startswith(prefix + _QUERY_NORM) and isinstance(entry, ShardedTensor):
                sharded[name] = _create_query_norm_factory(entry)
            elif name.startswith(prefix + _QUERY_NORM):  # Transformer Engine's extra state
                key_norm_entry = replace(entry, key=_get_key_norm_name(entry.key))
                sharded[_get_key_norm_name(name)] = key_norm_entry
        return sharded

    def remove_kv_weights(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Remove the K/V rows and the K-norm under `prefix` from the plain `state_dict`."""
        for name, value in list(state_dict.items()):
            if name.startswith(prefix + _KEY_NORM):
                del state_dict[name]
            elif name.removeprefix(prefix) in _PROJECTION_KEYS and len(value) == self.unshared_rows:
                state_dict[name] = self._remove_kv_rows(value)

    def _create_projection_factory(self, entry: Any) -> Any:
        axis = entry.prepend_axis_num
        row_size = prod(entry.local_shape[1:])
        template = replace(
            entry,
            data=None,
            local_shape=(self.unshared_rows, *entry.local_shape[1:]),
            global_shape=self._scale_row_axis(entry.global_shape, axis),
            global_offset=self._scale_row_axis(entry.global_offset, axis),
        )

        @torch.no_grad()
        def build_shards(key: str, data: Tensor, replica_id: Any, flat: slice | None) -> Any:
            if flat is None:
                padded = self._insert_kv_rows(data)
                return {"whole": _create_shard(template, key, padded, replica_id, None)}
            span, mask = self._map_flat_range(flat, row_size, data.device)
            padded = _create_nan_padding(data, mask.shape).masked_scatter_(mask, data)
            # `merge_shards` receives only this dict, so the key stores the start offset.
            return {f"from {span.start}": _create_shard(template, key, padded, replica_id, span)}

        @torch.no_grad()
        def merge_shards(loaded: dict[str, Tensor]) -> Tensor:
            ((label, data),) = loaded.items()
            if label == "whole":
                return self._remove_kv_rows(data)
            start = int(label.removeprefix("from "))
            mask = self._build_query_mask(slice(start, start + len(data)), row_size, data.device)
            self._validate_dropped_rows(data[~mask])
            return data[mask]

        return _create_factory(entry, build_shards, merge_shards)

    def _scale_row_axis(self, sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
        return (*sizes[:axis], sizes[axis] // self.rows * self.unshared_rows, *sizes[axis + 1 :])

    def _insert_kv_rows(self, rows: Tensor) -> Tensor:
        groups = self._gather_rows(rows).unflatten(0, (-1, self.query_rows))
        padded = _create_nan_padding(rows, (len(groups), self.group_rows, *rows.shape[1:]))
        padded[:, : self.query_rows] = groups
        return self._select_local_rows(padded.flatten(0, 1))

    def _remove_kv_rows(self, rows: Tensor) -> Tensor:
        groups = self._gather_rows(rows).unflatten(0, (-1, self.group_rows))
        self._validate_dropped_rows(groups[:, self.query_rows :])
        return self._select_local_rows(groups[:, : self.query_rows].flatten(0, 1))

    def _gather_rows(self, rows: Tensor) -> Tensor:
        if not self.spans_ranks:
            return rows
        local_rows = rows.contiguous().cuda()
        parts = [torch.empty_like(local_rows) for _ in range(self.tp_group.size())]
        torch.distributed.all_gather(parts, local_rows, group=self.tp_group)
        return torch.cat(parts).to(rows.device)

    def _select_local_rows(self, rows: Tensor) -> Tensor:
        if not self.spans_ranks:
            return rows
        return rows.chunk(self.tp_group.size())[self.tp_group.rank()].clone()

    def _map_flat_range(self, flat: slice, row_size: int, device: Any) -> tuple[slice, Tensor]:
        """Return the range of `flat` in the flattened unshared rows, and its query mask.

        Padding belongs to the preceding value, so ranges that tile the rows still tile them.
        """
        query_size = self.query_rows * row_size
        kv_size = self.group_rows * row_size - query_size
        span = slice(*(index + index // query_size * kv_size for index in (flat.start, flat.stop)))
        return span, self._build_query_mask(span, row_size, device)

    def _build_query_mask(self, span: slice, row_size: int, device: Any) -> Tensor:
        rows = torch.arange(self.unshared_rows, device=device)
        return (rows % self.group_rows < self.query_rows).repeat_interleave(row_size)[span]

    def _validate_dropped_rows(self, kv_rows: Tensor) -> None:
        if kv_rows.is_floating_point() and not (self.drop_kv_weights or kv_rows.isnan().all()):
            raise KVPipeError(
                "The checkpoint has trained K/V weights for a layer that is shared here, and "
                "dropping them damages the model. Share the layers that it was saved with, or pass "
                "--kv-pipe-drop-kv-weights (drop_kv_weights=True in Python)."
            )


def _create_query_norm_factory(entry: Any) -> Any:
    """Derive the K-norm's padding from the Q-norm `entry`, so that it gets optimizer state too."""
    template = entry.without_data()

    def build_shards(key: str, data: Tensor, replica_id: Any, flat: slice | None) -> dict[str, Any]:
        padding = _create_nan_padding(data, data.shape)
        return {
            "query": _create_shard(template, key, data, replica_id, flat),
            "key": _create_shard(template, _get_key_norm_name(key), padding, replica_id, flat),
        }

    return _create_factory(entry, build_shards, lambda loaded: loaded["query"])


def _create_factory(entry: Any, build_fn: Any, merge_fn: Any) -> Any:
    return ShardedTensorFactory(entry.key, entry.data, build_fn, merge_fn, entry.replica_id)


def _create_nan_padding(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Pad with 0 for integers, in which the precision-aware optimizer stores low bits."""
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0)


def _create_shard(template: Any, key: str, data: Tensor, replica_id: Any, flat: Any) -> Any:
    fields = {"key": key, "replica_id": replica_id, "flattened_range": flat}
    return replace(template, data=data, dtype=data.dtype, **fields)


def _get_key_norm_name(name: str) -> str:
    return _KEY_NORM.join(name.rsplit(_QUERY_NORM, 1))
