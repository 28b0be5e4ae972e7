"""Plots of a plan and of a sweep. Importing this needs matplotlib, the `plot` extra."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from kvpipe_megatron.planning.comparisons import Sweep, compute_mfu_gain, evaluate_best_stock
from kvpipe_megatron.planning.estimate import ActionSpan, Timeline, build_timeline, estimate
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.report import formatting
from kvpipe_megatron.report.formatting import format_duration, format_min_gain, format_percent

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _RED, _GREY = "#0072b2", "#e69f00", "#d55e00", "#b0b0b0"
_WIDTH_INCHES = 9
_MAX_VECTOR_ACTIONS = 20_000
_STOCK_LINE: dict[str, Any] = {"color": _RED, "linestyle": "--", "label": "best stock"}
_STYLE = {
    "text.parse_math": False,  # a model's name may contain $
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
    "svg.hashsalt": "kvpipe",  # the same plan gives the same bytes
}


def render_plot(kind: str, subject: Plan | Sweep, file_type: str) -> bytes:
    """Return the `kind` plot of `subject` (loads, timeline or sweep) as `file_type`, png or svg."""
    plotters: dict[str, Callable[[Any], Figure]] = {
        "loads": plot_loads,
        "timeline": plot_timeline,
        "sweep": plot_sweep,
    }
    buffer = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plotters[kind](subject).savefig(buffer, format=file_type, metadata={"Date": None})
    return buffer.getvalue()


def plot_loads(plan: Plan) -> Figure:
    """Plot each rank's FLOPs under `plan` and under its baseline."""
    after = estimate(plan)
    divisor, unit = formatting.select_flops_unit(max(*after.baseline.rank_flops, *after.rank_flops))
    figure = _create_figure(plan.job, 4)
    axes = figure.subplots()
    ranks = np.arange(plan.partition.pp)
    for name, prediction, color, shift in (
        ("before", after.baseline, _GREY, -0.2),
        ("after", after, _BLUE, 0.2),
    ):
        loads = np.array([load / divisor for load in prediction.rank_flops])
        label = f"{name}: FIR {prediction.fir:.4f}, heaviest {loads.max():.2f} (dashed)"
        axes.bar(ranks + shift, loads, 0.4, color=color, label=label, snap=False)
        axes.axhline(loads.max(), color=color, linestyle="--", linewidth=1)
    axes.set(
        title=f"Load on each rank (simulated). After: {_describe_change(plan)}",
        xlabel="pipeline rank",
        ylabel=f"forward {unit} per sequence",
        xlim=(-0.6, len(ranks) - 0.4),
    )
    axes.xaxis.set_major_locator(_make_integer_locator(16))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_sweep(sweep: Sweep) -> Figure:
    """Plot FIR, step time and MFU against the budgets of `sweep`."""
    best, estimates = sweep.best, [point.estimate for point in sweep.points]
    curves = {"FIR": [prediction.fir for prediction in estimates]}
    if best.plan.options.hardware:
        curves["step time (s)"] = [prediction.step_seconds or 0 for prediction in estimates]
        curves["MFU (%)"] = [100 * (prediction.mfu or 0) for prediction in estimates]
    else:
        curves["step time (% of stock)"] = [100 * (1 - e.step_time_saving) for e in estimates]
        curves["MFU gain over stock (%)"] = [
            100 * gain for gain in map(compute_mfu_gain, estimates)
        ]
    figure = _create_figure(best.plan.job, 6.5)
    panels = figure.subplots(len(curves), sharex=True)
    budgets = [point.budget for point in sweep.points]
    options, saved = best.plan.options, format_percent(best.estimate.step_time_saving)
    label = f"optimum: a budget of {best.budget} saves {saved}, {format_min_gain(options)}"
    for axes, (name, values) in zip(panels, curves.items(), strict=True):
        axes.plot(budgets, values, color=_BLUE, marker="o", markersize=3)
        axes.axvline(best.budget, color=_RED, linestyle=":", linewidth=1)
        optimum = values[budgets.index(best.budget)]
        axes.plot(best.budget, optimum, "*", color=_RED, markersize=13, label=label)
        axes.set_ylabel(name)
        axes.margins(y=0.12)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(alpha=0.3)
    panels[0].set_title(f"{options.strategy}, repartition {options.repartition} (simulated)")
    if sweep.best_stock:
        stock = sweep.best_stock.estimate
        step_time = stock.step_seconds if options.hardware else 100 * (1 - stock.step_time_saving)
        panels[1].axhline(step_time, **_STOCK_LINE)
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside lower center")
    panels[-1].set_xlabel("budget: most layers shared")
    panels[-1].xaxis.set_major_locator(_make_integer_locator(16))
    figure.align_ylabels()
    return figure


