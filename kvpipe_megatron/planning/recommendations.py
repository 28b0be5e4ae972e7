"""What another setting would gain over a plan."""

from contextlib import suppress
from dataclasses import replace

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.capabilities import (
    NONE,
    SLICES,
    Capability,
    UnsupportedFeature,
    get_allowed_capabilities,
    select_blocking_features,
)
from kvpipe_megatron.planning.comparisons import Comparison, EvaluatedPlan, evaluate_plan
from kvpipe_megatron.planning.estimate import compute_step_time
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import build_unshared_options, fits_in_memory, make_plan
from kvpipe_megatron.planning.restrictions import find_job_restrictions, find_plan_blockers

MIN_REPORTED_GAIN = 0.001  # of the baseline's step time


def select_best_plan(comparison: Comparison) -> EvaluatedPlan:
    """Return the best row of `comparison`: trainable, then fitting, then by `objective`."""

    def get_sort_key(row: EvaluatedPlan) -> tuple[bool, bool, float]:
        return bool(find_plan_blockers(row.plan)), not fits_in_memory(row.plan), row.objective

    return min(comparison.rows, key=get_sort_key)


def find_repartition_alternative(plan: Plan) -> EvaluatedPlan | None:
    """Return the plan under `repartition auto`, if `plan` rules that out and is slower."""
    if plan.options.repartition in ("auto", "slices"):
        return None
    options = replace(plan.options, repartition="auto")
    return _find_faster_plan("repartition auto", plan, plan.job, options)


def find_interleave_alternative(plan: Plan) -> EvaluatedPlan | None:
    """Return the plan under `interleave auto`, if it beats `plan` with other virtual stages."""
    if plan.options.interleave == "auto":
        return None
    options = replace(plan.options, interleave="auto")
    other = _find_faster_plan("interleave auto", plan, plan.job, options)
    is_changed = other and other.plan.partition.virtual_stages != plan.partition.virtual_stages
    return other if is_changed else None


def find_sharing_alternative(plan: Plan) -> EvaluatedPlan | None:
    """Return the plan under `min-gain 0`, if `plan` searched for its layers and is slower."""
    if not plan.options.searches_shared_layers:
        return None
    return _find_faster_plan("min-gain 0", plan, plan.job, replace(plan.options, min_gain=0.0))


def find_unrestricted_alternative(plan: Plan) -> EvaluatedPlan | None:
    """Return the plan without the settings that limited the search for `plan`, if it is faster."""
    if not find_search_limits(plan):
        return None
    job = replace(plan.job, unsupported_features=())
    return _find_faster_plan("unrestricted", plan, job, plan.options)


def find_unshared_alternative(plan: Plan) -> EvaluatedPlan | None:
    """Return the best plan without shared layers, if `plan` has any."""
    if plan.sharing.layers:
        with suppress(KVPipeError):
            options = build_unshared_options(plan.options, plan.options.repartition)
            unshared = make_plan(plan.job, options, at_launch=not fits_in_memory(plan))
            return evaluate_plan("max-shared 0", unshared)
    return None


def find_search_limits(plan: Plan) -> tuple[UnsupportedFeature, ...]:
    """Return the settings that ruled out a choice that the options of `plan` left open."""
    options, restrictions, searched = plan.options, find_job_restrictions(plan.job), NONE
    if plan.partition.pp > 1:
        if options.repartition == "auto":
            searched = Capability.MOVE | Capability.CUT | SLICES
        elif options.repartition == "slices" and get_allowed_capabilities(restrictions) & SLICES:
            searched = SLICES
        if options.interleave == "auto" and options.schedule == "1f1b":
            searched |= Capability.INTERLEAVE
    if options.searches_shared_layers and options.max_shared != 0:
        searched |= Capability.SHARE
    return select_blocking_features(restrictions, searched)


def _find_faster_plan(
    name: str, plan: Plan, job: Job, options: PlanOptions
) -> EvaluatedPlan | None:
    try:
        other = make_plan(job, options, at_launch=not fits_in_memory(plan))
    except KVPipeError:
        return None
    gain = (compute_step_time(plan) - compute_step_time(other)) / compute_step_time(plan.baseline)
    return evaluate_plan(name, other) if gain >= MIN_REPORTED_GAIN else None
