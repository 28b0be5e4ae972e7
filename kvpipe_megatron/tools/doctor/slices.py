"""Moves the self-test's stage boundaries into blocks, as a plan with slices does."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvpipe_megatron.hosts.detection import get_host
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.mcore.gpt_model import attach_kv_pipe_config
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.planning.capabilities import (
    Capability,
    UnsupportedFeature,
    get_allowed_capabilities,
)
from kvpipe_megatron.planning.partition import Partition, StageBoundary


def patch_model_boundaries(features: Sequence[UnsupportedFeature]) -> None:
    """Give the next GPTModel each kind of slice that `features` allow."""
    if any(feature.name == "recompute_num_layers" for feature in features):
        return  # this host needs each stage's layer count to stay a multiple of it
    allowed = get_allowed_capabilities(features)
    apply_patch("doctor_slices", functools.partial(_wrap_gpt_init, allowed))


def _wrap_gpt_init(allowed: Capability, original: Function) -> Function:
    @functools.wraps(original)
    def init_sliced_model(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        assigned = compat.get_layer_assignment(config)
        start, *inner, stop = assigned.boundaries
        moved = sorted(_move_boundary(boundary, config, allowed) for boundary in inner)
        partition = Partition.from_boundaries(assigned.pp, [start, *moved, stop])
        if partition.has_slices:
            sliced_config = replace(
                config.kv_pipe_runtime_config,
                stage_sublayers=partition.sublayer_counts,
                slice_offsets=partition.slice_offsets,
            )
            attach_kv_pipe_config(config, sliced_config, get_host())
        original(model, config, *args, **kwargs)

    return init_sliced_model


def _move_boundary(boundary: StageBoundary, config: Any, allowed: Capability) -> StageBoundary:
    """Move `boundary` into the layer after it. Megatron's assignment stays, and K/V still cross."""
    tp, plan = config.tensor_model_parallel_size, config.kv_pipe_runtime_config
    if boundary.layer > config.num_layers or boundary.layer in plan.no_op_layers:
        return boundary
    candidates = []
    if Capability.SLICE_MLP in allowed and boundary.layer + 1 in plan.shared_layers:
        column_count = config.ffn_hidden_size // tp // 4 * tp
        candidates.append(StageBoundary(boundary.sublayer + 1, column_count))
    if Capability.SLICE_ATTENTION in allowed and config.num_query_groups >= 2 * tp:
        # First if it has QK-norm weights, which then cross too.
        candidates.insert(0 if config.qk_layernorm else 1, StageBoundary(boundary.sublayer, tp))
    return next(iter(candidates), boundary)
