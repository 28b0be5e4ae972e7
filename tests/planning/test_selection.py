"""The default plan: minimum gains, near-ties, and searching only what a job allows."""

import random
from dataclasses import replace
from itertools import product
from statistics import mean

import pytest

from kvpipe_megatron.planning.capabilities import (
    ALL,
    RUNTIME,
    SLICES,
    Capability,
    UnsupportedFeature,
)
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.memory import MemoryModel, get_usable_bytes
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.planner import make_plan, reserve_headroom
from kvpipe_megatron.planning.presets import PRESETS
from kvpipe_megatron.planning.restrictions import (
    find_job_restrictions,
    find_plan_blockers,
    get_required_capabilities,
)
from kvpipe_megatron.planning.search.single_search import find_fastest_candidate
from tests.support.planning_cases import (
    build_job,
    build_model_with_depth,
    build_random_case,
    build_reference_objective,
    enumerate_plans,
)

DEFAULTS = PlanOptions()


def get_saving(job, **options):
    return estimate(make_plan(job, PlanOptions(**options))).step_time_saving


def restrict_job(job, blocks):
    return replace(job, unsupported_features=(UnsupportedFeature("x", "1", "a test", blocks),))


def test_halves_grid_saving_and_min_gain():
    savings = []
    for model, pp, seq_length in product(PRESETS, (2, 4, 8), (4096, 8192, 16384)):
        job = build_job(model, pp, seq_length)
        plan = make_plan(job, PlanOptions(repartition="halves"))
        savings.append(estimate(plan).step_time_saving)
        if shared_count := len(plan.sharing.layers):
            unshared = get_saving(job, layers=(), min_move_gain=0, repartition="halves")
            assert savings[-1] - unshared > DEFAULTS.min_gain * shared_count, job
    assert len(savings) == 36
    assert mean(savings) >= 0.09


def test_default_plan_with_large_head():
    plan = make_plan(build_job("llama3-8b", 8))
    assert plan.sharing.layers == ()
    assert estimate(plan).step_time_saving > 0.21


@pytest.mark.parametrize("strategy", ["balanced", "uniform", "bipolar", "tail"])
def test_published_strategy_repartition_default(strategy):
    job = build_job("llama3-8b", 8)
    assert make_plan(job, PlanOptions(strategy=strategy)).partition == job.partition
    moved = make_plan(job, PlanOptions(strategy=strategy, repartition="auto"))
    assert moved.partition != job.partition


def test_sharing_default_at_pp_1():
    job = build_job("llama2-7b", 1)
    assert make_plan(job).sharing.layers == ()
    assert len(make_plan(job, PlanOptions(max_shared=2)).sharing.layers) == 2
    assert len(make_plan(job, PlanOptions(repartition="off")).sharing.layers) == 8


def test_tuned_layout_is_kept_below_min_move_gain():
    tuned = Partition.from_layer_counts(8, [4, 4, 4, 4, 4, 5, 5, 2])
    job = replace(build_job("llama3-8b", 8, microbatches=512), partition=tuned)
    options = {"layers": (), "repartition": "layers"}
    assert 0 < get_saving(job, min_move_gain=0, **options) < DEFAULTS.min_move_gain
    assert make_plan(job, PlanOptions(**options)).partition == tuned


def test_near_tie_prefers_lower_peak_memory():
    job = build_job("llama3-8b", 8, microbatches=2048)
    options, memory = PlanOptions(layers=(), repartition="layers"), MemoryModel(CostModel(job))
    fastest, plan = find_fastest_candidate(job, options, False).candidate, make_plan(job, options)
    assert memory.get_peak_bytes(plan.partition.cuts, ()) < 0.9 * memory.get_peak_bytes(*fastest)
    objective = build_reference_objective(job, options)
    assert 0 < objective(plan.partition.cuts, ()) - objective(*fastest) <= 0.0005


