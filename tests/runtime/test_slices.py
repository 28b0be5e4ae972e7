"""Stages that end inside an attention or an MLP, against the float64 reference."""

import random

import pytest

from tests.support.parity import find_mismatches_by_case
from tests.support.slice_cases import make_case, skip_without_slices

UNBATCHED = (("batch_p2p_comm", False),)
OVERLAPPED = (*UNBATCHED, ("overlap_p2p_comm", True))
FULL = (("recompute_granularity", "full"), ("recompute_method", "uniform"))
SELECTIVE = (("recompute_granularity", "selective"), ("recompute_modules", ["core_attn", "mlp"]))


@pytest.fixture(autouse=True)
def _slice_support():
    skip_without_slices()


@pytest.mark.each_series
def test_every_position_and_role_matches_reference():
    """Layer 2 is a source, 3 a shared layer before another, and 4 the last of them."""
    cases = {
        (sublayer, shared_layers): make_case(
            [(sublayer, 16 if sublayer % 2 else 1 + sublayer % 3)],
            shared_layers=shared_layers,
            qk_norm=True,
        )
        for sublayer in range(8)
        for shared_layers in [(3, 4), ()][: 1 + (sublayer < 2)]
    }
    assert find_mismatches_by_case(cases) == {}


# At PP 3, the source's attention is sliced, and so is the MLP of the shared layer after it.
FEATURES = {
    "gelu, biases and layer norms": {"gpt2": True, "qk_norm": True, "tied_embeddings": True},
    "qkv bias": {"qkv_bias": True},
    "multi-head": {"num_query_groups": 8},
    "unfused kernel": {"attention": "stock"},
    "packed": {"documents": (5, 3, 8), "qk_norm": True},
    "variable lengths": {"variable_lengths": True, "qk_norm": True, "microbatches": 3},
    "selective recompute": {"config_overrides": SELECTIVE, "qk_norm": True},
    "full recompute": {"config_overrides": (*FULL, ("recompute_num_layers", 1)), "qk_norm": True},
    "seq1f1b": {"chunk_lengths": (9, 6, 1), "qk_norm": True},
    "bf16": {"dtype": "bfloat16", "qk_norm": True},
    "evaluation": {"forward_only": True},
}


def test_features_match_reference():
    cases = {name: make_case([(2, 3), (5, 20)], **changes) for name, changes in FEATURES.items()}
    cases["output gate"] = make_case([(2, 3), (4, 1)], output_gate=True, qkv_bias=True)
    cases["sliding window"] = make_case([(2, 3), (4, 1)], window=5)
    cases["experts"] = make_case([(2, 3), (6, 1)], num_experts=4)
    assert find_mismatches_by_case(cases) == {}


def test_blocks_cut_twice_match_reference():
    changes = {"qk_norm": True, "gpt2": True}
    cases = {
        (sublayer, offsets): make_case([(sublayer, offset) for offset in offsets], **changes)
        for sublayer, offsets in [(2, (1, 3)), (4, (1, 2)), (6, (2, 3)), (5, (8, 40)), (4, (2, 2))]
    }
    cases["seq1f1b"] = make_case([(4, 1), (4, 3)], chunk_lengths=(9, 7), **changes)
    assert find_mismatches_by_case(cases) == {}


@pytest.mark.parametrize(
    "parallelism",
    [{"tp": 2}, {"cp": 2}, {"dp": 2, "distributed_optimizer": True}],
    ids=lambda parallelism: next(iter(parallelism)),
)
def test_parallelism_matches_reference(parallelism):
    variants = [{}, {"sequence_parallel": True, "gpt2": True}][: parallelism.get("tp", 1)]
    cases = {
        (boundary, bool(changes)): make_case([boundary], qk_norm=True, **parallelism, **changes)
        for boundary in [(2, 2), (6, 2), (5, 14)]
        for changes in variants
    }
    if "cp" not in parallelism:
        cases["seq1f1b"] = make_case(
            [(4, 2)], chunk_lengths=(10, 6), qk_norm=True, **parallelism | variants[-1]
        )
    assert find_mismatches_by_case(cases) == {}


def build_random_case(seed, pp, virtual_stages, tp):
    generator = random.Random(seed)
    sublayers = generator.choices(range(8), k=pp * virtual_stages - 1)
    boundaries = sorted(
        (each, generator.randrange(0, 48 if each % 2 else 4, tp)) for each in sublayers
    )
    gpt2 = generator.random() < 0.3
    # Megatron's own `mlp` recompute recurses for ever if the MLP returns a bias.
    recompute = generator.choice([(), SELECTIVE[: 2 - gpt2], (*FULL, ("recompute_num_layers", 1))])
    transfers = generator.choice([UNBATCHED, OVERLAPPED]) if virtual_stages > 1 else ()
    return make_case(
        boundaries,
        virtual_stages=virtual_stages,
        tp=tp,
        sequence_parallel=tp > 1,
        shared_layers=tuple(generator.sample([2, 3, 4], generator.randint(0, 3))),
        microbatches=pp,
        gpt2=gpt2,
        qk_norm=generator.random() < 0.6,
        chunk_lengths=(10, 6) if virtual_stages == 1 and generator.random() < 0.5 else (),
        config_overrides=recompute + transfers,
    )


@pytest.mark.parametrize(
    ("pp", "virtual_stages", "tp", "case_count"), [(4, 1, 1, 6), (2, 3, 1, 8), (2, 2, 2, 3)]
)
def test_random_boundaries_match_reference(pp, virtual_stages, tp, case_count):
    cases = {seed: build_random_case(seed, pp, virtual_stages, tp) for seed in range(case_count)}
    assert find_mismatches_by_case(cases) == {}
