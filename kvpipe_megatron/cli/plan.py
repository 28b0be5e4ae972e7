"""`kvpipe plan`."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.cli import output
from kvpipe_megatron.cli.parameters import OUTPUT_FILE, PlanningCommand, load_job_from_parameters
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.formats.output_file import validate_output_file, write_output
from kvpipe_megatron.formats.plan_file import write_plan
from kvpipe_megatron.inputs.job_loader import LoadedJob
from kvpipe_megatron.planning.comparisons import transfer_plan
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.restrictions import report_request_violations
from kvpipe_megatron.report.plan_report import PlanReport
from kvpipe_megatron.report.trace import format_trace, validate_timeline_size

_COST_OPTIONS = ("hardware", "profile", "device_memory")  # these apply to a saved plan too


@click.command("plan", cls=PlanningCommand)
@click.argument("model", required=False)
@click.option("--plan", metavar="FILE", help="Show a saved plan in place of searching for one.")
@click.option("--out", type=OUTPUT_FILE, help="Save the plan, for --kv-pipe-plan and check.")
@output.add_plot_option("--plot", "the loads")
@output.add_plot_option("--timeline", "a step before and after")
@click.option("--trace", type=OUTPUT_FILE, help="Write that step as JSON that Perfetto opens.")
def plan_job(
    as_json: bool,
    out: Path | None,
    plot: Path | None,
    timeline: Path | None,
    trace: Path | None,
    **parameters: Any,
) -> None:
    """Find the plan for a job, and the flags that launch it.

    MODEL is a preset, a YAML config, or a Hugging Face config.json or its directory.
    Options override it, and the launch line too.

    \b
      kvpipe plan llama2-7b --pp 8 --seq-length 8192
      kvpipe plan config.json --pp 8 --seq-length 8192 --max-shared 0
      kvpipe plan --hardware h100 -- --num-layers 32 --hidden-size 4096 ...
    """
    output.validate_distinct_paths(out, plot, timeline, trace)
    loaded = load_job_from_parameters(parameters)
    for path, kind in ((out, "plan"), (plot, "plot"), (timeline, "plot"), (trace, "trace")):
        if path:
            validate_output_file(path, kind, loaded.input_paths)
    if timeline or trace:
        validate_timeline_size(loaded.job.partition, loaded.job.workload, loaded.options)
    with report_request_violations(loaded.job, loaded.options):
        plan = _resolve_plan(loaded, parameters)
        plan_file = str(out) if out else loaded.saved_plan_path
        report = PlanReport(plan, plan_file, search=not loaded.saved_plan)
    if timeline or trace:  # `interleave auto` may have added stages
        validate_timeline_size(plan.partition, plan.job.workload, plan.options)
    output.write_plot(plot, "loads", plan, loaded)
    output.write_plot(timeline, "timeline", plan, loaded)
    if trace:
        write_output(trace, format_trace(plan), loaded.input_paths)
    if out:
        write_plan(plan, out, loaded.input_paths)
    if as_json:
        output.print_json(loaded, report.build_record())
    else:
        output.print_text(loaded, report.format_text(), output_paths=(out, plot, timeline, trace))


def _resolve_plan(loaded: LoadedJob, parameters: Mapping[str, Any]) -> Plan:
    if loaded.saved_plan is None:
        return make_plan(loaded.job, loaded.options)
    for option in fields(PlanOptions):
        if option.name not in _COST_OPTIONS and parameters[option.name] is not None:
            raise KVPipeError(
                f"{format_flag(option.name)} is a search option, but --plan skips the search. "
                "Remove the option, or plan the job again with `kvpipe check PLAN`."
            )
    # As at a launch, the memory estimate does not reject it: the table marks what does not fit.
    return transfer_plan(loaded.saved_plan, loaded.job, loaded.options)
