"""Reject saved arguments under which the exported model could compute another function.

Most such arguments do not affect the tensor shapes, so only classified arguments are accepted.
"""

import json
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import normalize_argument_name
from kvpipe_megatron.inputs.megatron.argument_classes import (
    DEFAULTS_ARGUMENT,
    load_argument_classes,
)

_MINDSPEED_PRE_TOKENS_DEFAULTS = (65536, 1048576)


def validate_exportable_arguments(
    arguments: Mapping[str, Any], ignored_names: Collection[str] = ()
) -> None:
    """Raise unless `arguments` are exportable. Unclassified `ignored_names` are not checked."""
    classes = load_argument_classes()
    ignored_names = set(map(normalize_argument_name, ignored_names))
    if classified_names := {*classes.mapped, *classes.unsupported}.intersection(ignored_names):
        raise KVPipeError(
            f"--ignore-argument is {min(classified_names)}, but that argument changes the model's "
            "function. Only unclassified arguments can be ignored."
        )
    if unsupported := list(_find_unsupported_arguments(arguments)):
        raise KVPipeError(
            f"The checkpoint has {', '.join(unsupported)}, which Llama, Mistral, Qwen2 and Qwen3 "
            "cannot represent. Export a model that was trained with other settings."
        )
    recorded_defaults = json.loads(arguments.get(DEFAULTS_ARGUMENT) or "{}")
    changed_names = sorted(
        name
        for name, value in arguments.items()
        if not classes.is_classified(name)
        and name not in ignored_names
        and not _is_default_value(value, recorded_defaults.get(name))
    )
    if changed_names:
        settings = ", ".join(_format_argument(arguments, name) for name in changed_names)
        options = " ".join(f"--ignore-argument {name}" for name in changed_names)
        raise KVPipeError(
            f"The checkpoint has {settings}. This release does not know the effect on the model's "
            "function, so the export could compute other logits. Upgrade kvpipe-megatron or, if "
            f"the forward pass is unaffected, pass: {options}"
        )


def _find_unsupported_arguments(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, argument in load_argument_classes().unsupported.items():
        value = arguments.get(name)
        if argument.is_enabled_by(value):
            yield f"{_format_argument(arguments, name)} ({argument.feature})"
    if (window := arguments.get("window_size")) and window[1] != 0:
        yield f"{_format_argument(arguments, 'window_size')} (attention to later tokens)"
    pre_tokens = arguments.get("pre_tockens")
    is_default = pre_tokens is None or pre_tokens in _MINDSPEED_PRE_TOKENS_DEFAULTS
    if not is_default and pre_tokens < arguments["seq_length"] - 1:
        yield f"{_format_argument(arguments, 'pre_tockens')} (MindSpeed's sliding window)"


def _is_default_value(value: object, default_repr: str | None) -> bool:
    """Without a recorded default, only None, False, zero and empty values count as default."""
    return not value if default_repr is None else repr(value) == default_repr


def _format_argument(arguments: Mapping[str, Any], name: str) -> str:
    return f"{name}={reprlib.repr(arguments[name])}"
