"""The rules for MindSpeed-LLM's own settings."""

from functools import partial

from kvpipe_megatron.planning.capabilities import ALL, RUNTIME, SLICES, Capability
from kvpipe_megatron.planning.features.rule import (
    ABOVE_ONE,
    KV_CACHE,
    MINDSPEED_LLM,
    OTHER_STRUCTURE,
    UNVERIFIED,
    WHOLE_BATCH,
    Condition,
    GetSetting,
    Rule,
    match_value,
    match_values_except,
)

SEQ1F1B = Capability.SEQ1F1B
_OTHER_MASK = "sequence chunks need the causal mask of the fused kernel"
_IS_OFF = Condition("off", lambda is_set, get_setting: not is_set)
_make_rule = partial(Rule, host=MINDSPEED_LLM)


def _has_unverified_context_parallelism(size: int, get_setting: GetSetting) -> bool:
    verified = (None, "megatron_cp_algo", "ulysses_cp_algo")
    return size > 1 and (
        get_setting("reset_attention_mask") or get_setting("context_parallel_algo") not in verified
    )


MINDSPEED_RULES = (
    _make_rule("host", SLICES, "its Megatron 0.12 cannot store a slice in a checkpoint"),
    _make_rule(
        "host",
        Capability.INTERLEAVE,
        "its validation and its choice of recomputed layers read the virtual stages from the flags",
    ),
    _make_rule(
        "recompute_norm",
        Capability.CUT,
        "it would free the hidden states as the output of a norm that the stage lacks",
    ),
    _make_rule(
        "scale_depth",
        Capability.CUT,
        "its layer scales the output of a sublayer that the stage lacks",
    ),
    _make_rule(
        "noop_layers first_k_dense_replace",
        Capability.CUT,
        "its block replaces layer specs by layer number, which would undo the cut",
    ),
    _make_rule(
        "use_dist_ckpt",
        Capability.CUT,
        "it then saves the legacy format, which numbers layers within a stage",
        _IS_OFF,
    ),
    _make_rule("cla_share_factor", ALL, "it is another way of sharing K/V", ABOVE_ONE),
    _make_rule(
        "schedules_method recompute_in_bubble recompute_in_advance optimize_send_recv_comm "
        "moe_fb_overlap tp_2d layerwise_disaggregated_training",
        ALL,
        "it replaces the schedule or the transfers between stages",
    ),
    _make_rule(
        "swap_attention smart_swap swap_layer_input",
        ALL,
        "it offloads activations by layer, including K/V that later layers read",
    ),
    _make_rule(
        "no_enable_linear_qkv n_hash_layers use_sparse_flash_attn interleave_sliding_window",
        ALL,
        OTHER_STRUCTURE,
    ),
    _make_rule("compress_activation", RUNTIME, UNVERIFIED),
    _make_rule("use_kv_cache", ALL, KV_CACHE),
    _make_rule(
        "enable_hf2mg_convert enable_mg2hf_convert",
        ALL,
        "its converter knows neither shared layers nor a partition chosen at launch",
    ),
    _make_rule(
        "stage lora_target_modules qat_scheme use_ascend_mc2 enable_high_availability "
        "enable_elastic_training context_parallel_kv_cache_policy",
        ALL,
        UNVERIFIED,
    ),
    _make_rule(
        "context_parallel_size",
        ALL,
        UNVERIFIED,
        Condition(
            "above 1, but for ring or Ulysses attention without document masks",
            _has_unverified_context_parallelism,
        ),
    ),
    _make_rule("position_embedding_type", ALL, UNVERIFIED, match_value("alibi")),
    _make_rule(
        "ai_framework", ALL, "KV-Pipe is written for PyTorch", match_values_except("pytorch")
    ),
    _make_rule("use_flash_attn", SEQ1F1B, _OTHER_MASK, _IS_OFF),
    _make_rule("transformer_impl", SEQ1F1B, _OTHER_MASK, match_values_except("local")),
    _make_rule("attention_mask_type", SEQ1F1B, _OTHER_MASK, match_values_except("causal")),
    _make_rule("tokenizer_padding_side", SEQ1F1B, _OTHER_MASK, match_values_except("right")),
    _make_rule("reset_attention_mask", SEQ1F1B, _OTHER_MASK),
    _make_rule(
        "is_instruction_dataset", SEQ1F1B, "its labels would be shifted within each sequence chunk"
    ),
    _make_rule("loss_compute_mode", SEQ1F1B, WHOLE_BATCH, match_values_except("default")),
    _make_rule(
        "moe_device_level_aux_loss_coeff moe_comm_aux_loss_coeff use_global_aux_loss",
        SEQ1F1B,
        WHOLE_BATCH,
    ),
)
