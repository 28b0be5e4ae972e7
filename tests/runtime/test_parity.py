"""The loss and every gradient, against a model that shares no code with Megatron or KV-Pipe."""

import random
from dataclasses import replace

import numpy as np
import pytest

from kvpipe_megatron import KVPipeError
from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.parity import find_mismatches
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.core


def make_overrides(**values):
    return tuple(values.items())


def make_recompute_overrides(method, layers):
    return make_overrides(
        recompute_granularity="full", recompute_method=method, recompute_num_layers=layers
    )


SELECTIVE = make_overrides(recompute_granularity="selective")
OVERLAPPED = make_overrides(overlap_p2p_comm=True, batch_p2p_comm=False)

# Each runs on 8 layers at PP 2 unless it says otherwise, with and without a crossing.
FEATURES = {
    "grouped-query": {},
    "multi-head": {"num_query_groups": 4},
    "multi-query": {"num_query_groups": 1},
    "megatron's unfused kernel": {"attention": "stock"},
    "document mask": {"masked_documents": (5, 3, 8), "loss_mask": True},
    "qkv bias": {"qkv_bias": True},
    "qk norm": {"qk_norm": True},
    "output gate": {"output_gate": True, "qkv_bias": True, "tp": 2},
    "tied embeddings": {"tied_embeddings": True},
    "gpt-2": {"gpt2": True, "tied_embeddings": True, "num_query_groups": 4},
    "sliding window": {"window": 5},
    "moe": {"num_experts": 4},
    "expert parallel": {"num_experts": 4, "dp": 2, "ep": 2},
    "tensor parallel": {"tp": 2, "qk_norm": True},
    "sequence parallel": {"tp": 2, "sequence_parallel": True, "qk_norm": True},
    "fewer groups than ranks": {
        "tp": 2,
        "num_query_groups": 1,
        "sequence_parallel": True,
    },
    "distributed optimizer": {"dp": 2, "distributed_optimizer": True},
    "context parallel": {"cp": 2},
    "packed": {"documents": (5, 3, 8)},
    "variable lengths": {"variable_lengths": True},
    "selective recompute": {"config_overrides": SELECTIVE},
    "uniform recompute": {"config_overrides": make_recompute_overrides("uniform", 1)},
    "uniform recompute by two": {"config_overrides": make_recompute_overrides("uniform", 2)},
    "block recompute": {"config_overrides": make_recompute_overrides("block", 2)},
    "bf16": {"dtype": "bfloat16"},
    "fp16": {"dtype": "float16"},
    "evaluation": {"forward_only": True},
    "interleaved, overlapped": {"virtual_stages": 2, "config_overrides": OVERLAPPED},
    "interleaved evaluation": {
        "virtual_stages": 2,
        "config_overrides": OVERLAPPED,
        "forward_only": True,
    },
}
PLANS = {"crossing": (3, 4, 5, 6, 8), "local": (2, 6, 8)}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("feature", FEATURES)
def test_feature_matches_reference(feature, plan):
    case = ParityCase(num_layers=8, shared_layers=PLANS[plan], **FEATURES[feature])
    assert find_mismatches(case) == {}


