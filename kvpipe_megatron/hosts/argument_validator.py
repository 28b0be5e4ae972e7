"""Repeats the host's validation, to find what it derives from another number of virtual stages."""

import contextlib
import copy
import io
from argparse import Namespace
from collections.abc import Callable
from typing import Any

_Scalar = bool | int | float | str | None


class ArgumentValidator:
    def __init__(self, validate_args: Callable[[Namespace], Any], parsed_args: Namespace) -> None:
        """`parsed_args` must not have passed through `validate_args` yet."""
        self._validate_args = validate_args
        self.parsed_args = _copy_args(parsed_args)

    def find_derived_changes(self, change: Callable[[Namespace], None]) -> dict[str, _Scalar]:
        """Return the validated values that differ if `change` is applied to the parsed arguments.

        Raise what the host raises if it rejects the changed arguments.
        """
        unchanged, changed = _copy_args(self.parsed_args), _copy_args(self.parsed_args)
        change(changed)
        with contextlib.redirect_stdout(io.StringIO()):  # it prints every argument
            self._validate_args(unchanged)
            self._validate_args(changed)
        return {
            name: value
            for name, value in vars(changed).items()
            if isinstance(value, _Scalar) and value != getattr(unchanged, name, None)
        }


def _copy_args(args: Namespace) -> Namespace:
    """Validation changes some containers in place. Other values may not be copyable."""
    copied = copy.copy(args)
    for name, value in vars(args).items():
        if isinstance(value, list | dict | set):
            setattr(copied, name, copy.copy(value))
    return copied
