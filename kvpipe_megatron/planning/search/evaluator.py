"""Simulates candidates, and keeps the best of them."""

from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.memory import StageMemory, get_memory_model
from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.schedules.simulator import (
    CriticalPath,
    get_simulation_cost,
    simulate_stages,
)
from kvpipe_megatron.planning.search.objective import Objective
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace

Vector = TypeVar("Vector", bound=tuple[int, ...])
StageFunction = Callable[[int, StageBoundary, StageBoundary, frozenset[int]], tuple[int, ...]]


class Evaluation(NamedTuple):
    """Lower is better, so any plan that fits in memory beats any that does not."""

    overflow: int  # bytes past the limit
    score: int
    value: int  # the step time plus the cost of the optional shared layers
    candidate: Candidate
    path: CriticalPath


class Evaluator:
    def __init__(self, space: SearchSpace, objective: Objective) -> None:
        """Evaluate candidates of `space` by `objective`, starting with the host's partition."""
        self.space, self.objective = space, objective
        self.get_stage_times, self.get_stage_memory = _build_stage_functions(space.costs)
        self.simulation_cost = get_simulation_cost(space.costs.schedule)
        self._evaluations: dict[Candidate, Evaluation] = {}
        self.best = self._simulate_candidate(space.host_candidate)

    def evaluate_candidate(self, candidate: Candidate) -> Evaluation:
        """Return the evaluation of `candidate`. A new one consumes search steps."""
        evaluation = self._evaluations.get(candidate)
        is_new, evaluation = evaluation is None, evaluation or self._simulate_candidate(candidate)
        if evaluation < self.best and self.space.is_allowed(candidate):
            self.best = evaluation
        self.space.search_budget.consume_steps(self.simulation_cost if is_new else 1)
        return evaluation

    def get_critical_paths(self) -> list[CriticalPath]:
        return [evaluation.path for evaluation in self._evaluations.values()]

    def get_flattened_stage_times(self, candidate: Candidate) -> list[tuple[int, ...]]:
        """Return the flattened times of each stage of `candidate`."""
        return _map_stages(self.get_stage_times, candidate)

    def get_memory_path(self, candidate: Candidate) -> tuple[StageMemory, ...]:
        """Return the multipliers of the stages' memory in the peak of `candidate`."""
        stages = _map_stages(self.get_stage_memory, candidate)
        return tuple(get_memory_model(self.space.costs).get_peak_multipliers(stages))

    def _simulate_candidate(self, candidate: Candidate) -> Evaluation:
        space, overflow = self.space, 0
        time, path = simulate_candidate(space.costs, candidate)
        if space.memory:
            ranks = space.memory.sum_by_rank(_map_stages(self.get_stage_memory, candidate))
            overflow = max(0, max(rank.total for rank in ranks) - space.memory_limit)
        value = time + self.objective.shared_layer_cost * space.count_optional_layers(candidate)
        score = self.objective.compute_score(candidate, time)
        self._evaluations[candidate] = Evaluation(overflow, score, value, candidate, path)
        return self._evaluations[candidate]


@lru_cache(maxsize=512)  # the searches of one job have candidates in common
def simulate_candidate(costs: CostModel, candidate: Candidate) -> tuple[int, CriticalPath]:
    """Return the step time and the critical path of `candidate` under `costs`."""
    return simulate_stages(costs.schedule, _map_stages(_build_stage_functions(costs)[0], candidate))


def _map_stages(
    function: Callable[[int, StageBoundary, StageBoundary, frozenset[int]], Vector],
    candidate: Candidate,
) -> list[Vector]:
    shared, spans = frozenset(candidate.shared), enumerate(pairwise(candidate.boundaries))
    return [function(stage, start, stop, shared) for stage, (start, stop) in spans]


@lru_cache(maxsize=8)
def _build_stage_functions(
    costs: CostModel,
) -> tuple[
    StageFunction, Callable[[int, StageBoundary, StageBoundary, frozenset[int]], StageMemory]
]:
    """Return cached functions for a stage's times and memory, which all searches of a job share."""

    def get_memory(
        stage: int, start: StageBoundary, stop: StageBoundary, shared: Collection[int]
    ) -> StageMemory:
        return get_memory_model(costs).get_sliced_memory(stage, start, stop, shared)

    return _cache_by_stage(costs, costs.get_sliced_times), _cache_by_stage(costs, get_memory)


def _cache_by_stage(
    costs: CostModel,
    function: Callable[[int, StageBoundary, StageBoundary, frozenset[int]], Vector],
) -> Callable[[int, StageBoundary, StageBoundary, frozenset[int]], Vector]:
    """Cache `function` by the shared layers that can affect the stage."""
    cached = lru_cache(maxsize=2**16)(function)
    last_layers = [layer or 0 for layer in (*costs.next_attention[1:], None)]

    @lru_cache(maxsize=2**16)
    def get_time_vector(
        stage: int, start: StageBoundary, stop: StageBoundary, shared: frozenset[int]
    ) -> Vector:
        if shared:
            last_layer = max(stop.layer, last_layers[stop.sublayer])
            shared = shared.intersection(range(start.layer, last_layer + 1))
        return cached(stage, start, stop, shared)

    return get_time_vector
