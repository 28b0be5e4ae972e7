"""The record that KV-Pipe stores in a checkpoint: shared layers, partition and model arguments.

The copy in the checkpoint's state dict is authoritative, as it is written together with the
weights. `RECORD_FILE` is a copy for tools that do not unpickle.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.schema import INT_TUPLE, Field, Schema, validate_type
from kvpipe_megatron.formats.versioning import CHECKPOINT_RECORD, add_version, extract_migrated_body
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan

RECORD_ARGUMENT = "kv_pipe_record"  # its name among the saved arguments, and its state dict key
RECORD_FILE = "kv_pipe.json"
_GUARDED_KEY = "kv_pipe_guarded"
_MODEL_KEYS = ("model", "model0")  # Megatron's first model chunk, without and with virtual stages


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord:
    shared_layers: tuple[int, ...]  # part of the model, independent of the partition
    partition: Partition
    replaced_partition: Partition | None  # the host's assignment, if KV-Pipe chose `partition`
    arguments: dict[str, Any] | None = None  # None if the host saves them itself

    @property
    def is_repartitioned(self) -> bool:
        """Whether KV-Pipe chose a partition other than the launch's own assignment."""
        return self.replaced_partition not in (None, self.partition)


class _StoredRecord(NamedTuple):
    shared_layers: tuple[int, ...]
    pp: int
    sublayer_counts: tuple[int, ...]
    slice_offsets: tuple[int, ...]
    replaced_sublayer_counts: tuple[int, ...] | None
    arguments: dict[str, Any] | None


_SCHEMA = Schema(
    _StoredRecord,
    {
        "shared_layers": Field("shared_layers", INT_TUPLE),
        "pp": Field("pp", int),
        "stage_halves": Field("sublayer_counts", INT_TUPLE),
        "slice_offsets": Field("slice_offsets", INT_TUPLE, []),
        "replaces_stage_halves": Field("replaced_sublayer_counts", INT_TUPLE, None),
        "arguments": Field("arguments", dict | None, None),
    },
)


def serialize_plan_record(plan: Plan, *, chose_partition: bool) -> str:
    """Return the record of `plan` as JSON. `chose_partition` is whether KV-Pipe assigned layers."""
    record = CheckpointRecord(
        shared_layers=plan.sharing.layers,
        partition=plan.partition,
        replaced_partition=plan.job.partition if chose_partition else None,
    )
    return serialize_record(record)


def serialize_record(record: CheckpointRecord) -> str:
    replaced = record.replaced_partition
    stored = _StoredRecord(
        shared_layers=record.shared_layers,
        pp=record.partition.pp,
        sublayer_counts=record.partition.sublayer_counts,
        slice_offsets=record.partition.slice_offsets,
        replaced_sublayer_counts=replaced.sublayer_counts if replaced else None,
        arguments=record.arguments,
    )
    return json.dumps(add_version(CHECKPOINT_RECORD, _SCHEMA.encode_value(stored)))


def parse_record(text: str) -> CheckpointRecord:
    """Return the record in the JSON `text`, which may have any supported version."""
    try:
        document = json.loads(text)
    except (TypeError, ValueError) as error:
        raise KVPipeError(
            f"The checkpoint's {RECORD_ARGUMENT} is not JSON text: {error}. Restore the checkpoint."
        ) from error
    body = extract_migrated_body(CHECKPOINT_RECORD, validate_type(document, dict, RECORD_ARGUMENT))
    stored = _SCHEMA.decode_value(body, RECORD_ARGUMENT)
    replaced = stored.replaced_sublayer_counts
    return CheckpointRecord(
        shared_layers=stored.shared_layers,
        partition=Partition(
            pp=stored.pp, sublayer_counts=stored.sublayer_counts, slice_offsets=stored.slice_offsets
        ),
        replaced_partition=Partition(pp=stored.pp, sublayer_counts=replaced) if replaced else None,
        arguments=stored.arguments,
    )


def get_stored_arguments(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the host's arguments in `state_dict`, or else the record's, plus the record's text."""
    arguments = dict(getattr(state_dict.get("args"), "__dict__", {}))
    if text := arguments.get(RECORD_ARGUMENT) or state_dict.get(RECORD_ARGUMENT):
        return {**(arguments or parse_record(text).arguments or {}), RECORD_ARGUMENT: text}
    return arguments


def get_record(arguments: Mapping[str, Any]) -> CheckpointRecord | None:
    """Return the record among the saved `arguments`, if there is one."""
    text = arguments.get(RECORD_ARGUMENT)
    return parse_record(text) if text else None


def write_record_file(iteration_directory: Path, record: CheckpointRecord) -> None:
    temporary_path = iteration_directory / f"{RECORD_FILE}.partial"
    temporary_path.write_text(serialize_record(record) + "\n", encoding="utf-8")
    temporary_path.replace(iteration_directory / RECORD_FILE)


def add_load_guard(common_state: dict[str, Any], shared_layers: tuple[int, ...]) -> None:
    """Make a torch_dist checkpoint with shared layers unloadable without KV-Pipe.

    Megatron merges the loaded model state into the common state. A string under the model's key
    makes that merge raise on every rank, with the string in its message, at any strictness.
    """
    if shared_layers:
        message = (
            f"This checkpoint has no K/V weights for layers {format_layers(shared_layers)}, which "
            "KV-Pipe shares. Load it with `torchrun -m kvpipe_megatron SCRIPT`, or after "
            "kvpipe_megatron.apply()."
        )
        replaced = {key: common_state[key] for key in _MODEL_KEYS if key in common_state}
        common_state.update({_GUARDED_KEY: replaced, **dict.fromkeys(_MODEL_KEYS, message)})


def remove_load_guard(common_state: dict[str, Any]) -> None:
    """Undo `add_load_guard` in `common_state`."""
    if _GUARDED_KEY in common_state:
        for key in _MODEL_KEYS:
            del common_state[key]
        common_state.update(common_state.pop(_GUARDED_KEY))
