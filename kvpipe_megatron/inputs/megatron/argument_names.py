"""The names and arities of Megatron's arguments, loaded from argument_names.txt."""

import re
from pathlib import Path


def _load_names_by_arity() -> dict[str, frozenset[str]]:
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    sections = re.findall(r"^\[(\w+)\]$([^[]*)", text, re.MULTILINE)
    return {arity: frozenset(names.split()) for arity, names in sections}


_NAMES_BY_ARITY = _load_names_by_arity()
BOOLEAN_FLAGS = _NAMES_BY_ARITY["boolean"]
MULTI_VALUE_FLAGS = _NAMES_BY_ARITY["multi_value"]
MEGATRON_NAMES = BOOLEAN_FLAGS | MULTI_VALUE_FLAGS | _NAMES_BY_ARITY["other"]
