"""Builds a stage's layer specs from Megatron's."""

from collections.abc import Sequence
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.boundary_payload import get_boundary_payload
from kvpipe_megatron.planning.partition import Stage, StageBoundary
from kvpipe_megatron.runtime.boundary import BoundaryLayout, build_boundary_layout
from kvpipe_megatron.runtime.config import KVPipeConfig, get_sublayer_widths
from kvpipe_megatron.runtime.fused_attention import FusedAttention
from kvpipe_megatron.runtime.kv_sharing.attention import SharedKVAttention
from kvpipe_megatron.runtime.layer import ConvertedLayer, LayerRole
from kvpipe_megatron.runtime.module_specs import add_mixin, replace_submodules
from kvpipe_megatron.runtime.slices.modules import NORM_NAMES, BlockSlice
from kvpipe_megatron.runtime.slices.specs import has_fused_norm, slice_block_spec, validate_qk_norms
from kvpipe_megatron.runtime.slices.state_dict import SlicedModelLayer

# Megatron builds the single-sublayer layers of its hybrid models in the same way.
_NO_ATTENTION = {
    "input_layernorm": IdentityOp,
    "self_attention": IdentityOp,
    "self_attn_bda": IdentityFuncOp,
}
_NO_MLP = {"pre_mlp_layernorm": IdentityOp, "mlp": IdentityOp, "mlp_bda": IdentityFuncOp}


def get_stage_layers(stage: Stage) -> range:
    """Return every layer of which `stage` holds any part. A cut layer is on several stages."""
    sublayers = stage.sublayers
    return range(stage.start.layer, sublayers[-1] // 2 + 2 if sublayers else stage.start.layer)


def build_layer_specs(
    original_specs: Sequence[Any], stage: Stage, kv_pipe_config: KVPipeConfig, config: Any
) -> list[Any]:
    """Apply `kv_pipe_config` to `original_specs`, one for each of `get_stage_layers(stage)`."""
    for spec in original_specs:
        _validate_spec(spec)
    if original_specs and "attention" in kv_pipe_config.sliced_blocks:
        validate_qk_norms(original_specs[0].submodules.self_attention, config)
    specs = []
    for number, spec in zip(get_stage_layers(stage), original_specs, strict=True):
        role = _build_role(number, spec, stage, kv_pipe_config, config)
        for block, block_slice in role.slices.items():
            spec = slice_block_spec(spec, block, block_slice, config)
        attention = spec.submodules.self_attention
        is_unfused = attention.submodules.core_attention is DotProductAttention
        if is_unfused and kv_pipe_config.uses_fused_attention(config):
            attention = replace_submodules(attention, core_attention=FusedAttention)
        if role.is_kv_shared:
            drop = kv_pipe_config.drop_kv_weights
            attention = add_mixin(attention, SharedKVAttention, drop_kv_weights=drop)
        submodules = {"self_attention": attention} if role.attention_groups else _NO_ATTENTION
        if 2 * number - 1 not in stage.sublayers:
            submodules = submodules | _NO_MLP
        spec = replace_submodules(spec, **submodules)
        if role.input_groups or role.output_groups or role.slices:
            spec = add_mixin(spec, ConvertedLayer, role=role)
        if sliced_blocks := kv_pipe_config.sliced_blocks:
            spec = add_mixin(spec, SlicedModelLayer, sliced_blocks=sliced_blocks)
        specs.append(spec)
    return specs


def _build_role(
    number: int, spec: Any, stage: Stage, kv_pipe_config: KVPipeConfig, config: Any
) -> LayerRole:
    """Return the role of layer `number`, whose unchanged spec is `spec`, on `stage`."""
    sharing, group_count = kv_pipe_config.kv_routes, config.num_query_groups
    start = max(stage.start, StageBoundary(2 * number - 2))
    stop = min(stage.stop, StageBoundary(2 * number))
    active_layers = [n for n in get_stage_layers(stage) if n not in kv_pipe_config.no_op_layers]
    widths = get_sublayer_widths(config)
    slices = {
        each.block: BlockSlice(each.start, each.stop, widths[each.block == "mlp"])
        for each in stage.get_slices(widths)
        if each.layer == number
    }
    attention_groups = range(group_count if start.block == "attention" else 0)
    if attention_slice := slices.get("attention"):
        attention_groups = range(attention_slice.start, attention_slice.stop)

    def get_local_groups(groups: range) -> range:
        local_count = max(1, group_count // config.tensor_model_parallel_size)
        return range(*(end * local_count // group_count for end in (groups.start, groups.stop)))

    def get_boundary_groups(boundary: StageBoundary) -> range:
        return get_local_groups(get_boundary_payload(boundary, sharing, group_count).kv_groups)

    def get_packed_layout(boundary: StageBoundary) -> BoundaryLayout | None:
        layout = build_boundary_layout(boundary, sharing, config)
        return layout if layout.is_packed else None

    return LayerRole(
        input_layout=get_packed_layout(start) if number in active_layers[:1] else None,
        output_layout=get_packed_layout(stop) if number in active_layers[-1:] else None,
        input_groups=get_boundary_groups(start),
        output_groups=get_boundary_groups(stop),
        attention_groups=get_local_groups(attention_groups),
        is_kv_shared=bool(attention_groups) and number in kv_pipe_config.shared_layers,
        slices=slices,
        unfused_norms=tuple(NORM_NAMES[block] for block in slices if has_fused_norm(spec, block)),
    )


def _validate_spec(spec: Any) -> None:
    if mismatch := _find_spec_mismatch(spec):
        raise KVPipeError(
            f"Unsupported layer spec: {mismatch}, but KV-Pipe needs Megatron's TransformerLayer "
            "with SelfAttention only. Use a stock GPT spec, or train without KV-Pipe."
        )


def _find_spec_mismatch(spec: Any) -> str | None:
    if (layer := getattr(spec, "module", spec)) is not TransformerLayer:
        return f"module is {layer!r}"
    attention = spec.submodules.self_attention
    if (module := getattr(attention, "module", attention)) is not SelfAttention:
        return f"self_attention is {module!r}"
    return None if spec.submodules.cross_attention is IdentityOp else "cross_attention is set"
