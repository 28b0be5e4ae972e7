"""Read a few flags from a command line before Megatron's own parser exists."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kvpipe_megatron.formats.argument_reader import format_flag


def parse_known_flags(
    argv: Sequence[str] | None,
    defaults: Mapping[str, Any],
    *,
    program: str | None = None,
    int_names: Collection[str] = (),
) -> dict[str, Any]:
    """Return `defaults`, updated from `argv` (None is `sys.argv`). Other flags are ignored.

    Values are strings, except for those of `int_names`. `program` prefixes argparse's errors.
    """
    parser = ArgumentParser(program, usage=SUPPRESS, add_help=False, allow_abbrev=False)
    for name, default in defaults.items():
        value_type = int if name in int_names else str
        parser.add_argument(format_flag(name), type=value_type, default=default)
    return vars(parser.parse_known_args(argv)[0])
