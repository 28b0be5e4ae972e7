"""A JSON file with a format tag and a version: the reader and writer of plans and profiles."""

import json
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.documents import read_json
from kvpipe_megatron.formats.output_file import write_output
from kvpipe_megatron.formats.schema import Schema, validate_type
from kvpipe_megatron.formats.versioning import (
    Document,
    StoredFormat,
    add_version,
    extract_migrated_body,
)

_Value = TypeVar("_Value")


class FileFormat(Generic[_Value]):
    """The files of `stored_format`, whose keys other than the header follow `schema`."""

    def __init__(self, stored_format: StoredFormat, schema: Schema[_Value]) -> None:
        self._format, self._schema = stored_format, schema
        self.tag = f"kvpipe-{stored_format.name}"  # the value of the "format" key

    def encode_document(self, value: _Value) -> Document:
        return {"format": self.tag, **add_version(self._format, self._schema.encode_value(value))}

    def decode_document(self, document: object, key_path: str = "") -> _Value:
        """Decode a `document` of any supported version. `key_path` locates an embedded one."""
        name = self._format.name
        body = dict(validate_type(document, dict, key_path or name))
        if (tag := body.pop("format", None)) != self.tag:
            raise KVPipeError(
                f'The key "format" must be "{self.tag}", got {reprlib.repr(tag)}. '
                f"Save the file with `kvpipe {name} --out FILE`."
            )
        return self._schema.decode_value(extract_migrated_body(self._format, body), name)

    def read_file(self, path: str | Path) -> _Value:
        document = read_json(path)
        try:
            return self.decode_document(document)
        except KVPipeError as error:
            raise KVPipeError(f"cannot use the {self._format.name} {path}: {error}") from error

    def write_file(self, value: _Value, path: str | Path, input_paths: Iterable[Path]) -> None:
        """Write `value` to `path` atomically. Raise if `path` is one of `input_paths`."""
        write_output(path, json.dumps(self.encode_document(value), indent=1) + "\n", input_paths)
