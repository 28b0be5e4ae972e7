"""RoPE parameters keep their rotation through Megatron's arguments."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kvpipe_megatron.model_io.rope_adapter import get_rope_arguments, get_rope_parameters

YARN_PARAMETERS = st.fixed_dictionaries(
    {"rope_type": st.just("yarn"), "factor": st.floats(1.5, 64)},
    optional={
        "original_max_position_embeddings": st.integers(64, 4096),
        "attention_factor": st.floats(0.5, 2),
        "mscale": st.floats(0, 2),
        "mscale_all_dim": st.floats(0, 2),
        "beta_fast": st.floats(8, 64),
        "beta_slow": st.floats(0.5, 4),
        "truncate": st.booleans(),
    },
)


def compute_cos_and_sin(config):
    return LlamaRotaryEmbedding(config)(torch.ones(1), torch.arange(0, 4096, 97)[None])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(YARN_PARAMETERS)
def test_yarn_round_trip_preserves_cos_and_sin(rope):
    source = LlamaConfig(rope_parameters=rope | {"rope_theta": 1e6})
    exported = LlamaConfig(rope_parameters=get_rope_parameters(get_rope_arguments(source)))
    torch.testing.assert_close(compute_cos_and_sin(exported), compute_cos_and_sin(source))