def plot_timeline(plan: Plan) -> Figure:
    """Plot one simulated step of `plan` below one of its baseline."""
    before, after = build_timeline(plan.baseline), build_timeline(plan)
    pp, partitions = plan.partition.pp, (plan.job.partition, plan.partition)
    figure = _create_figure(plan.job, 1.7 + 2 * min(max(0.19 * pp, 0.6), 4))
    upper, lower = figure.subplots(2, sharex=True)
    max_step_time = max(before.step_time, after.step_time)
    for axes, step, partition in zip((upper, lower), (before, after), partitions, strict=True):
        _draw_step(axes, step, pp, partition.virtual_stages, max_step_time)
        axes.axvline(step.step_time, color="black", linewidth=1)
    lower.axvline(before.step_time, color="black", linewidth=1, linestyle=":")
    gain = formatting.format_time_change(1 - after.step_time / before.step_time, 1)
    upper.set_title(f"Before: {_describe_step(before, pp)}")
    lower.set_title(f"After: {gain} time, {_describe_step(after, pp)}; {_describe_change(plan)}")
    unit = "s" if before.is_in_seconds else "the step before is 1"
    lower.set(xlabel=f"simulated time ({unit})", xlim=(0, 1.01 * max_step_time))
    handles: list[Artist] = [
        Patch(color=_BLUE, label="forward"),
        Patch(color=_ORANGE, label="backward"),
        Patch(facecolor="white", edgecolor=_GREY, label="idle"),
    ]
    if best_stock := evaluate_best_stock(plan.job, plan.options):
        end = before.step_time * (1 - best_stock.estimate.step_time_saving)
        handles.append(lower.axvline(end, **_STOCK_LINE))
    if any(partition.virtual_stages > 1 for partition in partitions):
        handles.append(Patch(color=_lighten_color(_BLUE, 1), label="paler: a later virtual stage"))
    if after.sequence_chunk_count > 1:
        handles.append(Patch(color=_lighten_color(_BLUE, 1), label="paler: a later chunk"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def _describe_step(step: Timeline, pp: int) -> str:
    busy_fraction = sum(span.end - span.start for span in step.spans) / (pp * step.step_time)
    duration = f"{format_duration(step.step_time)}, " if step.is_in_seconds else ""
    return f"{duration}{format_percent(1 - busy_fraction, 1)} idle"


def _draw_step(
    axes: Axes, step: Timeline, pp: int, virtual_stages: int, max_step_time: float
) -> None:
    groups: dict[tuple[int, int, bool], list[ActionSpan]] = defaultdict(list)
    for span in step.spans:
        groups[span.stage, span.sequence_chunk, span.backward].append(span)
    points_per_time = 72 * _WIDTH_INCHES / max_step_time
    for (stage, chunk, backward), spans in groups.items():
        virtual_stage, rank = divmod(stage, pp)
        # One path for all of a stage's actions: a patch for each takes minutes on a long step.
        corners = np.empty((len(spans), 4, 2))
        corners[:, :, 0] = [(span.start, span.start, span.end, span.end) for span in spans]
        corners[:, :, 1] = rank + np.array([-0.43, 0.43, 0.43, -0.43])
        width_points = (spans[0].end - spans[0].start) * points_per_time
        lightness = (virtual_stage + chunk) / max(1, virtual_stages * step.sequence_chunk_count - 1)
        patch = PathPatch(
            Path.make_compound_path_from_polys(corners),
            facecolor=_lighten_color(_ORANGE if backward else _BLUE, lightness),
            edgecolor="white",
            linewidth=0.4 if width_points > 4 else 0,
            snap=False,
            rasterized=len(step.spans) > _MAX_VECTOR_ACTIONS,
        )
        axes.add_artist(patch).set_in_layout(False)
        if pp <= 16 and len(step.spans) <= 400 and width_points > 3.8 * len(str(len(spans))):
            text_color = "black" if backward or lightness > 0.5 else "white"
            font: dict[str, Any] = {"size": 6, "ha": "center", "va": "center_baseline"}
            for span in spans:
                center = (span.start + span.end) / 2
                axes.text(center, rank, str(span.microbatch + 1), color=text_color, **font)
    axes.set(ylabel="rank", ylim=(pp - 0.5, -0.5))
    axes.yaxis.set_major_locator(_make_integer_locator(min(pp, 16)))


def _lighten_color(color: str, lightness: float) -> tuple[float, float, float]:
    red, green, blue = (part + 0.55 * lightness * (1 - part) for part in to_rgb(color))
    return red, green, blue


def _make_integer_locator(max_ticks: int) -> MaxNLocator:
    return MaxNLocator(max_ticks, integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10])


def _create_figure(job: Job, height_inches: float) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, height_inches))
    title = textwrap.fill(formatting.format_job_summary(job), 100, max_lines=3)
    figure.suptitle(title, weight="bold", size=10)
    return figure


def _describe_change(plan: Plan) -> str:
    layers = plan.sharing.layers
    layer_list = formatting.format_layer_list(layers, 28)
    shared = f"layer{'s' * (len(layers) > 1)} {layer_list}" if layers else "nothing"
    granularity = formatting.format_granularity(plan)
    moved = "" if granularity == "off" else f", {granularity} moved"
    return f"{shared} shared{moved}{', Seq1F1B' * (plan.options.schedule == 'seq1f1b')}"
