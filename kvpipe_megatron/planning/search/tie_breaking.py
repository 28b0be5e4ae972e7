"""Breaks near-ties between partitions: lower peak memory first, then the host's own layout."""

from collections.abc import Iterator
from itertools import accumulate, pairwise, permutations

from kvpipe_megatron.planning.cost.memory import get_memory_model
from kvpipe_megatron.planning.schedules.simulator import get_simulation_cost, simulate_step
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace

MAX_STEPS = 60_000
MIN_MEMORY_GAIN = 0.01  # of the peak; the estimate cannot resolve less


def break_near_ties(space: SearchSpace, candidate: Candidate, max_step_time: int) -> Candidate:
    """Move one cut unit at a time between stages, while the step takes at most `max_step_time`."""
    costs, shared = space.costs, candidate.shared
    memory, job = get_memory_model(costs), costs.job
    pp, schedule = job.partition.pp, costs.schedule

    def get_distance(cuts: tuple[int, ...]) -> int:
        return sum(abs(cut - own) for cut, own in zip(cuts, space.host_cuts, strict=True))

    def is_within_time_limit(cuts: tuple[int, ...]) -> bool:
        times = costs.get_stage_times(cuts, shared)
        space.search_budget.consume_steps(get_simulation_cost(schedule))
        return simulate_step(schedule, times).time <= max_step_time

    def is_rank_within_bound(cuts: tuple[int, ...], rank: int) -> bool:
        """A rank's own actions bound the step time, and are much cheaper than a simulation."""
        spans = list(enumerate(pairwise(cuts)))[rank::pp]
        space.search_budget.consume_steps(4 * len(spans))
        busy = sum(
            sum(costs.get_compute_time(stage, *span, space.get_sharing_candidates(*span).given))
            for stage, span in spans
        )
        return busy * job.workload.microbatches <= max_step_time

    def find_better_cuts(cuts: tuple[int, ...]) -> tuple[int, ...] | None:
        totals = [rank.total for rank in memory.get_rank_memory(cuts, shared)]
        peak, distance = max(totals), get_distance(cuts)
        for source, target, moved in _generate_moves(cuts, space.unit):
            space.search_budget.consume_steps(space.stage_count // 4)
            is_closer = get_distance(moved) < distance
            if not (is_closer or totals[source % pp] == peak) or not space.is_allowed(
                Candidate(moved, shared)
            ):
                continue
            if not is_rank_within_bound(moved, target % pp):
                continue
            space.search_budget.consume_steps(12 * space.stage_count)
            allowed_peak = peak if is_closer else peak * (1 - MIN_MEMORY_GAIN)
            if memory.get_peak_bytes(moved, shared) <= allowed_peak and is_within_time_limit(moved):
                return moved
        return None

    cuts = candidate.cuts
    with space.search_budget.limit_steps(MAX_STEPS):
        while better := find_better_cuts(cuts):
            cuts = better
    return Candidate(cuts, shared)


def _generate_moves(cuts: tuple[int, ...], unit: int) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """Yield the source stage, the target stage and the cuts after `unit` sublayers have moved."""
    sizes = [end - start for start, end in pairwise(cuts)]
    for source, target in permutations(range(len(sizes)), 2):
        if sizes[source] > unit:  # an empty stage is never preferred
            moved = sizes.copy()
            moved[source] -= unit
            moved[target] += unit
            yield source, target, tuple(accumulate(moved, initial=0))
