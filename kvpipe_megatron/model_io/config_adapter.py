"""Convert between a transformers config and Megatron's arguments, or raise if one has no match."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from kvpipe_megatron.formats.argument_reader import ArgumentReader, format_flag
from kvpipe_megatron.hf_config import get_family, get_head_dim, get_sliding_windows
from kvpipe_megatron.inputs.megatron.model import read_model_shape
from kvpipe_megatron.model_io.rope_adapter import (
    get_rope_arguments,
    get_rope_parameters,
    make_import_error,
)
from kvpipe_megatron.planning.model import Attention

# Megatron's argument for each size in a transformers config.
_SIZE_ARGUMENTS = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
}
_REQUIRED_ARGUMENTS = {"normalization": "RMSNorm", "swiglu": True}


def convert_config_to_arguments(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the arguments that define the model of `config`, except vocabulary and sharing."""
    family = get_family(config)
    if getattr(config, "quantization_config", None):
        raise make_import_error("quantization_config", "set", "Megatron trains unquantized weights")
    if config.hidden_act not in ("silu", "swish"):
        raise make_import_error("hidden_act", config.hidden_act, "only silu matches Megatron")
    if getattr(config, "is_causal", True) is False:
        raise make_import_error("is_causal", False, "Megatron's GPT model is causal")
    return {
        **{name: getattr(config, hf_name) for hf_name, name in _SIZE_ARGUMENTS.items()},
        "group_query_attention": config.num_key_value_heads != config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": get_head_dim(config),
        **_REQUIRED_ARGUMENTS,
        "norm_epsilon": config.rms_norm_eps,
        "qk_layernorm": family == "qwen3",
        "add_bias_linear": _has_all_biases(config, family),
        "add_qkv_bias": family == "qwen2",
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        **get_rope_arguments(config),
        **_get_window_arguments(get_sliding_windows(config)),
    }


def convert_arguments_to_config(arguments: Mapping[str, Any]) -> PreTrainedConfig:
    """Return the unshared config, without `vocab_size`, for `arguments` that are exportable."""
    reader = ArgumentReader(arguments, lambda name: f"The checkpoint's {format_flag(name)}")
    for name, expected in _REQUIRED_ARGUMENTS.items():
        if arguments.get(name) != expected:
            reader.raise_error(name, f"Llama, Mistral, Qwen2 and Qwen3 need {name}={expected!r}")
    layers = read_model_shape(reader, "checkpoint", vocab_size=1).layers
    attentions = [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]
    family, settings = _select_family(reader, [attention.window for attention in attentions])
    return AutoConfig.for_model(
        family,
        **{hf_name: reader.get_int(name) for hf_name, name in _SIZE_ARGUMENTS.items()},
        num_key_value_heads=attentions[0].kv_heads,
        head_dim=attentions[0].head_size,
        rms_norm_eps=arguments.get("layernorm_epsilon", arguments.get("norm_epsilon")),
        tie_word_embeddings=not reader.get_bool("untie_embeddings_and_output_weights"),
        rope_parameters=get_rope_parameters(arguments),
        bos_token_id=None,
        eos_token_id=None,
        **settings,
    )


def _select_family(reader: ArgumentReader, windows: list[int | None]) -> tuple[str, dict[str, Any]]:
    """Return the family that has the model's biases, QK norms and `windows`, and its settings."""
    window = max(windows, key=bool)
    has_qk_norm, has_qkv_bias = reader.get_bool("qk_layernorm"), reader.get_bool("add_qkv_bias")
    # LlamaConfig requires this even if `head_dim` is set.
    is_divisible = reader.get_int("hidden_size") % reader.get_int("num_attention_heads") == 0
    if reader.get_bool("add_bias_linear"):
        if has_qk_norm or window or not is_divisible:
            reader.raise_error(
                "add_bias_linear",
                "only Llama has all biases, and it requires no QK norm, no sliding window and a "
                "hidden_size divisible by num_attention_heads; this model cannot be exported",
            )
        return "llama", {"attention_bias": True, "mlp_bias": True}
    if has_qk_norm and has_qkv_bias:
        reader.raise_error(
            "add_qkv_bias", "no family has it with --qk-layernorm; this model cannot be exported"
        )
    if has_qk_norm or has_qkv_bias:
        layer_types = ["sliding_attention" if size else "full_attention" for size in windows]
        settings = {"use_sliding_window": bool(window), "sliding_window": window}
        return "qwen3" if has_qk_norm else "qwen2", {**settings, "layer_types": layer_types}
    if len(set(windows)) > 1:
        reader.raise_error(
            "window_attn_skip_freq",
            "only Qwen2 and Qwen3 mix windowed and full layers, and they need --add-qkv-bias or "
            "--qk-layernorm; this model cannot be exported",
        )
    return ("llama", {}) if is_divisible and not window else ("mistral", {"sliding_window": window})


def _has_all_biases(config: PreTrainedConfig, family: str) -> bool:
    attention = family in ("llama", "qwen3") and config.attention_bias
    mlp = family == "llama" and config.mlp_bias
    if attention != mlp:
        rule = "Megatron gives the attention's output and the MLP biases only together"
        raise make_import_error("attention_bias" if attention else "mlp_bias", True, rule)
    return mlp


def _get_window_arguments(windows: list[int | None]) -> dict[str, Any]:
    """Megatron's `window_size` excludes the query's own position, and transformers' includes it."""
    window = max(windows, key=bool)
    arguments = {} if window is None else {"window_size": [window - 1, 0]}
    if window is not None and not all(windows):
        arguments["window_attn_skip_freq"] = [int(bool(size)) for size in windows]
    return arguments
