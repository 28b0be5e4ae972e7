"""The classification of the hosts' arguments by their effect on the model's function."""

import functools
import json
from argparse import SUPPRESS, ArgumentParser
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvpipe_megatron.formats.documents import read_document

DEFAULTS_ARGUMENT = "kv_pipe_unclassified_defaults"


class UnsupportedArgument(NamedTuple):
    feature: str
    neutral_values: list[Any]  # besides None and False

    def is_enabled_by(self, value: Any) -> bool:
        return value is not None and value is not False and value not in self.neutral_values


@dataclass(frozen=True, kw_only=True)
class ArgumentClasses:
    mapped: frozenset[str]
    unsupported: dict[str, UnsupportedArgument]
    ignored: frozenset[str]

    def is_classified(self, name: str) -> bool:
        is_listed = name in self.mapped or name in self.unsupported or name in self.ignored
        return is_listed or name.startswith("kv_pipe")


@functools.cache
def load_argument_classes() -> ArgumentClasses:
    document = read_document(Path(__file__).with_suffix(".yaml"))
    return ArgumentClasses(
        mapped=frozenset(document["mapped"].split()),
        unsupported={
            name: UnsupportedArgument(feature, neutral_values)
            for feature, arguments in document["unsupported"].items()
            for name, neutral_values in arguments.items()
        },
        ignored=frozenset(" ".join(document["ignored"].values()).split()),
    )


def record_unclassified_defaults(parser: ArgumentParser) -> None:
    """Add the defaults of unclassified arguments to the namespace, and so to every checkpoint.

    A checkpoint stores only values, so export could not otherwise tell which were changed.
    """
    classes = load_argument_classes()
    defaults = {
        action.dest: repr(parser.get_default(action.dest))
        for action in parser._actions
        if action.default is not SUPPRESS and not classes.is_classified(action.dest)
    }
    parser.set_defaults(**{DEFAULTS_ARGUMENT: json.dumps(defaults) if defaults else None})
