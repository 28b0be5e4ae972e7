"""The best partition if the layers' work could be divided at any point.

A stage's time is then linear in its share of the work, and the step time is the longest of many
paths that are each linear in the shares. Cutting planes minimize that maximum: a linear program
over the known paths proposes shares, and simulating them yields another path.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from math import fsum, inf
from operator import add, mul
from typing import NamedTuple

from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.memory import get_memory_model
from kvpipe_megatron.planning.schedules.simulator import (
    CriticalPath,
    get_simulation_cost,
    simulate_stages,
)
from kvpipe_megatron.planning.search.budget import SHORT_PIPELINE, SearchBudget, get_step_limit
from kvpipe_megatron.planning.search.linear_program import PackingProgram

MAX_GAP = 6e-4  # between the best step time and the lower bound, as a fraction
SIMULATIONS_PER_VARIABLE = 3  # and one more past SHORT_PIPELINE
# Each simulation is this far from the best shares towards the program's. A full step oscillates.
STEP_SIZE = 0.3
MAX_KNOTS = 33  # without interleaving


class Relaxation(NamedTuple):
    shares: tuple[float, ...]  # by stage, of the layers' work with nothing shared
    fixed_shares: tuple[float, ...]  # the stage's other work, such as the LM head, in that unit
    lower_bound: int  # on the step time; only approximate, as the program has few variables
    paths: tuple[CriticalPath, ...]


@lru_cache(maxsize=8)
def solve_relaxation(costs: CostModel, memory_limit: int, effort: int = 1) -> Relaxation:
    """Relax the job of `costs`. A `memory_limit` of 0 is none, and `effort` scales the budget."""
    return _CuttingPlanes(costs, memory_limit).minimize_step_time(effort)


def rescale_shares(relaxation: Relaxation, pp: int, work_ratio: float) -> list[float]:
    """Return the shares if the layers' work shrinks to `work_ratio`: all `pp` ranks gain alike."""
    shares, fixed = list(relaxation.shares), relaxation.fixed_shares
    scale = (work_ratio + fsum(fixed)) / (1 + fsum(fixed))
    for rank in range(pp):
        if total := fsum(shares[rank::pp]):
            factor = max(0.0, scale - (1 - scale) * fsum(fixed[rank::pp]) / total)
            shares[rank::pp] = [share * factor for share in shares[rank::pp]]
    total = fsum(shares)
    return [share / total for share in shares] if total else list(relaxation.shares)


