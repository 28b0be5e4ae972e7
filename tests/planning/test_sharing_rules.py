"""Sources, what can be trained, and the limits on input."""

import random
from dataclasses import replace

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import Attention, LatentAttention, Layer, Mamba, Mlp, ModelShape
from kvpipe_megatron.planning.options import STRATEGIES, PlanOptions, format_layers, parse_layers
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.restrictions import find_plan_blockers
from kvpipe_megatron.planning.sharing import Sharing, build_sharing
from tests.support.planning_cases import build_job, build_random_case, find_allowed_layers

ATTENTION, MLP = Attention(heads=4, kv_heads=4, head_size=16), Mlp(ffn=64, gated=True)
FULL = Layer(mixer=ATTENTION, mlp=MLP)
MAMBA = Layer(mixer=Mamba(inner=128, state=8), mlp=MLP)
LATENT = Layer(
    mixer=LatentAttention(
        heads=4, query_rank=None, kv_rank=8, qk_head_size=8, rope_head_size=4, value_head_size=8
    ),
    mlp=MLP,
)


def build_attention_layer(**changes):
    return Layer(mixer=replace(ATTENTION, **changes), mlp=MLP)


def build_model(*layers, **sizes):
    return ModelShape(name="test", hidden=64, vocab=1024, layers=layers, **sizes)


def test_source_is_nearest_unshared_attention():
    model = build_model(FULL, MAMBA, FULL, FULL, FULL, MAMBA, FULL)
    assert build_sharing(model, [7, 3, 4]).pairs == ((3, 1), (4, 1), (7, 5))
    assert Sharing.from_layers([6, 2, 3]) == build_sharing(build_model(*[FULL] * 6), [2, 3, 6])


@pytest.mark.parametrize(
    ("before", "layer", "reason"),
    [
        (build_attention_layer(window=8), FULL, "window"),
        (build_attention_layer(kv_heads=2), FULL, "K/V heads"),
        (build_attention_layer(head_size=8), FULL, "head size"),
        (build_attention_layer(rope="none"), FULL, "rotary"),
        (build_attention_layer(causal=False), FULL, "encoder or decoder"),
        (MAMBA, FULL, "no attention layer comes before"),
        (LATENT, FULL, "MLA"),
        (LATENT, LATENT, "MLA"),
        (FULL, MAMBA, "Mamba"),
    ],
)
def test_incompatible_source_in_search_and_request(before, layer, reason):
    job = build_job(build_model(before, layer), 2, 64)
    assert make_plan(job, PlanOptions(max_shared=2, min_depth=0, min_gain=0)).sharing == Sharing()
    with pytest.raises(KVPipeError, match=f"Layer 2 cannot be shared.*{reason}"):
        make_plan(job, PlanOptions(layers=(2,)))


def test_strategy_limits_and_kv_in_flight():
    for seed in range(100):
        rng = random.Random(seed)
        job, options = build_random_case(rng, rng.choice(["off", "layers", "halves"]))
        allowed = find_allowed_layers(job, options)
        budget = min(options.max_shared, len(allowed))
        plan = make_plan(job, replace(options, strategy=rng.choice(STRATEGIES), max_shared=budget))
        shared, layers = plan.sharing.layers, job.model.layers
        assert set(shared) <= set(allowed)
        assert len(shared) <= budget
        for layer, source in plan.sharing.pairs:
            assert layers[layer - 1].mixer == layers[source - 1].mixer
        for gap in range(len(layers)):
            assert (
                len({source for layer, source in plan.sharing.pairs if source <= gap < layer}) <= 1
            )
        crossings = CostModel(job).find_kv_crossings(plan.partition.cuts, shared)
        assert crossings == [
            plan.sharing.is_kv_received_by(stage) for stage in plan.partition.stages
        ]


def test_plan_with_wrong_source_raises():
    job = build_job(build_model(*[FULL] * 4), 2)
    with pytest.raises(KVPipeError, match="nearest earlier unshared"):
        Plan(job=job, partition=job.partition, sharing=Sharing(((4, 1),)))


