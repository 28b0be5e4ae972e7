"""The rules for settings that rule out only Seq1F1B."""

from collections.abc import Callable
from typing import Any

from kvpipe_megatron.planning.capabilities import Capability
from kvpipe_megatron.planning.features.rule import (
    ABOVE_ONE,
    MEGATRON_LM,
    WHOLE_BATCH,
    Condition,
    GetSetting,
    Rule,
    match_values_except,
)

SEQ1F1B = Capability.SEQ1F1B
_LOSS_BALANCERS = ("none", "aux_loss", "seq_aux_loss", "global_aux_loss")


def _is_unfused_local_kernel(value: object, get_setting: GetSetting) -> bool:
    return get_setting("transformer_impl") == "local" and value not in ("vanilla", "auto", "fused")


def _match_moe_setting(text: str, predicate: Callable[[Any], object]) -> Condition:
    """Return the condition that a MoE setting, or an item of its list, satisfies `predicate`."""

    def has_matching_item(value: Any, get_setting: GetSetting) -> object:
        expert_count = get_setting("num_experts") or get_setting("num_moe_experts")
        return expert_count and any(map(predicate, value if isinstance(value, list) else [value]))

    return Condition(text, has_matching_item)


SEQ1F1B_RULES = (
    Rule("virtual_pipeline_model_parallel_size", SEQ1F1B, "Seq1F1B is not interleaved", ABOVE_ONE),
    Rule("context_parallel_size", SEQ1F1B, "both would cut the sequence", ABOVE_ONE),
    Rule(
        "variable_seq_lengths sft use_varlen_dataset sequence_packing_scheduler "
        "dataloader_inter_document_masking",
        SEQ1F1B,
        "sequence chunks need every sequence to have one length, and no packing",
    ),
    Rule(
        "position_embedding_type",
        SEQ1F1B,
        "its positions cannot be offset to a sequence chunk",
        match_values_except("learned_absolute", "rope", "yarn", "none"),
    ),
    Rule(
        "attn_logit_softcapping softmax_type kv_pipe_attention",
        SEQ1F1B,
        "Megatron's unfused attention cannot align its causal mask to the last key",
        Condition(
            "where it selects the unfused kernel of `--transformer-impl local`",
            _is_unfused_local_kernel,
        ),
        host=MEGATRON_LM,
    ),
    Rule(
        "moe_aux_loss_coeff moe_z_loss_coeff moe_expert_capacity_factor "
        "moe_expert_rank_capacity_factor moe_enable_routing_replay",
        SEQ1F1B,
        WHOLE_BATCH,
        _match_moe_setting("with experts", bool),
    ),
    Rule(
        "moe_router_load_balancing_type",
        SEQ1F1B,
        WHOLE_BATCH,
        _match_moe_setting(
            "not none or an auxiliary loss", lambda kind: kind not in _LOSS_BALANCERS
        ),
    ),
    Rule(
        "logits_save_dir logits_load_dir logits_save_directory logits_load_directory",
        SEQ1F1B,
        "distillation would take each sequence chunk's logits for a whole micro-batch's",
    ),
    Rule(
        "defer_embedding_wgrad_compute delay_wgrad_compute moe_paged_stash "
        "num_microbatches_with_partial_activation_checkpoints",
        SEQ1F1B,
        "it needs steps that only Megatron's own schedules take",
    ),
)
