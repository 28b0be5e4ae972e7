"""The output head that the class names in a Hugging Face config's `architectures` select."""

import reprlib
from collections.abc import Mapping
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import ArgumentReader
from kvpipe_megatron.inputs.huggingface.defaults import FAMILY_DEFAULTS

FALLBACK_HINT = "Describe the model with Megatron's arguments instead, in YAML or after --."

_LM_SUFFIXES = ("forcausallm", "forconditionalgeneration", "withlmheadmodel", "lmheadmodel")
# The width of these heads is `num_labels`, which transformers sets to 2 by default.
_CLASSIFIER_SUFFIXES = ("forsequenceclassification", "fortokenclassification")
_FIXED_WIDTHS = {"forquestionanswering": 2, "forrewardmodel": 1, "forprocessrewardmodel": 2}
_TASK_SUFFIXES = (*_LM_SUFFIXES, *_CLASSIFIER_SUFFIXES, *_FIXED_WIDTHS)
_BASE_SUFFIX = "model"
_SUFFIX_BY_CLASS = {
    stem.replace("_", "") + suffix: suffix
    for family in FAMILY_DEFAULTS
    for stem in (family, family.removesuffix("_text"))
    for suffix in (*_TASK_SUFFIXES, _BASE_SUFFIX)
}


def read_num_labels(document: Mapping[str, Any], notes: list[str]) -> int | None:
    """Return None for an LM head, 0 for no head, and otherwise the width of the classifier."""
    text_config = document.get("text_config")
    is_multimodal = isinstance(text_config, dict)
    text_classes = _get_class_names(text_config if isinstance(text_config, dict) else document)
    suffixes = {name: _get_suffix(name) for name in text_classes}
    if is_multimodal:  # the wrapper's class has any stem, and overrides the text model's head
        wrapper_suffixes = {
            name: suffix
            for name in _get_class_names(document)
            for suffix in _TASK_SUFFIXES
            if name.lower().endswith(suffix)
        }
        suffixes = wrapper_suffixes or suffixes
    widths = {_get_head_width(suffix, document) for suffix in suffixes.values()}
    if len(widths) > 1:
        raise KVPipeError(
            f"`architectures` lists {', '.join(suffixes)}, which have different heads. Keep the "
            "class that is trained."
        )
    num_labels = next(iter(widths), None)
    if num_labels is not None:
        head = f"a head with num_labels={num_labels}" if num_labels else "no head"
        notes.append(
            f"{next(iter(suffixes))} is costed with {head} in place of the LM head. To plan it "
            "with an LM head, remove `architectures`."
        )
    return num_labels


def _get_class_names(config: Mapping[str, Any]) -> list[str]:
    classes = config.get("architectures") or []
    return list(map(str, classes if isinstance(classes, list) else [classes]))


def _get_suffix(class_name: str) -> str:
    if class_name.lower() not in _SUFFIX_BY_CLASS:
        raise KVPipeError(
            f"The architecture {reprlib.repr(class_name)} is not supported, and may differ from "
            f"the language model of its model_type. Remove `architectures` if it does not. "
            + FALLBACK_HINT
        )
    return _SUFFIX_BY_CLASS[class_name.lower()]


def _get_head_width(suffix: str, document: Mapping[str, Any]) -> int | None:
    if suffix in _LM_SUFFIXES:
        return None
    if suffix in _CLASSIFIER_SUFFIXES:
        labels = document.get("id2label")
        default_count = len(labels) if labels and isinstance(labels, dict) else 2
        return ArgumentReader(document).get_int("num_labels", default_count)
    return _FIXED_WIDTHS.get(suffix, 0)
