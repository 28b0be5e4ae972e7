"""The stored form of a Job and its parts. A change of a key or default needs a plan migration."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from kvpipe_megatron.formats.schema import (
    INT_TUPLE,
    Codec,
    Field,
    Schema,
    make_schema_error,
    make_tuple_codec,
    validate_keys,
    validate_type,
)
from kvpipe_megatron.formats.versioning import Document
from kvpipe_megatron.planning.capabilities import Capability, UnsupportedFeature
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.limits import MAX_LAYERS, validate_int
from kvpipe_megatron.planning.model import (
    Attention,
    Experts,
    LatentAttention,
    Layer,
    Mamba,
    Mlp,
    ModelShape,
)
from kvpipe_megatron.planning.partition import Partition

PARTITION_SCHEMA = Schema(
    Partition,
    {
        "pp": Field("pp", int),
        "halves": Field("sublayer_counts", INT_TUPLE),
        "slice_offsets": Field("slice_offsets", INT_TUPLE, []),
    },
)
_WORKLOAD_SCHEMA = Schema(
    Workload,
    {
        "seq_length": Field("seq_length", int),
        "microbatches": Field("microbatches", int, 64),
        "micro_batch_size": Field("micro_batch_size", int, 1),
        "microbatch_group": Field("microbatch_group", int | None, None),
        "tp": Field("tp", int, 1),
        "cp": Field("cp", int, 1),
        "ep": Field("ep", int, 1),
        "dp": Field("dp", int, 1),
        "sequence_parallel": Field("sequence_parallel", bool, False),
        "vocab_multiple": Field("vocab_multiple", int, 128),
        "recompute": Field("recompute", str, "none"),
        "recompute_layers": Field("recompute_layers", int, 1),
        "recompute_period": Field("recompute_period", int | None, None),
        "value_bytes": Field("value_bytes", int, 2),
        "distributed_optimizer": Field("distributed_optimizer", bool, False),
    },
)
_ATTENTION_SCHEMA = Schema(
    Attention,
    {
        "heads": Field("heads", int),
        "kv_heads": Field("kv_heads", int),
        "head_size": Field("head_size", int),
        "window": Field("window", int | None, None),
        "rope": Field("rope", str, "default"),
        "causal": Field("causal", bool, True),
        "output_gate": Field("output_gate", bool, False),
    },
)
_LATENT_ATTENTION_SCHEMA = Schema(
    LatentAttention,
    {
        "heads": Field("heads", int),
        "query_rank": Field("query_rank", int | None),
        "kv_rank": Field("kv_rank", int),
        "qk_head_size": Field("qk_head_size", int),
        "rope_head_size": Field("rope_head_size", int),
        "value_head_size": Field("value_head_size", int),
    },
)
_MAMBA_SCHEMA = Schema(
    Mamba,
    {
        "inner": Field("inner", int),
        "state": Field("state", int),
        "groups": Field("groups", int, 1),
        "heads": Field("heads", int | None, None),
        "time_step_rank": Field("time_step_rank", int, 0),
        "conv_kernel": Field("conv_kernel", int, 4),
    },
)
_MLP_SCHEMA = Schema(Mlp, {"ffn": Field("ffn", int), "gated": Field("gated", bool)})
_EXPERTS_SCHEMA = Schema(
    Experts,
    {
        "count": Field("count", int),
        "top_k": Field("top_k", int),
        "ffn": Field("ffn", int),
        "gated": Field("gated", bool),
        "shared_ffn": Field("shared_ffn", int, 0),
    },
)


def _make_union_codec(**schemas: Schema[Any]) -> Codec:
    """Return the codec of an object whose "type" key selects one of `schemas`."""

    def encode_block(block: object) -> Document:
        tag = next(tag for tag, schema in schemas.items() if schema.constructor is type(block))
        return {"type": tag, **schemas[tag].encode_value(block)}

    def decode_block(document: object, key_path: str) -> Any:
        stored = dict(validate_type(document, dict, key_path))
        tag = validate_type(stored.pop("type", None), str, f"{key_path}.type")
        if tag not in schemas:
            raise make_schema_error(f"{key_path}.type is {tag!r}, not one of {', '.join(schemas)}.")
        return schemas[tag].decode_value(stored, key_path)

    return Codec(encode_block, decode_block)


_MIXER_CODEC = _make_union_codec(
    attention=_ATTENTION_SCHEMA, latent_attention=_LATENT_ATTENTION_SCHEMA, mamba=_MAMBA_SCHEMA
)
_LAYER_SCHEMA = Schema(
    Layer,
    {
        "mixer": Field("mixer", _MIXER_CODEC, None),
        "mlp": Field("mlp", _make_union_codec(dense=_MLP_SCHEMA, experts=_EXPERTS_SCHEMA), None),
        "cross_attention": Field(
            "cross_attention", _make_union_codec(attention=_ATTENTION_SCHEMA), None
        ),
    },
)
_LAYER_KINDS_CODEC = make_tuple_codec(_LAYER_SCHEMA)


def decode_int_pairs(
    document: object, key_path: str, first_key: str, second_key: str
) -> list[tuple[int, int]]:
    """Decode a list of objects that each have exactly the two given keys."""
    pairs = []
    for index, item in enumerate(validate_type(document, list, key_path)):
        item_path = f"{key_path}[{index}]"
        validate_keys(item, item_path, (first_key, second_key))
        first = validate_type(item[first_key], int, f"{item_path}.{first_key}")
        pairs.append((first, validate_type(item[second_key], int, f"{item_path}.{second_key}")))
    return pairs


def _make_model_schema(layer_kinds: Sequence[Layer]) -> Schema[ModelShape]:
    """The key "layers" is a run-length encoding of indices into `layer_kinds`."""

    def encode_layers(layers: tuple[Layer, ...]) -> list[Document]:
        indices = {layer: index for index, layer in enumerate(layer_kinds)}
        return [{"kind": indices[layer], "count": len(list(run))} for layer, run in groupby(layers)]

    def decode_layers(document: object, key_path: str) -> tuple[Layer, ...]:
        layers: list[Layer] = []
        for index, count in decode_int_pairs(document, key_path, "kind", "count"):
            validate_int(f"A kind in {key_path}", index, minimum=0, maximum=len(layer_kinds) - 1)
            total = len(layers) + count
            validate_int("The number of layers", total, minimum=len(layers), maximum=MAX_LAYERS)
            layers += [layer_kinds[index]] * count
        return tuple(layers)

    return Schema(
        ModelShape,
        {
            "name": Field("name", str),
            "hidden": Field("hidden", int),
            "vocab": Field("vocab", int),
            "layers": Field("layers", Codec(encode_layers, decode_layers)),
            "tied_embeddings": Field("tied_embeddings", bool, False),
            "mtp_layers": Field("mtp_layers", int, 0),
            "num_labels": Field("num_labels", int | None, None),
        },
    )


def _encode_model(model: ModelShape) -> Document:
    layer_kinds = list(dict.fromkeys(model.layers))
    document = _make_model_schema(layer_kinds).encode_value(model)
    return document | {"layer_kinds": _LAYER_KINDS_CODEC.encode_value(layer_kinds)}


def _decode_model(document: object, key_path: str) -> ModelShape:
    stored = dict(validate_type(document, dict, key_path))
    kinds_document = stored.pop("layer_kinds", None)
    layer_kinds = _LAYER_KINDS_CODEC.decode_value(kinds_document, f"{key_path}.layer_kinds")
    return _make_model_schema(layer_kinds).decode_value(stored, key_path)


_CAPABILITIES = {
    "move": Capability.MOVE,
    "cut": Capability.CUT,
    "share": Capability.SHARE,
    "seq1f1b": Capability.SEQ1F1B,
    "slice_attention": Capability.SLICE_ATTENTION,
    "slice_mlp": Capability.SLICE_MLP,
    "interleave": Capability.INTERLEAVE,
}


def _encode_capabilities(capabilities: Capability) -> list[str]:
    return [name for name, member in _CAPABILITIES.items() if member in capabilities]


def _decode_capabilities(document: object, key_path: str) -> Capability:
    capabilities = Capability(0)
    for name in validate_type(document, list, key_path):
        if validate_type(name, str, f"An item of {key_path}") not in _CAPABILITIES:
            raise make_schema_error(
                f"{key_path} has {name!r}, not one of {', '.join(_CAPABILITIES)}."
            )
        capabilities |= _CAPABILITIES[name]
    return capabilities


_FEATURE_SCHEMA = Schema(
    UnsupportedFeature,
    {
        "name": Field("name", str),
        "value": Field("value", str),
        "reason": Field("reason", str),
        "blocks": Field("blocks", Codec(_encode_capabilities, _decode_capabilities)),
        "search_only": Field("is_search_only", bool),
    },
)
JOB_SCHEMA = Schema(
    Job,
    {
        "workload": Field("workload", _WORKLOAD_SCHEMA),
        "partition": Field("partition", PARTITION_SCHEMA),
        "model": Field("model", Codec(_encode_model, _decode_model)),
        "unsupported_features": Field("unsupported_features", make_tuple_codec(_FEATURE_SCHEMA)),
    },
)
