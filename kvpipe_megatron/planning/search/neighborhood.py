"""The moves from one candidate, ranked by the known critical paths without any simulation.

A move shifts a run of adjacent boundaries in one direction, which transfers work from the stage
at one end of the run to the stage at the other. A path's length is a sum over the boundaries, so
prefix sums give the effect of any run. Other moves share a layer, stop sharing one, or do both.
"""

from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product, starmap
from operator import add, mul, sub

from kvpipe_megatron.planning.cost.timing_tables import compute_prefix_sums
from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.search.evaluator import StageFunction
from kvpipe_megatron.planning.search.path_pool import Path, PathPool
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace

Shift = Callable[[StageBoundary], StageBoundary]
MAX_MOVES = 6  # that one scan returns
_MAX_RUN_LENGTH = 96  # bounds a scan's time in the largest pipelines


class Criterion:
    """The step time or the peak memory, as the maximum of the paths in `pool`."""

    def __init__(
        self, pool: PathPool, get_time_vector: StageFunction, shared_layer_cost: int
    ) -> None:
        self.pool, self.get_time_vector, self.shared_layer_cost = (
            pool,
            get_time_vector,
            shared_layer_cost,
        )
        self.get_shift_change = lru_cache(maxsize=2**14)(self._compute_shift_change)

    def _compute_shift_change(
        self, index: int, old: Sequence[StageBoundary], new: StageBoundary, shared: frozenset[int]
    ) -> list[int]:
        """Return how the two stages of `old` change if its middle, boundary `index`, is `new`."""
        # A boundary inside a run may pass its neighbor, which then moves too.
        start, stop, get_time_vector = min(old[0], new), max(old[2], new), self.get_time_vector
        before = get_time_vector(index - 1, start, old[1], shared) + get_time_vector(
            index, old[1], stop, shared
        )
        after = get_time_vector(index - 1, start, new, shared) + get_time_vector(
            index, new, stop, shared
        )
        return self.pool.scale_vector(map(sub, after, before))


class _Effects:
    """What each elementary change of `center` adds to the lanes of `criterion`, and to `path`."""

    def __init__(self, criterion: Criterion, center: Candidate, path: Path = ()) -> None:
        self._criterion, self._boundaries = criterion, center.boundaries
        self._shared = frozenset(center.shared)
        self._vectors = [
            criterion.get_time_vector(stage, start, stop, self._shared)
            for stage, (start, stop) in enumerate(pairwise(self._boundaries))
        ]
        self.lanes = criterion.pool.get_total_lanes(self._vectors)
        self._path = path or [()] * len(self._vectors)
        self._column_pairs = list(starmap(add, pairwise(criterion.pool.columns)))
        self._path_pairs = list(starmap(add, pairwise(self._path)))

    def sum_shift_effects(self, shifted: Sequence[StageBoundary]) -> tuple[list[int], list[int]]:
        """Return prefix sums over the inner boundaries: for all lanes, and for the path."""
        get_change, shared, old = self._criterion.get_shift_change, self._shared, self._boundaries
        changes = [
            get_change(i, old[i - 1 : i + 2], shifted[i], shared) if shifted[i] != old[i] else ()
            for i in range(1, len(old) - 1)
        ]
        lanes, lengths = (
            compute_prefix_sums(sum(map(mul, *pair)) for pair in zip(each, changes, strict=True))
            for each in (self._column_pairs, self._path_pairs)
        )
        return lanes, lengths

    def get_toggle_effect(self, stage: int, layer: int) -> tuple[int, int]:
        """Return the effect on `stage` of changing whether `layer` is shared, with its cost."""
        pool, shared = self._criterion.pool, self._shared ^ {layer}
        start, stop = self._boundaries[stage : stage + 2]
        vector = self._criterion.get_time_vector(stage, start, stop, shared)
        change = pool.scale_vector(map(sub, vector, self._vectors[stage]))
        cost = self._criterion.shared_layer_cost * (1 if layer in shared else -1)
        lanes = sum(map(mul, pool.columns[stage], change)) + pool.get_constant_lanes(cost)
        return lanes, sum(map(mul, self._path[stage], change)) + pool.scale_vector([cost])[0]


