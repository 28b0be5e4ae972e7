"""Read a Hugging Face config.json of a supported architecture as a ModelShape."""

import reprlib
from collections.abc import Mapping
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import (
    ArgumentReader,
    find_closest_match,
    format_suggestion,
)
from kvpipe_megatron.inputs.huggingface.defaults import FAMILY_ALIASES, FAMILY_DEFAULTS, KEY_ALIASES
from kvpipe_megatron.inputs.huggingface.heads import FALLBACK_HINT, read_num_labels
from kvpipe_megatron.inputs.huggingface.layers import read_layers
from kvpipe_megatron.planning.model import ModelShape

# If the family has no such key, a custom architecture is reusing its model_type.
_STRUCTURAL_KEYS = (
    "num_experts",
    *KEY_ALIASES["num_experts"],
    "kv_lora_rank",
    "block_configs",
    "index_topk",
    "add_cross_attention",
    "use_bidirectional_attention",
)
_KNOWN_KEYS = {
    *(key for defaults in FAMILY_DEFAULTS.values() for key in defaults),
    *(key for aliases in KEY_ALIASES.values() for key in aliases),
    "sliding_window_size",
}


def is_huggingface_config(document: Mapping[str, Any]) -> bool:
    hf_keys = ("model_type", "architectures", "num_hidden_layers")
    megatron_keys = ("kv_pipe", "pipeline_model_parallel_size", "micro_batch_size", "MODEL_ARGS")
    return document.keys().isdisjoint(megatron_keys) and any(key in document for key in hf_keys)


def read_huggingface_model(document: Mapping[str, Any], name: str) -> tuple[ModelShape, list[str]]:
    """Return the model, called `name`, that `document` describes, and notes on assumptions."""
    notes: list[str] = []
    root_config = document
    if isinstance(text_config := document.get("text_config"), dict):
        inherited_keys = ("model_type", "tie_word_embeddings")
        document = {key: document[key] for key in inherited_keys if key in document} | text_config
        notes.append("Only the text model is costed, not the vision or audio towers.")
    family = _get_family(document)
    defaults = FAMILY_DEFAULTS[family]
    explicit = _resolve_aliases(document, family)
    absent_defaults = {key: size for key, size in defaults.items() if key not in explicit}
    _validate_key_spelling(explicit, absent_defaults)
    config = ArgumentReader(explicit | absent_defaults)
    hidden_size_key = next(key for key in ("hidden_size", "n_embd", "d_model") if key in defaults)
    num_labels = read_num_labels(root_config, notes)
    has_mtp = "num_nextn_predict_layers" in defaults and num_labels is None
    model = ModelShape(
        name=name,
        hidden=config.get_int(hidden_size_key),
        vocab=config.get_int("vocab_size"),
        layers=tuple(read_layers(family, config)),
        tied_embeddings=config.get_bool("tie_word_embeddings"),
        mtp_layers=config.get_int("num_nextn_predict_layers", 0, minimum=0) if has_mtp else 0,
        num_labels=num_labels,
    )
    defaulted_keys = [
        key
        for key, size in absent_defaults.items()
        if type(size) is int and key in config.accessed_names
    ]
    if sizes := [f"{key} {absent_defaults[key]}" for key in defaulted_keys]:
        notes.append(
            f"Not in the file, so from transformers' {family} defaults: {', '.join(sizes)}."
        )
    return model, notes


def _get_family(document: Mapping[str, Any]) -> str:
    config, supported = ArgumentReader(document), ", ".join(sorted(FAMILY_DEFAULTS))
    model_type = config.get_str("model_type")
    if not model_type:
        config.raise_error("model_type", f"it selects the architecture; add one of {supported}")
    if model_type.startswith("kvpipe_"):
        raise KVPipeError(
            f"model_type is {reprlib.repr(model_type)}, so its shared layers are already chosen. "
            "Plan the train.yaml that `kvpipe import` writes, or the original model with --layers."
        )
    family = FAMILY_ALIASES.get(model_type, model_type)
    if family not in FAMILY_DEFAULTS:
        raise KVPipeError(
            f"model_type {reprlib.repr(model_type)} is not supported. These are: {supported}."
            f"{format_suggestion(model_type, FAMILY_DEFAULTS, 0.92)} {FALLBACK_HINT}"
        )
    return family


def _resolve_aliases(document: Mapping[str, Any], family: str) -> dict[str, Any]:
    explicit = dict(document)
    for key in FAMILY_DEFAULTS[family]:
        for alias in KEY_ALIASES.get(key, ()):
            if alias in explicit:
                size = explicit.pop(alias)
                if explicit.setdefault(key, size) != size:
                    ArgumentReader(document).raise_error(
                        alias, f"{key} is {explicit[key]!r}; keep one of them"
                    )
    for key in _STRUCTURAL_KEYS:
        if explicit.get(key) and key not in FAMILY_DEFAULTS[family]:
            raise KVPipeError(f"{key} is set, which is not supported for {family}. {FALLBACK_HINT}")
    return explicit


def _validate_key_spelling(explicit: Mapping[str, Any], absent_defaults: Mapping[str, Any]) -> None:
    """Raise for a misspelt key, which would otherwise silently take its default."""
    names = [name for key in absent_defaults for name in (key, *KEY_ALIASES.get(key, ()))]
    for key in explicit:
        if key not in _KNOWN_KEYS and (match := find_closest_match(str(key), names, 0.87)):
            raise KVPipeError(f"The key {key!r} is unknown. Did you mean {match}?")
