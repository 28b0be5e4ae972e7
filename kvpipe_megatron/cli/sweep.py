"""`kvpipe sweep`."""

from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.cli.output import add_plot_option, print_json, print_text, write_plot
from kvpipe_megatron.cli.parameters import PlanningCommand, load_job_from_parameters
from kvpipe_megatron.planning import comparisons
from kvpipe_megatron.report.comparison_tables import format_sweep
from kvpipe_megatron.report.json_output import build_sweep_record


@click.command("sweep", cls=PlanningCommand, excluded_options={"layers", "epsilon"})
@click.argument("model", required=False)
@add_plot_option("--plot", "the sweep")
def sweep_sharing_budget(as_json: bool, plot: Path | None, **parameters: Any) -> None:
    """Show FIR, step time and MFU against the number of layers shared.

    MODEL is as for `kvpipe plan`. The budget runs from 0 to --max-shared.

    \b
      kvpipe sweep llama2-7b --pp 8 --seq-length 8192 --hardware 910b
    """
    loaded = load_job_from_parameters(parameters)
    sweep = comparisons.sweep_budgets(loaded.job, loaded.options)
    write_plot(plot, "sweep", sweep, loaded)
    if as_json:
        print_json(loaded, build_sweep_record(sweep))
    else:
        print_text(loaded, format_sweep(sweep), output_paths=[plot])
