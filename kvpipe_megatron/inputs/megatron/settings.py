"""Convert unparsed arguments to the values that the host derives, for the feature table."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvpipe_megatron.inputs.megatron.argument_names import MEGATRON_NAMES
from kvpipe_megatron.planning.capabilities import Capability, UnsupportedFeature
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, RULES, find_unsupported_features

# The flags whose argparse `dest` has another name, as far as a rule reads them.
DESTS_BY_FLAG = {
    "fp8_format": "fp8",
    "fp4_format": "fp4",
    "wide_residual": "wide_residual_num_streams",
    "overlap_p2p_communication_warmup_flush": "overlap_p2p_comm_warmup_flush",
    "logits_save_dir": "logits_save_directory",
    "logits_load_dir": "logits_load_directory",
}
_CONSTANTS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null")),
}
_DEFAULTS = {
    "group_query_attention": False,
    "hidden_dropout": 0.1,
    "num_query_groups": 1,
    "untie_embeddings_and_output_weights": False,
}
_MINDSPEED_DEFAULTS = {
    "host": MINDSPEED_LLM,
    "megatron_core_series": (0, 12),
    "use_flash_attn": False,
    "transformer_impl": "transformer_engine",
}
_MINDSPEED_FLAGS = {
    *("use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "noop_layers"),
    *("num_layer_list", "pipeline_num_transformer_layers", "context_parallel_algo"),
    *("reuse_fp32_param", "first_k_dense_replace", "rope_scaling_type", "tokenizer_name_or_path"),
    *(name for rule in RULES if rule.host == MINDSPEED_LLM for name in rule.names),
}.difference(MEGATRON_NAMES, ["host"])


def read_unsupported_features(arguments: Mapping[str, Any]) -> tuple[UnsupportedFeature, ...]:
    """Return what a launch with these `arguments` would find in the feature table."""
    return find_unsupported_features(read_settings(arguments).get)


def read_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that rules read, as the host holds them after `validate_args`."""
    explicit = {
        DESTS_BY_FLAG.get(name, name): _parse_values(value)
        for name, value in arguments.items()
        if value is not None
    }
    settings = _DEFAULTS | (_MINDSPEED_DEFAULTS if _is_mindspeed(explicit) else {}) | explicit
    settings["modelopt_enabled"] = settings.get("modelopt_enabled") or has_modelopt_state(arguments)
    _add_implied_settings(settings)
    return settings


def has_modelopt_state(arguments: Mapping[str, Any]) -> bool:
    """Megatron turns ModelOpt on after validation, if the loaded checkpoint has its state."""
    directories = filter(None, map(arguments.get, ("load", "pretrained_checkpoint")))
    with suppress(OSError, ValueError):
        return any(any(Path(str(path)).glob("*/modelopt_state")) for path in directories)
    return False


def _is_mindspeed(settings: Mapping[str, Any]) -> bool:
    return "mindspeed_llm." in str(settings.get("spec")) or any(
        name in settings for name in _MINDSPEED_FLAGS
    )


def _add_implied_settings(settings: dict[str, Any]) -> None:
    if settings.get("host") == MINDSPEED_LLM:
        settings["use_dist_ckpt"] = settings.get("ckpt_format") != "torch"
        return  # its Megatron has none of the other derivations
    if settings.pop("enable_cuda_graph", None):
        settings["cuda_graph_impl"] = "local"
    if settings.pop("external_cuda_graph", None):
        settings["cuda_graph_impl"] = "transformer_engine"
    if settings.get("hybrid_override_pattern"):
        settings["hybrid_layer_pattern"] = settings["hybrid_override_pattern"]
    if settings.get("use_megatron_fsdp"):
        settings["use_custom_fsdp"] = True
    if settings.get("cpu_offloading_num_layers"):
        settings["cpu_offloading"] = True
    if settings.get("use_rotary_position_embeddings"):
        settings["position_embedding_type"] = "rope"
    if settings.get("dynamic_context_parallel"):
        settings.setdefault("sequence_packing_scheduler", "default_dynamic_cp")
    if settings.get("use_varlen_dataset") and not settings.get("varlen_sbhd_validation"):
        settings.setdefault("sequence_packing_scheduler", "dp_balanced")
    if settings.get("sequence_packing_scheduler"):
        settings["variable_seq_lengths"] = True
    tp = settings.get("tensor_model_parallel_size", 1)
    for prefix, size in (("", tp), ("expert_", settings.get("expert_tensor_parallel_size", tp))):
        shard_count = settings.get(f"{prefix}tensor_parallel_num_weight_shards")
        if isinstance(shard_count, int) and isinstance(size, int) and 0 < size < shard_count:
            settings[f"{prefix}gtp_weight_remat_size"] = shard_count // size


def find_trained_weights(arguments: Mapping[str, Any]) -> str | None:
    """Return the name of the argument from which a launch would load weights, if there is one."""
    load = arguments.get("load")
    with suppress(OSError, ValueError):
        if load and Path(str(load), "latest_checkpointed_iteration.txt").exists():
            return "load"
    if arguments.get("pretrained_checkpoint"):
        return "pretrained_checkpoint"
    return "load" if load and arguments.get("finetune") else None


def describe_trained_weights(name: str, directory: object) -> UnsupportedFeature:
    """Return the feature that blocks sharing when the argument `name` loads `directory`."""
    reason = "the checkpoint's trained K/V weights would be lost"
    return UnsupportedFeature(name, repr(str(directory)), reason, Capability.SHARE)


def _parse_values(value: object) -> object:
    return [*map(_parse_value, value)] if isinstance(value, list) else _parse_value(value)


def _parse_value(value: object) -> object:
    if not isinstance(value, str):
        return value
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    return value if value == "none" else _CONSTANTS.get(value.lower(), value)
