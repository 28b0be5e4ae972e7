"""Every field of Megatron's config classes is classified, and an unknown one blocks the runtime."""

import dataclasses

import pytest

from kvpipe_megatron.planning.features.neutral_fields import NEUTRAL_FIELDS
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, RULES
from tests.support.forked_ranks import run_on_ranks


def list_unclassified_names():
    from kvpipe_megatron.hosts.mcore.config_fields import list_unclassified_fields

    return [field.name for field in list_unclassified_fields()]


@pytest.mark.core
@pytest.mark.each_series
def test_every_config_field_is_classified():
    names = run_on_ranks(1, list_unclassified_names)[0]
    assert names == [], "Name each in a rule of planning/features/, or in its neutral fields."


def test_neutral_fields_have_no_rule():
    rule_names = {name for rule in RULES if rule.host != MINDSPEED_LLM for name in rule.names}
    assert NEUTRAL_FIELDS & rule_names == set()


def unclassify_fields(*names):
    """Make real fields look like those of a release that this version of KV-Pipe predates."""
    from kvpipe_megatron.hosts.mcore import config_fields

    config_fields._CLASSIFIED_NAMES -= set(names)


def apply_with_unclassified_fields():
    from megatron.core.transformer import TransformerConfig

    import kvpipe_megatron

    @dataclasses.dataclass
    class UserConfig(TransformerConfig):
        user_field: int = 0

    # `__post_init__` derives ffn_hidden_size, which is declared as None.
    unclassify_fields("qk_layernorm", "ffn_hidden_size")
    cases = {
        "defaults": ({}, {"shared_layers": [4]}),
        "subclass": ({"user_field": 1}, {"shared_layers": [4]}),
        "nothing_requested": ({"qk_layernorm": True}, {"shared_layers": []}),
        "sharing": ({"qk_layernorm": True}, {"shared_layers": [4]}),
        "seq1f1b": ({"ffn_hidden_size": 48}, {"shared_layers": [], "chunk_lengths": [8, 8]}),
    }
    errors = {}
    for name, (fields, request) in cases.items():
        config = UserConfig(num_layers=4, hidden_size=32, num_attention_heads=4, **fields)
        try:
            kvpipe_megatron.apply(config, **request)
        except kvpipe_megatron.KVPipeError as error:
            errors[name] = str(error)
    return errors


@pytest.mark.core
def test_apply_with_unclassified_fields():
    errors = run_on_ranks(1, apply_with_unclassified_fields)[0]
    assert errors.keys() == {"sharing", "seq1f1b"}
    assert errors["sharing"].startswith("qk_layernorm is True, which rules out sharing K/V")
    assert errors["seq1f1b"].startswith("ffn_hidden_size is 48, which rules out Seq1F1B")
