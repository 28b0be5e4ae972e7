"""`kvpipe compare`."""

from typing import Any

import click

from kvpipe_megatron.cli.output import print_json, print_text
from kvpipe_megatron.cli.parameters import PlanningCommand, load_job_from_parameters
from kvpipe_megatron.planning import comparisons
from kvpipe_megatron.planning.estimate import compute_savings_by_schedule
from kvpipe_megatron.planning.recommendations import select_best_plan
from kvpipe_megatron.report import comparison_tables
from kvpipe_megatron.report.json_output import build_comparison_record
from kvpipe_megatron.report.tables import format_heading


@click.command("compare", cls=PlanningCommand, excluded_options={"strategy"})
@click.argument("model", required=False)
def compare_plans(as_json: bool, **parameters: Any) -> None:
    """Show every strategy on one job, side by side.

    MODEL is as for `kvpipe plan`.

    \b
      kvpipe compare llama2-7b --pp 8 --seq-length 8192 --max-shared 4
    """
    loaded = load_job_from_parameters(parameters)
    comparison = comparisons.compare_strategies(loaded.job, loaded.options)
    best = select_best_plan(comparison)
    savings = compute_savings_by_schedule(best.plan)
    if as_json:
        summary = {"best": best.name, "best_saving_by_schedule": savings}
        print_json(loaded, build_comparison_record(comparison) | summary)
    else:
        table = comparison_tables.format_comparison_table(comparison)
        conclusion = comparison_tables.format_comparison_summary(best, savings)
        print_text(loaded, format_heading(loaded.job, loaded.options), table, conclusion)
