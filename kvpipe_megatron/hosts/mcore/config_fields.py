"""The fields of Megatron's config classes that neither a rule nor the neutral list names."""

import dataclasses
from typing import Any

from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from kvpipe_megatron.planning.capabilities import RUNTIME, UnsupportedFeature
from kvpipe_megatron.planning.features.neutral_fields import NEUTRAL_FIELDS
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, RULES, format_value

UNCLASSIFIED_REASON = (
    "this version of KV-Pipe does not know that field of Megatron's config, so leave it at its "
    "default or upgrade KV-Pipe"
)
_CLASSIFIED_NAMES = NEUTRAL_FIELDS.union(
    *(rule.names for rule in RULES if rule.host != MINDSPEED_LLM)
)


def list_unclassified_fields() -> list[dataclasses.Field[Any]]:
    """Only Megatron's own classes count: MindSpeed and users add fields in subclasses."""
    fields = {
        field.name: field
        for config_class in (MLATransformerConfig, TransformerConfig)
        for field in dataclasses.fields(config_class)
    }
    return [field for name, field in fields.items() if name not in _CLASSIFIED_NAMES]


def find_unclassified_features(config: Any) -> tuple[UnsupportedFeature, ...]:
    """Return a feature for each non-default one in `config`. Moving layers stays allowed."""
    if not isinstance(config, TransformerConfig):
        return ()
    return tuple(
        UnsupportedFeature(
            field.name, format_value(getattr(config, field.name)), UNCLASSIFIED_REASON, RUNTIME
        )
        for field in list_unclassified_fields()
        if hasattr(config, field.name) and not _has_default_value(config, field)
    )


def _has_default_value(config: Any, field: dataclasses.Field[Any]) -> bool:
    """The default is the declared one, or the value that `__post_init__` derives from it."""
    default = field.default_factory() if callable(field.default_factory) else field.default
    value = getattr(config, field.name)
    if not field.init or _is_equal(value, default):
        return True
    try:
        rebuilt = dataclasses.replace(config, **{field.name: default})
    except Exception:  # the other fields need this value, so it is in effect
        return False
    return _is_equal(value, getattr(rebuilt, field.name))


def _is_equal(first: object, second: object) -> bool:
    return first is second or (first == second) is True  # a tensor compares element-wise
