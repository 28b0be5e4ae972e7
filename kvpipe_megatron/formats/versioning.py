"""The version check and the migration table of every stored format.

To change a format, append a migration to its row of `MIGRATIONS`, update its reader and writer to
the new schema, and add a fixture. Readers only ever see the current schema.
"""

import copy
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvpipe_megatron.errors import KVPipeError

Document = dict[str, Any]
# Edits a deep copy in place. The input is not validated yet, and must not be assumed well-formed.
Migration = Callable[[Document], None]


class StoredFormat(NamedTuple):
    name: str
    version_key: str = "version"
    default_version: int | None = None  # applies if `version_key` is absent


PLAN = StoredFormat("plan")
PROFILE = StoredFormat("profile")
CHECKPOINT_RECORD = StoredFormat("checkpoint record")
MODEL_DIRECTORY = StoredFormat("model directory", "kvpipe_format", 1)  # its config.json
MODEL_MANIFEST = StoredFormat("model manifest")  # its kvpipe.json
CONVERSION_REPORT = StoredFormat("conversion report")  # its conversion.json


def _migrate_plan_1_to_2(document: Document) -> None:
    if isinstance(options := document.get("options"), dict):
        if options.get("repartition") is None:
            options["repartition"] = "off"
        options["min_move_gain"] = "0"  # version 1 moved layers for any gain
    if isinstance(job := document.get("job"), dict):
        job["unsupported_features"] = []


def _migrate_record_1_to_2(document: Document) -> None:
    document["arguments"] = None  # version 1 was always stored among Megatron's own arguments


def _keep_document(_document: Document) -> None:
    """For a version that only adds keys, whose schema defaults describe the earlier versions."""


# The migration at index i converts version i + 1 to version i + 2. Released entries never change.
MIGRATIONS: dict[StoredFormat, tuple[Migration, ...]] = {
    PLAN: (_migrate_plan_1_to_2, _keep_document),  # 3 adds slices and `interleave`
    PROFILE: (_keep_document,),  # 2 adds the costs of slices and sequence chunks
    CHECKPOINT_RECORD: (_migrate_record_1_to_2, _keep_document),  # 3 adds slices
    MODEL_DIRECTORY: (),
    MODEL_MANIFEST: (),
    CONVERSION_REPORT: (),
}


def get_current_version(stored_format: StoredFormat) -> int:
    """Return the version of `stored_format` that this release writes."""
    return 1 + len(MIGRATIONS[stored_format])


def migrate_document(stored_format: StoredFormat, document: Mapping[str, Any]) -> Document:
    """Return a copy of `document` at the current version. Raise if its version is newer."""
    name, version_key, default_version = stored_format
    version = document.get(version_key, default_version)
    current_version = get_current_version(stored_format)
    if type(version) is not int or version < 1:
        raise KVPipeError(
            f"The {name} has {version_key}={reprlib.repr(version)}, but a format version is an "
            "integer of at least 1. Restore the file that KV-Pipe wrote."
        )
    if version > current_version:
        raise KVPipeError(
            f"The {name}'s format version is {version}, but this release reads versions up to "
            f"{current_version}. Upgrade kvpipe-megatron."
        )
    migrated = copy.deepcopy(dict(document))
    for migration in MIGRATIONS[stored_format][version - 1 :]:
        migration(migrated)
    migrated[version_key] = current_version
    return migrated


def add_version(stored_format: StoredFormat, body: Document) -> Document:
    """Return `body` with the current version of `stored_format` as its first key."""
    return {stored_format.version_key: get_current_version(stored_format), **body}


def extract_migrated_body(stored_format: StoredFormat, document: Mapping[str, Any]) -> Document:
    """Migrate `document` to the current version of `stored_format`, and return its other keys."""
    body = migrate_document(stored_format, document)
    del body[stored_format.version_key]
    return body
