"""What each host setting allows: moves, cuts, slices, sharing, Seq1F1B and interleaving.

The planner, the launch, `apply`, the doctor and docs/compatibility.md all read this one table.
"""

import reprlib

from kvpipe_megatron.planning.capabilities import UnsupportedFeature
from kvpipe_megatron.planning.features.host_rules import HOST_RULES
from kvpipe_megatron.planning.features.interleave_rules import INTERLEAVE_RULES
from kvpipe_megatron.planning.features.mindspeed_rules import MINDSPEED_RULES
from kvpipe_megatron.planning.features.model_rules import MODEL_RULES, UNKNOWN_SPEC_REASON
from kvpipe_megatron.planning.features.rule import MEGATRON_LM, MINDSPEED, MINDSPEED_LLM, GetSetting
from kvpipe_megatron.planning.features.seq1f1b_rules import SEQ1F1B_RULES
from kvpipe_megatron.planning.features.slice_rules import SLICE_RULES
from kvpipe_megatron.planning.features.training_rules import TRAINING_RULES

__all__ = [
    "MEGATRON_LM",
    "MINDSPEED",
    "MINDSPEED_LLM",
    "RULES",
    "UNKNOWN_SPEC_REASON",
    "find_unsupported_features",
    "format_value",
]

RULES = (
    *MODEL_RULES,
    *HOST_RULES,
    *TRAINING_RULES,
    *SLICE_RULES,
    *SEQ1F1B_RULES,
    *INTERLEAVE_RULES,
    *MINDSPEED_RULES,
)


def find_unsupported_features(get_setting: GetSetting) -> tuple[UnsupportedFeature, ...]:
    """Return every setting that blocks a capability. `get_setting` reads one by name."""
    host = get_setting("host") or MEGATRON_LM
    return tuple(
        UnsupportedFeature(name, format_value(value), rule.reason, rule.blocks, rule.is_search_only)
        for rule in RULES
        if rule.host in (None, host)
        for name in rule.names
        if (value := get_setting(name)) is not None and rule.applies(value, get_setting)
    )


def format_value(value: object) -> str:
    """Return the `repr` of a setting's `value`, truncated for a message."""
    formatter = reprlib.Repr()
    formatter.maxstring = 200
    return formatter.repr(value)
