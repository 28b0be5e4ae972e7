"""The rules for settings that allow a cut between sublayers, but not a slice of one."""

from kvpipe_megatron.planning.capabilities import SLICES, Capability
from kvpipe_megatron.planning.features.rule import (
    MEGATRON_LM,
    UNVERIFIED,
    Condition,
    Rule,
    match_series_before,
)

_ELEMENTWISE_OPTIMIZERS = ("adam", "sgd", "lion")

SLICE_RULES = (
    Rule(
        "megatron_core_series",
        SLICES,
        "its checkpoints or optimizer states need shards of equal size",
        match_series_before(16)._replace(text="before 0.16"),
        host=MEGATRON_LM,
    ),
    Rule(
        "hidden_dropout",
        SLICES,
        "each slice would draw its own dropout mask",
        Condition("above 0, as by default (0.1)", lambda probability, _: probability),
    ),
    Rule(
        "optimizer",
        SLICES,
        "its update depends on the whole weight matrix",
        Condition(
            "not adam, sgd or lion",
            lambda name, _: str(name).lower() not in _ELEMENTWISE_OPTIMIZERS,
        ),
    ),
    Rule(
        "apply_residual_connection_post_layernorm",
        SLICES,
        "a later slice would add its output to the norm's output, and not to the partial sum",
    ),
    Rule(
        "batch_invariant_mode",
        SLICES,
        "slices change the order of summation, so training would not match inference bitwise",
    ),
    Rule(
        "num_experts num_moe_experts",
        Capability.SLICE_MLP,
        "experts ignore `ffn_hidden_size`, and a stage cannot build a later layer's dense MLP",
    ),
    Rule(
        "use_transformer_engine_op_fuser use_grouped_gemm_for_dense_mlp",
        Capability.SLICE_MLP,
        "the norm is fused into the MLP, so its output cannot be sent",
    ),
    Rule(
        "mlp_glu_interleave_size",
        Capability.SLICE_MLP,
        "it interleaves the gate and up columns, and a slice's checkpoint shard needs them apart",
    ),
    Rule("use_te_activation_func", Capability.SLICE_MLP, UNVERIFIED),
    Rule(
        "cp_comm_type",
        Capability.SLICE_ATTENTION,
        "all-to-all context parallelism needs the heads to divide over its ranks",
        Condition("a2a or a2a+p2p", lambda kinds, _: "a2a" in str(kinds)),
    ),
)