class Neighborhood:
    def __init__(
        self,
        space: SearchSpace,
        center: Candidate,
        goal: tuple[Criterion, Path, int],
        memory: Criterion | None,
    ) -> None:
        """Collect moves from `center` that do not break the known limits of `memory`.

        `goal` has a criterion, its path at `center`, and the criterion's largest acceptable value.
        Only moves that shorten that path are considered, since no other can improve `center`.
        """
        self._space, self._center = space, center
        criterion, path, ceiling = goal
        self._pool, self._effects = criterion.pool, _Effects(criterion, self._center, path)
        self._cost = criterion.shared_layer_cost * self._space.count_optional_layers(self._center)
        self._bias, self._mask = self._pool.get_limit_test(ceiling - self._cost)
        self._memory = _Effects(memory, self._center) if memory and memory.pool else None
        if memory and self._memory:
            bias, self._memory_mask = memory.pool.get_limit_test(self._space.memory_limit)
            self._memory_lanes = self._memory.lanes + bias
        self.moves: list[tuple[int, Candidate]] = []  # the best, with estimates, ascending
        self._space.search_budget.consume_steps(4 * self._space.stage_count)

    def scan_shifts(self, shift: Shift, rejected: set[Candidate]) -> None:
        """Collect the runs of boundaries that `shift` moves, except the `rejected` ones."""
        old, space = self._center.boundaries, self._space
        new = (old[0], *map(shift, old[1:-1]), old[-1])
        lanes, lengths = self._effects.sum_shift_effects(new)
        memory_lanes = self._memory.sum_shift_effects(new)[0] if self._memory else None
        inner = range(1, len(old) - 1)
        ends = [i for i in inner if old[i] != new[i] <= old[i + 1]]
        check_count = 0
        for first in inner:
            if not old[first - 1] <= new[first] != old[first]:
                continue
            base, length = self._effects.lanes - lanes[first - 1], lengths[first - 1]
            limit = first + _MAX_RUN_LENGTH
            lasts = [i for i in ends if lengths[i] < length and first <= i < limit]
            check_count += len(lasts)
            biased = base + self._bias
            for last in lasts:
                if (biased + lanes[last]) & self._mask:
                    continue
                if memory_lanes and self._exceeds_memory_limit(
                    memory_lanes[last] - memory_lanes[first - 1]
                ):
                    continue
                boundaries = old[:first] + new[first : last + 1] + old[last + 1 :]
                candidate = Candidate.from_boundaries(boundaries, self._center.shared)
                self._add_move(candidate, base + lanes[last], rejected)
                biased = base + self._bias
        steps = len(old) * (8 if self._memory is None else 16) + len(old) ** 2 // 30
        space.search_budget.consume_steps(steps + check_count * (8 + len(self._pool)) // 100)

    def scan_toggles(self, rejected: set[Candidate]) -> None:
        """Collect the moves that share one more layer, one fewer, or another one."""
        additions, removals = [(0, 0, 0, 0)], [(0, 0, 0, 0)]
        for stage, layer in self._generate_toggles():
            memory_lanes = self._memory.get_toggle_effect(stage, layer)[0] if self._memory else 0
            effect = (layer, *self._effects.get_toggle_effect(stage, layer), memory_lanes)
            (removals if layer in self._center.shared else additions).append(effect)
        is_full = self._space.count_optional_layers(self._center) >= self._space.max_shared
        self._space.search_budget.consume_steps(8 * len(additions + removals))
        for addition, removal in product(additions, removals):
            if addition[2] + removal[2] >= 0 or (is_full and not removal[0]):
                continue
            lanes = self._effects.lanes + addition[1] + removal[1]
            if (lanes + self._bias) & self._mask:
                continue
            if not (self._memory and self._exceeds_memory_limit(addition[3] + removal[3])):
                shared = {*self._center.shared, addition[0]} - {removal[0], 0}
                self._add_move(self._center._replace(shared=tuple(sorted(shared))), lanes, rejected)

    def _generate_toggles(self) -> Iterator[tuple[int, int]]:
        """Yield for each stage the best optional layer to share, and the best to stop sharing."""
        shared = set(self._center.shared)
        for stage, span in enumerate(pairwise(self._center.cuts)):
            ranked = self._space.get_sharing_candidates(*span).ranked
            unshared = [layer for layer in ranked if layer not in shared]
            for layer in unshared[:1] + [layer for layer in ranked if layer in shared][-1:]:
                yield stage, layer

    def _exceeds_memory_limit(self, memory_change: int) -> bool:
        return bool((self._memory_lanes + memory_change) & self._memory_mask)

    def _add_move(self, candidate: Candidate, lanes: int, rejected: set[Candidate]) -> None:
        self._space.search_budget.consume_steps(4 + self._space.stage_count // 8)
        if candidate in rejected or not self._space.is_allowed(candidate):
            return
        insort(self.moves, (self._pool.get_maximum(lanes) + self._cost, candidate))
        del self.moves[MAX_MOVES:]
        if len(self.moves) == MAX_MOVES:
            self._bias = self._pool.get_limit_test(self.moves[-1][0] - self._cost - 1)[0]
