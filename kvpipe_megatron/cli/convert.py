"""`kvpipe convert`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.model_directory import ConversionReport, encode_conversion_report
from kvpipe_megatron.formats.plan_file import read_plan
from kvpipe_megatron.planning.options import format_layers, parse_layers
from kvpipe_megatron.report.formatting import escape_unprintable
from kvpipe_megatron.report.text import format_table, join_sections, wrap_paragraph

TEXT_FILE = click.Path(readable=False, path_type=Path)
TOKEN_COUNT = click.IntRange(8, 2**24)
_STEP_NAMES = {
    "original": "before: the original",
    "dropped": "K/V weights only dropped",
    "fitted": "after the fits",
    "distilled": "after distillation",
}


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of every command that runs a Hugging Face model to `command`."""
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
        click.option(
            "--dtype",
            type=click.Choice(["float32", "bfloat16", "float16"]),
            help="The compute dtype. The default is float32 on a CPU, else the weights' dtype.",
        ),
        click.option("--device", help="A torch device, such as cuda:1. The default is any GPU."),
    ):
        command = option(command)
    return command


@click.command("convert")
@click.argument("hf_model")
@click.option("--layers", help="The layers to share, counted from 1, such as 22,27-30.")
@click.option("--plan", metavar="FILE", help="Share the layers of a plan from `kvpipe plan --out`.")
@click.option("--calibration", type=TEXT_FILE, required=True, help="UTF-8 text to fit on.")
@click.option(
    "--out", type=TEXT_FILE, required=True, metavar="DIR", help="A new or empty directory."
)
@click.option(
    "--held-out",
    type=TEXT_FILE,
    help="Text to evaluate on. The default is the last fifth of the calibration file.",
)
@click.option(
    "--calibration-tokens",
    type=click.IntRange(64, 2**24),
    help="Tokens to sample evenly from the file. The default grows with intermediate_size.",
)
@click.option(
    "--seq-length", type=TOKEN_COUNT, help="Tokens in each window of text.  [default: 512]"
)
@click.option("--fit/--no-fit", default=True, help="Apply the closed-form fits (the default).")
@click.option(
    "--distil-steps",
    "--distill-steps",
    type=click.IntRange(0, 10**6),
    default=0,
    help="Steps of distillation from the original model, of one window each.",
)
@add_model_options
def convert_model(
    hf_model: str, layers: str | None, plan: str | None, out: Path, as_json: bool, **options: Any
) -> None:
    """Make layers of a pretrained model share K/V.

    HF_MODEL is the directory or Hub name of a Llama, Mistral, Qwen2 or Qwen3 model. The weights are
    refitted to reduce the added loss, and perplexity is measured before and after.

    \b
      kvpipe convert HuggingFaceTB/SmolLM2-135M --layers 27-30 \\
          --calibration text.txt --out converted
    """
    if (layers is None) == (plan is None):
        raise KVPipeError("Pass either --layers, such as 27-30, or --plan FILE, and not both.")
    saved_plan = None if plan is None else read_plan(plan)
    shared = saved_plan.sharing.layers if saved_plan else parse_layers(layers or "")
    if not shared:
        raise KVPipeError(
            f"{plan or '--layers'} shares no layer, so there is nothing to convert. "
            "Use the model as it is."
        )
    from kvpipe_megatron.conversion.directory_converter import ConversionOptions, convert_directory

    planned = saved_plan.job.model if saved_plan else None
    report = convert_directory(hf_model, shared, out, ConversionOptions(**options), planned)
    document = encode_conversion_report(report)
    click.echo(json.dumps(document) if as_json else _format_report(report, out))


def _format_report(report: ConversionReport, out: Path) -> str:
    steps, rows = report.steps, []
    for name, label in _STEP_NAMES.items():
        if (step := getattr(steps, name)) is None:
            continue
        fraction = step.removed_loss_fraction
        is_improved = fraction is not None and fraction > 0
        rows.append(
            {
                "model": f"{label} (saved)" if name == report.saved_step else label,
                "held-out perplexity": f"{step.perplexity:,.2f}",
                "added log-loss removed": f"{fraction:.1%}" if is_improved else "",
            }
        )
    notes = [
        f"Layers {format_layers(report.shared_layers)} are shared. Calibration text: "
        f"{report.calibration_token_count:,} tokens. Held out: {report.held_out_token_count:,} "
        f"others, in windows of {report.seq_length:,}. Device: {report.device}."
    ]
    is_text_short = report.calibration_token_count < report.requested_calibration_token_count
    if is_text_short and (steps.fitted or steps.distilled):
        notes.append(
            f"A longer text would fit better: up to {report.requested_calibration_token_count:,} "
            "tokens would have been used."
        )
    if steps.fitted and steps.fitted.log_loss >= steps.dropped.log_loss:
        notes.append("The fits did not lower the held-out loss, so they were undone.")
    if steps.distilled and report.saved_step != "distilled":
        notes.append("Distillation did not lower the held-out loss, so it was undone.")
    footer = f"Wrote {escape_unprintable(str(out))}. To load it, first `import kvpipe_megatron.hf`."
    table = format_table(rows, left_aligned={"model"})
    return join_sections(table, wrap_paragraph(" ".join(notes)), footer)
