"""Read and write a model directory's safetensors, one tensor or shard at a time."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.documents import read_json
from kvpipe_megatron.formats.model_directory import get_kv_placeholder_names

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHARD_BYTES = 2 * 10**9
_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
DEFAULT_FILE_PATTERNS = ("model*.safetensors", _INDEX_FILE)

# transformers adds or removes one `model.` prefix to match a stored name to a parameter.
_DECODER_NAME = re.compile(r"(?:model\.){0,2}((?:layers|embed_tokens|norm)\..+)")
_HEAD_NAME = re.compile(r"(?:model\.)?(lm_head\..+)")


class StoredWeights:
    """The tensors in `directory`, by parameter name. A file is mapped only while it is read."""

    def __init__(self, directory: Path, config: PreTrainedConfig) -> None:
        self._locations: dict[str, tuple[Path, str]] = {}
        self._ignored_names: list[str] = []
        placeholder_names = get_kv_placeholder_names(range(1, config.num_hidden_layers + 1))
        for file_name in get_shard_names(directory, config):
            with _open_safetensors(path := directory / file_name) as file:
                for stored_name in file.keys():  # noqa: SIM118
                    name = _get_parameter_name(stored_name)
                    if stored_name.endswith("rotary_emb.inv_freq"):
                        continue  # a buffer that old releases of transformers saved
                    if name is None:
                        self._ignored_names.append(stored_name)
                    elif name not in placeholder_names or all(
                        file.get_slice(stored_name).get_shape()
                    ):
                        self._locations[name] = path, stored_name
        if config.tie_word_embeddings and HEAD in self and EMBEDDING not in self:
            self._locations[EMBEDDING] = self._locations.pop(HEAD)

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read_tensor(self, name: str) -> Tensor:
        path, stored_name = self._locations[name]
        with _open_safetensors(path) as file:
            return file.get_tensor(stored_name)

    def validate_names(self, expected_names: Collection[str]) -> list[str]:
        """Raise unless the stored parameters are `expected_names`. Return any notes to print."""
        if missing := {*expected_names} - {*self._locations}:
            raise KVPipeError(
                f"The weights lack {min(missing)}, which config.json requires ({len(missing)} "
                "missing in total). Pass a complete causal language model."
            )
        if unexpected := {*self._locations} - {*expected_names, HEAD}:
            raise KVPipeError(
                f"The weights hold {min(unexpected)}, which config.json's model does not have "
                f"({len(unexpected)} in total). Restore the config that they were saved with."
            )
        if not (names := self._ignored_names):  # such as a value head's
            return []
        return [f"Ignored {len(names)} tensor(s) outside the language model, such as {min(names)}."]


def _get_parameter_name(stored_name: str) -> str | None:
    if match := _DECODER_NAME.fullmatch(stored_name):
        return f"model.{match[1]}"
    return match[1] if (match := _HEAD_NAME.fullmatch(stored_name)) else None


def get_entry_file_names(directory: Path, config: PreTrainedConfig) -> list[str]:
    """Return the one file that transformers opens first: all the weights, or their index."""
    if explicit_name := getattr(config, "transformers_weights", None):
        return [explicit_name]
    for name in (_SINGLE_FILE, _INDEX_FILE):
        if (directory / name).exists():
            return [name]
    raise KVPipeError(
        f"{directory} has neither {_SINGLE_FILE} nor {_INDEX_FILE}, and pickled weights are not "
        "read. Load the model with transformers and write it again with save_pretrained."
    )


def get_shard_names(directory: Path, config: PreTrainedConfig) -> list[str]:
    (name,) = get_entry_file_names(directory, config)
    if not name.endswith(".index.json"):
        return [name]
    return sorted(set(read_json(directory / name).get("weight_map", {}).values()))


@contextlib.contextmanager
def _open_safetensors(path: Path) -> Iterator[safe_open]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise KVPipeError(
            f"cannot read {path} ({error}). Download it again, with `git lfs pull` in a clone."
        ) from error


def write_weights(directory: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write `tensors`, pairs of a name and a tensor, to `directory`, one shard at a time."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = 0

    def write_shard() -> None:
        save_file(pending, directory / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        pending_bytes = sum(other.nbytes for other in pending.values())
        if pending and tensor.nbytes and pending_bytes + tensor.nbytes > SHARD_BYTES:
            write_shard()
        pending[name] = tensor
        total_bytes += tensor.nbytes
    write_shard()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (directory / str(index)).rename(directory / (file if len(shards) > 1 else _SINGLE_FILE))
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        document = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / _INDEX_FILE).write_text(json.dumps(document, indent=2))
