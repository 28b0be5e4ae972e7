"""One search: round the relaxation, descend, then prove the optimum or restart the descent."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvpipe_megatron.planning.search.branch_and_bound import search_neighborhood
from kvpipe_megatron.planning.search.budget import SHORT_PIPELINE, get_step_limit
from kvpipe_megatron.planning.search.evaluator import Evaluator
from kvpipe_megatron.planning.search.local_search import LocalSearch
from kvpipe_megatron.planning.search.objective import Objective
from kvpipe_megatron.planning.search.relaxation import Relaxation, solve_relaxation
from kvpipe_megatron.planning.search.restarts import Restarts
from kvpipe_megatron.planning.search.rounding import generate_roundings
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace
from kvpipe_megatron.planning.search.stage_graph import StageGraphBuilder

# The budgets of the local search, as the number of simulations that would take as long.
QUICK_SIMULATIONS = 10
DESCENT_SIMULATIONS = 60
FREE_SLICE_SIMULATIONS = 24  # rounding leaves little to gain
RESTART_SIMULATIONS = 250
SHORT_RESTART_SIMULATIONS = 15  # for slices and for stock layouts, which have few local optima
MAX_STALLED_RESTARTS = 30
MAX_SHALLOW_LAYERS = 32  # the layout of a deeper model needs two starts and a longer descent
# The budgets of branch and bound, in steps.
EXACT_STEPS = 40_000
SMALL_EXACT_STEPS = 200_000
MAX_POLISHED_STAGES = 8


class SearchResult(NamedTuple):
    candidate: Candidate  # if nothing fits in memory, the one that came nearest
    is_optimal: bool  # proved by branch and bound


def find_best_candidate(
    space: SearchSpace, objective: Objective, fallbacks: Iterable[Candidate] = (), effort: int = 1
) -> SearchResult:
    """Minimize `objective` over `space`.

    `effort` multiplies the budgets, and 0 gives a quick estimate. Unless the optimum is proved,
    a full search also starts from the best of `fallbacks`.
    """
    evaluator, relaxation = Evaluator(space, objective), None
    if space.repartition != "off":
        relaxation = solve_relaxation(space.costs, space.memory_limit, max(1, effort))
    search = _improve_seeds(evaluator, relaxation, effort)
    if not effort:
        return SearchResult(evaluator.best.candidate, is_optimal=False)
    if space.is_enumerable and _run_branch_and_bound(evaluator, effort, space.host_cuts[-1]):
        return SearchResult(evaluator.best.candidate, is_optimal=True)
    if not space.is_continuous or space.is_small or evaluator.best.overflow:
        fallback = min(map(evaluator.evaluate_candidate, fallbacks), default=evaluator.best)
        is_short = space.has_slices or space.is_stock
        count = effort * (SHORT_RESTART_SIMULATIONS if is_short else RESTART_SIMULATIONS)
        with space.search_budget.limit_steps(get_step_limit(space.costs.schedule, count, effort)):
            search.improve_candidate(fallback.candidate)
            if relaxation and not space.has_slices:
                Restarts(evaluator, search, relaxation).run_restarts(effort * MAX_STALLED_RESTARTS)
    if space.has_slices:
        return SearchResult(search.remove_slices(), is_optimal=False)
    if space.max_shared and space.stage_count <= MAX_POLISHED_STAGES:
        _run_branch_and_bound(evaluator, effort, 1)
    return SearchResult(evaluator.best.candidate, is_optimal=False)


def _improve_seeds(evaluator: Evaluator, relaxation: Relaxation | None, effort: int) -> LocalSearch:
    space = evaluator.space
    seeds = sorted(set(map(evaluator.evaluate_candidate, _generate_seeds(evaluator, relaxation))))
    search = LocalSearch(evaluator, relaxation.paths if relaxation else ())
    is_shallow = len(space.costs.job.model.layers) <= MAX_SHALLOW_LAYERS
    has_one_start = space.is_continuous or (space.is_stock and is_shallow) or not effort
    starts = [seed.candidate for seed in seeds[: 1 if has_one_start else 2]]
    if space.max_shared and not space.has_slices:
        reselected = min(search.reselect_shared_layers(seed.candidate) for seed in seeds)[1]
        starts.insert(evaluator.evaluate_candidate(reselected) > seeds[0], reselected)
    count = effort * (FREE_SLICE_SIMULATIONS if space.is_continuous else DESCENT_SIMULATIONS)
    if space.has_slices and space.costs.job.partition.pp > SHORT_PIPELINE:
        count *= 4
    elif space.is_stock and not is_shallow:
        count *= 3
    steps = get_step_limit(space.costs.schedule, count or QUICK_SIMULATIONS, effort)
    with space.search_budget.limit_steps(steps):
        for start in starts:
            search.improve_candidate(start)
    return search


def _run_branch_and_bound(evaluator: Evaluator, effort: int, radius: int) -> bool:
    """Search within `radius` of the best candidate, and return whether the budget sufficed."""
    space = evaluator.space
    builder = StageGraphBuilder(space, evaluator.objective)
    steps = effort * (SMALL_EXACT_STEPS if space.is_small else EXACT_STEPS)
    with space.search_budget.limit_steps(steps):
        # The nearest candidates are quick to search, and a good one prunes the rest.
        while search_neighborhood(evaluator, builder, radius=1):
            pass
        if radius > 1:
            search_neighborhood(evaluator, builder, radius)
        return True
    return False


def _generate_seeds(evaluator: Evaluator, relaxation: Relaxation | None) -> Iterator[Candidate]:
    """Yield the host's partition and the roundings, with no optional layer shared and with many."""
    space, objective = evaluator.space, evaluator.objective
    ranked = space.get_sharing_candidates(0, space.host_cuts[-1]).ranked[: space.max_shared]
    if not evaluator.best.overflow:
        # In a balanced pipeline, all ranks divide what a shared layer saves.
        min_saving = objective.shared_layer_cost * sum(space.costs.get_sublayer_times())
        time = relaxation.lower_bound if relaxation else objective.baseline_step_time
        ranked = tuple(
            n for n in ranked if space.costs.get_sharing_saving(n, False) * time > min_saving
        )
    choices = [space.given, tuple(sorted(space.given + ranked))]
    # With free slices, each of these layers saves as much as any other.
    for shared in choices[1:] if space.is_continuous else dict.fromkeys(choices):
        yield space.host_candidate._replace(shared=shared)
        if relaxation:
            yield from generate_roundings(space, relaxation, shared)
