"""Stores a converted model's record in its torch_dist checkpoints, and validates it on load.

The hooks are on megatron-core, so they also serve hosts that save no arguments. The model's
sharded state dict carries the record, so that other models in the process are not affected.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.formats.checkpoint_record import RECORD_ARGUMENT, CheckpointRecord
from kvpipe_megatron.hosts.patch_registry import apply_patch, is_patch_applied
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.inputs.megatron.model_settings import ARGUMENT_ALIASES, describe_differences
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.planning.partition import Partition

# The argument for each (activation function, gated_linear_unit). GELU is the default.
_ACTIVATION_ARGUMENTS: dict[tuple[str, bool], dict[str, Any]] = {
    ("gelu", False): {},
    ("silu", True): {"swiglu": True},
    ("squared_relu", False): {"squared_relu": True},
    ("quick_gelu", True): {"quick_geglu": True},
}
_MODEL_PARAMETERS = {
    "rotary_base": "rotary_base",
    "rotary_percent": "rotary_percent",
    "rope_scaling": "use_rope_scaling",
    "rope_scaling_factor": "rope_scaling_factor",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "max_sequence_length": "max_position_embeddings",
    "vocab_size": "padded_vocab_size",
}
_CONFIG_ALIASES = {
    **ARGUMENT_ALIASES,
    **{f"yarn_{name}": name for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")},
}


@dataclasses.dataclass(frozen=True)
class ConvertedStage:
    """The value of `GPTModel.kv_pipe_stage` on a converted model."""

    record: CheckpointRecord
    allowed_changes: tuple[str, ...]  # the arguments that may differ from a loaded record's


def get_converted_stage(module: Any) -> ConvertedStage | None:
    return getattr(module, "kv_pipe_stage", None)


def attach_record(
    model: Any,
    init_arguments: Mapping[str, Any],
    shared_layers: tuple[int, ...],
    partition: Partition,
) -> None:
    """`model` is a converted GPTModel, and `init_arguments` are those of its constructor."""
    arguments = _derive_arguments(model, init_arguments)
    record = CheckpointRecord(
        shared_layers=shared_layers,
        partition=partition,
        replaced_partition=None,
        arguments=arguments,
    )
    allowed_changes = getattr(model.config, "kv_pipe_allow_model_change", None) or ()
    model.kv_pipe_stage = ConvertedStage(record, tuple(allowed_changes))
    apply_patch("sharded_state_dict", _wrap_sharded_state_dict, owner=type(model))
    apply_patch("dist_save_preprocess", _wrap_save_preprocess)
    apply_patch("dist_save", _wrap_save)
    # The recursion in dict_utils and the other importers keep the original.
    apply_patch("dist_load", _wrap_merge, replace_aliases=False)


def _derive_arguments(model: Any, init_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the model with Megatron's argument names, and any other non-default config field."""
    config = model.config
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    arguments = {
        _CONFIG_ALIASES.get(name, name): value
        for name, value in vars(config).items()
        if _is_json_value(value) and value != defaults.get(name) and not name.startswith("_")
    }
    is_gated = arguments.pop("gated_linear_unit", False)
    activation = getattr(config.activation_func, "__name__", type(config.activation_func).__name__)
    custom_activation = {"activation": f"gated {activation}" if is_gated else activation}
    for parameter, name in _MODEL_PARAMETERS.items():
        if (value := getattr(config, parameter, init_arguments.get(parameter))) is not None:
            arguments[name] = value
    return {
        **{name: value for name, value in arguments.items() if not name.startswith("kv_pipe")},
        **_ACTIVATION_ARGUMENTS.get((activation, is_gated), custom_activation),
        "add_bias_linear": config.add_bias_linear,
        "norm_epsilon": config.layernorm_epsilon,
        "group_query_attention": config.num_query_groups != config.num_attention_heads,
        "position_embedding_type": model.position_embedding_type,
        "untie_embeddings_and_output_weights": not model.share_embeddings_and_output_weights,
        "tensor_model_parallel_size": config.tensor_model_parallel_size,
        "pipeline_model_parallel_size": config.pipeline_model_parallel_size,
        "make_vocab_size_divisible_by": 1,
    }


