"""`kvpipe check`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.cli.output import print_json, print_text
from kvpipe_megatron.cli.parameters import OUTPUT_FILE, PlanningCommand, load_job_from_parameters
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_file import write_plan
from kvpipe_megatron.planning.comparisons import compute_drift
from kvpipe_megatron.report.comparison_tables import format_drift
from kvpipe_megatron.report.json_output import build_drift_record
from kvpipe_megatron.report.launch_flags import format_launch_instructions


@click.command("check", cls=PlanningCommand, excluded_options={"layers"})
@click.argument("plan")
@click.argument("model", required=False)
@click.option("--out", type=OUTPUT_FILE, help="Save the plan that is best now.")
def check_plan(as_json: bool, out: Path | None, **parameters: Any) -> None:
    """Say how far a saved plan has drifted, and what is best now.

    PLAN is a file from `kvpipe plan --out`, which holds its job. Give the options that have
    changed, or today's whole job as a MODEL or a launch line.

    \b
      kvpipe check plan.json --seq-length 32768
      kvpipe check plan.json --pp 4 --out new-plan.json
    """
    loaded = load_job_from_parameters(parameters)
    if (stored := loaded.saved_plan) is None:
        raise KVPipeError("PLAN is empty, but it must name a file from `kvpipe plan --out`.")
    loaded = replace(loaded, options=replace(loaded.options, layers=None))
    drift = compute_drift(stored, loaded.job, loaded.options)
    if out:
        write_plan(drift.best.plan, out, loaded.input_paths)
    plan_file = str(out) if out else None
    if as_json:
        print_json(loaded, build_drift_record(drift, plan_file))
    else:
        instructions = format_launch_instructions(drift.best.plan, plan_file)
        print_text(loaded, format_drift(drift), instructions, output_paths=[out])
