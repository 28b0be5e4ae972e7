"""The rules for settings that keep `interleave auto` from changing the number of virtual stages."""

from kvpipe_megatron.planning.capabilities import Capability
from kvpipe_megatron.planning.features.rule import (
    Condition,
    GetSetting,
    Rule,
    match_value,
    match_values_except,
)

INTERLEAVE = Capability.INTERLEAVE
_MICROBATCH_COUNT = "the interleaved schedule rejects some micro-batch counts, and this varies it"
_UNVERIFIED = "it has not been verified with another number of virtual stages"


def _match_different_size(name: str) -> Condition:
    return Condition(f"not `{name}`", lambda size, get_setting: size != get_setting(name))


def _has_two_ranks(is_set: bool, get_setting: GetSetting) -> bool:
    return is_set and get_setting("pipeline_model_parallel_size") == 2


INTERLEAVE_RULES = (
    Rule(
        "rampup_batch_size step_batch_size_schedule decrease_batch_size_if_needed "
        "sequence_packing_scheduler hybrid_context_parallel dynamic_context_parallel",
        INTERLEAVE,
        _MICROBATCH_COUNT,
    ),
    Rule(
        "eval_global_batch_size",
        INTERLEAVE,
        _MICROBATCH_COUNT,
        _match_different_size("global_batch_size"),
    ),
    Rule(
        "eval_micro_batch_size",
        INTERLEAVE,
        _MICROBATCH_COUNT,
        _match_different_size("micro_batch_size"),
    ),
    Rule(
        "overlap_param_gather_with_optimizer_step overlap_moe_expert_parallel_comm "
        "overlap_p2p_comm_warmup_flush",
        INTERLEAVE,
        "it needs the interleaved schedule",
    ),
    Rule(
        "no_overlap_p2p_communication",
        INTERLEAVE,
        "Megatron interleaves two ranks only with overlapped transfers",
        Condition("at PP 2", _has_two_ranks),
    ),
    Rule(
        "use_mp_args_from_checkpoint_args",
        INTERLEAVE,
        "a resume would restore the planned number of virtual stages without its layout",
    ),
    Rule(
        "dataloader_type",
        INTERLEAVE,
        "each virtual stage needs a data iterator of its own",
        match_value("external"),
    ),
    Rule("cuda_graph_impl", INTERLEAVE, _UNVERIFIED, match_values_except("none")),
    Rule(
        "enable_cuda_graph external_cuda_graph fine_grained_activation_offloading moe_paged_stash "
        "moe_enable_routing_replay use_ring_exchange_p2p full_validation multiple_validation_sets "
        "num_microbatches_with_partial_activation_checkpoints logits_save_dir logits_load_dir "
        "logits_save_directory logits_load_directory",
        INTERLEAVE,
        _UNVERIFIED,
    ),
)
