"""Helpers of the benchmark scripts: running `kvpipe`, and printing Markdown tables."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

KVPIPE = Path(sys.executable).with_name("kvpipe")


def run_kvpipe(*argv: object) -> str:
    """Return the standard output of `kvpipe ARGV`. Standard error is inherited."""
    result = subprocess.run([KVPIPE, *map(str, argv)], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(f"kvpipe {argv[0]} exited with {result.returncode}")
    return result.stdout


def print_table(header: str, rows: Iterable[Sequence[object]]) -> None:
    """`header` has a | between its columns. Each row appears as soon as it is ready."""
    columns = header.split("|")
    for row in chain([columns, ["---"] * len(columns)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
