"""The `--spec` modules whose layers the flags describe. The planner has no costs for any other."""

_MINDSPEED = "mindspeed_llm.tasks.models.spec"
BRIDGE_SPECS = "megatron.bridge.models"  # stands for each layer spec of that package's own models

# These build Megatron's TransformerLayer and SelfAttention.
_CONVERTIBLE_SPECS = (
    "local",
    "megatron.core.models.gpt.gpt_layer_specs",
    *(f"{_MINDSPEED}.{name}_spec" for name in ("bailing", "qwen2_moe", "qwen3")),
)
# These have a layer or attention class of their own.
_CUSTOM_LAYER_SPECS = (
    BRIDGE_SPECS,
    *(
        f"{_MINDSPEED}.{name}_spec"
        for name in ("deepseek", "gemma2", "grok", "minicpm", "minimax", "phi35_moe", "plm")
    ),
)
_HYBRID_SPECS = (
    "megatron.core.models.mamba.mamba_layer_specs",
    "megatron.core.models.hybrid.hybrid_layer_specs",
    f"{_MINDSPEED}.mamba_spec",
)
_KINDS = {"convertible": _CONVERTIBLE_SPECS, "custom": _CUSTOM_LAYER_SPECS, "hybrid": _HYBRID_SPECS}


def classify_spec(spec: list[str] | str) -> str:
    """Return convertible, custom, hybrid or unknown for `spec`, the value of `--spec`."""
    module = spec[0] if isinstance(spec, list) else spec
    return next((kind for kind, modules in _KINDS.items() if module in modules), "unknown")