@pytest.mark.parametrize(
    ("model", "shared", "sublayer_counts", "expected_names"),
    [
        (build_model(FULL, FULL), (2,), (2, 2), []),
        (build_model(FULL, FULL), (), (3, 1), []),
        (build_model(FULL, FULL, mtp_layers=1), (), (3, 1), ["mtp_num_layers"]),
        (build_model(FULL, FULL, mtp_layers=1), (), (4, 0), []),
        (build_model(FULL, FULL, mtp_layers=1), (2,), (2, 2), ["mtp_num_layers"]),
        (build_model(LATENT, LATENT), (), (4, 0), []),
        (build_model(LATENT, LATENT), (), (3, 1), ["multi_latent_attention"]),
        (build_model(FULL, MAMBA), (), (2, 2), []),
        (build_model(FULL, MAMBA), (), (4, 0), ["is_hybrid_model"]),
        (build_model(build_attention_layer(causal=False), FULL), (), (4, 0), ["has_encoder"]),
    ],
)
def test_blocked_capabilities_by_model_structure(model, shared, sublayer_counts, expected_names):
    partition = Partition(pp=2, sublayer_counts=sublayer_counts)
    plan = Plan(job=build_job(model, 2), partition=partition, sharing=build_sharing(model, shared))
    assert [feature.name for feature in find_plan_blockers(plan)] == expected_names


def test_partition_constructors_match_megatron():
    def get_layer_counts(partition):
        return [len(stage.layers) for stage in partition.stages]

    accounted = Partition.even(30, 4, account_for_embedding=True, account_for_loss=True)
    assert get_layer_counts(accounted) == [7, 8, 8, 7]
    assert (
        get_layer_counts(Partition.from_first_and_last(28, 4, 2, first=8, last=4))
        == [4, 4, 4, 2] * 2
    )
    assert [stage.rank for stage in Partition.even(8, 2, 2).stages] == [0, 1, 0, 1]


def test_layer_list_round_trips():
    assert parse_layers(" 29-32, 17,22 ,30") == (17, 22, 29, 30, 31, 32)
    for text in ("none", "2", "2-3,5,7-9"):
        assert format_layers(parse_layers(text)) == text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_model(*[FULL] * 4097), "layers is 4097.*1 to 4096"),
        (lambda: Partition.even(10**18, 2), "1 to 4096"),
        (lambda: Partition.even(32, 10**18), "1 to 512"),
        (lambda: Partition.from_nearly_even_split(32, 2, 10**18), "1 to 512"),
        (lambda: Partition.even(30, 4), "30 layers do not divide"),
        (lambda: Partition.from_first_and_last(8, 2, first=3, last=3), "add up"),
        (lambda: Workload(seq_length=8, microbatches=10**18), "1 to 16384"),
        (lambda: Workload(seq_length=0), "seq-length is 0"),
        (lambda: build_job("llama2-7b", 64, microbatches=16384), "past the planner's limit"),
        (lambda: build_job("llama2-7b", 4, 8, 2, microbatches=6), "cannot interleave 6"),
        (
            lambda: Job(
                model=build_model(FULL),
                workload=Workload(seq_length=8),
                partition=Partition.even(2, 2),
            ),
            "hold 2 layers",
        ),
        (lambda: parse_layers("1-999999999"), "1 to 4096"),
        (lambda: parse_layers("5-3"), "rising range"),
        (lambda: make_plan(build_job("llama2-7b", 2), PlanOptions(layers=(33,))), "1 to 32"),
        (lambda: PlanOptions(min_gain=float("nan")), "min-gain is nan"),
        (lambda: PlanOptions(max_shared=-1), "max-shared is -1"),
        (lambda: PlanOptions(strategy="best"), "not a choice"),
    ],
)
def test_invalid_or_oversized_input_raises(build, message):
    with pytest.raises(KVPipeError, match=message):
        build()
