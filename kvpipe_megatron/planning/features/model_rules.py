"""The rules for a model's structure."""

from kvpipe_megatron.planning.capabilities import ALL, RUNTIME
from kvpipe_megatron.planning.features import layer_specs
from kvpipe_megatron.planning.features.rule import (
    MEGATRON_LM,
    OTHER_STRUCTURE,
    Condition,
    GetSetting,
    Rule,
    match_series_before,
    match_values_except,
)

UNKNOWN_SPEC_REASON = "the planner cannot see the layers that this module builds"
_HYBRID = "a hybrid has layers of another structure, and its pattern sets its stages"
_STRUCTURES_WITHOUT_COSTS = {
    "linear and sparse attention": (
        "experimental_attention_variant linear_attention_type full_attention_interval "
        "enable_dsa_indexer"
    ),
    "heterogeneous layer configs": (
        "heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json"
    ),
    "experts in a latent space": "moe_latent_size",
    "an encoder-decoder given by flags (a T5 config.json works)": "decoder_num_layers",
    "hyper-connections": "enable_mhc_connections enable_mhc",
    "wide residual streams": "wide_residual wide_residual_num_streams",
    "BERT": "bert_no_binary_head",
    "MindSpeed's own K/V sharing": "share_kvstates",
    "compressed attention": "kv_compress",
    "zero-computation experts": "num_zero_experts",
    "global layers with heads of their own": "global_head_dim",
}


def _match_spec(text: str, kind: str) -> Condition:
    return Condition(
        text, lambda spec, get_setting: spec and layer_specs.classify_spec(spec) == kind
    )


def _has_fewer_groups_than_ranks(has_gate: bool, get_setting: GetSetting) -> bool:
    tp = get_setting("tensor_model_parallel_size") or 1
    is_grouped = get_setting("group_query_attention") is not False
    return has_gate and is_grouped and (get_setting("num_query_groups") or tp) < tp


MODEL_RULES = (
    *(
        Rule(names, ALL, f"the planner has no costs for {structure}", has_costs=False)
        for structure, names in _STRUCTURES_WITHOUT_COSTS.items()
    ),
    Rule(
        "spec",
        ALL,
        UNKNOWN_SPEC_REASON,
        _match_spec("an unknown module", "unknown"),
        is_search_only=True,
    ),
    Rule(
        "spec",
        RUNTIME,
        OTHER_STRUCTURE,
        _match_spec("a known module with its own layer or attention class", "custom"),
    ),
    Rule("spec", ALL, _HYBRID, _match_spec("a hybrid stack", "hybrid")),
    Rule("hybrid_layer_pattern hybrid_override_pattern is_hybrid_model", ALL, _HYBRID),
    Rule(
        "moe_shortcut_connection moe_num_hash_layers",
        ALL,
        "its routers read inputs that do not cross a stage boundary",
    ),
    Rule(
        "script_model",
        ALL,
        "the script builds a model that is not a GPTModel",
        Condition("BERT, T5, vision, multimodal or hybrid", lambda name, get_setting: name),
    ),
    Rule(
        "has_encoder encoder_pipeline_model_parallel_size pipeline_model_parallel_split_rank",
        ALL,
        "it has an encoder",
    ),
    Rule("use_legacy_models modelopt_enabled export_kd_teacher_load", ALL, OTHER_STRUCTURE),
    Rule(
        "multi_latent_attention fused_single_qkv_rope heterogeneous_block_specs "
        "use_inference_optimized_layers use_transformer_engine_full_layer_spec",
        RUNTIME,
        OTHER_STRUCTURE,
    ),
    Rule(
        "transformer_impl",
        RUNTIME,
        OTHER_STRUCTURE,
        match_values_except("local", "transformer_engine"),
    ),
    Rule("mtp_num_layers", RUNTIME, "multi-token prediction copies the last layer"),
    Rule(
        "mtp_num_layers",
        ALL,
        "this megatron-core has no pipeline layouts with multi-token prediction",
        match_series_before(14),
        host=MEGATRON_LM,
    ),
    Rule("mtp_standalone", ALL, "the planner keeps multi-token prediction on the last stage"),
    Rule(
        "attention_output_gate",
        RUNTIME,
        "with fewer K/V groups than tensor-parallel ranks, a rank would get other heads' gates",
        Condition("fewer K/V groups than TP ranks", _has_fewer_groups_than_ranks),
    ),
)
