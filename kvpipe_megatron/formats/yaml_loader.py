"""A safe YAML loader with YAML 1.2's plain values, no conflicting keys and bounded aliases."""

import re
from typing import Any

import yaml

from kvpipe_megatron.formats.syntax_errors import (
    MAX_NESTING,
    NESTING_LIMIT_MESSAGE,
    make_syntax_error,
)

MAX_VALUES = 100_000  # with every alias expanded; long text counts once for each 16 characters

# PyYAML follows YAML 1.1, where 1e-6 is text, `off` is false, 032 is 26 and 29:32 is 1772.
_PLAIN_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "float")}
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{kind}", re.compile(rf"(?:{pattern})\Z"))
            for kind, pattern in _PLAIN_SCALAR_PATTERNS.items()
        ]
    }


def parse_yaml(content: bytes) -> Any:
    """Return the one document in `content`. Raise ValueError, with the line number if known."""
    try:
        _validate_structure(content)
        documents = [document for document in yaml.load_all(content, _Loader) if document]
    except yaml.reader.ReaderError as error:
        raise UnicodeError(f"{error.reason} at byte {error.position}") from error
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, (error.problem, error.context)))
        line = error.problem_mark.line if error.problem_mark else 0
        raise make_syntax_error(problem, content, line + 1, "YAML") from error
    if len(documents) > 1:
        raise ValueError(f"it contains {len(documents)} documents separated by ---; keep one")
    return documents[0] if documents else None


class _OpenCollection:
    def __init__(self, event: Any, start_count: int) -> None:
        self.anchor: str | None = event.anchor
        self.start_count = start_count
        self.is_mapping = isinstance(event, yaml.MappingStartEvent)
        self.key: Any = None  # the key whose value comes next
        self.entries: dict[str, tuple[int, object]] = {}  # each key's line and value

    def add_event(self, event: Any) -> None:
        """A key may repeat only with the same value, except for a --flag, whose last value wins."""
        if self.is_mapping and self.key is None:
            self.key = event
            return
        key, self.key = self.key, None
        if isinstance(key, yaml.ScalarEvent) and not key.value.startswith("--"):
            line = key.start_mark.line + 1 if key.start_mark else 0
            value = event.value if isinstance(event, yaml.ScalarEvent) else event
            first_line, first_value = self.entries.setdefault(key.value, (line, value))
            if value != first_value:
                raise ValueError(
                    f"the key {key.value!r} is given twice, "
                    f"on lines {first_line} and {line}; keep one"
                )


def _validate_structure(content: bytes) -> None:
    """Validate the event stream, so that no value is built before the limits are checked."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    stack: list[_OpenCollection] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            anchor_sizes[closed.anchor] = value_count - closed.start_count
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            stack[-1].add_event(event)
        tag = getattr(event, "tag", None)
        if tag is not None and not (tag in _TAGS and getattr(event, "value", "").strip("_")):
            raise ValueError(f"the tag {tag} is not supported; write a plain value")
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event, value_count))
            anchor_sizes[event.anchor] = MAX_VALUES  # an alias to an open collection is a cycle
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = 1 + len(event.value) // 16
        is_start = isinstance(event, yaml.CollectionStartEvent)
        value_count += 1 if is_start else anchor_sizes.get(event.anchor, 1)
        if len(stack) > MAX_NESTING:
            raise ValueError(NESTING_LIMIT_MESSAGE)
        if value_count > MAX_VALUES:
            raise ValueError(
                f"it exceeds the limit of {MAX_VALUES:,} values once aliases are expanded"
            )
