"""Read a YAML file of Megatron's arguments, and convert it to flags for Megatron's own parser."""

import os
import re
import shlex
from argparse import Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import (
    ArgumentReader,
    format_flag,
    format_suggestion,
    normalize_argument_name,
    parse_int,
)
from kvpipe_megatron.formats.documents import read_document
from kvpipe_megatron.formats.plan_options import OPTION_FIELDS, format_yaml_option
from kvpipe_megatron.inputs.megatron import partition

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_LIST_EXPRESSIONS = ("moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")
# Megatron accepts only one argument of each group, so a flag overrides its entire group.
_EXCLUSIVE_GROUPS = (
    ("bf16", "fp16"),
    ("mock_data", "data_path", "data_args_path", "train_data_path", "per_split_data_args_path"),
    partition.VP_ARGUMENTS,
)
_OVERRIDDEN_BY_FLAG = {
    **{name: group for group in _EXCLUSIVE_GROUPS for name in group},
    **dict.fromkeys(partition.STAGE_LIST_ARGUMENTS, partition.ASSIGNMENT_NAMES),
}
_TYPE_DESCRIPTIONS: dict[object, str] = {int: "an integer", float: "a number"}


def read_config(path: str | Path) -> dict[str, Any]:
    """Return Megatron's arguments and the kv_pipe keys in the flat config file at `path`."""
    document = read_document(path)
    if is_sectioned_config(document):
        raise KVPipeError(
            f"{path} has sections, as --yaml-cfg and Megatron-Bridge files do. `kvpipe plan` reads "
            "those, but a launch needs Megatron's arguments as top-level keys, such as num_layers."
        )
    return read_flat_config(document)


def is_sectioned_config(document: Mapping[str, Any]) -> bool:
    return any(isinstance(document.get(name), dict) for name in ("language_model", "model"))


def read_flat_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """Read top-level keys, or the shell-quoted MODEL_ARGS of a Megatron functional test."""
    if "MODEL_ARGS" not in document:
        config = normalize_arguments(document)
        for name, value in config.items():
            if isinstance(value, dict) and name not in OPTION_FIELDS:
                example = "kv_pipe_strategy" if name == "kv_pipe" else "num_layers"
                raise KVPipeError(
                    f"{name} is a section, but a config has none. "
                    f"Write its settings as top-level keys, such as {example}."
                )
    elif isinstance(document["MODEL_ARGS"], dict):
        kv_pipe_keys = [key for key in document if "kv_pipe" in normalize_argument_name(key)]
        flags = document["MODEL_ARGS"] | {key: document[key] for key in kv_pipe_keys}
        arguments = normalize_arguments(flags)
        config = {name: _split_shell_tokens(name, value) for name, value in arguments.items()}
    else:
        raise KVPipeError("MODEL_ARGS contains no keys. Indent each `--flag: value` under it.")
    if "kv_pipe_config" in config:
        raise KVPipeError("kv_pipe_config is set in a config, but configs do not nest. Remove it.")
    if config.get("kv_pipe") is not None:
        config["kv_pipe"] = ArgumentReader(config).get_bool("kv_pipe")
    return config


