"""What crosses a stage boundary besides the hidden states, for the planner and the runtime."""

from typing import NamedTuple

from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.sharing import Sharing


class BoundaryPayload(NamedTuple):
    kv_groups: range  # of the whole model, over all tensor-parallel ranks
    has_norm_output: bool  # the normalized input of the block that is cut
    has_qk_norm_weights: bool  # if the model has them


def get_boundary_payload(
    boundary: StageBoundary, sharing: Sharing, kv_group_count: int
) -> BoundaryPayload:
    """Return what crosses `boundary` under `sharing`, in a model with `kv_group_count` groups."""
    next_layer = boundary.layer + (boundary > StageBoundary(2 * boundary.layer - 2))
    is_read_later = any(source < next_layer <= layer for layer, source in sharing.pairs)
    is_shared = boundary.layer in sharing.layers
    return build_boundary_payload(boundary, kv_group_count, is_shared, is_read_later)


def build_boundary_payload(
    boundary: StageBoundary, kv_group_count: int, is_shared: bool, is_read_later: bool
) -> BoundaryPayload:
    """Return what crosses `boundary`.

    `is_shared` describes `boundary.layer`. `is_read_later` tells whether the first attention that
    starts at or after `boundary` is shared.
    """
    offset = boundary.offset
    if not offset or boundary.block == "mlp":
        return BoundaryPayload(range(kv_group_count * is_read_later), offset > 0, False)
    if is_shared:  # the later slices read the remaining groups
        return BoundaryPayload(range(0 if is_read_later else offset, kv_group_count), True, True)
    return BoundaryPayload(range(offset * is_read_later), True, True)
