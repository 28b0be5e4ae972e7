"""`kvpipe profile`."""

import json
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.cli.output import print_text
from kvpipe_megatron.cli.parameters import OUTPUT_FILE, PlanningCommand, load_job_from_parameters
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.output_file import validate_output_file
from kvpipe_megatron.formats.profile_file import encode_profile, write_profile
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.report.profile_table import format_profile

# One profile serves any pipeline, and a config may name the profile that is about to be made.
_OVERRIDES = {"pp": 1, "virtual_stages": 1, "microbatches": 1, "profile": "none"}


@click.command(
    "profile", cls=PlanningCommand, excluded_options={option.name for option in fields(PlanOptions)}
)
@click.argument("model", required=False)
@click.option("--out", type=OUTPUT_FILE, help="Save the profile, for --profile.")
@click.option(
    "--steps",
    type=click.IntRange(1, 1000),
    default=6,
    show_default=True,
    help="Training steps to time, each of four micro-batches.",
)
def profile_model(as_json: bool, out: Path | None, steps: int, **parameters: Any) -> None:
    """Measure the time and memory of a model's parts on one device.

    MODEL is as for `kvpipe plan`. The profile holds for any number of layers and any pipeline.

    \b
      kvpipe profile llama2-7b --seq-length 8192 --out profile.json
      kvpipe plan llama2-7b --pp 8 --seq-length 8192 --profile profile.json
    """
    from kvpipe_megatron.tools.profiling.profiler import measure_profile

    loaded = load_job_from_parameters(parameters | _OVERRIDES)
    if out and not out.parent.is_dir():  # fail before minutes of measuring
        raise KVPipeError(f"--out is {out}, but {out.parent} is not a directory. Create it first.")
    if out:
        validate_output_file(out, "profile", loaded.input_paths)
    profile = measure_profile(loaded.job, loaded.arguments, steps)
    if out:
        write_profile(profile, out, loaded.input_paths)
    if as_json:
        click.echo(json.dumps(encode_profile(profile)))
    else:
        print_text(replace(loaded, notes=()), format_profile(profile), output_paths=[out])