PIPELINES = {
    "pp 1": ParityCase(pp=1),
    "source two stages back": ParityCase(
        pp=4, num_layers=8, shared_layers=(5, 6, 7, 8), microbatches=8
    ),
    "fewer micro-batches than stages": ParityCase(pp=4, microbatches=2),
    "interleaved": ParityCase(
        pp=3,
        virtual_stages=2,
        num_layers=6,
        shared_layers=(3, 4, 6),
        microbatches=6,
        tied_embeddings=True,
    ),
    "interleaved, ragged groups": ParityCase(
        virtual_stages=3,
        num_layers=6,
        shared_layers=(3, 6),
        microbatches=5,
        config_overrides=(*OVERLAPPED, ("microbatch_group_size_per_vp_stage", 3)),
    ),
    "interleaved, early transfers": ParityCase(
        virtual_stages=2,
        shared_layers=(3,),
        config_overrides=(*OVERLAPPED, ("overlap_p2p_comm_warmup_flush", True)),
    ),
    "interleaved, variable lengths": ParityCase(
        pp=3,
        virtual_stages=2,
        num_layers=6,
        shared_layers=(3, 4, 6),
        microbatches=6,
        variable_lengths=True,
    ),
    "uneven": ParityCase(
        pp=3,
        num_layers=7,
        shared_layers=(4, 6, 7),
        config_overrides=make_overrides(num_layers_in_last_pipeline_stage=1),
    ),
    "embedding and loss alone": ParityCase(
        pp=4,
        num_layers=2,
        shared_layers=(2,),
        config_overrides=make_overrides(
            account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True
        ),
    ),
    "across an empty stage": ParityCase(pp=3, layout=(2, 0, 2)),
    "interleaved layout": ParityCase(
        virtual_stages=2, layout=(1, 1, 0, 2), config_overrides=OVERLAPPED
    ),
    "mixed windows": ParityCase(
        num_layers=6, window=5, full_attention_every=5, shared_layers=(2, 3, 4)
    ),
    "layers without rope": ParityCase(num_layers=6, no_rope_layers=(3, 4), shared_layers=(2, 4, 6)),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline_matches_reference(name):
    assert find_mismatches(PIPELINES[name]) == {}


def test_control_without_kv_gradient_mismatches_only_gradients():
    mismatches = find_mismatches(
        ParityCase(config_overrides=make_recompute_overrides("uniform", 1)), cut_kv_gradient=True
    )
    assert "loss" not in mismatches
    assert mismatches["2.q"] > 0.1


ALIGNED = {"hidden_size": 128, "qk_norm": False, "gpt2": False}  # avoids 0.12's bucket fault


def build_random_case(seed):
    generator = random.Random(seed)
    pp, tp, dp = generator.choice([(2, 1, 1), (3, 1, 1), (4, 1, 1), (2, 2, 1), (2, 1, 2)])
    virtual_stages = generator.choice([1, 2])
    layers = pp * virtual_stages * generator.choice([1, 2])
    cuts = sorted(generator.choices(range(layers + 1), k=pp * virtual_stages - 1))
    layout = tuple(end - start for start, end in zip([0, *cuts], [*cuts, layers], strict=True))
    return ParityCase(
        num_layers=layers,
        shared_layers=tuple(
            generator.sample(range(2, layers + 1), generator.randint(1, layers - 1))
        ),
        pp=pp,
        tp=tp,
        dp=dp,
        virtual_stages=virtual_stages,
        layout=generator.choice([None, layout if get_megatron_series() >= (0, 13) else None]),
        sequence_parallel=tp > 1 and generator.random() < 0.5,
        distributed_optimizer=dp > 1,
        microbatches=pp * generator.choice([1, 2]),
        num_query_groups=generator.choice([2, 4]),
        gpt2=generator.random() < 0.3,
        attention=generator.choice(["fused", "stock"]),
        qk_norm=generator.random() < 0.5,
        tied_embeddings=generator.random() < 0.5,
        config_overrides=(OVERLAPPED if virtual_stages > 1 else ())
        + generator.choice(
            [
                (),
                SELECTIVE,
                make_recompute_overrides("uniform", 1),
                make_recompute_overrides("block", 1),
            ]
        ),
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_case_matches_reference(seed):
    case = build_random_case(seed)
    if case.tied_embeddings and case.distributed_optimizer and get_megatron_series() == (0, 12):
        case = replace(case, **ALIGNED)
    assert find_mismatches(case) == {}


def get_bucket_error(case):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    try:
        megatron_model.wrap_with_ddp(case, megatron_model.build_models(case))
    except KVPipeError as error:
        return str(error)


def test_tied_embedding_misplaced_by_sharing_is_rejected():
    """Layer 2 has no K-norm, which leaves the first stage 64 values short of a whole bucket."""
    sizes = {"hidden_size": 128, "head_size": 64, "qk_norm": True, "bucket_size": 10**7}
    case = ParityCase(
        **sizes, tied_embeddings=True, dp=2, distributed_optimizer=True, shared_layers=(2,)
    )
    if get_megatron_series() == (0, 12):
        (error,) = set(run_on_ranks(4, get_bucket_error, case))
        assert "64 values of the tied embedding" in error
        case = replace(case, shared_layers=(4,))
    assert find_mismatches(case) == {}


def get_bucket_error_without_conversion(case):
    from kvpipe_megatron.hosts.workarounds import bucket_padding

    bucket_padding.patch_bucket_padding()  # as a launch does for a plan that only moves layers
    return get_bucket_error(case)


def test_misplaced_tied_embedding_is_rejected_without_conversion():
    """A QKV bias of 64 values leaves the first stage 64 values short of a whole bucket."""
    sizes = {"head_size": 8, "qkv_bias": True, "bucket_size": 10**7, "num_layers": 2}
    case = ParityCase(
        **sizes,
        tied_embeddings=True,
        dp=2,
        distributed_optimizer=True,
        shared_layers=(),
        attention="stock",
    )
    (error,) = set(run_on_ranks(4, get_bucket_error_without_conversion, case))
    assert (error is not None) == (get_megatron_series() == (0, 12))


def compute_loss_and_gradients(case):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case)
    loss = megatron_model.run_step(case, megatron_model.wrap_with_ddp(case, models))
    return loss, [parameter.main_grad.tolist() for parameter in models[0].parameters()]


def test_recompute_with_dropout_matches_no_recompute():
    dropout = make_overrides(hidden_dropout=0.2, attention_dropout=0.2)
    case = ParityCase(num_layers=6, shared_layers=(3, 4, 6), config_overrides=dropout)
    expected = run_on_ranks(2, compute_loss_and_gradients, case)
    assert (
        expected[0][0]
        != run_on_ranks(2, compute_loss_and_gradients, replace(case, config_overrides=()))[0][0]
    )
    for mode in (
        SELECTIVE,
        make_recompute_overrides("uniform", 1),
        make_recompute_overrides("block", 2),
    ):
        results = run_on_ranks(
            2, compute_loss_and_gradients, replace(case, config_overrides=dropout + mode)
        )
        for (loss, gradients), (expected_loss, expected_gradients) in zip(
            results, expected, strict=True
        ):
            assert loss == expected_loss
            for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
                assert np.allclose(
                    gradient, expected_gradient, rtol=0, atol=1e-6 * np.abs(expected_gradient).max()
                )
