"""Changes a layer's spec so that it builds a slice of its attention or MLP."""

from typing import Any

from megatron.core.transformer import mlp as megatron_mlp
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.partition import BlockName
from kvpipe_megatron.runtime.boundary import count_qk_norm_parameters
from kvpipe_megatron.runtime.module_specs import build_submodule, get_submodules, replace_submodules
from kvpipe_megatron.runtime.slices.modules import (
    NORM_NAMES,
    BlockSlice,
    ReceivedNormOutput,
    ReceivedQKNorm,
    SlicedLinear,
)

# A block's slot in the layer, and its input and output linears.
_BLOCK_MODULES = {
    "attention": ("self_attention", "linear_qkv", "linear_proj"),
    "mlp": ("mlp", "linear_fc1", "linear_fc2"),
}
# The classes of torch, Apex, Transformer Engine and MindSpeed that ReceivedQKNorm is equivalent to.
_QK_NORM_CLASSES = ("RMSNorm", "LayerNorm", "FusedLayerNorm")


def slice_block_spec(spec: Any, block: BlockName, block_slice: BlockSlice, config: Any) -> Any:
    """Return the layer `spec` with `block_slice` of `block`, for the model's `config`."""
    slot, input_name, output_name = _BLOCK_MODULES[block]
    norm_name, block_spec = NORM_NAMES[block], getattr(spec.submodules, slot)
    if block == "mlp":
        _validate_dense_mlp(block_spec)
    if spec.params.get("hidden_dropout"):
        raise _create_spec_error("the spec sets hidden_dropout")
    input_linear = getattr(get_submodules(block_spec), input_name)
    layer_changes: dict[str, Any] = {}
    if has_fused_norm(spec, block):
        # Megatron cannot make the fused module return its norm output.
        layer_changes[norm_name], input_linear = _get_unfused_modules(input_linear)
        key_map = {f"{norm_name}.": f"{slot}.{input_name}.layer_norm_"}
        key_map |= spec.submodules.sharded_state_dict_keys_map
        layer_changes["sharded_state_dict_keys_map"] = key_map
    output_linear = getattr(get_submodules(block_spec), output_name)
    block_changes: dict[str, Any] = {
        name: ModuleSpec(
            SlicedLinear, {"original": linear, "block_slice": block_slice, "axis": axis}
        )
        for name, linear, axis in [(input_name, input_linear, 0), (output_name, output_linear, 1)]
    }
    if block_slice.start > 0:
        layer_changes[norm_name] = ReceivedNormOutput
        if block == "attention" and count_qk_norm_parameters(config):
            block_changes.update(q_layernorm=ReceivedQKNorm, k_layernorm=ReceivedQKNorm)
    layer_changes[slot] = replace_submodules(block_spec, **block_changes)
    return replace_submodules(spec, **layer_changes)


def has_fused_norm(spec: Any, block: BlockName) -> bool:
    """Return whether the layer `spec` leaves the norm of `block` to that block's first linear."""
    return getattr(spec.submodules, NORM_NAMES[block]) is IdentityOp


def validate_qk_norms(attention_spec: Any, config: Any) -> None:
    """Raise unless `attention_spec` has the QK-norms from which `config` sizes the boundaries."""
    expected = [(config.kv_channels,)] * count_qk_norm_parameters(config)
    for name in ("q_layernorm", "k_layernorm"):
        builder = getattr(attention_spec.submodules, name)
        if builder is None:  # Megatron then has no norm, or one that follows `config`
            continue
        arguments = {"hidden_size": config.kv_channels, "eps": config.layernorm_epsilon}
        norm = build_submodule(builder, config=config, **arguments)
        shapes = [tuple(parameter.shape) for parameter in norm.parameters()]
        if getattr(norm, "add_rmsnorm_offset", False):  # MindSpeed-LLM's RMSNorm
            raise _create_spec_error(f"{name} has add_rmsnorm_offset set")
        if shapes != expected or (shapes and type(norm).__name__ not in _QK_NORM_CLASSES):
            raise _create_spec_error(
                f"{name} is a {type(norm).__name__} with parameters of shapes {shapes}, but "
                f"qk_layernorm={config.qk_layernorm} implies "
                f"{f'a standard {config.normalization}' if expected else 'none'}"
            )


def _validate_dense_mlp(mlp_spec: Any) -> None:
    builder = getattr(mlp_spec, "func", None)  # of a partial: the method `as_mlp_submodule`
    module = getattr(builder, "__self__", None) or getattr(mlp_spec, "module", mlp_spec)
    if module is not megatron_mlp.MLP:
        raise _create_spec_error(f"mlp is {module!r}, and not Megatron's dense MLP")


def _get_unfused_modules(fused_linear: Any) -> tuple[Any, Any]:
    """Return the norm and the linear that are equivalent to `fused_linear`."""
    if "LayerNormColumnParallelLinear" not in getattr(fused_linear, "__name__", ""):
        raise _create_spec_error(f"the block has no norm before {fused_linear!r}")
    from megatron.core.extensions import transformer_engine

    return transformer_engine.TENorm, transformer_engine.TEColumnParallelLinear


def _create_spec_error(reason: str) -> KVPipeError:
    return KVPipeError(
        f"This layer spec cannot be sliced: {reason}. Use a stock GPT spec, or repartition halves "
        "(no slice_offsets in Python)."
    )
