"""A load compares every argument that decides the model's function."""

import pytest

from kvpipe_megatron.inputs.megatron.argument_classes import load_argument_classes
from kvpipe_megatron.inputs.megatron.model_settings import UNCOMPARED_NAMES, describe_differences

CLASSES = load_argument_classes()
# Settings under which the arguments that depend on them apply.
CONTEXTS = [
    {"position_embedding_type": "rope", "use_rope_scaling": True, "window_size": [7, 0]},
    {"position_embedding_type": "yarn", "group_query_attention": True, "add_bias_linear": False},
    {"position_embedding_type": "rope", "rope_scaling_type": "llama3", "use_mup": True},
    {"num_attention_heads": 4, "seq_length": 8, "num_experts": 2},
]


@pytest.mark.parametrize("name", sorted({*CLASSES.mapped, *CLASSES.unsupported} - UNCOMPARED_NAMES))
def test_exported_argument_is_compared(name):
    assert any(
        describe_differences(context, context | {name: value}, ())
        for context in CONTEXTS
        for value in (3, False)
    )


def test_neutral_values_and_stage_separators_are_ignored():
    stored = {"spec": ["local"], "hybrid_layer_pattern": "M*|M*", "yarn_scaling_factor": 1.0}
    assert describe_differences(stored, {"hybrid_layer_pattern": "M|*M*"}, ()) == {}


def test_missing_spec_with_and_without_allowlist():
    stored = {"spec": ["my_layers", "spec"]}
    assert describe_differences(stored, {}, ()) == {
        "spec": "spec=None (checkpoint: ['my_layers', 'spec'])"
    }
    assert describe_differences(stored, {}, ["spec"]) == {}
