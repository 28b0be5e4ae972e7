"""Rounds the relaxation's shares to allowed boundaries: the seeds of the local search."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.search.relaxation import Relaxation, rescale_shares
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace
from kvpipe_megatron.planning.search.work_axis import WorkAxis

_PRECISION = 2**-13  # of the bisection, as a fraction of a rank's work


def generate_roundings(
    space: SearchSpace, relaxation: Relaxation, shared: tuple[int, ...]
) -> Iterator[Candidate]:
    """Yield candidates of `space` with these `shared` layers that are close to `relaxation`."""
    pp, axis = space.costs.job.partition.pp, WorkAxis(space, shared)
    ratio = axis.total / (sum(space.costs.get_sublayer_times()) or 1)
    targets = [int(share * axis.total) for share in rescale_shares(relaxation, pp, ratio)]
    # Slices in a rank's last stage can balance the ranks alone, and each slice has an overhead.
    first_sliced = {0, len(targets) - pp, max(0, len(targets) - 2 * pp)}
    for stage in sorted(first_sliced) if space.slice_overhead else [0]:
        yield space.build_candidate(_round_targets_by_rank(axis, targets, pp, stage), shared)
    nearest = map(axis.find_nearest_boundary, accumulate(targets[:-1]))
    yield space.build_candidate([StageBoundary(0), *nearest, axis.end], shared)


def _round_targets_by_rank(
    axis: WorkAxis, targets: Sequence[int], pp: int, first_sliced: int
) -> list[StageBoundary]:
    """Round `targets` in order. A rank's next stage makes up for its rounding errors."""
    boundaries, deficits = [StageBoundary(0)], [0] * pp
    for stage, target in enumerate(targets[:-pp]):
        work = axis.get_work(boundaries[-1]) + deficits[stage % pp] + target
        boundaries.append(
            max(boundaries[-1], axis.find_nearest_boundary(work, stage >= first_sliced))
        )
        deficits[stage % pp] = work - axis.get_work(boundaries[-1])
    last_targets = [sum(pair) for pair in zip(deficits, targets[-pp:], strict=True)]
    return boundaries + _minimize_excess(axis, boundaries[-1], last_targets)


def _minimize_excess(
    axis: WorkAxis, start: StageBoundary, targets: Sequence[int]
) -> list[StageBoundary]:
    """Return the ends of stages from `start` on, whose largest excess over `targets` is least."""

    def find_earliest_starts(excess: int) -> list[StageBoundary]:
        starts = [axis.end]
        for target in reversed(targets):
            starts.append(axis.find_farthest_boundary(starts[-1], target + excess, -1))
        return starts[::-1]

    precision = 1 + int(_PRECISION * axis.total / len(targets))
    infeasible, excess = -1, 32 * precision
    while find_earliest_starts(excess)[0] > start:
        infeasible, excess = excess, 4 * excess
    while excess - infeasible > max(precision, excess // 32):
        middle = (infeasible + excess) // 2
        if find_earliest_starts(middle)[0] <= start:
            excess = middle
        else:
            infeasible = middle
    stops, work = [start], axis.get_work(start)
    for target, earliest in zip(targets, find_earliest_starts(excess)[1:], strict=True):
        work += target
        latest = axis.find_farthest_boundary(stops[-1], target + excess, 1)
        stops.append(max(stops[-1], earliest, min(axis.find_nearest_boundary(work), latest)))
    return stops[1:]
