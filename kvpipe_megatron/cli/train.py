"""`kvpipe train`."""

import sys

import click


@click.command("train", context_settings={"ignore_unknown_options": True})
@click.argument("config")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--nproc-per-node",
    type=click.IntRange(min=1),
    help="How many ranks to start. The default holds one copy of the model; a multiple of it "
    "adds data parallelism.",
)
def train_model(config: str, flags: tuple[str, ...], nproc_per_node: int | None) -> None:
    """Train on this machine with Megatron's own loop.

    CONFIG is a YAML file such as configs/demo.yaml, or `demo` for the installed copy of that one.
    FLAGS are Megatron's or --kv-pipe-* flags, and override it. Each rank gets a GPU if there are
    enough; otherwise all run on CPU.

    For data, give --data-path with a text file or an indexed dataset, or --mock-data.
    """
    from kvpipe_megatron.tools.train.launch import launch_training

    sys.exit(launch_training(config, flags, nproc_per_node))
