"""Converts each GPTModel that is built from a config with a KVPipeConfig."""

import functools
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.host import Host, validate_settings
from kvpipe_megatron.hosts.mcore import compat, config_attachment, dist_checkpointing, p2p
from kvpipe_megatron.hosts.mcore.schedules import patch_schedules, unwrap_model
from kvpipe_megatron.hosts.patch_registry import apply_patch, define_missing_target
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.hosts.rank_validation import validate_across_ranks
from kvpipe_megatron.hosts.workarounds import bucket_padding, torch_fallbacks
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.planning.partition import Stage
from kvpipe_megatron.runtime.config import KVPipeConfig
from kvpipe_megatron.runtime.fused_attention import find_unfusable_setting
from kvpipe_megatron.runtime.layer import ConvertedLayer
from kvpipe_megatron.runtime.specs import build_layer_specs, get_stage_layers
from kvpipe_megatron.runtime.transfers import build_rank_layouts


def attach_kv_pipe_config(config: Any, kv_pipe_config: KVPipeConfig, host: Host) -> None:
    """Make each GPTModel that `host` builds from `config` follow `kv_pipe_config`."""
    config = config_attachment.find_transformer_config(config)
    kv_pipe_config = host.adapt_kv_pipe_config(kv_pipe_config, config)
    if config_attachment.is_finalized(config):  # otherwise only the build can validate it
        _validate_config(config, kv_pipe_config, host)
    has_effect = kv_pipe_config.changes_training or kv_pipe_config.uses_fused_attention(config)
    config_attachment.set_kv_pipe_config(config, kv_pipe_config if has_effect else None, host)


def patch_megatron_core(host: Host) -> None:
    """Apply every patch that a converted model needs on megatron-core."""
    compat.validate_megatron_core()
    apply_patch("gpt_model", functools.partial(_wrap_gpt_init, host))
    define_missing_target("gpt_model_stage", None)
    bucket_padding.patch_bucket_padding()
    torch_fallbacks.patch_torch_fallbacks()
    p2p.patch_communicator()
    patch_schedules(host)
    config_attachment.install_guards()


def validate_converted_models(model_chunks: Iterable[Any]) -> None:
    """A script can build another model, build it from a config with no plan, or extend it."""
    for model in map(unwrap_model, model_chunks):
        if not dist_checkpointing.get_converted_stage(model):
            raise KVPipeError(
                f"The script built a {type(model).__name__} that does not follow the plan. "
                "KV-Pipe converts a GPTModel whose config comes from "
                "core_transformer_config_from_args: use that config, or train without KV-Pipe."
            )
        for layer in model.decoder.layers:
            if isinstance(layer, ConvertedLayer):
                layer.validate_parameters()


def _validate_config(config: Any, kv_pipe_config: KVPipeConfig, host: Host) -> None:
    validate_settings(host, config, kv_pipe_config.required_capabilities)
    kv_pipe_config.validate_model_config(config)


def _wrap_gpt_init(host: Host, original: Function) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def init_model(model: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(model, *args, **kwargs)
        config = call.arguments["config"]
        if kv_pipe_config := config_attachment.get_kv_pipe_config(config):
            with config_attachment.track_model_build():
                _init_converted_model(original, call, kv_pipe_config, host)
        else:
            vars(config).pop("kv_pipe_p2p_shapes", None)  # copied from a converted model's config
            original(model, *args, **kwargs)

    return init_model


def _init_converted_model(
    init: Function, call: inspect.BoundArguments, kv_pipe_config: KVPipeConfig, host: Host
) -> None:
    model, config = call.args[0], call.arguments["config"]
    model_spec = call.arguments["transformer_layer_spec"]
    if not config_attachment.is_finalized(config):
        raise KVPipeError(
            f"GPTModel was given a {type(config).__name__} whose derived fields are unset. "
            "Call its finalize() before the model is built."
        )
    if kv_pipe_config.chunk_lengths:
        # Otherwise Transformer Engine overwrites the main gradients in the backward pass of the
        # first chunk, which Seq1F1B runs after those of the later chunks.
        config.disable_parameter_transpose_cache = True
    pp_group, vp_stage = compat.get_pipeline_group_and_vp_stage(call.arguments)
    partition = kv_pipe_config.resolve_partition(compat.get_layer_assignment(config))
    stage = partition.stages[(vp_stage or 0) * partition.pp + pp_group.rank()]
    block = compat.get_block_submodules(config, model_spec, pp_group.rank(), vp_stage)

    def build_specs() -> tuple[list[Any], str]:
        _validate_config(config, kv_pipe_config, host)  # it may have changed since the attachment
        partition.validate_layer_count(config.num_layers)
        kv_pipe_config.validate_slices(partition, config)
        original_specs = _get_original_specs(block.layer_specs, model_spec, stage)
        specs = build_layer_specs(original_specs, stage, kv_pipe_config, config)
        if kv_pipe_config.chunk_lengths:
            _validate_kernels(config, specs, host)
        return specs, kv_pipe_config.describe_plan(partition)

    # First virtual stage only: after it, rank 0 may block in the tied embedding's all-reduce.
    specs = build_specs()[0] if vp_stage else validate_across_ranks(build_specs, pp_group)
    call.arguments["transformer_layer_spec"] = replace(block, layer_specs=specs)
    init(*call.args, **call.kwargs)
    built_layers = [layer.layer_number for layer in model.decoder.layers]
    _validate_layers(built_layers, get_stage_layers(stage))
    # The model, and not its config, holds `position_embedding_type`.
    validate_settings(host, model, kv_pipe_config.required_capabilities)
    layouts = build_rank_layouts(partition, kv_pipe_config.kv_routes, pp_group.rank(), config)
    p2p.set_boundary_layouts(config, layouts)
    dist_checkpointing.attach_record(model, call.arguments, kv_pipe_config.shared_layers, partition)


def _get_original_specs(assigned: Sequence[Any], model_spec: Any, stage: Stage) -> list[Any]:
    """Return the `assigned` specs, and one more if `stage` ends inside a layer."""
    first_layer = stage.mlp_layers.start
    _validate_layers(range(first_layer, first_layer + len(assigned)), stage.mlp_layers)
    if len(get_stage_layers(stage)) == len(assigned):
        return list(assigned)
    if not assigned and hasattr(model_spec, "layer_specs"):
        raise KVPipeError(
            f"A stage holds only a part of layer {first_layer}, but this model has a spec "
            "for each layer, and Megatron gives that stage none. Use repartition layers."
        )
    # Layers differ only in their MLP, and only in a model with experts, whose MLPs are not sliced.
    return [*assigned, assigned[-1] if assigned else model_spec]


def _validate_kernels(config: Any, specs: Sequence[Any], host: Host) -> None:
    for spec in specs:
        submodules = getattr(spec.submodules.self_attention, "submodules", None)
        if submodules and not host.supports_bottom_right_mask(submodules.core_attention):
            setting = find_unfusable_setting(config)
            raise KVPipeError(
                f"Core attention is {submodules.core_attention!r}, but Seq1F1B needs a causal mask "
                "that is aligned to the last key: PyTorch's fused attention, or Transformer "
                "Engine's on megatron-core 0.15 or later. "
                f"{f'Change {setting}' if setting else 'Use one'}, or use the 1f1b schedule."
            )


def _validate_layers(built: Iterable[int], expected: range) -> None:
    if list(built) != list(expected):
        raise KVPipeError(
            f"A stage is built with layers {format_layers(built)}, but Megatron's assignment gives "
            f"it {format_layers(expected)}. Assign layers through Megatron's own settings."
        )
