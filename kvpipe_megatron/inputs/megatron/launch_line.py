"""A pasted launch line, read without Megatron's parser, which would import torch.

Every token is read, listed in a note as ignored, or named in an error.
"""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import (
    has_shell_variable,
    normalize_argument_name,
    parse_int,
)
from kvpipe_megatron.formats.plan_options import FILE_OPTIONS, LAUNCH_OPTIONS, OPTION_FIELDS
from kvpipe_megatron.inputs.megatron.argument_names import (
    BOOLEAN_FLAGS,
    MEGATRON_NAMES,
    MULTI_VALUE_FLAGS,
)
from kvpipe_megatron.inputs.megatron.unknown_arguments import MODEL_NAMES

_FLAG = re.compile(r"--[A-Za-z]")
_CONTROL_OPERATOR = re.compile(r"\|[|&]?|&&?|;")
_REDIRECTION = re.compile(r"(?:[12&]?>>?|<)(?P<target>.*)", re.S)
_ARGUMENT_GROUP = re.compile(r"\$\{?(\w*(args|options|opts|flags)\b|[@*]|\w+\[[@*]\])", re.I)
_OTHER_MODELS = re.compile(r"(?<![a-z])(bert|t5|vlm|vision|retro|ict|mimo)(?![a-z])")
_ASSIGNMENT = re.compile(r"(?P<prefix>[+~]*)(?P<key>[A-Za-z_][\w.-]*)=")
_BOOLEAN_VALUE = re.compile(r"true|false|yes|no|on|off|[01]", re.I)
# These launcher tokens have no effect that a plan could miss.
_NEUTRAL_LAUNCHER_TOKEN = re.compile(
    r"(.*/)?(python[\d.]*|torchrun)|-[um]|torch\.distributed\.(run|launch)|kvpipe_megatron"
)
_WORLD_SIZE_FLAGS = ("nproc_per_node", "nnodes")
# Megatron takes these as one string with spaces, whose quotes a pasted line may have lost.
_LIST_VALUED_FLAGS = ("step_batch_size_schedule", "window_size")
_BOOLEAN_FLAGS = {*BOOLEAN_FLAGS, "kv_pipe", "no_kv_pipe"} | {
    name for name, settings in LAUNCH_OPTIONS.items() if settings.get("action") == "store_true"
}
_SINGLE_VALUE_FLAGS = MEGATRON_NAMES.union(
    OPTION_FIELDS, FILE_OPTIONS, LAUNCH_OPTIONS, _WORLD_SIZE_FLAGS
).difference(MULTI_VALUE_FLAGS, _LIST_VALUED_FLAGS)


def parse_launch_line(argv: Sequence[str], notes: list[str] | None = None) -> dict[str, Any]:
    """Return the flags in `argv` by name: True for no value, a string for one, a list for more.

    A launcher and a script may come first, and give `world_size` if they state it. Tokens outside
    Megatron's flags that are not read are listed in a note that is appended to `notes`.
    """
    command, other_commands = _select_command(_split_commands(_split_tokens(argv)))
    script_index = _find_script_index(command)
    if script_index is None:
        flags_start = next(i for i, token in enumerate(command) if _FLAG.match(token))
        launcher = command[:flags_start]
        for token in launcher:
            _validate_token(token)
    else:
        _validate_script(command[script_index])
        flags_start, launcher = script_index + 1, command[:script_index]
    arguments = _parse_megatron_flags(command[flags_start:])
    world_size, ignored_tokens = _read_launcher(launcher, arguments)
    if world_size:
        arguments["world_size"] = world_size
    ignored = [
        _format_ignored_tokens(tokens) for tokens in (ignored_tokens, *other_commands) if tokens
    ]
    if ignored and notes is not None:
        notes.append(f"Outside Megatron's flags, and ignored: {'; '.join(ignored)}.")
    return arguments


def _split_tokens(argv: Sequence[str]) -> list[str]:
    """The shell has split the line already, unless it was quoted as one argument."""
    if len(argv) == 1:
        try:
            argv = shlex.split(re.sub(r"\\\s*\n", " ", argv[0]))
        except ValueError as error:
            raise KVPipeError(f"cannot read the launch line: {error}. Check its quotes.") from None
    return [token for item in argv if (token := item.strip()) not in ("", "\\", "--")]


def _split_commands(tokens: Sequence[str]) -> list[list[str]]:
    """Split at the shell's control operators, and drop redirections."""
    commands: list[list[str]] = [[]]
    remaining = iter(tokens)
    for token in remaining:
        if token.startswith("#"):
            raise KVPipeError(
                f"The launch line has a comment at {token!r}, and its end cannot be determined. "
                "Remove the comment."
            )
        if _CONTROL_OPERATOR.fullmatch(token):
            commands.append([])
        elif (redirection := _REDIRECTION.fullmatch(token)) and not _is_placeholder(token):
            if not redirection["target"]:
                next(remaining, None)
        elif token.endswith(";"):
            commands[-1].append(token[:-1])
            commands.append([])
        else:
            commands[-1].append(token)
    return commands


def _is_placeholder(token: str) -> bool:
    """`<path>` and `<|endoftext|>` are values, not input redirections."""
    return token.startswith("<") and ">" in token