def _is_json_value(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)


def _wrap_sharded_state_dict(sharded_state_dict: Function) -> Function:
    @functools.wraps(sharded_state_dict)
    def get_state_with_record(model: Any, *args: Any, **kwargs: Any) -> Any:
        state_dict = sharded_state_dict(model, *args, **kwargs)
        if stage := get_converted_stage(model):
            state_dict[RECORD_ARGUMENT] = LocalNonpersistentObject(stage)
            state_dict[RECORD_ARGUMENT].data = None  # 0.12 and 0.13 read it to find fp8 tensors
        return state_dict

    return get_state_with_record


def _find_model_states(state: Any) -> Iterator[dict[str, Any]]:
    """Yield each nested dict that holds an attached record."""
    if isinstance(state, dict):
        if isinstance(state.get(RECORD_ARGUMENT), LocalNonpersistentObject | ConvertedStage):
            yield state
        else:
            for value in state.values():
                yield from _find_model_states(value)


def _find_record(sharded_state_dict: dict[str, Any]) -> CheckpointRecord | None:
    model_state = next(_find_model_states(sharded_state_dict), None)
    return model_state[RECORD_ARGUMENT].unwrap().record if model_state else None


def _wrap_save_preprocess(save_preprocess: Function) -> Function:
    @functools.wraps(save_preprocess)
    def add_record(sharded_state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        record = _find_record(sharded_state_dict)
        is_model_state = RECORD_ARGUMENT in sharded_state_dict
        sharded_state, common_state = save_preprocess(sharded_state_dict, *args, **kwargs)
        # In a bare model state, the record would be an unexpected key for an unshared model.
        if record and (record.shared_layers or not is_model_state):
            common_state[RECORD_ARGUMENT] = checkpoint_record.serialize_record(record)
            checkpoint_record.add_load_guard(common_state, record.shared_layers)
        return sharded_state, common_state

    return add_record


def _wrap_save(save: Function) -> Function:
    @functools.wraps(save)
    def save_state_with_record_file(
        sharded_state_dict: dict[str, Any], checkpoint_dir: Any, *args: Any, **kwargs: Any
    ) -> Any:
        record, directory = _find_record(sharded_state_dict), Path(str(checkpoint_dir))
        async_request = save(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        if record and torch.distributed.get_rank() == 0 and directory.is_dir():  # not a URL
            checkpoint_record.write_record_file(directory, record)
        return async_request

    return save_state_with_record_file


def _wrap_merge(merge: Function) -> Function:
    """`load` merges the non-persistent objects into the common state before it reads a tensor."""

    @functools.wraps(merge)
    def merge_validated_state(common_state: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        stages = [model_state.pop(RECORD_ARGUMENT) for model_state in _find_model_states(other)]
        if stages:
            _validate_model(checkpoint_record.get_stored_arguments(common_state), stages[0])
            checkpoint_record.remove_load_guard(common_state)
            common_state.pop(RECORD_ARGUMENT, None)
        return merge(common_state, other, *args, **kwargs)

    return merge_validated_state


def _validate_model(stored_arguments: dict[str, Any], stage: ConvertedStage) -> None:
    stored = checkpoint_record.get_record(stored_arguments)
    if stored is None:
        return
    if missing := set(stored.shared_layers) - set(stage.record.shared_layers):
        raise KVPipeError(
            f"The checkpoint has no K/V weights for layers {format_layers(missing)}, which this "
            f"model does not share. Pass shared_layers={list(stored.shared_layers)} to apply()."
        )
    if is_patch_applied("load_checkpoint"):  # a launch has compared its own arguments
        return
    arguments = stage.record.arguments or {}
    if differences := describe_differences(stored_arguments, arguments, stage.allowed_changes):
        raise KVPipeError(
            f"This model differs from the checkpoint's: {', '.join(differences.values())}. Use "
            "the checkpoint's values or, to change the model on purpose, set "
            f"config.kv_pipe_allow_model_change = {list(differences)} before it is built."
        )
