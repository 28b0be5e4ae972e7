"""The options that the planning commands have in common, and loading what they name."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_flag, format_suggestion
from kvpipe_megatron.formats.plan_options import format_option_help
from kvpipe_megatron.inputs.job_loader import JobOverrides, LoadedJob, load_job
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.options import PlanOptions

_SIZE_OPTIONS = {
    "pp": "Pipeline-parallel size.",
    "virtual_stages": "Stages on each rank, for the interleaved schedule.",
    "seq_length": "Tokens in a sequence.",
    "microbatches": "Micro-batches in a step. From the batch sizes where given, else 64.",
    "micro_batch_size": "Sequences in a micro-batch.",
    "tp": "Tensor-parallel size.",
    "cp": "Context-parallel size.",
    "ep": "Expert-parallel size.",
    "dp": "Data-parallel size.",
    "vocab_size": "The vocabulary before padding, where the input does not give it.",
}
_BOOL_OPTIONS = {
    "sequence_parallel": "Split the residual stream over the tensor-parallel devices.",
    "distributed_optimizer": "Shard the optimizer's state over the data-parallel replicas.",
}
_RECOMPUTE = {"none": "none", "selective": "selective", "full": "uniform"}

OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


class PlanningCommand(click.Command):
    """Adds the job and planner options but `excluded_options`. `--` starts a launch line."""

    def __init__(self, *args: Any, excluded_options: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        common = [
            option for option in _build_common_options() if option.name not in excluded_options
        ]
        self.params = [*common, *self.params]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        try:
            remaining_args = super().parse_args(ctx, args[:end])
        except click.NoSuchOption as error:
            # Click would suggest --micro-batch-size for --global-batch-size.
            suggestion = format_suggestion(
                error.option_name, error.possibilities or (), cutoff=0.85
            )
            hint = suggestion or " Megatron's own flags go after --."
            raise click.UsageError(f"No such option {error.option_name}.{hint}", ctx) from None
        ctx.params["launch_line"] = args[end + 1 :]
        return remaining_args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- MEGATRON FLAGS]"]


def load_job_from_parameters(parameters: Mapping[str, Any]) -> LoadedJob:
    """Return the job and options that the `parameters` of a PlanningCommand describe."""
    names = [*(option.name for option in fields(PlanOptions)), "plan"]
    loaded = load_job(
        parameters.get("model"),
        parameters["launch_line"],
        JobOverrides(**{name: parameters[name] for name in _SIZE_OPTIONS}),
        {name: parameters.get(name) for name in names},
    )
    if loaded.saved_plan:
        _validate_same_model(loaded.saved_plan.job.model, loaded.job.model)
    changes = {name: parameters[name] for name in _BOOL_OPTIONS if parameters[name] is not None}
    if parameters["recompute"]:
        changes |= {"recompute": _RECOMPUTE[parameters["recompute"]], "recompute_layers": 1}
    job = replace(loaded.job, workload=replace(loaded.job.workload, **changes))
    return replace(loaded, job=job)


def _validate_same_model(saved: ModelShape, current: ModelShape) -> None:
    expected, actual = (f"{len(m.layers)} layers of width {m.hidden}" for m in (saved, current))
    if expected != actual:
        raise KVPipeError(
            f"The saved plan is for {expected}, but {current.name} has {actual}. "
            "Make a plan for this model with `kvpipe plan`."
        )


def _build_common_options() -> list[click.Option]:
    sizes = [
        click.Option([format_flag(name)], type=int, metavar="N", help=text)
        for name, text in _SIZE_OPTIONS.items()
    ]
    recompute = click.Option(
        ["--recompute"], type=click.Choice(list(_RECOMPUTE)), help="Activation recomputation."
    )
    bool_options = [
        click.Option([f"{format_flag(name)}/{format_flag(f'no_{name}')}"], default=None, help=text)
        for name, text in _BOOL_OPTIONS.items()
    ]
    # These stay strings, and None unless given, so that a YAML file's kv_pipe keys can apply.
    planner = [
        click.Option(
            [format_flag(option.name)],
            metavar=option.metadata["metavar"],
            help=format_option_help(option),
        )
        for option in fields(PlanOptions)
    ]
    as_json = click.Option(
        ["--json", "as_json"], is_flag=True, help="Print one JSON object and nothing else."
    )
    return [*sizes, recompute, *bool_options, *planner, as_json]
