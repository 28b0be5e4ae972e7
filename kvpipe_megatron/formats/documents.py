"""Read a JSON or YAML file into a dict, within fixed size limits."""

import json
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.syntax_errors import (
    MAX_NESTING,
    NESTING_LIMIT_MESSAGE,
    make_syntax_error,
)

MAX_FILE_BYTES = 2**20
MAX_TOP_LEVEL_KEYS = 2000


def read_json(path: str | Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`."""
    return _read_mapping(Path(path), "JSON")


def read_document(path: str | Path) -> dict[str, Any]:
    """Return the mapping in the file at `path`: JSON if its suffix is .json, otherwise YAML."""
    return _read_mapping(Path(path), "JSON" if Path(path).suffix.lower() == ".json" else "YAML")


def _read_mapping(path: Path, language: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise KVPipeError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise KVPipeError(f"cannot read {str(path)!r}: {error}. Check the path.") from error
    if len(content) > MAX_FILE_BYTES:
        raise KVPipeError(
            f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB. "
            "Give the config file, not weights or data."
        )
    if not content.strip():
        raise KVPipeError(f"{path} is empty. It must be a {language} mapping.")
    try:
        document = _parse_json(content) if language == "JSON" else _parse_yaml(content)
    except UnicodeError as error:
        raise KVPipeError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise KVPipeError(f"cannot read {path} as {language}: {error}.") from error
    if not isinstance(document, dict) or not document:
        raise KVPipeError(f"{path} contains no keys. It must be a {language} mapping.")
    if len(document) > MAX_TOP_LEVEL_KEYS:
        raise KVPipeError(f"{path} exceeds the limit of {MAX_TOP_LEVEL_KEYS} keys. Give a config.")
    return document


def _parse_yaml(content: bytes) -> Any:
    # A lazy import, so that planning a preset does not import PyYAML.
    from kvpipe_megatron.formats.yaml_loader import parse_yaml

    return parse_yaml(content)


def _parse_json(content: bytes) -> Any:
    try:
        document = json.loads(content, object_pairs_hook=_build_unique_mapping)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} (column {error.colno})"
        raise make_syntax_error(problem, content, error.lineno, "JSON") from error
    except RecursionError:
        raise ValueError(NESTING_LIMIT_MESSAGE) from None
    values = [document]
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in values if isinstance(value, dict | list)]
        if not containers:
            return document
        values = [
            value
            for container in containers
            for value in (container.values() if isinstance(container, dict) else container)
        ]
    raise ValueError(NESTING_LIMIT_MESSAGE)


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) not in (value,):  # `in`, so that NaN equals itself
            raise ValueError(f"the key {key!r} is given twice; keep one")
    return mapping
