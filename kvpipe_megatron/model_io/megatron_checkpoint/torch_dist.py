"""Read and write Megatron's torch_dist format, one tensor at a time.

It is torch's distributed checkpoint: chunks in data files, and their locations in `.metadata`.
torch's loader would unpickle arbitrary objects, and its writer would hold the model in memory.
"""

import dataclasses
import io
import json
import pickle
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.inputs.megatron.checkpoint_directory import DIST_CONFIG_FILE
from kvpipe_megatron.inputs.megatron.model_settings import get_model_settings
from kvpipe_megatron.model_io.megatron_checkpoint.unpickling import load_pickle, load_torch_file

LAYER_PREFIX = "decoder.layers."
_METADATA_FILE, _DATA_FILE, _COMMON_FILE = ".metadata", "__0_0.distcp", "common.pt"
_COMMON_OBJECT = "common_state/shard_0_1"  # replaces common.pt from megatron-core 0.21
_PORTABLE_PROPERTY_COUNT = 5
_OPTIMIZER_STATE = re.compile(r"(chained_\d+\.)*optimizer\.")
_INDEXED_LAYER_NAME = re.compile(rf"{re.escape(LAYER_PREFIX)}(\d+)\.(.+)")
# Megatron loads an extra state for these modules, even without Transformer Engine. None is valid.
_EXTRA_STATES = (
    *("self_attention.linear_qkv.", "self_attention.linear_proj."),
    *("self_attention.q_layernorm.", "self_attention.k_layernorm."),
    *("self_attention.core_attention.", "mlp.linear_fc1.", "mlp.linear_fc2."),
    *("self_attention.linear_qkv.layer_norm_", "mlp.linear_fc1.layer_norm_"),
)


class TensorKey(NamedTuple):
    """The torch_dist name of an unsharded tensor. In a layer, `name` omits LAYER_PREFIX."""

    name: str
    layer: int | None = None  # 0-based

    @classmethod
    def parse_name(cls, name: str) -> "TensorKey":
        match = _INDEXED_LAYER_NAME.fullmatch(name)
        return cls(match[2], int(match[1])) if match else cls(name)

    def __str__(self) -> str:
        return self.name if self.layer is None else f"{LAYER_PREFIX}{self.layer}.{self.name}"


class TorchDistReader:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        metadata = load_pickle(directory / _METADATA_FILE)
        self._entries = metadata.state_dict_metadata
        self._locations = {
            (item.fqn, getattr(item, "offset", None)): location
            for item, location in metadata.storage_data.items()
        }
        self._stored_names = dict(self._iterate_keys())
        self.keys = set(self._stored_names)
        if (directory / _COMMON_FILE).exists():
            self.common = load_torch_file(directory / _COMMON_FILE)
        else:
            (self.common,) = load_torch_file(self._read_chunk(_COMMON_OBJECT, None))

    def _iterate_keys(self) -> Iterator[tuple[TensorKey, tuple[str, bool]]]:
        """Yield each key, its stored name, and whether that stacks the layers along axis 0."""
        for name, entry in self._entries.items():
            if not hasattr(entry, "chunks") or _OPTIMIZER_STATE.match(name):
                continue
            if name.startswith(LAYER_PREFIX) and not _INDEXED_LAYER_NAME.fullmatch(name):
                for layer in range(entry.size[0]):
                    yield TensorKey(name.removeprefix(LAYER_PREFIX), layer), (name, True)
            else:
                yield TensorKey.parse_name(name), (name, False)

    def read_tensor(self, key: TensorKey) -> Tensor:
        name, is_stacked = self._stored_names[key]
        entry, axis = self._entries[name], int(is_stacked)
        tensor, element_count = None, 0
        for chunk in entry.chunks:
            if is_stacked and chunk.offsets[0] != key.layer:
                continue
            data = torch.load(self._read_chunk(name, chunk.offsets), "cpu", weights_only=True)
            tensor = data.new_empty(entry.size[axis:]) if tensor is None else tensor
            spans = zip(chunk.offsets[axis:], chunk.sizes[axis:], strict=True)
            slices = tuple(slice(start, start + size) for start, size in spans)
            tensor[slices] = data.reshape(chunk.sizes[axis:])
            element_count += data.numel()
        if tensor is None or element_count != tensor.numel():
            raise ValueError(f"the stored chunks do not cover {key}")
        return tensor

    def _read_chunk(self, name: str, offsets: tuple[int, ...] | None) -> io.BytesIO:
        location = self._locations[name, offsets]
        with (self._directory / location.relative_path).open("rb") as file:
            file.seek(location.offset)
            return io.BytesIO(file.read(location.length))


class _PortablePickler(pickle.Pickler):
    """Newer torch appends fields to the state of TensorProperties, which older torch rejects."""

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "TensorProperties":
            return NotImplemented
        return type(value), (), value.__getstate__()[:_PORTABLE_PROPERTY_COUNT]


def write_checkpoint(
    directory: Path,
    tensors: Iterable[tuple[TensorKey, Tensor]],
    layer_count: int,
    common: dict[str, Any],
) -> None:
    """Write `tensors` and `common` as the iteration `directory`, for megatron-core 0.12 to 0.21."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    common, arguments = dict(common), checkpoint_record.get_stored_arguments(common)
    if record := checkpoint_record.get_record(arguments):
        checkpoint_record.add_load_guard(common, record.shared_layers)
    objects: dict[str, Any] = {
        f"{LAYER_PREFIX}{module}_extra_state/shard_{layer}_{layer_count}": None
        for module in _EXTRA_STATES
        for layer in range(layer_count)
    }
    objects |= {"decoder.final_layernorm._extra_state/shard_0_1": None, _COMMON_OBJECT: common}
    metadata = dcp.Metadata(state_dict_metadata={}, storage_data={})
    chunks_by_name: dict[str, list[dcp.ChunkStorageMetadata]] = {}
    directory.mkdir()
    with (directory / _DATA_FILE).open("wb") as file:

        def write_item(item: Any, value: Any) -> None:
            start = file.tell()
            torch.save(value, file)
            metadata.storage_data[item] = _StorageInfo(_DATA_FILE, start, file.tell() - start)

        for key, tensor in tensors:
            name, size, offsets = key.name, list(tensor.shape), [0] * tensor.ndim
            if key.layer is not None:
                name, size, offsets = (
                    LAYER_PREFIX + name,
                    [layer_count, *size],
                    [key.layer, *offsets],
                )
                tensor = tensor[None]
            if name not in chunks_by_name:
                properties = dcp.TensorProperties(dtype=tensor.dtype)
                entry = dcp.TensorStorageMetadata(properties, torch.Size(size), chunks=[])
                metadata.state_dict_metadata[name], chunks_by_name[name] = entry, entry.chunks
            chunks = chunks_by_name[name]
            # Clone, because torch.save writes the entire storage of a view.
            write_item(dcp.MetadataIndex(name, offsets, len(chunks)), tensor.clone())
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), tensor.shape))
        for name, value in objects.items():
            metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            write_item(dcp.MetadataIndex(name), [value])
    with (directory / _METADATA_FILE).open("wb") as file:
        _PortablePickler(file).dump(metadata)
    torch.save(common, directory / _COMMON_FILE)
    if record:
        full_record = dataclasses.replace(record, arguments=get_model_settings(arguments))
        checkpoint_record.write_record_file(directory, full_record)
    backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (directory / DIST_CONFIG_FILE).write_text(json.dumps(backend))
