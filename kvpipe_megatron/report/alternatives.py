"""One-line descriptions of what other settings, and the host by itself, would gain."""

from kvpipe_megatron.planning.capabilities import Capability, select_blocking_features
from kvpipe_megatron.planning.comparisons import EvaluatedPlan
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.recommendations import find_interleave_alternative
from kvpipe_megatron.planning.restrictions import find_job_restrictions
from kvpipe_megatron.report.formatting import format_percent, format_virtual_stages


def format_alternative(other: EvaluatedPlan, flag_prefix: str) -> str:
    """Return what `other` would save, and its option after `flag_prefix`: `--` or `--kv-pipe-`."""
    setting = flag_prefix + other.name
    if other.name == "unrestricted":
        setting = "Without those limits, a plan"
    saving, shared_count = other.estimate.step_time_saving, len(other.plan.sharing.layers)
    return f"{setting} would save {format_percent(saving)}, with {shared_count} shared."


def format_interleave_hint(plan: Plan, flag_prefix: str) -> str | None:
    """Return what `interleave auto`, after `flag_prefix`, would gain over `plan`.

    Return None if the option is already set, or if the job's schedule cannot be interleaved.
    """
    options, flag = plan.options, f"{flag_prefix}interleave auto"
    if options.interleave == "auto" or options.schedule != "1f1b" or plan.partition.pp == 1:
        return None
    if limits := select_blocking_features(find_job_restrictions(plan.job), Capability.INTERLEAVE):
        return f"{flag} is ruled out by {', '.join(dict.fromkeys(item.name for item in limits))}."
    if (other := find_interleave_alternative(plan)) is None:
        return f"{flag} would gain nothing."
    saving = format_percent(other.estimate.step_time_saving)
    return f"{flag} would save {saving}, with {format_virtual_stages(other.plan.partition)}."


def format_best_stock(best_stock: EvaluatedPlan | None) -> str:
    """Return what `best_stock`, the host's best layout and interleaving, saves."""
    if best_stock is None:
        return "no layout is estimated to fit in memory"
    plan, prediction = best_stock.plan, best_stock.estimate
    idle = f"{format_percent(prediction.idle)} idle"
    if plan.partition == plan.job.partition:
        return f"the job's own layout ({idle})"
    saving = format_percent(prediction.step_time_saving)
    return f"a layout with {format_virtual_stages(plan.partition)} saves {saving} ({idle})"
