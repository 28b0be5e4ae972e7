"""Several plans as text: side by side, across budgets, and after the job has changed."""

from collections import defaultdict
from collections.abc import Mapping

from kvpipe_megatron.planning import comparisons
from kvpipe_megatron.planning.comparisons import Comparison, Drift, EvaluatedPlan, Sweep
from kvpipe_megatron.planning.planner import fits_in_memory
from kvpipe_megatron.report import formatting
from kvpipe_megatron.report.alternatives import format_best_stock
from kvpipe_megatron.report.formatting import format_min_gain, format_percent
from kvpipe_megatron.report.tables import format_heading, format_plan_summary
from kvpipe_megatron.report.text import (
    WIDTH,
    format_table,
    join_lines,
    join_sections,
    wrap_paragraph,
)


def format_comparison_table(comparison: Comparison) -> str:
    """Return a row for each plan of `comparison`, then its errors."""
    rows = [{"plan": row.name, **_build_cells(row)} for row in comparison.rows]
    names_by_error = defaultdict(list)
    for name, message in comparison.errors:
        names_by_error[formatting.escape_unprintable(message)].append(name)
    errors = (
        wrap_paragraph(f"Left out ({', '.join(names)}). {message}", "  ")
        for message, names in names_by_error.items()
    )
    return join_lines(_format_rows(rows), *errors)


def format_comparison_summary(best: EvaluatedPlan, savings_by_schedule: Mapping[str, float]) -> str:
    """Return the name of the `best` plan, and its `savings_by_schedule` if it saves time."""
    savings = (f"{name} {format_percent(saving)}" for name, saving in savings_by_schedule.items())
    lines = [f"Best, {format_min_gain(best.plan.options)}: {best.name}."]
    if best.estimate.step_time_saving:
        lines.append(f"Its saving by schedule: {', '.join(savings)}.")
    return join_lines(*map(wrap_paragraph, lines))


def format_sweep(sweep: Sweep) -> str:
    """Return a row for each budget of `sweep`, and its optimum."""
    best, fastest, options = sweep.best, sweep.fastest, sweep.best.plan.options
    rows = []
    for point in sweep.points:
        row = {"": "*" if point is best else " ", "budget": str(point.budget)}
        gain = format_percent(comparisons.compute_mfu_gain(point.estimate))
        rows.append(row | _build_cells(point) | {"MFU\ngain": "" if point.estimate.mfu else gain})
    summary = (
        f"* The optimum for {options.strategy}: a budget of {best.budget} saves "
        f"{format_percent(best.estimate.step_time_saving)}, {format_min_gain(options)}."
    )
    if fastest is not best:
        saving = format_percent(fastest.estimate.step_time_saving)
        summary += f" The fastest is a budget of {fastest.budget}, which saves {saving}."
    note = "MFU gain: relative to stock. Give --hardware for MFU itself and for seconds."
    table = join_lines(_format_rows(rows), None if options.hardware else note)
    stock = f"Best stock: {format_best_stock(sweep.best_stock)}."
    heading = format_heading(best.plan.job, options)
    return join_sections(heading, table, wrap_paragraph(summary, "  "), wrap_paragraph(stock))


def format_drift(drift: Drift) -> str:
    """Return the stored, the transferred and the best plan of `drift`, and how they differ."""
    stored, best = drift.stored.plan, drift.best.plan
    is_dropped = not drift.is_partition_kept and stored.partition != stored.job.partition
    note = "The stored partition is for other stages or sizes, so the job's own is used."
    rows = (drift.stored, drift.current, drift.best_stock, drift.best)
    stored_heading = wrap_paragraph(f"Made for {formatting.format_job_summary(stored.job)}")
    return join_sections(
        join_lines(stored_heading, format_heading(best.job, best.options, "Now for ")),
        format_comparison_table(Comparison(rows=tuple(filter(None, rows)))),
        join_lines(note if is_dropped else None, wrap_paragraph(_describe_drift(drift))),
        join_lines("Best now:", format_plan_summary(best, drift.best.estimate)),
    )


def _describe_drift(drift: Drift) -> str:
    current, best = drift.current.plan, drift.best.plan
    if not drift.has_drifted:
        return "No drift: the stored plan is still the best."
    extra_count = len(current.sharing.layers) - len(best.sharing.layers)
    text = (
        f"Drift: a step of the stored plan takes {format_percent(abs(drift.regret))} "
        f"{'more' if drift.regret >= 0 else 'less'} time than one of a new plan"
    )
    if extra_count > 0 > drift.regret:
        layers = formatting.format_count(extra_count, "layer")
        text += f", but it shares {layers} more than is worth it, {format_min_gain(best.options)}"
    if current.sharing == best.sharing:
        return f"{text}. Only the partition differs, so a checkpoint can move to it."
    return f"{text}. Other shared layers make another model: a checkpoint keeps its own."


def _build_cells(row: EvaluatedPlan) -> dict[str, str]:
    plan, prediction = row.plan, row.estimate
    layers, memory, seconds = plan.sharing.layers, prediction.memory, prediction.step_seconds
    granularity, virtual_stages = formatting.format_granularity(plan), plan.partition.virtual_stages
    max_length = 12 if memory or prediction.mfu else 16
    peak = formatting.format_gib(max(rank.total for rank in memory)) if memory else ""
    return {
        "shared": str(len(layers)),
        "which": formatting.format_layer_list(layers, max_length) if layers else "",
        "moves": "" if granularity == "off" else granularity,
        "VPP": str(virtual_stages) if virtual_stages > 1 else "",
        "FIR": f"{prediction.fir:.4f}",
        "idle": "" if prediction.mfu else format_percent(prediction.idle, 1),
        "time\nsaved": format_percent(prediction.step_time_saving),
        "step": formatting.format_duration(seconds) if seconds else "",
        "MFU": format_percent(prediction.mfu, 1) if prediction.mfu else "",
        "peak\nGiB": f"!{peak}" if peak and not fits_in_memory(plan) else peak,
    }


def _format_rows(rows: list[dict[str, str]]) -> str:
    exceeds_memory = any(row["peak\nGiB"].startswith("!") for row in rows)
    note = "!: estimated not to fit in the device's memory." if exceeds_memory else None
    # The layer lists are omitted if they would make a row wrap. The header takes three lines.
    table = format_table(rows, left_aligned={"plan", "which", ""})
    if len(table.splitlines()) > len(rows) + 3 or max(map(len, table.splitlines())) > WIDTH:
        table = format_table([row | {"which": ""} for row in rows], left_aligned={"plan", ""})
    return join_lines(table, note)
