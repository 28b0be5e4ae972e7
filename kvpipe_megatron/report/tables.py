"""One plan as text: its stages before and after, and its predicted gain."""

from collections.abc import Iterable, Sequence

from kvpipe_megatron.planning.comparisons import recommend_seq_chunks
from kvpipe_megatron.planning.cost.cost_model import group_by_stage
from kvpipe_megatron.planning.estimate import Estimate, estimate
from kvpipe_megatron.planning.heuristics import find_eligible_layers
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import restrict_options
from kvpipe_megatron.planning.recommendations import find_search_limits
from kvpipe_megatron.planning.restrictions import find_plan_blockers
from kvpipe_megatron.report import formatting
from kvpipe_megatron.report.formatting import (
    format_gib,
    format_layer_list,
    format_percent,
    format_stage_layers,
)
from kvpipe_megatron.report.text import format_table, join_lines, join_sections, wrap_paragraph


def format_plan(plan: Plan) -> str:
    """Return the tables and the summary of `plan`, for a launch log."""
    prediction = estimate(plan)
    return join_sections(
        format_heading(plan.job, plan.options),
        format_stage_table(plan, prediction),
        format_rank_table(plan, prediction),
        format_plan_summary(plan, prediction),
    )


def format_heading(job: Job, options: PlanOptions, prefix: str = "") -> str:
    """Return `prefix`, the sizes of `job`, and the source of costs that `options` select."""
    basis = "from FLOPs alone, with free links"
    if hardware := options.hardware:
        basis = f"for {hardware} at {hardware.efficiency:.0%} of {hardware.tflops:g} TFLOP/s"
    if options.profile:
        links = f"the links of {hardware}" if hardware else "free links"
        device = formatting.escape_unprintable(str(options.profile))
        basis = f"from a profile measured on {device}, with {links}"
    lines = (prefix + formatting.format_job_summary(job), f"All figures are simulated {basis}.")
    return join_lines(*map(wrap_paragraph, lines))


def format_stage_table(plan: Plan, prediction: Estimate) -> str:
    """Return each stage's layers in `plan` and its load in `prediction`, beside the baseline's."""
    unit, before, after = _format_loads(prediction.baseline.stage_flops, prediction.stage_flops)
    shared = group_by_stage(plan.partition.cuts, plan.sharing.layers)
    kv_bytes = prediction.crossing_bytes
    # With another number of virtual stages, only the ranks are comparable.
    has_same_stages = len(before) == len(after)
    old_stages = plan.job.partition.stages
    rows = [
        {
            "stage": str(index) if plan.partition.virtual_stages > 1 else "",
            "rank": str(stage.rank),
            "layers\nbefore": format_stage_layers(old_stages[index]) if has_same_stages else "",
            f"{unit}\nbefore": before[index] if has_same_stages else "",
            "layers\nafter": format_stage_layers(stage),
            f"{unit}\nafter": after[index],
            "shared": format_layer_list(shared[index]) if shared[index] else "",
            "K/V in": formatting.format_bytes(kv_bytes[index]) if kv_bytes[index] else "",
        }
        for index, stage in enumerate(plan.partition.stages)
    ]
    notes = [f"{unit}: one sequence, forward, with the LM head on the last stage."]
    if any(kv_bytes):
        notes.append("K/V in: what each micro-batch's transfer to the stage gains, per device.")
    if plan.partition.has_slices:
        notes.append("After a layer's number, a is its attention and m its MLP. [start:stop] is a")
        notes.append(
            "slice of KV groups or FFN columns: its boundary sends twice the hidden states."
        )
    elif not plan.partition.has_whole_layers:
        notes.append("After a layer's number, a is its attention alone and m its MLP alone.")
    return join_lines(format_table(rows, left_aligned={"shared"}), *notes)


def format_rank_table(plan: Plan, prediction: Estimate) -> str | None:
    """Return each rank's load if `plan` is interleaved, and its memory if `prediction` has it."""
    baseline, memory, note = prediction.baseline, prediction.memory, None
    columns = {"rank": list(map(str, range(plan.partition.pp)))}
    if max(plan.partition.virtual_stages, plan.job.partition.virtual_stages) > 1:
        unit, before, after = _format_loads(baseline.rank_flops, prediction.rank_flops)
        columns |= {f"{unit}\nbefore": before, f"{unit}\nafter": after}
    if baseline.memory and memory:
        columns["GiB\nbefore"] = [format_gib(rank.total) for rank in baseline.memory]
        columns["GiB\nafter"] = [format_gib(rank.total) for rank in memory]
        columns["of which\nstate"] = [format_gib(rank.state) for rank in memory]
        columns["of which\nactivations"] = [format_gib(rank.activations) for rank in memory]
        limit = f", of {plan.options.memory_gib:.4g}" if plan.options.memory_gib else ""
        note = f"GiB: the peak per device{limit}. State is weights, gradients and optimizer."
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return (
        join_lines(format_table(rows), note and wrap_paragraph(note)) if len(columns) > 1 else None
    )


