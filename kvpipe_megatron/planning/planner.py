"""From a job and its options to a plan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning import heuristics
from kvpipe_megatron.planning.capabilities import SLICES, Capability, get_allowed_capabilities
from kvpipe_megatron.planning.cost.cost_model import get_cost_model
from kvpipe_megatron.planning.cost.memory import get_memory_model, get_usable_bytes
from kvpipe_megatron.planning.estimate import compute_rank_memory, compute_step_time
from kvpipe_megatron.planning.hardware import GIB
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.restrictions import find_job_restrictions, report_request_violations
from kvpipe_megatron.planning.search.plan_search import PlanSearch
from kvpipe_megatron.planning.search.selection import GRANULARITIES
from kvpipe_megatron.planning.search.single_search import (
    build_unshared_options as build_unshared_options,
)
from kvpipe_megatron.planning.search.single_search import (
    find_allowed_slices,
    get_memory_limit,
)
from kvpipe_megatron.planning.search.space import Candidate
from kvpipe_megatron.planning.sharing import build_sharing

MAX_FULL_SWEEP_POINTS = 9


def make_plan(
    job: Job, options: PlanOptions | None = None, *, at_launch: bool = False, effort: int = 1
) -> Plan:
    """Plan `job` under `options`. The result is the same on every rank and machine.

    Raises KVPipeError if no plan fits in memory. With `at_launch`, the memory limit is at least
    the estimate for the host's own partition, so the estimate never stops a job that could run.
    `effort` multiplies the search budget, and 0 gives a quick estimate.
    """
    options = options or PlanOptions()
    with report_request_violations(job, options):
        candidate = _select_candidate(job, options, at_launch, effort)
    partition = Partition.from_boundaries(job.partition.pp, candidate.boundaries)
    sharing = build_sharing(job.model, candidate.shared)
    plan = Plan(job=job, partition=partition, sharing=sharing, options=options)
    _validate_memory(plan, get_memory_limit(job, options, at_launch))
    return plan


def make_stock_plan(job: Job, options: PlanOptions, *, at_launch: bool = False) -> Plan:
    """Return the fastest layout and interleaving with which the host runs `job` by itself.

    `options` give the costs and the memory limit, and `at_launch` is as for `make_plan`.
    """
    can_move = Capability.MOVE in get_allowed_capabilities(find_job_restrictions(job))
    options = build_unshared_options(options.with_1f1b_schedule, "layers" if can_move else "off")
    options = replace(options, interleave="auto", min_move_gain=0.0)
    return make_plan(job, options, at_launch=at_launch)


def make_sweep_plans(job: Job, options: PlanOptions, budgets: Sequence[int]) -> dict[int, Plan]:
    """Plan `job` under `options` with each of the ascending `budgets` as max-shared.

    A budget without a plan is left out, and if all are, the first error is raised. In a long
    sweep, only the first and the last budget get a full search.
    """
    plans: dict[int, Plan] = {}
    errors, previous = [], None
    for budget in budgets:
        is_full = len(budgets) <= MAX_FULL_SWEEP_POINTS or budget in (budgets[0], budgets[-1])
        try:
            plan = make_plan(job, replace(options, max_shared=budget), effort=int(is_full))
        except KVPipeError as error:
            errors.append(error)
            continue
        # A search that is not exhaustive may miss what it found with a smaller budget.
        if options.strategy == "exact" and previous:
            plan = min(plan, replace(previous, options=plan.options), key=compute_step_time)
        plans[budget] = previous = plan
    if not plans:
        raise errors[0]
    return plans


def reserve_headroom(job: Job, options: PlanOptions, device_gib: float) -> PlanOptions:
    """Return `options` with the memory limit for a device whose size the user did not give.

    The estimate omits some buffers, so `auto` uses only half of what Megatron's own assignment is
    estimated to leave free.
    """
    if options.repartition == "auto":
        memory = get_memory_model(get_cost_model(job, options))
        baseline_bytes = memory.get_peak_bytes(job.partition.cuts, ())
        device_gib *= min(1, (1 + baseline_bytes / get_usable_bytes(device_gib)) / 2)
    return replace(options, device_memory=device_gib)


def fits_in_memory(plan: Plan) -> bool:
    """Return whether the memory estimate of `plan` is within its options' limit."""
    limit = get_memory_limit(plan.job, plan.options, at_launch=False)
    return not limit or max(rank.total for rank in compute_rank_memory(plan)) <= limit


def restrict_options(job: Job, options: PlanOptions) -> PlanOptions:
    """Narrow what `options` leave to the planner to what `job` allows. Explicit requests stay."""
    allowed, pp = get_allowed_capabilities(find_job_restrictions(job)), job.partition.pp
    is_auto = options.repartition == "auto"
    if is_auto:
        can_slice = bool(allowed & SLICES) and any(find_allowed_slices(job))
        can_move = Capability.MOVE in allowed and pp > 1
        granularity = can_move and 1 + (Capability.CUT in allowed) + can_slice
        options = replace(options, repartition=GRANULARITIES[granularity])
    if Capability.INTERLEAVE not in allowed or options.schedule != "1f1b":
        options = replace(options, interleave="keep")
    # One stage has no imbalance, so only a requested budget is a reason to change the model.
    is_balanced = is_auto and pp == 1 and options.max_shared is None
    cannot_share = Capability.SHARE not in allowed or is_balanced or options.max_shared == 0
    if options.searches_shared_layers and cannot_share:
        return build_unshared_options(options, options.repartition)
    return options


@lru_cache(maxsize=16)  # a report asks for some plans twice
def _select_candidate(job: Job, options: PlanOptions, at_launch: bool, effort: int) -> Candidate:
    if options.layers is None and options.strategy == "balanced":
        unshared = build_unshared_options(options, options.repartition)
        candidate = _select_candidate(job, unshared, at_launch, effort)
        partition = Partition.from_boundaries(job.partition.pp, candidate.boundaries)
        costs = get_cost_model(job.with_virtual_stages(partition.virtual_stages), options)
        shared = heuristics.select_balanced_layers(costs, partition, options)
        return candidate._replace(shared=tuple(shared))
    restricted, requests_slices = restrict_options(job, options), options.repartition == "slices"
    return PlanSearch(job, restricted, at_launch, effort, requests_slices).find_plan()


def _validate_memory(plan: Plan, limit: int) -> None:
    totals = [rank.total for rank in compute_rank_memory(plan)] if limit else [0]
    if max(totals) > limit:
        move = "allow repartition layers, " if plan.options.repartition == "off" else ""
        raise KVPipeError(
            f"No plan fits in memory: the nearest found needs about {max(totals) / GIB:.3g} GiB on "
            f"rank {totals.index(max(totals))}, and a plan may use {limit / GIB:.3g} GiB on a "
            f"device of {plan.options.memory_gib:.3g}. Raise TP or PP, recompute activations, "
            f"{move}or give a larger device-memory."
        )
