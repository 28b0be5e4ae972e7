"""Plans as paths through a graph, one edge a stage, from the last stage to the first.

A node is a cut, the optional layers shared after it, and whether K/V cross it. The stages before
a cut depend on nothing else.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kvpipe_megatron.planning.cost.cost_model import group_by_stage
from kvpipe_megatron.planning.cost.memory import StageMemory
from kvpipe_megatron.planning.cost.timing_tables import compute_prefix_sums
from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.search.constrained_paths import SINK, SOURCE, ConstrainedPaths, Edge
from kvpipe_megatron.planning.search.objective import Objective
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace


class StageCandidate(NamedTuple):
    """One stage of a plan."""

    compute_time: int  # for one micro-batch, at least
    times: tuple[int, ...]
    penalty: int
    start: int
    shared: tuple[int, ...]
    crossing: bool
    memory: StageMemory


class _Node(NamedTuple):
    cut: int
    shared_count: int
    crossing: bool


_NO_MEMORY = StageMemory(0, 0, 0)


class StageGraphBuilder:
    def __init__(self, space: SearchSpace, objective: Objective) -> None:
        self._space, self._objective, self._budget = space, objective, space.search_budget
        self._microbatches = space.costs.job.workload.microbatches
        self._get_stage_candidates = cache(self._build_stage_candidates)
        self._get_min_time = cache(self._compute_min_time)

    def build_neighborhood(
        self, center: Candidate, radius: int, score: int | None
    ) -> ConstrainedPaths[StageCandidate]:
        """Return the plans that may beat `score`, within `radius` of `center`."""
        space = self._space
        per_stage = group_by_stage(center.cuts, set(center.shared) - set(space.given))
        counts = compute_prefix_sums(map(len, reversed(per_stage)))[::-1]
        node_ids = {_Node(center.cuts[-1], 0, False): SOURCE}
        levels, node_count = [], 2
        for stage in reversed(range(space.stage_count)):
            cuts = space.get_allowed_cuts(stage)
            index = bisect_left(cuts, center.cuts[stage])
            starts = cuts[max(0, index - radius) : index + radius + 1]
            allowed = range(
                counts[stage] - radius, min(counts[stage] + radius, space.max_shared) + 1
            )
            edges = [
                (tail, candidate, head)
                for node, tail in node_ids.items()
                for candidate, head in self._generate_edges(stage, node, starts, allowed, score)
            ]
            edges.sort(
                key=lambda edge: (
                    abs(edge[2].cut - center.cuts[stage]),
                    abs(edge[2].shared_count - counts[stage]),
                )
            )
            node_ids, level = {}, []
            for tail, candidate, head in edges:
                node_id = node_ids.setdefault(head, node_count + len(node_ids)) if stage else SINK
                level.append(Edge(tail, node_id, candidate))
            levels.append(level)
            node_count += len(node_ids)
        return ConstrainedPaths(levels, node_count, self._budget)

    def _generate_edges(
        self, stage: int, node: _Node, starts: range, allowed: range, score: int | None
    ) -> Iterator[tuple[StageCandidate, _Node]]:
        """Under any schedule, a step takes at least `stage`'s actions plus the latency to it."""
        space, end, microbatches = self._space, node.cut, self._microbatches
        get_max_step_time = self._objective.get_max_step_time
        for start in reversed(starts[: bisect_left(starts, end + 1)]):
            self._budget.consume_steps(2)
            remaining = space.max_shared - node.shared_count
            prefix_time = self._get_min_time(0, start, remaining)
            max_count = min(
                len(space.get_sharing_candidates(start, end).ranked),
                allowed[-1] - node.shared_count,
            )
            if score is not None:
                limit = get_max_step_time(score, node.shared_count)
                if microbatches * self._get_min_time(start, end, remaining) > limit:
                    break
                if prefix_time > limit * self._objective.prefix_time_bounds[stage] >> 32:
                    continue
            # Sequence chunks overlap across stages, which hides the latency.
            latency = prefix_time if space.costs.schedule.sequence_chunk_count == 1 else 0
            for count in range(max_count, max(0, allowed[0] - node.shared_count) - 1, -1):
                self._budget.consume_steps(2)
                candidates = self._get_stage_candidates(stage, start, end, count, node.crossing)
                max_time = (
                    None
                    if score is None
                    else get_max_step_time(score, node.shared_count + count) - latency
                )
                for candidate in candidates:
                    if max_time is None or microbatches * candidate.compute_time <= max_time:
                        yield candidate, _Node(start, node.shared_count + count, candidate.crossing)

    def _compute_min_time(self, start: int, end: int, remaining: int) -> int:
        """Return a lower bound on the time of `range(start, end)` with `remaining` shared."""
        given, _, saved = self._space.get_sharing_candidates(start, end)
        costs = self._space.costs
        self._budget.consume_steps(2 + len(given) // 4)
        # Recomputation by blocks depends on the division; leaving it out keeps this a bound.
        time = (
            sum(costs.get_compute_time(-1, start, end, given))
            - saved[min(remaining, len(saved) - 1)]
        )
        if costs.job.workload.recompute == "block":
            time -= costs.get_compute_time(-1, start, costs.get_recompute_end(start, end))[0]
        return time

    def _build_stage_candidates(
        self, stage: int, start: int, end: int, count: int, sends_kv: bool
    ) -> list[StageCandidate]:
        space, costs = self._space, self._space.costs
        first = costs.next_attention[start]
        passes_through = first == costs.next_attention[end]
        candidates: list[StageCandidate] = []
        if not space.is_stage_allowed(StageBoundary(start), StageBoundary(end)):
            return candidates
        for shared in space.generate_selections(start, end, count):
            self._budget.consume_steps(8 + len(shared) // 2)
            crossing = sends_kv if passes_through else first in shared
            if not space.can_stage_fit(stage, start, end, shared):
                continue
            kv_bytes = crossing * costs.get_kv_bytes(start) + sends_kv * costs.get_kv_bytes(end)
            memory = space.memory and space.memory.get_stage_memory(
                stage, start, end, shared, kv_bytes
            )
            times = costs.get_chunk_times(stage, start, end, shared, crossing, sends_kv)
            candidates.append(
                StageCandidate(
                    sum(times[::4] + times[1::4]),
                    times,
                    self._objective.get_stage_penalty(stage, start, end, shared, crossing),
                    start,
                    shared,
                    crossing,
                    memory or _NO_MEMORY,
                )
            )
        return candidates
