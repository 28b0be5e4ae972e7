"""Import a Hugging Face model as a Megatron checkpoint, with a YAML config for training it."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.formats.model_directory import HUGGINGFACE_DIRECTORY
from kvpipe_megatron.hf_config import build_unshared_config, get_family, get_shared_layers
from kvpipe_megatron.inputs.megatron.checkpoint_directory import RELEASE_DIRECTORY, TRACKER_FILE
from kvpipe_megatron.inputs.megatron.ignored_rope import DEFAULT_ROPE_FACTOR
from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.model_io import state_dict_adapter, training_config
from kvpipe_megatron.model_io.config_adapter import convert_config_to_arguments
from kvpipe_megatron.model_io.loading import find_model
from kvpipe_megatron.model_io.megatron_checkpoint import torch_dist
from kvpipe_megatron.model_io.megatron_checkpoint.reader import CHECKPOINT_VERSION
from kvpipe_megatron.model_io.model_directory import create_model_directory
from kvpipe_megatron.model_io.model_metadata import write_model_metadata
from kvpipe_megatron.model_io.safetensors_files import EMBEDDING, HEAD, StoredWeights
from kvpipe_megatron.model_io.state_dict_adapter import DTYPES, HFParameter, ParamMapping
from kvpipe_megatron.model_io.tokenizer_files import has_tokenizer, read_tokenizer
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import build_sharing

TRAINING_CONFIG_FILE = "train.yaml"

_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
# Megatron and the launcher read these from every checkpoint's arguments.
_WEIGHTS_ONLY_ARGUMENTS = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "no_save_optim": True,
    "no_save_rng": True,
    "use_distributed_optimizer": False,
    "ckpt_fully_parallel_save": True,
}


@dataclass(frozen=True)
class ImportResult:
    config_path: Path
    save_directory: Path
    shared_layers: tuple[int, ...]
    notes: list[str]


def import_model(
    model: str | Path, output_directory: str | Path, precision: str | None = None
) -> ImportResult:
    """Write `model`, a directory or Hub name, to `output_directory` as a torch_dist checkpoint.

    `precision` applies to train.yaml only. The weights keep their stored dtype.
    """
    output_directory = Path(output_directory)
    with create_model_directory(output_directory, "import") as directory:
        source, config = find_model(str(model))
        weights = StoredWeights(source, config)
        notes = _untie_distinct_head(config, weights)
        stored_mappings = state_dict_adapter.build_param_mappings(config)
        notes += _enable_all_biases(config)
        architecture, shared = convert_config_to_arguments(config), get_shared_layers(config)
        notes += weights.validate_names([p.name for m in stored_mappings for p in m.weights])
        mappings = state_dict_adapter.build_param_mappings(config)
        unshared = build_unshared_config(config)

        tokenizer = read_tokenizer(source) if has_tokenizer(source) else None
        (directory / HUGGINGFACE_DIRECTORY).mkdir()
        write_model_metadata(directory / HUGGINGFACE_DIRECTORY, unshared, source, tokenizer)
        token_count = None if tokenizer is None else len(tokenizer)
        save_directory = training_config.find_unused_save_directory(output_directory.resolve())
        sections = training_config.build_sections(
            config,
            architecture,
            token_count=token_count,
            precision=precision or _PRECISIONS.get(weights.read_tensor(EMBEDDING).dtype),
            checkpoint=output_directory.resolve(),
            save_directory=save_directory,
        )
        notes += _format_notes(architecture, token_count, config.vocab_size)
        yaml_text = training_config.format_sections(sections, notes)
        (directory / TRAINING_CONFIG_FILE).write_text(yaml_text, encoding="utf-8")

        settings = {name: value for group in sections.values() for name, value in group.items()}
        args = _build_saved_arguments(settings, shared)
        common = {"args": args, "checkpoint_version": CHECKPOINT_VERSION, "iteration": 0}
        tensors, layer_count = _convert_tensors(weights, mappings), config.num_hidden_layers
        torch_dist.write_checkpoint(directory / RELEASE_DIRECTORY, tensors, layer_count, common)
        (directory / TRACKER_FILE).write_text(RELEASE_DIRECTORY)
    return ImportResult(output_directory / TRAINING_CONFIG_FILE, save_directory, shared, notes)


def _untie_distinct_head(config: PreTrainedConfig, weights: StoredWeights) -> list[str]:
    """Untie `config` as transformers 5 does if the stored head differs. Return any notes."""
    if not config.tie_word_embeddings or HEAD not in weights:
        return []
    if weights.read_tensor(HEAD).float().equal(weights.read_tensor(EMBEDDING).float()):
        return []
    config.tie_word_embeddings = False
    return [f"tie_word_embeddings is true, but {HEAD} differs from the embedding, so it is untied."]


def _enable_all_biases(config: PreTrainedConfig) -> list[str]:
    """Megatron has one argument for both of Llama's bias settings. Return any notes."""
    if get_family(config) != "llama" or config.attention_bias == config.mlp_bias:
        return []
    absent_key = "mlp_bias" if config.attention_bias else "attention_bias"
    setattr(config, absent_key, True)
    return [f"{absent_key} is false, but Megatron has all biases or none. Those start as zeros."]


