"""`kvpipe import`."""

import shlex

import click

from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.report.formatting import escape_unprintable


@click.command("import")
@click.argument("hf_dir")
@click.option("--out", required=True, metavar="CHECKPOINT_DIR", help="A new or empty directory.")
@click.option(
    "--precision",
    type=click.Choice(["bf16", "fp16", "fp32"]),
    help="The training precision in train.yaml. The default is the dtype of the weights.",
)
def import_model(hf_dir: str, out: str, precision: str | None) -> None:
    """Convert a Hugging Face model to a Megatron checkpoint.

    HF_DIR is the directory or Hub name of a Llama, Mistral, Qwen2 or Qwen3 model, with or without
    shared layers. The checkpoint loads at any PP and TP, and its train.yaml continues training.
    """
    from kvpipe_megatron.model_io import importer

    result = importer.import_model(hf_dir, out, precision)
    lines = [
        f"Imported {hf_dir} into {out}. Shared layers: {format_layers(result.shared_layers)}.",
        *result.notes,
        f"To train it, saving to {result.save_directory}:",
        f"  kvpipe train {shlex.quote(str(result.config_path))} --data-path DATA",
    ]
    click.echo("\n".join(map(escape_unprintable, lines)))