@pytest.mark.parametrize("seed", range(60))
def test_minimum_gains_match_brute_force(seed):
    rng = random.Random(seed)
    job, options = build_random_case(rng, "halves")
    while find_job_restrictions(replace(job, partition=Partition.even(len(job.model.layers), 1))):
        job, options = build_random_case(rng, "halves")
    options = replace(options, min_move_gain=rng.choice([0.005, 0.02, 0.1]))
    get_value = build_reference_objective(job, options)
    get_time = build_reference_objective(job, replace(options, min_gain=0))

    def get_granularity(cuts):
        return (cuts != job.partition.cuts) + any(cut % 2 for cut in cuts)

    plan = make_plan(job, options)
    selected = plan.partition.cuts, plan.sharing.layers, ()
    values = {other: get_value(*other) for other in enumerate_plans(job, options)}
    unshared = min(value for other, value in values.items() if not other.shared)
    assert values[selected] <= 1
    assert not selected[1] or values[selected] < unshared
    coarser = [
        other
        for other, value in values.items()
        if get_granularity(other[0]) < get_granularity(selected[0])
        and (not other[1] or value < unshared)
    ]
    if coarser:
        best_coarser = min(coarser, key=values.get)
        gain = max(
            values[best_coarser] - values[selected], get_time(*best_coarser) - get_time(*selected)
        )
        assert gain >= options.min_move_gain - 1e-9


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (Capability.SEQ1F1B, Capability.MOVE | Capability.CUT | SLICES | Capability.SHARE),
        (SLICES, Capability.MOVE | Capability.CUT | Capability.SHARE),
        (Capability.CUT, Capability.MOVE | Capability.SHARE),
        (Capability.SHARE, Capability.MOVE | Capability.CUT | SLICES),
        (
            Capability.SHARE | Capability.SLICE_ATTENTION,
            Capability.MOVE | Capability.CUT | Capability.SLICE_MLP,
        ),
        (Capability.MOVE | Capability.CUT, Capability.SHARE),
        (RUNTIME, Capability.MOVE),
        (ALL, Capability(0)),
    ],
)
def test_search_uses_only_allowed_capabilities(blocks, expected):
    model = replace(build_model_with_depth("llama2-7b", 16), vocab=100_000)
    plan = make_plan(restrict_job(build_job(model, 4), blocks))
    assert get_required_capabilities(plan) == expected
    assert find_plan_blockers(plan) == ()


@pytest.mark.parametrize(
    "options", [{"layers": (32,)}, {"strategy": "tail"}, {"repartition": "halves"}]
)
def test_explicit_request_with_blocker(options):
    plan = make_plan(restrict_job(build_job("llama3-8b", 8), RUNTIME), PlanOptions(**options))
    assert [feature.name for feature in find_plan_blockers(plan)] == ["x"]


@pytest.mark.parametrize("repartition", ["auto", "layers", "halves"])
@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_uniform_recompute_segments_divide_every_stage(repartition, virtual_stages):
    job = build_job("llama3-8b", 8, 8192, virtual_stages, recompute="uniform", recompute_layers=2)
    job = replace(job, model=replace(job.model, vocab=400_000))
    plan = make_plan(job, PlanOptions(repartition=repartition, layers=()))
    assert plan.partition != job.partition
    assert all(sublayer_count % 4 == 0 for sublayer_count in plan.partition.sublayer_counts)


def test_auto_reserves_half_of_free_memory():
    job = build_job("llama3-8b", 8)
    baseline = MemoryModel(CostModel(job)).get_peak_bytes(job.partition.cuts, ())
    device_gib = 1.3 * baseline / get_usable_bytes(1)

    def get_growth(options):
        plan = make_plan(job, reserve_headroom(job, options, device_gib), at_launch=True)
        assert plan.partition != job.partition
        return (
            MemoryModel(CostModel(job)).get_peak_bytes(plan.partition.cuts, plan.sharing.layers)
            / baseline
        )

    assert get_growth(DEFAULTS) <= 1.15 < get_growth(PlanOptions(repartition="layers")) <= 1.3