def _convert_tensors(
    weights: StoredWeights, mappings: list[ParamMapping]
) -> Iterator[tuple[torch_dist.TensorKey, Tensor]]:
    # Megatron stacks a parameter's layers, so they take the narrowest dtype that holds them all.
    dtypes: dict[str, torch.dtype] = {}
    for mapping in mappings:
        name = mapping.key.name
        for hf_name in (parameter.name for parameter in mapping.weights):
            dtype = weights.read_tensor(hf_name if hf_name in weights else EMBEDDING).dtype
            dtype = dtype if dtype in DTYPES.values() else torch.float32  # validated below
            dtypes[name] = torch.promote_types(dtypes.get(name, dtype), dtype)
    for mapping in mappings:
        tensors = {p.name: _read_parameter(weights, p) for p in mapping.weights}
        yield mapping.key, mapping.fuse_tensors(tensors, dtypes[mapping.key.name])


def _read_parameter(weights: StoredWeights, parameter: HFParameter) -> Tensor:
    if parameter.name not in weights:  # a bias from `_enable_all_biases`
        return torch.zeros(parameter.shape, dtype=weights.read_tensor(EMBEDDING).dtype)
    tensor = weights.read_tensor(parameter.name)
    if tensor.shape != parameter.shape:
        raise KVPipeError(
            f"{parameter.name} has shape {tuple(tensor.shape)}, but config.json describes "
            f"{parameter.shape}. Restore the config that the weights were saved with."
        )
    if tensor.dtype == torch.float64:
        tensor = tensor.float()
    state_dict_adapter.validate_tensor_values(parameter.name, tensor, "Download the model again.")
    return tensor


def _build_saved_arguments(settings: dict[str, Any], shared: tuple[int, ...]) -> Namespace:
    arguments = {name: value for name, value in settings.items() if not name.startswith("kv_pipe")}
    arguments |= _WEIGHTS_ONLY_ARGUMENTS
    job = read_job(arguments)
    plan = Plan(job=job, partition=job.partition, sharing=build_sharing(job.model, shared))
    record = checkpoint_record.serialize_plan_record(plan, chose_partition=False)
    return Namespace(**arguments | {checkpoint_record.RECORD_ARGUMENT: record})


def _format_notes(
    architecture: dict[str, Any], token_count: int | None, row_count: int
) -> Iterator[str]:
    if token_count is None:
        yield "The model has no tokenizer: train on token ids that you have indexed yourself."
    elif token_count > row_count:
        yield (
            f"The tokenizer has {token_count} tokens and the embedding {row_count} rows. "
            "Megatron adds the missing rows as zeros."
        )
    if architecture.get("rope_scaling_factor", DEFAULT_ROPE_FACTOR) != DEFAULT_ROPE_FACTOR:
        yield (
            "Train this model on Megatron 0.20 or later: earlier releases ignore "
            f"rope_scaling_factor and use {DEFAULT_ROPE_FACTOR:g}."
        )
    is_yarn = architecture["position_embedding_type"] == "yarn"
    if is_yarn or "rotary_seq_len_interpolation_factor" in architecture:
        yield "Train this model on Megatron 0.19 or later, which has linear and YaRN RoPE scaling."
