"""Typed, validated access to the arguments in a launch line or a config file."""

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Any, NoReturn

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.limits import MAX_SIZE

_MAX_NAME_LENGTH = 100
_BOOL_STRINGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_SHELL_VARIABLE = re.compile(r"\$[{(\w@*]")


def format_flag(name: str) -> str:
    """Return the flag of the argparse `name`, such as `--num-layers`."""
    return "--" + name.replace("_", "-")


def normalize_argument_name(key: object) -> str:
    """Return the argparse name of a `key` such as `--num-layers`, `num-layers` or `num_layers`."""
    return str(key).strip().lstrip("-").replace("-", "_")


def has_shell_variable(value: object) -> bool:
    """Return whether `value`, a string or a list, contains an unexpanded shell variable."""
    if isinstance(value, list):
        return any(map(has_shell_variable, value))
    return isinstance(value, str) and bool(_SHELL_VARIABLE.search(value))


def find_closest_match(name: str, candidates: Collection[str], cutoff: float) -> str | None:
    """Return the item of `candidates` most similar to `name`, if its ratio reaches `cutoff`."""
    matches = get_close_matches(name.lower()[:_MAX_NAME_LENGTH], candidates, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def format_suggestion(name: str, candidates: Collection[str], cutoff: float = 0.6) -> str:
    """Return `find_closest_match` as a sentence to append to an error, or an empty string."""
    match = find_closest_match(name, candidates, cutoff)
    return f" Did you mean {match}?" if match else ""


def parse_int(value: object) -> int | None:
    """Return 8192 for a `value` of 8192, "8192" or 8192.0, and None for a non-integer."""
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d(_?\d){0,30}\s*", value):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


class ArgumentReader:
    """Reads `arguments`, in which None means unset. `format_name` formats a name for errors."""

    def __init__(
        self, arguments: Mapping[str, Any], format_name: Callable[[str], str] = str
    ) -> None:
        self._arguments = arguments
        self.format_name = format_name
        self.accessed_names: set[str] = set()

    def get_value(self, name: str) -> Any:
        self.accessed_names.add(name)
        value = self._arguments.get(name)
        if has_shell_variable(value):
            self.raise_error(name, "has a shell variable that was not expanded; write its value")
        return value

    def is_set(self, name: str) -> bool:
        return self._arguments.get(name) is not None

    def raise_error(self, name: str, rule: str) -> NoReturn:
        """Raise a KVPipeError that states the value of `name` and the `rule` that it violates."""
        value, label = self._arguments.get(name), self.format_name(name)
        if value is None or value == "":
            raise KVPipeError(f"{label} is missing, but {rule}.")
        if isinstance(value, dict) and "_target_" in value:  # how Megatron-Bridge saves an object
            raise KVPipeError(
                f"{label} is a reference to the Python object {value['_target_']}, "
                "which is never instantiated, so its value is unknown. Write the value in the "
                f"file, or add `-- {format_flag(name)} VALUE` to the command."
            )
        raise KVPipeError(f"{label} is {reprlib.repr(value)}, but {rule}.")

    def get_int(
        self, name: str, default: int | None = None, minimum: int = 1, maximum: int = MAX_SIZE
    ) -> int:
        """Return an integer from `minimum` to `maximum`. Without `default`, `name` is required."""
        number = self.get_optional_int(name, minimum, maximum)
        if number is not None:
            return number
        if default is None:
            self.raise_error(name, "the plan depends on it and it has no default; add it")
        return default

    def get_optional_int(self, name: str, minimum: int = 1, maximum: int = MAX_SIZE) -> int | None:
        value = self.get_value(name)
        if value is None:
            return None
        if value is True:
            raise KVPipeError(f"{self.format_name(name)} has no value. Give it an integer.")
        number = parse_int(value)
        if number is None or not minimum <= number <= maximum:
            self.raise_error(name, f"must be a decimal integer from {minimum} to {maximum}")
        return number

    def get_int_list(self, name: str, minimum: int = 0) -> list[int]:
        """Read a list, or a string such as `4,4,3` or `(127, 0)`. An unset `name` gives []."""
        value = self.get_value(name)
        if not value and value != 0:
            return []
        items = re.findall(r"[^\s,'()\[\]{}]+", str(value))
        numbers = [number for number in map(parse_int, items) if number is not None]
        if len(numbers) < len(items) or not all(minimum <= n <= MAX_SIZE for n in numbers):
            self.raise_error(name, f"must list integers of at least {minimum}")
        return numbers

    def get_bool(self, name: str, default: bool = False) -> bool:
        value = self.get_value(name)
        if value is None:
            return default
        if (text := str(value).strip().lower()) not in _BOOL_STRINGS:
            self.raise_error(name, "must be true or false")
        return _BOOL_STRINGS[text]

    def get_str(self, name: str) -> str | None:
        value = self.get_value(name)
        if value is not None and not isinstance(value, str):
            self.raise_error(name, "must be a string")
        return value and value.strip()

    def get_choice(self, name: str, choices: Collection[str]) -> str | None:
        value = self.get_str(name)
        if value is not None and value not in choices:
            self.raise_error(name, f"must be one of {', '.join(choices)}")
        return value

    def get_choice_list(self, name: str, choices: Collection[str]) -> list[str]:
        items = self.get_value(name)
        for item in items if isinstance(items, list) else [None]:
            if not isinstance(item, str) or item not in choices:
                rule = f"must be a list of {', '.join(choices)}; {item!r} is not supported"
                self.raise_error(name, rule)
        return list(items)
