"""The layout of each tensor that a rank receives.

Sender and receiver compute it from the plan, so a wider tensor needs no message of its own.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.sharing import Sharing
from kvpipe_megatron.runtime.boundary import BoundaryLayout, build_boundary_layout


class RankLayouts(NamedTuple):
    """Indexed by `vp_stage`. None marks an end of the model, where nothing is received."""

    activations: tuple[BoundaryLayout | None, ...]
    gradients: tuple[BoundaryLayout | None, ...]


def build_rank_layouts(
    partition: Partition, sharing: Sharing, rank: int, config: Any
) -> RankLayouts:
    """Return the layouts at the boundaries of `rank` in `partition`, for `sharing` and `config`."""
    inner = [build_boundary_layout(each, sharing, config) for each in partition.boundaries[1:-1]]
    return RankLayouts((None, *inner)[rank :: partition.pp], (*inner, None)[rank :: partition.pp])


def iterate_received_layouts(
    layouts: RankLayouts, vp_stage_order: Iterable[int]
) -> tuple[Iterator[BoundaryLayout], Iterator[BoundaryLayout]]:
    """Order `layouts` by `vp_stage_order`, the forward order, which the backward passes mirror."""
    vp_stages = list(vp_stage_order)
    activations = (layouts.activations[vp_stage] for vp_stage in vp_stages)
    gradients = (layouts.gradients[-1 - vp_stage] for vp_stage in vp_stages)
    return filter(None, activations), filter(None, gradients)