class _CuttingPlanes:
    def __init__(self, costs: CostModel, memory_limit: int) -> None:
        self._costs, self._schedule, self._pp = costs, costs.schedule, costs.job.partition.pp
        self._stage_count, self._memory_limit = costs.last_stage + 1, memory_limit
        self._budget = SearchBudget()
        self._basis = _build_basis(self._pp, self._stage_count)
        self._program = PackingProgram(len(self._basis), self._budget)
        self._fixed_times, self._layer_times = self._linearize_times()
        self._flat_fixed_times = list(chain.from_iterable(self._fixed_times))
        self._memory_rows = list(self._generate_memory_rows()) if memory_limit else []

    def minimize_step_time(self, effort: int) -> Relaxation:
        layer_work = _sum_compute_time(self._layer_times) or 1
        fixed = tuple(_sum_compute_time(times) / layer_work for times in self._fixed_times)
        best = _balance_shares(fixed, self._pp)
        scale, path = self._simulate_shares(best)
        best_time = inf if self._find_memory_violation(best) else scale
        paths = dict.fromkeys([*map(self._build_rank_path, range(self._pp)), path])
        lower_bound = 0.0
        per_variable = SIMULATIONS_PER_VARIABLE + (self._pp > SHORT_PIPELINE)
        count = effort * (self._pp + per_variable * len(self._basis))
        with self._budget.limit_steps(get_step_limit(self._schedule, 2 * count, effort)):
            for path in paths:
                self._add_path(path, scale)
            for _ in range(count):
                if not (solution := self._solve_program()):
                    break
                total = fsum(solution)
                lower_bound = max(lower_bound, scale / total)
                if best_time <= lower_bound * (1 + MAX_GAP):
                    break
                step = STEP_SIZE if best_time < inf else 1
                shares = [a + step * (b / total - a) for a, b in zip(best, solution, strict=True)]
                time, path = self._simulate_shares(shares)
                if time < best_time:
                    best, best_time = shares, time
                paths[path] = None
                self._add_path(path, scale)
        return Relaxation(tuple(best), fixed, int(lower_bound), tuple(paths))

    def _linearize_times(self) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
        """Return each stage's times without layers, and the times of all layers together."""
        costs, end = self._costs, len(self._costs.sublayers)
        fixed = [costs.get_chunk_times(stage, 0, 0, ()) for stage in range(self._stage_count)]
        whole = costs.get_chunk_times(0, 0, end, ())
        layer_times = tuple(a - b for a, b in zip(whole, fixed[0], strict=True))
        # Block recompute repeats some layers of every stage, and not only of the first.
        size = -(-end // self._stage_count)
        recomputed = costs.get_recompute_end(0, size) / size - costs.get_recompute_end(0, end) / end
        extra = list(layer_times)
        extra[1::4] = [
            b + int(recomputed * f) for f, b in zip(extra[::4], extra[1::4], strict=True)
        ]
        return fixed, tuple(extra)

    def _generate_memory_rows(self) -> Iterator[list[float]]:
        """Yield rows with `dot(row, shares) <= 0` if a rank's peak is within the limit."""
        memory, pp = get_memory_model(self._costs), self._pp
        layer_count = len(self._costs.sublayers) // 2
        # The secant between the two whole-layer sizes that are nearest to an even share.
        size = min(layer_count // self._stage_count, layer_count - 1)
        for rank in range(pp):
            lines = []
            for stage in range(rank, self._stage_count, pp):
                start = 2 * min(stage * size, layer_count - size - 1)
                low, high = (
                    memory.get_stage_memory(stage, start, start + 2 * count, ())
                    for count in (size, size + 1)
                )
                slope = [b - a for a, b in zip(low, high, strict=True)]
                lines.append(([a - size * b for a, b in zip(low, slope, strict=True)], slope))
            largest = max(range(len(lines)), key=lambda index: lines[index][0][2])
            for peak in sorted(memory.peaks[rank]):
                slopes, excess = [0] * self._stage_count, -self._memory_limit
                for index, (intercept, slope) in enumerate(lines):
                    multipliers = (1, peak[index], index == largest)
                    excess += sum(map(mul, intercept, multipliers))
                    slopes[rank + index * pp] = layer_count * sum(map(mul, slope, multipliers))
                yield [(slope + excess) / self._memory_limit for slope in slopes]

    def _find_memory_violation(self, shares: Sequence[float]) -> list[float] | None:
        self._budget.consume_steps(len(self._memory_rows) * (1 + len(shares) // 20))
        excess = [fsum(map(mul, row, shares)) for row in self._memory_rows]
        is_violated = excess and max(excess) > 1e-7 * fsum(shares)
        return self._memory_rows[excess.index(max(excess))] if is_violated else None

    def _solve_program(self) -> list[float] | None:
        """Return shares divided by the relative step time, or None if none fit in memory."""
        while (factors := self._program.solve_program()) and fsum(factors) > 1e-6:
            solution = [0.0] * self._stage_count
            for factor, vector in zip(factors, self._basis, strict=True):
                for stage, weight in vector:
                    solution[stage] += factor * weight
            if not (row := self._find_memory_violation(solution)):
                return solution
            self._add_constraint(row, 0)
        return None

    def _simulate_shares(self, shares: Sequence[float]) -> tuple[int, CriticalPath]:
        self._budget.consume_steps(get_simulation_cost(self._schedule))
        scaled = [int(share * time) for share in shares for time in self._layer_times]
        times = zip(
            *[map(add, self._flat_fixed_times, scaled)] * len(self._layer_times), strict=True
        )
        return simulate_stages(self._schedule, times)

    def _add_path(self, path: CriticalPath, scale: int) -> None:
        # The shares sum to 1, so a constant can be added to every coefficient.
        constant = sum(map(mul, chain.from_iterable(path), self._flat_fixed_times))
        row = [(constant + sum(map(mul, counts, self._layer_times))) / scale for counts in path]
        self._add_constraint(row, 1)

    def _add_constraint(self, row: Sequence[float], limit: float) -> None:
        reduced = [
            fsum([row[stage] * weight for stage, weight in vector]) for vector in self._basis
        ]
        self._program.add_constraint(reduced, limit)

    def _build_rank_path(self, rank: int) -> CriticalPath:
        """Return the path that reaches `rank`, runs all of its actions, and returns to stage 0."""
        count, chunk_count = self._schedule.microbatch_count, self._schedule.sequence_chunk_count
        path = []
        for stage in range(self._stage_count):
            is_own = stage % self._pp == rank
            counts = [count * is_own, count * is_own, 0, int(is_own)] * chunk_count
            if stage <= rank:
                counts[:3] = max(1, counts[0]), max(1, counts[1]), 2
            path.append(tuple(counts))
        return tuple(path)


def _build_basis(pp: int, stage_count: int) -> list[list[tuple[int, float]]]:
    """Return the program's variables, each as (stage, weight) pairs whose weights sum to 1.

    With interleaving, the shares of each virtual stage are interpolated between a few ranks. The
    ranks in between are alike, so that loses little and keeps the program small.
    """
    knot_set = {0, (pp - 1) // 2, max(0, pp - 2), pp - 1}
    if stage_count == pp:
        knot_set.update(range(0, pp, 1 + pp // MAX_KNOTS))
    elif pp > SHORT_PIPELINE:
        knot_set.update((pp // 4, pp - 1 - pp // 4))
    knots = sorted(knot_set)
    vectors = []
    for low, knot, high in zip([-1, *knots], knots, [*knots[1:], pp], strict=False):
        weights = [
            min((rank - low) / (knot - low), (high - rank) / (high - knot))
            for rank in range(low + 1, high)
        ]
        vectors.append([(rank, each / fsum(weights)) for rank, each in enumerate(weights, low + 1)])
    return [
        [(first + rank, weight) for rank, weight in vector]
        for first in range(0, stage_count, pp)
        for vector in vectors
    ]


def _sum_compute_time(times: Sequence[int]) -> int:
    return sum(times[::4]) + sum(times[1::4])


def _balance_shares(fixed: Sequence[float], pp: int) -> list[float]:
    """Return the shares that equalize first the `pp` ranks, then each rank's stages."""
    shares = [0.0] * len(fixed)
    rank_shares = _level_loads([fsum(fixed[rank::pp]) for rank in range(pp)], 1)
    for rank, rank_share in enumerate(rank_shares):
        shares[rank::pp] = _level_loads(fixed[rank::pp], rank_share)
    return shares


def _level_loads(loads: Sequence[float], amount: float) -> list[float]:
    """Divide `amount` so that the smallest of `loads` rise to a common level."""
    ordered = sorted(loads)
    level = min((amount + fsum(ordered[:count])) / count for count in range(1, len(loads) + 1))
    return [max(0.0, level - load) for load in loads]
