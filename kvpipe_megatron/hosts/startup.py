"""What the launch hooks of every host need before Megatron is imported."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.megatron.known_flags import parse_known_flags
from kvpipe_megatron.inputs.megatron.yaml_config import read_config


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a KVPipeError and exit with status 2. A patched script has no handler for it."""
    try:
        yield
    except KVPipeError as error:
        print(f"KV-Pipe: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None


def get_early_flag(name: str) -> str | None:
    """Return the value of the argument `name` in `sys.argv`, before Megatron's parser exists."""
    return parse_known_flags(None, {name: None})[name]


def read_launch_config() -> dict[str, Any]:
    """Return the settings in the file of --kv-pipe-config, if that flag is given."""
    path = get_early_flag("kv_pipe_config")
    return read_config(path) if path else {}
