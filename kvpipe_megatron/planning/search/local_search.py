"""Descent over boundaries and shared layers.

The known critical paths give a lower bound on each neighbor's step time. Only the most promising
neighbors are simulated, and each simulation adds a path.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import cycle, pairwise, product
from operator import mul, sub

from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.search.evaluator import Evaluation, Evaluator
from kvpipe_megatron.planning.search.neighborhood import MAX_MOVES, Criterion, Neighborhood, Shift
from kvpipe_megatron.planning.search.path_pool import Path, PathPool
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace
from kvpipe_megatron.planning.search.work_axis import WorkAxis

MIN_GAIN = 1e-5  # of the step time, for a move to count as an improvement
SLICE_SHIFT = 1 / 30  # as a fraction of a layer's work
SLICE_TIE = 2e-5  # of the step time: a slice that gains less is removed


class LocalSearch:
    def __init__(self, evaluator: Evaluator, paths: Iterable[Path]) -> None:
        """Search the space of `evaluator`, which keeps the best result, with known `paths`."""
        self._evaluator, self._space = evaluator, evaluator.space
        self._budget, objective = self._space.search_budget, evaluator.objective
        pool = PathPool(objective.baseline_step_time, [*paths, *evaluator.get_critical_paths()])
        self._time = Criterion(pool, evaluator.get_stage_times, objective.shared_layer_cost)
        self._memory = Criterion(PathPool(self._space.memory_limit), evaluator.get_stage_memory, 0)
        self._shift_sets = _build_shift_sets(self._space)
        self._local_optima: dict[Candidate, Evaluation] = {}  # where each descent has led

    def improve_candidate(self, candidate: Candidate) -> Evaluation:
        """Improve `candidate` until no move of any size helps, and return the result."""
        current, visited, stalled_count = self._evaluate_move(candidate), [], 0
        for shifts in cycle(self._shift_sets):
            stalled_count += 1
            while current.candidate not in self._local_optima:
                visited.append(current.candidate)
                if not (better := self._find_improvement(current, shifts)):
                    break
                current, stalled_count = better, 1
            if stalled_count >= len(self._shift_sets):
                break
        current = self._local_optima.get(current.candidate, current)
        self._local_optima |= dict.fromkeys(visited, current)
        return current

    def reselect_shared_layers(self, candidate: Candidate) -> tuple[int, Candidate]:
        """Return an estimated value, and `candidate` with its optional layers chosen greedily."""
        space, pool, cost = self._space, self._time.pool, self._time.shared_layer_cost
        shared, spans = list(space.given), list(pairwise(candidate.boundaries))
        times = self._evaluator.get_flattened_stage_times(candidate._replace(shared=space.given))
        lanes = pool.get_total_lanes(times)
        best = pool.get_maximum(lanes), 0
        savings = {}  # by stage: what a shared layer saves, and the layers left, best last
        for stage, (start, stop) in enumerate(spans) if space.max_shared else ():
            if ranked := space.get_sharing_candidates(start.sublayer, stop.sublayer).ranked:
                after = self._time.get_time_vector(
                    stage, start, stop, frozenset([*shared, ranked[0]])
                )
                savings[stage] = list(map(sub, times[stage], after)), list(reversed(ranked))
        self._budget.consume_steps(3 * len(spans) + 3 * len(savings))
        for count in range(1, space.max_shared + 1):
            self._budget.consume_steps(8 + len(savings) // 2)
            path = pool.get_longest_path(lanes)
            gains = [(sum(map(mul, path[i], each[0])), i) for i, each in savings.items() if each[1]]
            gain, stage = max(gains, default=(0, 0))
            if gain <= cost:
                break
            shared.append(savings[stage][1].pop())
            lanes -= sum(map(mul, pool.columns[stage], pool.scale_vector(savings[stage][0])))
            best = min(best, (pool.get_maximum(lanes) + count * cost, count))
        shared = sorted(shared[: len(space.given) + best[1]])
        return best[0], candidate._replace(shared=tuple(shared))

    def remove_slices(self) -> Candidate:
        """Return the best candidate without the slices that gain nearly nothing."""
        current, space = self._evaluator.best, self._space
        max_value, pool = int(current.value * (1 + SLICE_TIE)), self._time.pool
        shared, lanes = current.candidate.shared, None
        max_time = max_value - self._time.shared_layer_cost * space.count_optional_layers(
            current.candidate
        )
        with self._budget.limit_steps(4 * space.stage_count * self._evaluator.simulation_cost):
            for index, direction in product(range(space.stage_count), (-1, 1)):
                old = current.candidate.boundaries
                new = space.shift_by_sublayers(old[index], direction)
                if not (old[index].offset and old[index - 1] <= new <= old[index + 1]):
                    continue
                lanes = lanes or pool.get_total_lanes(
                    self._evaluator.get_flattened_stage_times(current.candidate)
                )
                nearby = old[index - 1 : index + 2]
                change = self._time.get_shift_change(index, nearby, new, frozenset(shared))
                columns = pool.columns[index - 1] + pool.columns[index]
                if pool.get_maximum(lanes + sum(map(mul, columns, change))) > max_time:
                    continue
                candidate = Candidate.from_boundaries(
                    (*old[:index], new, *old[index + 1 :]), shared
                )
                if space.is_allowed(candidate):
                    evaluation, lanes = self._evaluate_move(candidate), None
                    if evaluation.value <= max_value and evaluation.overflow <= current.overflow:
                        current = evaluation
        return current.candidate

    def _find_improvement(self, current: Evaluation, shifts: Sequence[Shift]) -> Evaluation | None:
        """Return a neighbor of `current` that is faster, or if `current` overflows, smaller."""
        ceiling = int(current.value * (1 - MIN_GAIN))
        rejected: set[Candidate] = set()
        while moves := self._find_moves(current, shifts, ceiling, rejected):
            for index, candidate in enumerate(moves):
                rejected.add(candidate)
                # The path of a rejected move often rules out the next ones.
                if index and not current.overflow and self._estimate_value(candidate) > ceiling:
                    continue
                neighbor = self._evaluate_move(candidate)
                if (neighbor.overflow, neighbor.value) <= (current.overflow, ceiling):
                    return neighbor
            if len(moves) < MAX_MOVES:
                break
        return None

    def _find_moves(
        self, current: Evaluation, shifts: Sequence[Shift], ceiling: int, rejected: set[Candidate]
    ) -> list[Candidate]:
        space, center = self._space, current.candidate
        if current.overflow:
            path = self._evaluator.get_memory_path(center)
            goal = self._memory, path, space.memory_limit + current.overflow - 1
            neighborhood = Neighborhood(space, center, goal, None)
        else:
            neighborhood = Neighborhood(
                space, center, (self._time, current.path, ceiling), self._memory
            )
        for shift in shifts:
            neighborhood.scan_shifts(shift, rejected)
        # With free slices, a shared layer helps only after all boundaries have moved.
        if space.max_shared and (current.overflow or not space.is_continuous):
            neighborhood.scan_toggles(rejected)
        return [candidate for _, candidate in neighborhood.moves]

    def _estimate_value(self, candidate: Candidate) -> int:
        self._budget.consume_steps(3 * self._space.stage_count)
        pool = self._time.pool
        time = pool.get_maximum(
            pool.get_total_lanes(self._evaluator.get_flattened_stage_times(candidate))
        )
        return time + self._time.shared_layer_cost * self._space.count_optional_layers(candidate)

    def _evaluate_move(self, candidate: Candidate) -> Evaluation:
        evaluation = self._evaluator.evaluate_candidate(candidate)
        self._time.pool.add_path(evaluation.path)
        if evaluation.overflow:
            self._memory.pool.add_path(self._evaluator.get_memory_path(candidate))
        return evaluation


def _build_shift_sets(space: SearchSpace) -> list[list[Shift]]:
    """Return the shifts of each size in both directions, from large to small."""
    if space.repartition == "off":
        return [[]]
    sizes: list[tuple[Callable[[StageBoundary, int], StageBoundary], int]] = []
    if space.unit == 1 and not space.has_slices:
        sizes.append((space.shift_by_sublayers, 2))
    if space.memory or not space.is_continuous:
        sizes.append((space.shift_by_sublayers, space.unit))
    if space.has_slices:
        axis = WorkAxis(space, ())
        layer_work = axis.total / len(space.costs.job.model.layers)
        sizes += [
            (axis.shift_by_work, int(SLICE_SHIFT * layer_work)),
            (space.shift_by_slice_step, 1),
        ]

    def bind_size(shift: Callable[[StageBoundary, int], StageBoundary], size: int) -> Shift:
        return cache(lambda boundary: shift(boundary, size))

    return [[bind_size(shift, size), bind_size(shift, -size)] for shift, size in sizes]
