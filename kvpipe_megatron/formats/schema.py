"""Explicit JSON schemas. Stored keys and their defaults are independent of our dataclasses."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from types import UnionType
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_suggestion
from kvpipe_megatron.formats.versioning import (
    Document,
)

_Value = TypeVar("_Value")
REQUIRED: Any = object()


class Codec(NamedTuple):
    encode_value: Callable[[Any], Any]  # (value) -> JSON value
    decode_value: Callable[[Any, str], Any]  # (JSON value, key path for error messages) -> value


class Field(NamedTuple):
    attribute: str
    value_type: "type | UnionType | Codec | Schema[Any]"
    default: Any = REQUIRED  # the JSON value that an absent key means


class Schema(Generic[_Value]):
    """A JSON object. `fields` maps each stored key to an attribute of `constructor`'s result."""

    def __init__(self, constructor: Callable[..., _Value], fields: Mapping[str, Field]) -> None:
        self.constructor = constructor
        self.fields = fields

    def encode_value(self, instance: _Value) -> Document:
        document = {}
        for key, (attribute, value_type, _) in self.fields.items():
            value = getattr(instance, attribute)
            if not isinstance(value_type, Codec | Schema):
                document[key] = value
            elif value is not None:
                document[key] = value_type.encode_value(value)
        return document

    def decode_value(self, document: object, key_path: str) -> _Value:
        required = [key for key, field in self.fields.items() if field.default is REQUIRED]
        stored = validate_keys(document, key_path, required, self.fields)
        attributes = {}
        for key, (attribute, value_type, default) in self.fields.items():
            value, value_path = stored.get(key, default), f"{key_path}.{key}"
            if not isinstance(value_type, Codec | Schema):
                attributes[attribute] = validate_type(value, value_type, value_path)
            elif value is None and default is None:
                attributes[attribute] = None
            else:
                attributes[attribute] = value_type.decode_value(value, value_path)
        return self.constructor(**attributes)


def make_tuple_codec(item_codec: Codec | Schema[Any]) -> Codec:
    """Return the codec of a tuple that is stored as a JSON list of `item_codec` items."""

    def decode_tuple(document: object, key_path: str) -> tuple[Any, ...]:
        items = validate_type(document, list, key_path)
        return tuple(
            item_codec.decode_value(item, f"{key_path}[{i}]") for i, item in enumerate(items)
        )

    return Codec(lambda items: [item_codec.encode_value(item) for item in items], decode_tuple)


INT_TUPLE = make_tuple_codec(Codec(int, lambda item, key_path: validate_type(item, int, key_path)))


def validate_keys(
    document: object, key_path: str, required: Iterable[str], optional: Iterable[str] = ()
) -> Document:
    """Return `document` if it has all `required` keys, and no others except `optional` ones."""
    mapping: Document = validate_type(document, dict, key_path)
    known_keys = [*required, *optional]
    for key in mapping:
        if key not in known_keys:
            hint = format_suggestion(str(key), known_keys)
            raise make_schema_error(f"{key_path} has the unknown key {key!r}.{hint}")
    for key in required:
        if key not in mapping:
            raise make_schema_error(f"{key_path} lacks {key!r}.")
    return mapping


def validate_type(value: object, expected_type: type | UnionType, key_path: str) -> Any:
    """Return `value` if its type is exactly `expected_type`, so that a bool is not an int."""
    allowed_types = get_args(expected_type) or (expected_type,)
    if type(value) not in allowed_types:
        names = " or ".join(allowed.__name__ for allowed in allowed_types)
        raise make_schema_error(
            f"{key_path} is {reprlib.repr(value)}, but its type must be {names}."
        )
    return value


def make_schema_error(problem: str) -> KVPipeError:
    return KVPipeError(f"{problem} Correct the file, or save it again.")
