"""The search for one granularity and one number of virtual stages, from a job and its options."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from kvpipe_megatron.planning import heuristics
from kvpipe_megatron.planning.capabilities import SLICES, get_allowed_capabilities
from kvpipe_megatron.planning.cost.cost_model import CostModel, get_cost_model
from kvpipe_megatron.planning.cost.memory import get_memory_model, get_usable_bytes
from kvpipe_megatron.planning.estimate import compute_step_time
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.restrictions import (
    SLICE_CAPABILITIES,
    find_job_restrictions,
    get_sliceable_sublayers,
)
from kvpipe_megatron.planning.search.objective import Objective
from kvpipe_megatron.planning.search.optimizer import SearchResult, find_best_candidate
from kvpipe_megatron.planning.search.selection import GRANULARITIES
from kvpipe_megatron.planning.search.space import Candidate, SearchSpace
from kvpipe_megatron.planning.sharing import Sharing, build_sharing


@lru_cache(maxsize=256)  # the plans of a report have most of their searches in common
def find_fastest_candidate(
    job: Job, options: PlanOptions, at_launch: bool, effort: int = 1, virtual_stages: int = 0
) -> SearchResult:
    """Return the fastest plan for `job` at the granularity of `options`, which is not `auto`.

    `effort` multiplies the search budget, and 0 gives a quick estimate. `virtual_stages` replaces
    the job's own number. `at_launch` is as for `make_plan`.
    """
    scheduled_job = job.with_virtual_stages(virtual_stages or job.partition.virtual_stages)
    costs, limit = get_cost_model(scheduled_job, options), get_memory_limit(job, options, at_launch)
    given = get_given_layers(job, options)
    if options.repartition == "off" and not options.searches_shared_layers:
        return SearchResult(Candidate(scheduled_job.partition.cuts, given), is_optimal=True)
    min_gain = options.min_gain if options.searches_shared_layers else 0
    objective = Objective(costs, min_gain, get_baseline_step_time(job, options))
    # A layer that misses min-gain even on the slowest stage can only help a plan to fit.
    optional = find_optional_layers(costs, options, -1 if limit else objective.shared_layer_cost)
    space = SearchSpace(
        costs,
        options.repartition,
        given=given,
        optional=optional,
        max_shared=options.get_sharing_budget(len(job.model.layers)),
        memory_limit=limit,
        sliceable=find_allowed_slices(job) if options.repartition == "slices" else (),
    )
    fallbacks = _generate_fallbacks(job, options, at_launch, virtual_stages)
    return find_best_candidate(space, objective, fallbacks, effort)


def build_unshared_options(options: PlanOptions, repartition: str = "layers") -> PlanOptions:
    """Return `options` for the best partition at granularity `repartition` with nothing shared.

    The options that select shared layers are reset, so that all plans of a job reuse one search.
    """
    unused = ("strategy", "max_shared", "min_depth", "min_gain", "epsilon")
    defaults = {name: getattr(PlanOptions, name) for name in unused}
    return replace(options, layers=(), repartition=repartition, **defaults)


def get_given_layers(job: Job, options: PlanOptions) -> tuple[int, ...]:
    """Return the layers of `job` that `options` share whatever the partition is."""
    if options.layers is None and not options.searches_shared_layers:
        return tuple(heuristics.select_pattern_layers(job.model, options))
    return build_sharing(job.model, options.layers).layers if options.layers else ()


def find_optional_layers(costs: CostModel, options: PlanOptions, min_saving: int) -> list[int]:
    """Return the layers that `options` let the search share, and that can save `min_saving`."""
    if not options.searches_shared_layers:
        return []
    workload = costs.job.workload
    is_recomputed = workload.recompute in ("uniform", "block")
    return [
        layer
        for layer in heuristics.find_eligible_layers(costs.job.model, options.min_depth)
        if workload.microbatches * costs.get_sharing_saving(layer, is_recomputed)
        + costs.get_optimizer_saving(layer)
        > min_saving
    ]


def find_allowed_slices(job: Job) -> list[bool]:
    """Return by sublayer whether to slice it. If `job` allows no kind, a request gets both."""
    allowed = get_allowed_capabilities(find_job_restrictions(job)) & SLICES or SLICES
    sliceable = enumerate(get_sliceable_sublayers(job))
    return [is_sliceable and SLICE_CAPABILITIES[i % 2] in allowed for i, is_sliceable in sliceable]


def get_baseline_step_time(job: Job, options: PlanOptions) -> int:
    """Return the step time of `job` as the host would run it, with the costs of `options`."""
    options = PlanOptions(hardware=options.hardware, profile=options.profile)
    return compute_step_time(
        Plan(job=job, partition=job.partition, sharing=Sharing(), options=options)
    )


def get_memory_limit(job: Job, options: PlanOptions, at_launch: bool) -> int:
    """Return the bytes per device that a plan for `job` may use under `options`; 0 is no limit."""
    if options.memory_gib is None:
        return 0
    limit = max(1, get_usable_bytes(options.memory_gib))
    if not at_launch:
        return limit
    # `options.layers` come from the user or a checkpoint, so they count as fitting too.
    memory, cuts = get_memory_model(get_cost_model(job, options)), job.partition.cuts
    return max(limit, *(memory.get_peak_bytes(cuts, each) for each in {(), options.layers or ()}))


def _generate_fallbacks(
    job: Job, options: PlanOptions, at_launch: bool, virtual_stages: int
) -> Iterator[Candidate]:
    """Yield the quick result at the next coarser granularity, as one more starting point."""
    if (index := GRANULARITIES.index(options.repartition)) > 1:
        coarser = replace(options, repartition=GRANULARITIES[index - 1])
        yield find_fastest_candidate(job, coarser, at_launch, 0, virtual_stages).candidate
