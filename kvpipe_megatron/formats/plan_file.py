"""The plan file. It stores the complete job, so that it can be validated and planned again."""

from typing import Any

from kvpipe_megatron.formats.file_format import FileFormat
from kvpipe_megatron.formats.job_schema import JOB_SCHEMA, PARTITION_SCHEMA, decode_int_pairs
from kvpipe_megatron.formats.plan_options import OPTION_FIELDS, OPTION_PREFIX, format_yaml_option
from kvpipe_megatron.formats.profile_file import PROFILE_FILE
from kvpipe_megatron.formats.schema import (
    REQUIRED,
    Codec,
    Field,
    Schema,
)
from kvpipe_megatron.formats.versioning import PLAN, Document
from kvpipe_megatron.planning.options import PlanOptions, format_option_value
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import Sharing


def _make_option_field(attribute: str, default: str | None = None) -> Field:
    """An option is stored as the text of its command-line value."""

    def decode_option(value: object, _key_path: str) -> Any:
        name = OPTION_PREFIX + attribute
        return OPTION_FIELDS[name].metadata["parse"](format_yaml_option(name, value))

    return Field(attribute, Codec(format_option_value, decode_option), default)


def _encode_sharing(sharing: Sharing) -> list[Document]:
    return [{"layer": layer, "source": source} for layer, source in sharing.pairs]


def _decode_sharing(document: object, key_path: str) -> Sharing:
    return Sharing(tuple(decode_int_pairs(document, key_path, "layer", "source")))


_OPTIONS_SCHEMA = Schema(
    PlanOptions,
    {
        "strategy": _make_option_field("strategy", "exact"),
        "max_shared": _make_option_field("max_shared"),
        "min_depth": _make_option_field("min_depth", "0.5"),
        "min_gain": _make_option_field("min_gain", "0.0025"),
        "epsilon": _make_option_field("epsilon", "0.05"),
        "layers": _make_option_field("layers"),
        "repartition": _make_option_field("repartition", REQUIRED),
        "min_move_gain": _make_option_field("min_move_gain", REQUIRED),
        "interleave": _make_option_field("interleave", "keep"),
        "schedule": _make_option_field("schedule", "1f1b"),
        "seq_chunks": _make_option_field("seq_chunks", "4"),
        "hardware": _make_option_field("hardware"),
        # Embedded, with its own version, so that the plan opens without the profile's file.
        "profile": Field(
            "profile", Codec(PROFILE_FILE.encode_document, PROFILE_FILE.decode_document), None
        ),
        "device_memory": _make_option_field("device_memory"),
    },
)
_PLAN_SCHEMA = Schema(
    Plan,
    {
        "sharing": Field("sharing", Codec(_encode_sharing, _decode_sharing)),
        "partition": Field("partition", PARTITION_SCHEMA),
        "options": Field("options", _OPTIONS_SCHEMA),
        "job": Field("job", JOB_SCHEMA),
    },
)
PLAN_FILE = FileFormat(PLAN, _PLAN_SCHEMA)
read_plan, write_plan = PLAN_FILE.read_file, PLAN_FILE.write_file
encode_plan, decode_plan = PLAN_FILE.encode_document, PLAN_FILE.decode_document