def normalize_arguments(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `mapping` with argparse names as keys, and with ${VARIABLES} expanded."""
    arguments: dict[str, Any] = {}
    for key, value in mapping.items():
        if (name := normalize_argument_name(key)) in arguments:
            raise KVPipeError(f"{name} is given twice, in two spellings. Keep one.")
        arguments[name] = _expand_variables(value)
    return arguments


def remove_overridden_arguments(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return `config` without the arguments that the flags with these `names` override."""
    overridden = {other for name in names for other in (name, *_OVERRIDDEN_BY_FLAG.get(name, ()))}
    return {name: value for name, value in config.items() if name not in overridden}


def apply_config(
    config: Mapping[str, Any], parser: ArgumentParser, argv: Sequence[str]
) -> list[str]:
    """Return `argv` plus `config` as flags of `parser`. The flags in `argv` take precedence."""
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    argv_flags = (token.partition("=")[0] for token in argv)
    argv_dests = {actions[flag].dest for flag in argv_flags if flag in actions}
    flags = {action.dest: action.option_strings[0] for action in actions.values()}
    flags |= {normalize_argument_name(flag): flag for flag in actions}  # a key may be either name
    tokens: list[str] = []
    keys_by_dest: dict[str, str] = {}
    for name, value in remove_overridden_arguments(config, argv_dests).items():
        if name not in flags or name in ("h", "help"):
            hint = format_suggestion(name, flags.keys() - {name}) or " Remove it."
            raise KVPipeError(f"The config's key {name} is not an argument of this Megatron.{hint}")
        dest = actions[flags[name]].dest
        if value is None or dest in argv_dests:
            continue
        if (other := keys_by_dest.setdefault(dest, name)) != name:
            raise KVPipeError(f"The config's keys {other} and {name} both set {dest}. Keep one.")
        tokens += _format_argument(name, value, flags[name], actions)
    flags_start = next((i for i, token in enumerate(argv) if token.startswith("-")), len(argv))
    return [*argv[:flags_start], *tokens, *argv[flags_start:]]


def _format_argument(name: str, value: Any, flag: str, actions: Mapping[str, Action]) -> list[str]:
    action, reader = actions[flag], ArgumentReader({name: value})
    if action.nargs == 0:
        return _format_bool_argument(name, reader.get_bool(name), flag, actions)
    if name in OPTION_FIELDS:
        value = format_yaml_option(name, value)
    if isinstance(value, dict) or (isinstance(value, bool) and action.type is not bool):
        reader.raise_error(name, f"{flag} takes a value; give it one, or remove the key")
    items = value if isinstance(value, list) else [value]
    if action.nargs in (None, "?"):
        text = ",".join(map(str, items))
        is_expression = isinstance(value, list) and name in _LIST_EXPRESSIONS
        items = [f"[{text}]" if is_expression else text if isinstance(value, list) else value]
    elif isinstance(action.nargs, int):
        items = " ".join(map(str, items)).split()
        if len(items) != action.nargs:
            reader.raise_error(name, f"must list {action.nargs} values")
    tokens = [_format_value(item, action, name, reader) for item in items]
    if len(tokens) == 1 and tokens[0].startswith("-"):
        return [f"{flag}={tokens[0]}"]
    return [flag, *tokens] if tokens else []


def _format_bool_argument(
    name: str, is_enabled: bool, flag: str, actions: Mapping[str, Action]
) -> list[str]:
    def get_stored_value(flag: str) -> object:
        has_negation = isinstance(actions[flag], BooleanOptionalAction)
        return not flag.startswith("--no-") if has_negation else actions[flag].const

    dest = actions[flag].dest
    if is_enabled and flag == format_flag(name):
        return [flag]
    target_value = is_enabled if name == dest else is_enabled == get_stored_value(flag)
    dest_flags = [other for other in actions if actions[other].dest == dest]
    # If no flag stores `target_value`, it is the default.
    return [other for other in dest_flags if get_stored_value(other) is target_value][:1]


def _format_value(value: object, action: Action, name: str, reader: ArgumentReader) -> str:
    """Validate `value` here, because argparse's error would name a flag instead of the key."""
    integer = parse_int(value) if action.type is int else None
    token = str(value if integer is None else integer)
    if action.type is bool:
        return "1" if reader.get_bool(name) else ""  # argparse reads any non-empty string as True
    if variable := _VARIABLE.search(token):
        reader.raise_error(name, f"{variable[1]} is not set; export it, or write the value")
    try:
        parsed = action.type(token) if callable(action.type) else token
    except (ArgumentTypeError, AssertionError, KeyError, SyntaxError, ValueError):
        expected = _TYPE_DESCRIPTIONS.get(action.type, "a value that Megatron accepts")
        reader.raise_error(name, f"must be {expected}")
    if action.choices is not None and parsed not in action.choices:
        names = (str(getattr(choice, "name", choice)) for choice in action.choices)
        reader.raise_error(name, f"must be one of {', '.join(names)}")
    return token


def _expand_variables(value: Any) -> Any:
    """An unset variable stays unexpanded, and raises an error only if its value is read."""
    if isinstance(value, list):
        return [_expand_variables(item) for item in value]
    if not isinstance(value, str):
        return value
    return _VARIABLE.sub(
        lambda match: os.environ.get(match[1]) or (match[0] if match[2] is None else match[2]),
        value,
    )


def _split_shell_tokens(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if name == partition.LAYOUT_ARGUMENT:
        return re.sub(r"""[\\"']""", "", value)  # it is escaped for several nested shells
    if name == "recompute_modules":
        value = value.strip("[]").replace(",", " ")
    try:
        tokens = shlex.split(value)
    except ValueError:
        ArgumentReader({name: value}, format_flag).raise_error(name, "its quotes must be closed")
    return tokens[0] if len(tokens) == 1 else tokens or None