def format_plan_summary(plan: Plan, prediction: Estimate) -> str:
    """Return what `plan` changes, the gain in `prediction`, and the settings that limit it."""
    baseline, cache_saving = prediction.baseline, prediction.kv_cache_saving
    fields = {"Shared layers": _describe_sharing(plan), "Partition": "unchanged"}
    if plan.partition != plan.job.partition:
        layer_counts = formatting.format_layers_per_stage(plan.partition, plan.job.model)
        fields["Partition"] = f"layers per stage become {layer_counts}"
    if plan.partition.virtual_stages != plan.job.partition.virtual_stages:
        partitions = (plan.job.partition, plan.partition)
        fields["Schedule"] = " -> ".join(map(formatting.format_virtual_stages, partitions))
    if prediction.chunk_lengths:
        lengths, count = ", ".join(map(str, prediction.chunk_lengths)), recommend_seq_chunks(plan)
        fields["Schedule"] = f"Seq1F1B, in chunks of {lengths} tokens"
        fields["Recommended"] = f"{count} chunks" if count > 1 else "1F1B, with no chunks"
    fields["FIR"] = f"{baseline.fir:.4f} -> {prediction.fir:.4f} (the heaviest rank over the mean)"
    fields["Idle"] = " -> ".join(map(format_percent, (baseline.idle, prediction.idle)))
    fields["Step time"] = f"{_describe_step_time(prediction)} (simulated)"
    if baseline.mfu and prediction.mfu:
        before, after = format_percent(baseline.mfu), format_percent(prediction.mfu)
        fields["MFU"] = f"{before} -> {after} (simulated)"
    cache_change = f"{format_percent(cache_saving)} less when decoding"
    fields["KV cache"] = cache_change if cache_saving else "unchanged"
    blockers = [("Blocked by", f"{feature}.") for feature in find_plan_blockers(plan)]
    limits = [("Limited by", f"{feature}.") for feature in find_search_limits(plan)]
    fields["Trainable"] = "no, so this is only an estimate" if blockers else "yes"
    return format_fields([*fields.items(), *blockers, *limits])


def format_fields(fields: Iterable[tuple[str, str]]) -> str:
    """Return the (label, text) pairs of `fields` in two columns."""
    lines = (f"{label:<15}{formatting.escape_unprintable(text)}" for label, text in fields)
    return join_lines(*(wrap_paragraph(line, " " * 15) for line in lines))


def _format_loads(before: Sequence[int], after: Sequence[int]) -> tuple[str, list[str], list[str]]:
    """Return a unit, then `before` and `after` in it, with four digits for the largest."""
    largest = max(*before, *after)
    divisor, unit = formatting.select_flops_unit(largest)
    decimals = max(0, 4 - len(str(largest // divisor)))
    old, new = ([f"{load / divisor:.{decimals}f}" for load in loads] for loads in (before, after))
    return unit, old, new


def _describe_step_time(prediction: Estimate) -> str:
    saving = prediction.step_time_saving
    text = formatting.format_time_change(saving) if saving else "unchanged"
    if (before := prediction.baseline.step_seconds) and (after := prediction.step_seconds):
        return f"{text}, {' -> '.join(map(formatting.format_duration, (before, after)))}"
    return f"{text} than under stock 1F1B" if saving and prediction.chunk_lengths else text


def _describe_sharing(plan: Plan) -> str:
    layers, sources = plan.sharing.layers, {source for _, source in plan.sharing.pairs}
    model, options = plan.job.model, restrict_options(plan.job, plan.options)
    if layers:
        return (
            f"{format_layer_list(layers)} ({len(layers)} of {len(model.layers)}), "
            f"reusing the K/V of layer{'s' * (len(sources) > 1)} {format_layer_list(sources, 40)}"
        )
    if options.layers is not None or options.get_sharing_budget(len(model.layers)) == 0:
        return "none"
    if not find_eligible_layers(model, options.min_depth):
        return f"none: no layer past min-depth {options.min_depth:g} has a compatible source"
    return f"none, {formatting.format_min_gain(options)}" if options.strategy == "exact" else "none"
