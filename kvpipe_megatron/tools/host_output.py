"""Megatron prints about a thousand lines at start-up, which would bury a tool's report."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_host_output() -> Iterator[None]:
    """Discard standard output, warnings and log records. Errors still reach standard error."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)
