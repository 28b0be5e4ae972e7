"""Printing a planning command's result, and writing its output files."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.cli.parameters import OUTPUT_FILE
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.output_file import write_output
from kvpipe_megatron.formats.output_kinds import add_plot_marker
from kvpipe_megatron.inputs.job_loader import LoadedJob
from kvpipe_megatron.planning.comparisons import Sweep
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.report.formatting import escape_unprintable
from kvpipe_megatron.report.json_output import build_job_record
from kvpipe_megatron.report.text import join_lines, join_sections, wrap_paragraph


def print_json(loaded: LoadedJob, record: Mapping[str, Any]) -> None:
    """Print the `loaded` job and `record` as one JSON object, with a line for each key."""
    document = build_job_record(loaded.job, loaded.options)
    document |= {"notes": loaded.notes, "simulated": True, **record}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    _write_stdout("{\n" + ",\n".join(lines) + "\n}")


def print_text(
    loaded: LoadedJob, *sections: str | None, output_paths: Iterable[Path | None] = ()
) -> None:
    """Print `sections`, the notes of the `loaded` job, and the `output_paths` that were written."""
    notes = (wrap_paragraph(f"Note: {escape_unprintable(note)}", "  ") for note in loaded.notes)
    paths = (f"Wrote {escape_unprintable(str(path))}" for path in output_paths if path)
    _write_stdout(join_sections(*sections, join_lines(*notes), join_lines(*paths)))


def _write_stdout(text: str) -> None:
    try:
        click.echo(text)
    except BrokenPipeError:
        raise  # click exits without a message
    except OSError as error:
        sys.stdout = None  # or Python would retry the write at exit
        raise KVPipeError(f"cannot write standard output: {error.strerror}.") from error


def validate_distinct_paths(*output_paths: Path | None) -> None:
    """Raise KVPipeError if two of `output_paths` resolve to the same file."""
    paths = [os.path.realpath(path) for path in output_paths if path]
    for path in paths:
        if paths.count(path) > 1:
            raise KVPipeError(f"{path} is the path of two outputs. Give each a different path.")


def add_plot_option(flag: str, subject: str) -> Callable[[Any], Any]:
    """Return a decorator that adds `flag`, the path of a plot of `subject`, validated early."""

    def validate_path(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
        if path and path.suffix.lower() not in (".png", ".svg"):
            raise KVPipeError(f"{flag} is {path}, but its name must end in .png or .svg.")
        if path and find_spec("matplotlib") is None:
            raise KVPipeError(
                f"{flag} needs matplotlib, which is not installed. "
                "Install it, as the `plot` extra does: pip install matplotlib"
            )
        return path

    help_text = f"Draw {subject} (.png or .svg)."
    return click.option(flag, type=OUTPUT_FILE, callback=validate_path, help=help_text)


def write_plot(path: Path | None, kind: str, subject: Plan | Sweep, loaded: LoadedJob) -> None:
    """Write the `kind` plot of `subject` to `path`, if given, but never over a `loaded` input."""
    if path:
        from kvpipe_megatron.report import plots  # matplotlib takes half a second to import

        image = plots.render_plot(kind, subject, path.suffix[1:].lower())
        write_output(path, add_plot_marker(image), loaded.input_paths)
