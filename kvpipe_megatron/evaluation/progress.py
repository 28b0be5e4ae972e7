"""Progress on standard error: a bar on a terminal, otherwise periodic log lines."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LOG_LINES = 20


def track_progress(items: Collection[_Item], label: str) -> Iterator[_Item]:
    """Yield `items`, and report the progress under `label`."""
    if sys.stderr.isatty():
        yield from track(items, label, total=len(items), console=Console(stderr=True))
        return
    next_log_time = 0.0
    for count, item in enumerate(items):
        if time.monotonic() >= next_log_time:
            print(f"{label}: {count} of {len(items)} done", file=sys.stderr, flush=True)
            next_log_time = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
        yield item
