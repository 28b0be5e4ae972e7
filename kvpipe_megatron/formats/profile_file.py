"""The profile file, which `kvpipe profile --out` writes and a plan file may embed."""

from kvpipe_megatron.formats.file_format import FileFormat
from kvpipe_megatron.formats.schema import Field, Schema
from kvpipe_megatron.formats.versioning import PROFILE
from kvpipe_megatron.planning.profile import OptimizerProfile, PartProfile, Profile, ProfiledSizes

_SIZES_SCHEMA = Schema(
    ProfiledSizes,
    {
        "hidden": Field("hidden", int),
        "heads": Field("heads", int),
        "kv_heads": Field("kv_heads", int),
        "head_size": Field("head_size", int),
        "window": Field("window", int | None),
        "output_gate": Field("output_gate", bool),
        "ffn": Field("ffn", int),
        "gated": Field("gated", bool),
        "padded_vocab": Field("padded_vocab", int),
        "seq_length": Field("seq_length", int),
        "micro_batch_size": Field("micro_batch_size", int),
        "tp": Field("tp", int),
        "value_bytes": Field("value_bytes", int),
        "selective_recompute": Field("selective_recompute", bool),
    },
)
_PART_SCHEMA = Schema(
    PartProfile,
    {
        "forward_ns": Field("forward_ns", int),
        "backward_ns": Field("backward_ns", int),
        "kept_bytes": Field("kept_bytes", int),
        "transient_bytes": Field("transient_bytes", int),
    },
)
_UPDATE_SCHEMA = Schema(
    OptimizerProfile,
    {
        "ns": Field("ns", int),
        "parameters": Field("parameters", int),
        "transient_bytes": Field("transient_bytes", int),
    },
)
_PROFILE_SCHEMA = Schema(
    Profile,
    {
        "device": Field("device", str),
        "software": Field("software", str),
        "sizes": Field("sizes", _SIZES_SCHEMA),
        "embedding": Field("embedding", _PART_SCHEMA),
        "attention": Field("attention", _PART_SCHEMA),
        "shared_attention": Field("shared_attention", _PART_SCHEMA),
        "mlp": Field("mlp", _PART_SCHEMA),
        "head": Field("head", _PART_SCHEMA),
        "packing": Field("packing", _PART_SCHEMA),
        "transfer": Field("transfer", _PART_SCHEMA),
        "overhead": Field("overhead", _PART_SCHEMA),
        "update": Field("update", _UPDATE_SCHEMA),
        "attention_slice": Field("attention_slice", _PART_SCHEMA, None),
        "mlp_slice": Field("mlp_slice", _PART_SCHEMA, None),
        "sequence_chunk": Field("sequence_chunk", _PART_SCHEMA, None),
    },
)
PROFILE_FILE = FileFormat(PROFILE, _PROFILE_SCHEMA)
read_profile, write_profile = PROFILE_FILE.read_file, PROFILE_FILE.write_file
encode_profile = PROFILE_FILE.encode_document
