"""Export a Megatron checkpoint as a Hugging Face model directory."""

import contextlib
import copy
import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.formats.model_directory import validate_manifest
from kvpipe_megatron.hf.modeling import create_kv_placeholders
from kvpipe_megatron.hf_config import build_unshared_config, get_family, shared_config
from kvpipe_megatron.inputs.megatron.checkpoint_directory import RELEASE_DIRECTORY
from kvpipe_megatron.inputs.megatron.ignored_rope import get_rope_overrides
from kvpipe_megatron.model_io import config_adapter, export_tokenizer, state_dict_adapter
from kvpipe_megatron.model_io.export_allowlist import validate_exportable_arguments
from kvpipe_megatron.model_io.megatron_checkpoint.reader import MegatronCheckpoint, open_checkpoint
from kvpipe_megatron.model_io.model_directory import create_model_directory
from kvpipe_megatron.model_io.model_metadata import TOKEN_ID_KEYS, write_model_metadata
from kvpipe_megatron.model_io.safetensors_files import EMBEDDING, HEAD, write_weights
from kvpipe_megatron.model_io.state_dict_adapter import EMBEDDING_KEY, validate_tensor_values

_NAN_HINT = (
    "If training diverged, export an earlier iteration. If the layer is shared, export a "
    "checkpoint with a KV-Pipe record, which every launch through KV-Pipe saves."
)


@dataclass(frozen=True)
class ExportResult:
    iteration: Path  # the directory of the exported iteration
    config: PreTrainedConfig
    family: str
    shared_layers: tuple[int, ...]
    notes: list[str]


def export_model(
    checkpoint_directory: str | Path,
    output_directory: str | Path,
    like: str | Path | None = None,
    precision: str | None = None,
    ignored_arguments: Collection[str] = (),
) -> ExportResult:
    """Write the model in `checkpoint_directory` to `output_directory`, cast to any `precision`.

    `like` names a model that supplies the tokenizer and the generation config. `ignored_arguments`
    are unclassified saved arguments that do not affect the forward pass.
    """
    dtype = state_dict_adapter.DTYPES[precision] if precision else None
    with create_model_directory(Path(output_directory), "export") as directory:
        checkpoint = open_checkpoint(Path(checkpoint_directory))
        validate_manifest(checkpoint.directory.parent)
        validate_exportable_arguments(checkpoint.arguments, ignored_arguments)
        rope_overrides = get_rope_overrides(checkpoint.arguments, checkpoint.version)
        arguments = checkpoint.arguments | rope_overrides
        unshared = config_adapter.convert_arguments_to_config(arguments)
        _validate_keys(missing={EMBEDDING_KEY} - checkpoint.reader.keys, unexpected=set())
        embedding = checkpoint.read_tensor(EMBEDDING_KEY).to("meta")
        unshared.vocab_size = row_count = len(embedding)
        if source := export_tokenizer.find_tokenizer_source(checkpoint, like, row_count):
            unshared = _merge_source_config(unshared, source.config)
            unshared.vocab_size = export_tokenizer.get_vocab_size(source, arguments, row_count)
        unshared.dtype = dtype or embedding.dtype
        shared = checkpoint.record.shared_layers if checkpoint.record else ()
        config = shared_config(unshared, shared) if shared else build_unshared_config(unshared)

        mappings = state_dict_adapter.build_param_mappings(config)
        required_keys = {mapping.key for mapping in mappings if mapping.weights}
        known_keys, stored_keys = {mapping.key for mapping in mappings}, checkpoint.reader.keys
        _validate_keys(required_keys - stored_keys, stored_keys - known_keys)
        placeholders = create_kv_placeholders(config, unshared.dtype).items()
        tensors = _convert_tensors(checkpoint, mappings, row_count, dtype)
        write_weights(directory, itertools.chain(tensors, placeholders))
        source_directory = source.directory if source else None
        write_model_metadata(directory, config, source_directory, source and source.tokenizer)
    notes = list(_format_notes(checkpoint, source, rope_overrides, row_count - config.vocab_size))
    return ExportResult(checkpoint.directory, config, get_family(config), shared, notes)


def _merge_source_config(
    trained: PreTrainedConfig, source: PreTrainedConfig | None
) -> PreTrainedConfig:
    """Return `source` if it describes the same model, else `trained` with its token ids."""
    if source is None:
        return trained
    candidate = copy.deepcopy(source)
    candidate.max_position_embeddings = trained.max_position_embeddings
    with contextlib.suppress(KVPipeError):  # Megatron has no arguments for one of the two
        candidate_arguments = config_adapter.convert_config_to_arguments(candidate)
        if candidate_arguments == config_adapter.convert_config_to_arguments(trained):
            return candidate
    trained.update({key: getattr(source, key) for key in TOKEN_ID_KEYS})
    return trained


def _format_notes(
    checkpoint: MegatronCheckpoint,
    source: export_tokenizer.TokenizerSource | None,
    rope_overrides: dict[str, Any],
    padding_row_count: int,
) -> Iterator[str]:
    if source and source.tokenizer is not None:
        yield f"The tokenizer and the generation config are those in {source.directory}."
    else:
        yield "No tokenizer was found. To add one and its stop tokens, export with --like HF_DIR."
    if padding_row_count:
        yield f"The vocabulary's padding is left out: {padding_row_count} row(s)."
    for name, effective_value in rope_overrides.items():
        if (value := checkpoint.arguments.get(name)) is not None:
            yield (
                f"{format_flag(name)} was {value}, but this host's pretrain_gpt.py ignores it. The "
                f"export has the value that training used: {effective_value}."
            )
    save_directory = checkpoint.arguments.get("save") or ""
    # Not Path.is_dir, which raises for a path that this user cannot access.
    if checkpoint.directory.name == RELEASE_DIRECTORY and os.path.isdir(save_directory):  # noqa: PTH112
        yield f"This is the import, before any training. Its run saves to {save_directory}."


def _validate_keys(missing: set[Any], unexpected: set[Any]) -> None:
    for keys, template in (
        (unexpected, "holds {}, which the exported model does not have"),
        (missing, "lacks {}, which its arguments require"),
    ):
        if keys:
            raise KVPipeError(
                f"The checkpoint {template.format(min(map(str, keys)))} ({len(keys)} in total). "
                "Only Megatron's unmodified GPT model can be exported."
            )


def _convert_tensors(
    checkpoint: MegatronCheckpoint,
    mappings: list[state_dict_adapter.ParamMapping],
    row_count: int,
    dtype: torch.dtype | None,
) -> Iterator[tuple[str, Tensor]]:
    for mapping in mappings:
        if mapping.key not in checkpoint.reader.keys:
            continue  # the legacy format stores no NaN padding
        tensor, parameter = checkpoint.read_tensor(mapping.key), mapping.parameters[0]
        if parameter.name in (EMBEDDING, HEAD) and len(tensor) == row_count:
            tensor = tensor[: parameter.shape[0]]
        for name, weight in mapping.split_tensor(tensor).items():
            validate_tensor_values(name, weight, _NAN_HINT)
            if dtype not in (None, weight.dtype):
                weight = weight.to(dtype)
                validate_tensor_values(f"As {dtype}, {name}", weight, "Pass a wider --precision.")
            yield name, weight
