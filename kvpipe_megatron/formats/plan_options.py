"""PlanOptions as launch flags and YAML keys: `--kv-pipe-X` and `kv_pipe_X` for each field X."""

import argparse
from collections.abc import Mapping
from dataclasses import Field, fields, replace
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.formats.profile_file import read_profile
from kvpipe_megatron.planning.options import PlanOptions

OPTION_PREFIX = "kv_pipe_"
OPTION_FIELDS = {OPTION_PREFIX + option.name: option for option in fields(PlanOptions)}
FILE_OPTIONS = {
    "kv_pipe_config": "A YAML file of Megatron's arguments and kv_pipe keys. Flags override it.",
    "kv_pipe_plan": "Use a plan that `kvpipe plan --out` saved.",
}
ATTENTION_KERNELS = ("auto", "fused", "stock")
LAUNCH_OPTIONS: dict[str, dict[str, Any]] = {
    "kv_pipe_attention": {
        "choices": ATTENTION_KERNELS,
        "default": "auto",
        "help": "The attention kernel without Transformer Engine. auto is PyTorch's fused one when "
        "KV-Pipe changes the run, and otherwise Megatron's. It also works without --kv-pipe.",
    },
    "kv_pipe_drop_kv_weights": {
        "action": "store_true",
        "default": None,
        "help": "Load a checkpoint whose newly shared layers have K/V weights, and discard those.",
    },
    "kv_pipe_allow_model_change": {
        "nargs": "+",
        "metavar": "NAME",
        "help": "Model arguments, such as rotary_base, that may differ from the checkpoint's.",
    },
}


def add_launch_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags to `parser`. Values stay strings or None: checkpoints pickle them."""
    group = parser.add_argument_group(title="KV-Pipe")
    group.add_argument(
        "--kv-pipe",
        action=argparse.BooleanOptionalAction,
        help="Balance the pipeline stages: move their boundaries, and share K/V where that pays.",
    )
    for name, help_text in FILE_OPTIONS.items():
        group.add_argument(format_flag(name), metavar="FILE", help=help_text)
    for name, option in OPTION_FIELDS.items():
        help_text = format_option_help(option).replace("%", "%%")
        group.add_argument(format_flag(name), metavar=option.metadata["metavar"], help=help_text)
    for name, settings in LAUNCH_OPTIONS.items():
        group.add_argument(format_flag(name), **settings)
    return parser


def format_option_help(option: Field[Any]) -> str:
    """Return the help text of `option`, a field of PlanOptions, with its default."""
    default = "" if option.default is None else f" Default: {option.default}."
    return option.metadata["help"] + default


def parse_plan_options(
    arguments: Mapping[str, Any], base: PlanOptions | None = None
) -> PlanOptions:
    """Return `base`, or the defaults, updated with each `kv_pipe_X` that is set in `arguments`."""
    updates = {
        option.name: option.metadata["parse"](format_yaml_option(name, arguments[name]))
        for name, option in OPTION_FIELDS.items()
        if arguments.get(name) is not None
    }
    if "profile" in updates:
        updates["profile"] = (
            None if updates["profile"] == "none" else read_profile(updates["profile"])
        )
    return replace(base, **updates) if base else PlanOptions(**updates)


def format_yaml_option(name: str, value: object) -> str:
    """Return the command-line text that is equivalent to the YAML `value` of the option `name`."""
    if value is False and "off" in (OPTION_FIELDS[name].metadata["choices"] or ()):
        return "off"  # what `off` becomes once a YAML 1.1 tool has rewritten the file
    if isinstance(value, bool):
        metavar = OPTION_FIELDS[name].metadata["metavar"]
        raise KVPipeError(f"{name} has no value, but it needs one. Give it {metavar}.")
    if isinstance(value, Mapping):
        settings = [f"{key}={item}" for key, item in value.items() if key != "name"]
        return ",".join([str(value["name"]), *settings] if "name" in value else settings)
    if isinstance(value, list | tuple):
        return ",".join(str(item).strip(",") for item in value) or "none"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
