"""Seq1F1B gives the gradients of the unchunked reference, with and without sharing."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest

from kvpipe_megatron import KVPipeError
from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.parity import compare_with_reference, find_mismatches, select_mismatches
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.core

CHUNKS = {1: (16,), 2: (9, 7), 3: (8, 7, 1), 4: (6, 4, 4, 2)}
CASE = ParityCase(
    num_layers=8,
    shared_layers=(4, 5, 6, 8),
    chunk_lengths=CHUNKS[4],
    loss_mask=True,
    microbatches=3,
)
FULL = (("recompute_granularity", "full"), ("recompute_method", "uniform"))


@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("pp", [1, 2, 4])
def test_kv_across_stages_matches_reference(pp, chunks):
    shared_layers = (2, 5, 6, 7, 8) if pp == 4 else CASE.shared_layers  # two stages back, at PP 4
    assert (
        find_mismatches(
            replace(CASE, pp=pp, shared_layers=shared_layers, chunk_lengths=CHUNKS[chunks])
        )
        == {}
    )


FEATURES = {
    "nothing shared": {"shared_layers": ()},
    "one micro-batch of one sequence": {"microbatches": 1, "micro_batch_size": 1},
    "tensor parallel": {"tp": 2, "qk_norm": True},
    "sequence parallel": {"tp": 2, "sequence_parallel": True},
    "distributed optimizer": {"dp": 2, "distributed_optimizer": True},
    "selective recompute": {"config_overrides": (("recompute_granularity", "selective"),)},
    "full recompute": {"config_overrides": (*FULL, ("recompute_num_layers", 1))},
    "gpt-2": {"gpt2": True, "tied_embeddings": True, "num_query_groups": 4, "loss_mask": False},
    "document mask": {"masked_documents": (5, 3, 8)},
    "sliding window": {"window": 5},
    "moe": {"num_experts": 4},
    "empty stage": {"pp": 3, "layout": (4, 0, 4)},
    "bf16": {"dtype": "bfloat16"},
    "evaluation": {"forward_only": True},
}


@pytest.mark.parametrize("name", FEATURES)
def test_feature_matches_reference(name):
    if name == "sliding window" and get_megatron_series() < (0, 16):
        pytest.skip("this megatron-core has windows only with Transformer Engine")
    assert find_mismatches(replace(CASE, **FEATURES[name])) == {}


def compare_with_top_left_mask(case):
    from kvpipe_megatron.runtime import fused_attention
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case)
    top_left = partial(fused_attention.scaled_dot_product_attention, is_causal=True)
    with mock.patch.object(fused_attention, "compute_prefix_attention", top_left):
        return compare_with_reference(case, models, megatron_model.wrap_with_ddp(case, models))


def test_control_with_top_left_mask_mismatches():
    mismatches = select_mismatches(CASE, run_on_ranks(2, compare_with_top_left_mask, CASE))
    assert {"loss", "1.q", "8.q"} <= set(mismatches)


def is_first_microbatch_cached(case):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    return not megatron_model.build_models(case)[0].config.disable_parameter_transpose_cache


def test_transformer_engine_gradient_overwrite_is_disabled():
    """tests/e2e/gpu checks the gradients themselves, if Transformer Engine is installed."""
    assert run_on_ranks(1, is_first_microbatch_cached, replace(CASE, pp=1)) == [False]
    assert run_on_ranks(1, is_first_microbatch_cached, ParityCase(pp=1)) == [True]


def measure_saved_bytes(case):
    """Return one sequence's saved bytes at PP 1, without the masks that all layers share."""
    import torch

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    chunks = megatron_model.wrap_with_ddp(case, megatron_model.build_models(case))
    storages = {}

    def record_storage(tensor):
        if not (isinstance(tensor, torch.nn.Parameter) or tensor.isinf().any()):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        megatron_model.run_step(case, chunks)
    return sum(storages.values())


def test_saved_bytes_are_independent_of_chunk_count():
    case = replace(CASE, pp=1, microbatches=1, seq_length=64, num_query_groups=4)
    one, eight = (
        run_on_ranks(1, measure_saved_bytes, replace(case, chunk_lengths=(64 // k,) * k))[0]
        for k in (1, 8)
    )
    assert eight <= 1.01 * one


def get_step_error(case, change_output):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    with pytest.raises(KVPipeError) as raised:
        (model,) = megatron_model.build_models(case)
        tokens = megatron_model.torch.ones(2, case.seq_length).long()
        megatron_model.get_forward_backward_func()(
            forward_step_func=lambda _, model: (change_output(model(tokens, None, None)), None),
            data_iterator=None,
            model=model,
            num_microbatches=1,
            seq_length=case.seq_length,
            micro_batch_size=2,
        )
    return str(raised.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"virtual_stages": 2}, "virtual_pipeline_model_parallel_size is 2"),
        ({"pp": 1, "cp": 2}, "context_parallel_size is 2"),
        ({"variable_lengths": True}, "variable_seq_lengths"),
        (
            {"num_experts": 4, "config_overrides": (("moe_z_loss_coeff", 0.1),)},
            "moe_z_loss_coeff is 0.1",
        ),
        ({"attention": "stock"}, "aligned to the last key"),
        ({"pp": 1, "tp": 2, "sequence_parallel": True, "chunk_lengths": (9, 7)}, "multiple of 2"),
        ({"seq_length": 20}, "add up to 16"),
        ({"pp": 1}, "one call to the model unchanged"),
    ],
)
def test_unsupported_setting_is_rejected_on_every_rank(changes, message):
    case = replace(CASE, **changes)
    assert all(message in text for text in run_on_ranks(case.world_size, get_step_error, case, abs))
