"""The arguments that decide a model's function, in one form for all hosts and versions.

Parallel sizes, precision, kernels, dropout and training settings are not among them.
"""

from collections.abc import Collection, Mapping
from typing import Any

from kvpipe_megatron.formats.argument_reader import format_flag, normalize_argument_name
from kvpipe_megatron.inputs.megatron.argument_classes import load_argument_classes

Settings = dict[str, Any]

# Each table maps an argument to the value that its absence, or None, means.
_SIZES = dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size"))
_LAYER_DEFAULTS: Settings = {
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "add_bias_linear": True,
    "position_embedding_type": "learned_absolute",
    "softmax_type": "vanilla",
    "glu_linear_offset": 0.0,
    **dict.fromkeys(
        (
            *("swiglu", "squared_relu", "quick_geglu", "openai_gelu", "add_qkv_bias"),
            *("untie_embeddings_and_output_weights", "apply_layernorm_1p", "qk_layernorm"),
            *("apply_residual_connection_post_layernorm", "qk_l2_norm", "attention_output_gate"),
            *("multi_latent_attention", "use_mup", "enable_mhc_connections"),
        ),
        False,
    ),
    **dict.fromkeys(
        (
            *("activation", "activation_func_clamp_value", "activation_func_tanh_clamp_scale"),
            *("activation_func_tanh_clamp_scale_linear", "attn_logit_softcapping"),
            *("softmax_scale", "window_size", "num_experts", "experimental_attention_variant"),
            *("wide_residual_num_streams", "heterogeneous_layers_config_encoded_json"),
        )
    ),
}
_MINDSPEED_DEFAULTS: Settings = {
    "embedding_multiplier_scale": 1.0,
    "cla_share_factor": 1,
    "next_tockens": 0,
    "full_attention_interval": 0,
    "partial_rotary_factor": 0.0,
    **dict.fromkeys(
        (
            *("post_norm", "geglu", "gelu_tanh", "add_rmsnorm_offset", "input_embeds_norm"),
            *("no_post_layer_norm", "add_dense_bias", "add_output_layer_bias", "share_kvstates"),
            *("embed_layernorm", "enable_dsa_indexer", "kv_compress", "use_moba_attn"),
            *("use_glm_rope", "square_alibi_mask", "enable_mhc"),
        ),
        False,
    ),
    **dict.fromkeys(
        (
            *("output_multiplier_scale", "scale_emb", "scale_depth", "dim_model_base"),
            "final_logit_softcapping",
            *("output_logit_softcapping", "query_pre_attn_scalar", "sliding_window"),
            *("interleave_sliding_window", "swiglu_limit", "rope_scaling_type", "noop_layers"),
        )
    ),
}
_ROPE_DEFAULTS: Settings = {
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "use_rope_scaling": False,
    **dict.fromkeys(("rotary_seq_len_interpolation_factor", "no_rope_freq", "mrope_section")),
}
_YARN_DEFAULTS: Settings = {"rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}
_LLAMA3_ROPE = {
    "rope_scaling_type": "llama3",
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
# These apply only if the setting that is their key is enabled.
_DEPENDENT_DEFAULTS: dict[str, Settings] = {
    "window_size": {"window_attn_skip_freq": None},
    "use_rope_scaling": {"rope_scaling_factor": 8.0},
    "rope_scaling_type": {
        "rope_scaling_factor": 8.0,
        "beta_fast": 32,
        "beta_slow": 1,
        "dynamic_factor": 1.0,
        "rope_scaling_mscale": 1.0,
        "rope_scaling_mscale_all_dim": 0.0,
        **dict.fromkeys(("low_freq_factor", "high_freq_factor", "long_factor", "short_factor")),
        **dict.fromkeys(("long_mscale", "short_mscale", "original_max_position_embeddings")),
        "rope_scaling_original_max_position_embeddings": None,
    },
    "use_mup": {
        **dict.fromkeys(("mup_width_mult", "mup_embedding_mult", "mup_output_mult"), 1.0),
        "mup_attn_scale_power": 1.0,
        "mup_base_head_dim": None,
    },
    "multi_latent_attention": {
        "q_lora_rank": None,
        "kv_lora_rank": 32,
        "qk_head_dim": 128,
        "v_head_dim": 128,
        "qk_pos_emb_head_dim": 64,
        "rope_type": "yarn",
        "rotary_base": 10000,
        "attention_latent_norm_epsilon": None,
        **_YARN_DEFAULTS,
    },
    "experimental_attention_variant": {
        **dict.fromkeys(("linear_attention_freq", "dsa_indexer_topk", "csa_compress_ratios")),
        "csa_window_size": 128,
        "csa_compress_rotary_base": 40000.0,
    },
    "num_experts": {
        "moe_layer_freq": 1,
        "moe_router_topk": 2,
        "moe_router_score_function": "softmax",
        **dict.fromkeys(("moe_router_pre_softmax", "moe_router_enable_expert_bias"), False),
        **dict.fromkeys(("moe_apply_probs_on_input", "moe_shared_expert_gate"), False),
        **dict.fromkeys(("moe_shortcut_connection", "norm_topk_prob", "shared_expert_gate"), False),
        **dict.fromkeys(("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")),
        **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk", "moe_latent_size")),
        **dict.fromkeys(("moe_router_topk_scaling_factor", "first_k_dense_replace")),
    },
}
_POSITION_DEFAULTS: dict[str, Settings] = {
    "learned_absolute": {"max_position_embeddings": None},
    "rope": _ROPE_DEFAULTS,
    "mrope": _ROPE_DEFAULTS,
    "yarn": {
        **_ROPE_DEFAULTS,
        **_YARN_DEFAULTS,
        "yarn_original_max_position_embeddings": 4096,
        "yarn_beta_fast": 32.0,
        "yarn_beta_slow": 1.0,
        "yarn_correction_range_round_to_int": True,
    },
}
# Newer Megatron versions store these arguments under the name of the TransformerConfig field.
ARGUMENT_ALIASES = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "num_moe_experts": "num_experts",
}
# Arguments that an export reads or rejects, and that a load does not compare.
UNCOMPARED_NAMES = {
    # They lay out the same model, or describe it in another way.
    *("schedules_method", "tp_2d", "use_nd_matmul", "unaligned_linear", "layerzero"),
    *("enable_zero3", "dist_train", "layerwise_disaggregated_training", "ai_framework"),
    *("encoder_pipeline_model_parallel_size", "pipeline_model_parallel_split_rank"),
    *("yaml_cfg", "additional_config", "encoder_num_layers", "is_hybrid_model"),
    *("activation_func", "gated_linear_unit", "heterogeneous_block_specs"),
    *("heterogeneous_layers_config_path", "hybrid_override_pattern", "wide_residual"),
    # A fine-tuning run adds or drops these around the same base model.
    *("mtp_num_layers", "stage", "lora_target_modules", "lora_load", "qlora"),
    *("lu_lora_final_layer_index", "qat_scheme", "qad_enable", "modelopt_enabled"),
    *("export_quant_cfg", "export_kv_cache_quant", "export_real_quant_cfg"),
    *("export_model_type", "export_offline_model"),
    # The vocabulary is compared without its padding, once the tokenizer is built.
    *("vocab_size", "padded_vocab_size", "make_vocab_size_divisible_by"),
}
_TABULATED_NAMES = {
    name
    for table in (
        *(_SIZES, _LAYER_DEFAULTS, _MINDSPEED_DEFAULTS, ARGUMENT_ALIASES),
        *_DEPENDENT_DEFAULTS.values(),
        *_POSITION_DEFAULTS.values(),
    )
    for name in table
}


def get_model_settings(arguments: Mapping[str, Any]) -> Settings:
    """Return the JSON values of the `arguments` that apply to the model, with their defaults."""
    explicit = {name: value for name, value in arguments.items() if value is not None}
    explicit |= {
        ARGUMENT_ALIASES[name]: explicit[name] for name in ARGUMENT_ALIASES.keys() & explicit.keys()
    }
    if _is_mindspeed(arguments):
        explicit["use_rope_scaling"] = False  # it accepts the flag and ignores it
    if all(explicit.get(name) == value for name, value in _LLAMA3_ROPE.items()):
        explicit |= {"use_rope_scaling": True, "rope_scaling_type": None}  # Megatron's equivalent

    def select_settings(defaults: Settings) -> Settings:
        return {
            name: _convert_value_to_json(explicit.get(name, default))
            for name, default in defaults.items()
        }

    settings = select_settings(_SIZES | _LAYER_DEFAULTS | _MINDSPEED_DEFAULTS)
    settings |= select_settings(_POSITION_DEFAULTS.get(settings["position_embedding_type"], {}))
    for feature, defaults in _DEPENDENT_DEFAULTS.items():
        if settings.get(feature):
            settings |= select_settings(defaults)
    head_count = settings["num_attention_heads"]
    is_grouped = explicit.get("group_query_attention")
    settings["num_query_groups"] = explicit.get("num_query_groups") if is_grouped else head_count
    settings["kv_channels"] = explicit.get("kv_channels")
    settings["add_qkv_bias"] = settings["add_qkv_bias"] or settings["add_bias_linear"]
    for name in ("noop_layers", "swiglu_limit", "no_rope_freq"):  # 0 and empty mean disabled
        if name in settings:
            settings[name] = settings[name] or None
    return settings | _get_other_features(explicit)


def _get_other_features(explicit: Mapping[str, Any]) -> Settings:
    """Return the rest of the arguments that stop an export, as None where they are disabled."""
    features = {
        name: _convert_value_to_json(explicit[name])
        if argument.is_enabled_by(explicit.get(name))
        else None
        for name, argument in load_argument_classes().unsupported.items()
        if name not in _TABULATED_NAMES and name not in UNCOMPARED_NAMES
    }
    if pattern := explicit.get("hybrid_layer_pattern") or explicit.get("hybrid_override_pattern"):
        features["hybrid_layer_pattern"] = str(pattern).replace("|", "")
    # MindSpeed's kernel window, which its own `sliding_window` overwrites.
    window = None if explicit.get("sliding_window") else explicit.get("pre_tockens")
    features["pre_tockens"] = window if window and window < explicit.get("seq_length", 0) else None
    return features


def describe_differences(
    stored_arguments: Mapping[str, Any], arguments: Mapping[str, Any], allowed: Collection[str]
) -> dict[str, str]:
    """Describe each setting, unless `allowed`, where `arguments` and `stored_arguments` differ."""
    stored, current = get_model_settings(stored_arguments), get_model_settings(arguments)
    allowed_names = {
        ARGUMENT_ALIASES.get(name, name) for name in map(normalize_argument_name, allowed)
    }
    # A setting that only one side has depends on another setting, which then differs itself.
    differences = {
        name: f"{name}={current[name]!r} (checkpoint: {value!r})"
        for name, value in stored.items()
        if name not in allowed_names and current.get(name, value) != value
    }
    if "use_rope_scaling" in differences and _is_mindspeed(arguments):
        flags = " ".join(f"{format_flag(name)} {value}" for name, value in _LLAMA3_ROPE.items())
        differences["use_rope_scaling"] += f", which MindSpeed-LLM enables with {flags}"
    return differences


def _is_mindspeed(arguments: Mapping[str, Any]) -> bool:
    return "use_fused_rotary_pos_emb" in arguments


def _convert_value_to_json(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    return list(value) if isinstance(value, tuple) else value
