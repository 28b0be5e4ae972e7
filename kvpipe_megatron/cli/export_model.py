"""`kvpipe export`."""

import click

from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.report.formatting import escape_unprintable


@click.command("export")
@click.argument("checkpoint_dir")
@click.option("--out", required=True, metavar="HF_DIR", help="A new or empty directory.")
@click.option(
    "--like",
    metavar="HF_DIR",
    help="The directory or Hub name to take the tokenizer and generation config from. Its token "
    "ids must be the run's. The default is the tokenizer that the checkpoint was trained with.",
)
@click.option(
    "--precision",
    type=click.Choice(["bf16", "fp16", "fp32"]),
    help="Cast the weights. The default is their stored dtype.",
)
@click.option(
    "--ignore-argument",
    "ignored_arguments",
    metavar="NAME",
    multiple=True,
    help="A saved argument that KV-Pipe does not know, and that does not affect the forward pass. "
    "May be repeated.",
)
def export_model(
    checkpoint_dir: str,
    out: str,
    like: str | None,
    precision: str | None,
    ignored_arguments: tuple[str, ...],
) -> None:
    """Convert a Megatron checkpoint to a Hugging Face model.

    CHECKPOINT_DIR is a run's --save directory, for its latest iteration, or one iter_
    directory in it. It may have any PP, TP and virtual size, in the torch_dist or torch format.
    """
    from kvpipe_megatron.model_io import exporter

    result = exporter.export_model(checkpoint_dir, out, like, precision, ignored_arguments)
    shared = result.shared_layers
    lines = [
        f"Exported {result.iteration} to {out} as {result.family}. "
        f"Shared layers: {format_layers(shared)}.",
        *result.notes,
    ]
    if shared:
        lines.append("Run `import kvpipe_megatron.hf` before you load it with transformers.")
    click.echo("\n".join(map(escape_unprintable, lines)))
