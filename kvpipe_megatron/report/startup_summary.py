"""The summary that a launch logs at the end of its start-up."""

from collections.abc import Iterator, Sequence

from kvpipe_megatron.planning import recommendations
from kvpipe_megatron.planning.comparisons import evaluate_best_stock
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.report import formatting
from kvpipe_megatron.report.alternatives import (
    format_alternative,
    format_best_stock,
    format_interleave_hint,
)
from kvpipe_megatron.report.formatting import format_layer_list, format_percent
from kvpipe_megatron.report.tables import format_fields
from kvpipe_megatron.report.text import WIDTH, join_lines


def format_startup_summary(plan: Plan, notes: Sequence[str] = ()) -> str:
    """Return what `plan` changes, its gain and what other settings would gain, then `notes`."""
    saving = estimate(plan).step_time_saving
    alternatives = (
        recommendations.find_unshared_alternative(plan),
        recommendations.find_repartition_alternative(plan),
        recommendations.find_sharing_alternative(plan),
        recommendations.find_unrestricted_alternative(plan),
    )
    hints = [format_alternative(other, "--kv-pipe-") for other in alternatives if other]
    interleave_hint = format_interleave_hint(plan, "--kv-pipe-")
    hints += [interleave_hint] if interleave_hint else []
    best_stock = evaluate_best_stock(plan.job, plan.options, at_launch=True)
    return _format_box(
        ("Changed", "; ".join(_describe_changes(plan)) or "nothing"),
        ("Architecture", _describe_architecture(plan)),
        ("Predicted gain", f"{format_percent(saving)} of the step time (simulated)"),
        ("Best stock", format_best_stock(best_stock)),
        *(("Limited by", f"{feature}.") for feature in recommendations.find_search_limits(plan)),
        *(("Alternative", hint) for hint in hints or ["no other setting gains more"]),
        *(("Note", note) for note in notes),
    )


def format_skipped_summary(reason: str) -> str:
    """Return the summary of a launch that was not planned, for `reason`."""
    return _format_box(
        ("Changed", "nothing"),
        ("Architecture", "unchanged"),
        ("Predicted gain", "none"),
        ("Limited by", reason),
    )


def _describe_changes(plan: Plan) -> Iterator[str]:
    partitions = plan.job.partition, plan.partition
    if plan.partition != plan.job.partition:
        before, after = (
            formatting.format_layers_per_stage(it, plan.job.model) for it in partitions
        )
        yield f"layers per stage go from [{before}] to [{after}]"
    if slice_count := sum(map(bool, plan.partition.slice_offsets)):
        yield f"slices make {slice_count} of the stages end inside an attention or MLP"
    if plan.partition.virtual_stages != plan.job.partition.virtual_stages:
        before, after = map(formatting.format_virtual_stages, partitions)
        yield f"the schedule goes from {before} to {after}"
    if plan.sharing.layers:
        yield f"layers {format_layer_list(plan.sharing.layers)} reuse an earlier layer's K/V"
    if plan.options.schedule == "seq1f1b":
        yield f"the schedule is Seq1F1B with {plan.options.seq_chunks} chunks"


def _describe_architecture(plan: Plan) -> str:
    if not plan.sharing.layers:
        return "unchanged"
    return (
        f"CHANGED: {len(plan.sharing.layers)} of {len(plan.job.model.layers)} layers have no K/V "
        "weights, so loading this model needs KV-Pipe"
    )


def _format_box(*fields: tuple[str, str]) -> str:
    return join_lines(" KV-Pipe ".center(WIDTH, "="), format_fields(fields), "=" * WIDTH)
