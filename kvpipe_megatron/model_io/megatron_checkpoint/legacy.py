"""Megatron's legacy torch format: one file per rank, with rank-local layer indices."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvpipe_megatron.inputs.megatron.checkpoint_directory import LEGACY_FILE
from kvpipe_megatron.model_io.megatron_checkpoint.torch_dist import TensorKey
from kvpipe_megatron.model_io.megatron_checkpoint.unpickling import load_torch_file

# Transformer Engine fuses these norms into the next projection, and torch_dist uses its names.
_LOCAL_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_ROW_PARALLEL = ("linear_proj.weight", "linear_fc2.weight")
_COLUMN_PARALLEL = (
    "linear_qkv.weight",
    "linear_qkv.bias",
    "word_embeddings.weight",
    "output_layer.weight",
)
_GATED = ("linear_fc1.weight", "linear_fc1.bias")


class LegacyReader:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.common = load_torch_file(min(directory.glob("mp_rank_*")) / LEGACY_FILE)

    @property
    def keys(self) -> set[TensorKey]:
        return set(self._shards)

    def read_tensor(self, key: TensorKey) -> Tensor:
        shards = self._shards[key]
        if key.name.endswith(_GATED):  # each rank holds its gate rows, then its up rows
            gates, ups = zip(*(shard.chunk(2) for shard in shards), strict=True)
            return torch.cat(gates + ups)
        if key.name.endswith(_COLUMN_PARALLEL + _ROW_PARALLEL):
            return torch.cat(shards, dim=int(key.name.endswith(_ROW_PARALLEL)))
        return shards[0].clone()

    @functools.cached_property
    def _shards(self) -> dict[TensorKey, list[Tensor]]:
        """Each key's tensor on every tensor-parallel rank."""
        shards: dict[TensorKey, list[Tensor]] = {}
        first_layer = 0
        for stage in self._iterate_stages():
            names = [
                name
                for name, value in stage[0].items()
                if value is not None and not name.endswith("_extra_state")
            ]
            keys = [_get_fused_norm_key(TensorKey.parse_name(name)) for name in names]
            for name, key in zip(names, keys, strict=True):
                layer = None if key.layer is None else first_layer + key.layer
                shards[TensorKey(key.name, layer)] = [rank[name] for rank in stage]
            first_layer += len({key.layer for key in keys} - {None})
        if not self.common["args"].untie_embeddings_and_output_weights:
            shards.pop(TensorKey("output_layer.weight"), None)  # a copy of the embedding
        return shards

    def _iterate_stages(self) -> Iterator[list[dict[str, Any]]]:
        """Yield each stage's state dict on every tensor-parallel rank, in model order."""
        args = self.common["args"]
        pp, tp = args.pipeline_model_parallel_size, args.tensor_model_parallel_size
        suffixes = [f"_{rank:03d}" for rank in range(pp)] if pp > 1 else [""]
        files = [
            [
                load_torch_file(self._directory / f"mp_rank_{rank:02d}{suffix}" / LEGACY_FILE)
                for rank in range(tp)
            ]
            for suffix in suffixes
        ]
        vp_size = args.virtual_pipeline_model_parallel_size or 1
        for model_key in [f"model{i}" for i in range(vp_size)] if vp_size > 1 else ["model"]:
            for ranks in files:
                yield [state.get(model_key, {}) for state in ranks]  # an empty stage may be absent


def _get_fused_norm_key(key: TensorKey) -> TensorKey:
    for local, fused in _LOCAL_NORMS.items():
        if key.name.startswith(local):
            return TensorKey(fused + key.name.removeprefix(local), key.layer)
    return key
