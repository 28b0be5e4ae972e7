"""The `kvpipe` command. A subcommand's module is imported only when it is used."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.report.formatting import escape_unprintable
from kvpipe_megatron.version import __version__

# Each command's name, and the module of this package that defines it.
COMMANDS = {
    **{name: name for name in ("plan", "compare", "sweep", "check", "profile", "train", "convert")},
    "import": "import_model",
    "export": "export_model",
    "eval": "evaluate",
    "doctor": "doctor",
}


class _InputError(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"kvpipe_megatron.cli.{COMMANDS[cmd_name]}")).values()
        return next(member for member in members if isinstance(member, click.Command))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KVPipeError as error:
            raise _InputError(_escape_lines(str(error))) from None
        except click.UsageError as error:
            raise click.UsageError(_escape_lines(error.format_message()), error.ctx) from None


def _escape_lines(message: str) -> str:
    return "\n".join(map(escape_unprintable, message.split("\n")))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kvpipe")
def main() -> None:
    """Balance Megatron's pipeline stages by sharing K/V between layers and by moving layers.

    Start with: kvpipe plan llama2-7b --pp 8 --seq-length 8192
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the locale's encoding
