"""The rules for optimizers, precision, offloading and other training features."""

from kvpipe_megatron.planning.capabilities import ALL, RUNTIME
from kvpipe_megatron.planning.features.rule import (
    ABOVE_ONE,
    KV_CACHE,
    UNVERIFIED,
    Condition,
    Rule,
    match_values_except,
)

_DIRECT_CALLS = "it calls parts of a layer directly, and expects a whole layer with its own K/V"
_KV_WEIGHTS = "it assumes that every layer has K/V weights"

TRAINING_RULES = (
    Rule(
        "distribute_saved_activations",
        RUNTIME,
        "it assumes that only the hidden states are saved, so gradients would be wrong",
    ),
    Rule("optimizer", RUNTIME, _KV_WEIGHTS, Condition("Muon", lambda name, _: "muon" in str(name))),
    Rule("qk_clip", RUNTIME, _KV_WEIGHTS),
    Rule(
        "moe_use_upcycling", ALL, "it needs an MLP on every stage, and K/V weights in every layer"
    ),
    Rule("test_mode", RUNTIME, "it compares the K-norm of every layer between ranks"),
    Rule("fine_grained_activation_offloading", RUNTIME, "it frees K/V that are still needed"),
    Rule(
        "cuda_graph_impl", RUNTIME, _DIRECT_CALLS, match_values_except("none")._replace(text="set")
    ),
    Rule(
        "enable_cuda_graph external_cuda_graph overlap_moe_expert_parallel_comm",
        RUNTIME,
        _DIRECT_CALLS,
    ),
    Rule("flash_decode perform_rl_step", ALL, f"{KV_CACHE}, and may assume even stages"),
    Rule(
        "use_torch_fsdp2 use_megatron_fsdp use_custom_fsdp",
        ALL,
        "FSDP has not been verified with uneven or empty stages, or with shared K/V",
    ),
    Rule("tensor_metrics", RUNTIME, "it assumes that a layer's input and output are equally wide"),
    Rule(
        "fp8 fp4 use_kitchen te_precision_config_file quant_recipe cpu_offloading "
        "cpu_offloading_num_layers tp_comm_overlap hybrid_context_parallel "
        "dynamic_context_parallel kitchen_config_file kitchen_recipe_number custom_recipe "
        "moe_megakernel_backend moe_virtual_expert_load_balance",
        RUNTIME,
        UNVERIFIED,
    ),
    Rule("gtp_weight_remat_size expert_gtp_weight_remat_size", RUNTIME, UNVERIFIED, ABOVE_ONE),
)