def _select_command(commands: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Return the command that has Megatron's flags, and the other commands."""
    candidates = [tokens for tokens in commands if any(map(_is_megatron_flag, tokens))]
    if len(candidates) > 1:
        first, second = (next(filter(_is_megatron_flag, tokens)) for tokens in candidates[:2])
        raise KVPipeError(
            f"The launch line has several commands with Megatron's flags ({first} and {second}), "
            "but a plan describes one job. Paste one command."
        )
    candidates = candidates or [tokens for tokens in commands if any(map(_FLAG.match, tokens))]
    if not candidates:
        for token in commands[0]:
            _validate_token(token)
        raise KVPipeError("The launch line has no flags. Paste Megatron's flags after the --.")
    return candidates[0], [tokens for tokens in commands if tokens is not candidates[0]]


def _get_flag_name(token: str) -> str | None:
    return normalize_argument_name(token.partition("=")[0]) if _FLAG.match(token) else None


def _is_megatron_flag(token: str) -> bool:
    return _get_flag_name(token) in MEGATRON_NAMES


def _find_script_index(tokens: Sequence[str]) -> int | None:
    """Find the .py file or `-m` module. After a flag that describes the job, neither is one."""
    module_index = None
    for index, token in enumerate(tokens):
        name = _get_flag_name(token) or ""
        if name in MODEL_NAMES or name.endswith(("parallel_size", "batch_size", "seq_length")):
            break
        if token.endswith(".py") and not name:
            return index
        if index > 0 and tokens[index - 1] == "-m" and not _NEUTRAL_LAUNCHER_TOKEN.fullmatch(token):
            module_index = index
    return module_index


def _validate_script(script: str) -> None:
    if _OTHER_MODELS.search(PurePath(script).name.lower()):
        raise KVPipeError(
            f"The launch line runs {script}, but flags are read as those of a decoder-only "
            "language model. Give a pretrain_gpt.py line, or the model's config.json."
        )


def _validate_token(token: str) -> None:
    """Raise for a malformed flag or flag group."""
    if _ARGUMENT_GROUP.match(token):
        raise _make_variable_error(token)
    if re.match(r"[\u2010-\u2015\u2212]", token):
        raise KVPipeError(f"{token} starts with a typographic dash. Write -- before a flag.")
    if re.fullmatch(r"-[a-z][a-z0-9]+([-_][a-z0-9]+)*(=.*)?", token):
        raise KVPipeError(f"{token} has one dash, but Megatron's flags have two. Write -{token}.")
    if re.search(r"\s--[a-z]", token):
        raise KVPipeError(f"Several flags are in one token, {token!r}. Remove its quotes.")


def _make_variable_error(token: str) -> KVPipeError:
    return KVPipeError(
        f"The launch line has {token}, a shell variable that was not expanded, so flags may be "
        "missing. Paste its value, or run the command where it is set."
    )


def _parse_megatron_flags(tokens: Sequence[str]) -> dict[str, Any]:
    values_by_name: dict[str, list[str]] = {}
    flag = None
    for token in tokens:
        _validate_token(token)
        if _FLAG.match(token):
            flag, separator, value = token.partition("=")
            values_by_name[normalize_argument_name(flag)] = [value] if separator else []
        elif flag and _accepts_value(
            normalize_argument_name(flag), len(values_by_name[normalize_argument_name(flag)]), token
        ):
            values_by_name[normalize_argument_name(flag)].append(token)
        elif has_shell_variable(token):
            raise _make_variable_error(token)
        else:
            position = f"a value of {flag}" if flag else "the value of one"
            raise KVPipeError(
                f"The launch line has {token!r}, which is neither a flag nor {position}. Write "
                "each setting as Megatron's --flag VALUE, quote a value that has spaces, or "
                "remove the token."
            )
    if not values_by_name:
        raise KVPipeError("The launch line has no flags. Paste Megatron's flags after the --.")
    for name in ("json", "out", "pp", "tp", "microbatches"):
        if name in values_by_name:
            raise KVPipeError(f"--{name} is among Megatron's flags. Move it before the --.")
    return {
        name: values[0] if len(values) == 1 else values or True
        for name, values in values_by_name.items()
    }


def _accepts_value(name: str, value_count: int, token: str) -> bool:
    """Return whether `token` is a value of the flag `name`, which has `value_count` already."""
    if name in _BOOLEAN_FLAGS:  # ms-swift and other wrappers write `--bf16 true`
        return value_count == 0 and bool(_BOOLEAN_VALUE.fullmatch(token))
    if re.fullmatch(r"-[A-Za-z]", token):
        return False
    if name in _SINGLE_VALUE_FLAGS:
        return value_count == 0
    # The count is unbounded or unknown, so only a Hydra-style override is distinct from a value.
    override = _ASSIGNMENT.match(token)
    return not override or not (
        override["prefix"]
        or "." in override["key"]
        or normalize_argument_name(override["key"]) in MEGATRON_NAMES
    )


def _read_launcher(
    tokens: Sequence[str], arguments: dict[str, Any]
) -> tuple[int | None, list[str]]:
    """Return the world size, if stated, and the tokens that were not read.

    Without a script, torchrun's flags are among `arguments`.
    """
    sizes = {name: arguments[name] for name in _WORLD_SIZE_FLAGS if name in arguments}
    size_indices = set()
    for index, token in enumerate(tokens):
        if (name := _get_flag_name(token)) in _WORLD_SIZE_FLAGS:
            _, separator, value = token.partition("=")
            sizes[name] = value if separator else "".join(tokens[index + 1 : index + 2])
            size_indices |= {index} if separator else {index, index + 1}
    process_count = parse_int(sizes.get("nproc_per_node"))
    node_count = parse_int(sizes.get("nnodes", 1))
    world_size = process_count * node_count if process_count and node_count else None
    ignored_tokens = [
        token
        for index, token in enumerate(tokens)
        if not (world_size and index in size_indices)
        and not _NEUTRAL_LAUNCHER_TOKEN.fullmatch(token)
    ]
    return world_size, ignored_tokens


def _format_ignored_tokens(tokens: Sequence[str]) -> str:
    """Omit the values of environment variables, which may be credentials."""
    return " ".join(re.sub(r"^([A-Z][A-Z0-9_]*)=.+", r"\1=...", token) for token in tokens)
