"""Detect misspelt arguments during planning, which runs without Megatron's parser."""

from collections.abc import Callable, Mapping
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import find_closest_match, format_suggestion
from kvpipe_megatron.formats.plan_options import FILE_OPTIONS, LAUNCH_OPTIONS, OPTION_FIELDS
from kvpipe_megatron.inputs.megatron.argument_names import MEGATRON_NAMES
from kvpipe_megatron.inputs.megatron.partition import ASSIGNMENT_NAMES
from kvpipe_megatron.inputs.megatron.sectioned_yaml import ARGUMENTS_BY_CONFIG_FIELD
from kvpipe_megatron.planning.features.neutral_fields import NEUTRAL_FIELDS
from kvpipe_megatron.planning.features.table import RULES

MAX_UNKNOWN_NAMES = 300

MODEL_NAMES = """
    num_layers encoder_num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels
    group_query_attention num_query_groups attention_output_gate window_size window_attn_skip_freq
    no_rope_freq swiglu quick_geglu gated_linear_unit untie_embeddings_and_output_weights
    mtp_num_layers num_experts moe_router_topk moe_ffn_hidden_size moe_layer_freq
    moe_shared_expert_intermediate_size multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim
    qk_pos_emb_head_dim v_head_dim hybrid_layer_pattern hybrid_override_pattern mamba_state_dim
    mamba_head_dim mamba_num_groups mamba_num_heads vocab_size padded_vocab_size
    geglu gelu_tanh sliding_window interleave_sliding_window first_k_dense_replace n_shared_experts
    noop_layers
""".split()  # noqa: SIM905
_JOB_NAMES = """
    seq_length micro_batch_size global_batch_size microbatch_group_size_per_vp_stage
    tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
    expert_model_parallel_size sequence_parallel make_vocab_size_divisible_by bf16 fp16
    recompute_granularity recompute_method recompute_num_layers recompute_activations
    use_distributed_optimizer
""".split()  # noqa: SIM905
_KV_PIPE_NAMES = {"kv_pipe", "no_kv_pipe", *OPTION_FIELDS, *FILE_OPTIONS, *LAUNCH_OPTIONS}
_PLANNER_NAMES = {*MODEL_NAMES, *_JOB_NAMES, *ASSIGNMENT_NAMES, *_KV_PIPE_NAMES}
_FEATURE_NAMES = {name for rule in RULES for name in rule.names}
_BRIDGE_NAMES = (
    "transformer",
    "transformer_layer_spec",
    "interleaved_attn_pattern",
    "should_pad_vocab",
)
_KNOWN_NAMES = {*MEGATRON_NAMES, *_PLANNER_NAMES, *_FEATURE_NAMES, *_BRIDGE_NAMES}
_KNOWN_NAMES |= {"world_size", "data_parallel_size"}
# Real names in torchrun, MindSpeed-LLM or TransformerConfig that resemble one of Megatron's.
_SIMILAR_VALID_NAMES = {
    "nproc_per_node",
    "nnodes",
    "sliding_window_size",
    "cp_window_size",
    "o_lora_rank",
}
# Other tools' names for Megatron's arguments. Ignoring one would silently give a wrong plan.
_MEGATRON_EQUIVALENTS = {
    **ARGUMENTS_BY_CONFIG_FIELD,
    **dict.fromkeys(("pp", "pp_size", "pipeline_parallel_size"), "pipeline_model_parallel_size"),
    **dict.fromkeys(("tp", "tp_size", "tensor_parallel_size"), "tensor_model_parallel_size"),
    **dict.fromkeys(("ep", "expert_parallel_size"), "expert_model_parallel_size"),
    **dict.fromkeys(("seq_len", "sequence_length"), "seq_length"),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "kv_heads"), "num_query_groups"),
    **dict.fromkeys(("microbatches", "num_microbatches"), "global_batch_size"),
    **{option.name: name for name, option in OPTION_FIELDS.items()},
    "layers": "num_layers",
    "hidden": "hidden_size",
    "vocab": "vocab_size",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "cp": "context_parallel_size",
    "num_hidden_layers": "num_layers",
    "num_heads": "num_attention_heads",
    "intermediate_size": "ffn_hidden_size",
    "head_dim": "kv_channels",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
}
_DESTS_BY_FLAG = {
    "microbatch_group_size_per_virtual_pipeline_stage": "microbatch_group_size_per_vp_stage"
}


def validate_argument_names(
    arguments: Mapping[str, Any],
    format_name: Callable[[str], str],
    notes: list[str],
    *,
    strict: bool,
) -> dict[str, Any]:
    """Return `arguments` by argparse destination. Raise for a probable typo, via `format_name`.

    Forks add arguments, so an unknown name with no similar known one is only listed in `notes`.
    Unless `strict`, only the names that the plan depends on are candidates for a typo.
    """
    unknown = [
        name for name in arguments if name not in _KNOWN_NAMES and name not in _SIMILAR_VALID_NAMES
    ]
    if len(unknown) > MAX_UNKNOWN_NAMES:
        raise KVPipeError(
            f"{len(unknown)} keys are not Megatron's arguments, past the limit of "
            f"{MAX_UNKNOWN_NAMES}. Give a training config."
        )
    for name in unknown:
        if name.lower().replace("_", "").startswith("kvpipe"):
            hint = format_suggestion(
                format_name(name), list(map(format_name, sorted(_KV_PIPE_NAMES)))
            )
            raise KVPipeError(f"{format_name(name)} is not an option of KV-Pipe.{hint}")
        match = _MEGATRON_EQUIVALENTS.get(name) or find_closest_match(name, _PLANNER_NAMES, 0.87)
        if not match and strict:
            match = find_closest_match(name, _KNOWN_NAMES, 0.92)
        if match:
            raise KVPipeError(
                f"{format_name(name)} is not an argument of Megatron. "
                f"Did you mean {format_name(match)}? If a fork adds it, omit it when planning."
            )
    # A config file also holds the fields of Megatron's config classes, and Hydra's `_target_`.
    if ignored := [name for name in unknown if name not in NEUTRAL_FIELDS and name[:1] != "_"]:
        ignored_list = ", ".join(map(format_name, ignored))
        notes.append(f"Not Megatron's arguments, and ignored: {ignored_list}.")
    return {_DESTS_BY_FLAG.get(name, name): value for name, value in arguments.items()}
