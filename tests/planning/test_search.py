"""The exact search against brute force, on seeded random jobs."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.cost_model import CostModel, group_by_stage
from kvpipe_megatron.planning.cost.memory import USABLE_FRACTION, MemoryModel
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.hardware import GIB
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.search.single_search import find_fastest_candidate
from tests.support.planning_cases import (
    build_job,
    build_model_with_depth,
    build_random_case,
    build_reference_objective,
    enumerate_plans,
    find_allowed_layers,
    get_layer_counts,
)

parametrize_repartition = pytest.mark.parametrize("repartition", ["off", "layers", "halves"])


def generate_cases(repartition, count):
    for seed in range(count):
        rng = random.Random(f"{repartition} {seed}")
        yield rng, *build_random_case(rng, repartition)


def find_candidate(job, options):
    return find_fastest_candidate(job, options, False).candidate


@parametrize_repartition
def test_search_matches_brute_force_with_tie_order(repartition):
    for _, job, options in generate_cases(repartition, 90):
        objective, costs = build_reference_objective(job, options), CostModel(job)

        def get_sort_key(plan, objective=objective, costs=costs):
            cuts, shared, _ = plan
            return (
                objective(*plan),
                len(shared),
                sum(costs.find_kv_crossings(cuts, shared)),
                -sum(shared),
            )

        plans, result = enumerate_plans(job, options), find_candidate(job, options)
        assert result in plans
        assert get_sort_key(result) == min(map(get_sort_key, plans)), (job, options)
        assert find_fastest_candidate(job, options, False).is_optimal


def test_plan_minimizes_bottleneck_with_many_microbatches():
    for model in ("llama2-7b", "llama3-8b"):
        job = build_job(build_model_with_depth(model, 8), 3, microbatches=1024)
        for budget in range(5):
            options = PlanOptions(
                repartition="layers", max_shared=budget, min_gain=0, min_move_gain=0
            )
            costs = CostModel(job)
            expected = min(
                max(time.forward for time in costs.get_stage_times(*plan))
                for plan in enumerate_plans(job, options)
            )
            assert max(estimate(make_plan(job, options)).stage_flops) == expected


@pytest.mark.parametrize("repartition", ["layers", "halves"])
def test_given_layers_match_brute_force(repartition):
    for rng, job, options in generate_cases(repartition, 40):
        allowed = find_allowed_layers(job, PlanOptions(min_depth=0))
        options = replace(options, layers=tuple(n for n in allowed if rng.random() < 0.5))
        objective, result = build_reference_objective(job, options), find_candidate(job, options)
        assert result[1] == options.layers
        assert objective(*result) == min(objective(*plan) for plan in enumerate_plans(job, options))


@parametrize_repartition
def test_memory_limited_search_matches_brute_force(repartition):
    changed = 0
    for rng, job, options in generate_cases(repartition, 40):
        memory, objective = MemoryModel(CostModel(job)), build_reference_objective(job, options)
        peaks = {plan: memory.get_peak_bytes(*plan) for plan in enumerate_plans(job, options)}
        unlimited = find_candidate(job, options)
        limit = rng.choice(
            [peak for peak in peaks.values() if peak < peaks[unlimited]] or [peaks[unlimited]]
        )
        limited = replace(options, device_memory=(limit + 0.5) / GIB / USABLE_FRACTION)
        result = find_candidate(job, limited)
        assert peaks[result] <= limit
        assert objective(*result) == min(
            objective(*p) for p, peak in peaks.items() if peak <= limit
        )
        changed += result != unlimited
        too_small = (min(peaks.values()) - 0.5) / GIB / USABLE_FRACTION
        with pytest.raises(KVPipeError, match="No plan fits in memory"):
            make_plan(job, replace(options, device_memory=too_small))
    assert changed >= 5


@pytest.mark.parametrize(
    ("model", "microbatches", "optimum"),
    [("llama2-7b", 64, 0.941978), ("llama2-13b", 16, 0.940131)],
)
def test_interleaved_search_matches_known_optimum(model, microbatches, optimum):
    """These optima were proved by an integer program over the same simulator."""
    job, options = build_job(model, 4, 8192, 2, microbatches=microbatches), PlanOptions()
    value = build_reference_objective(job, options)(
        *find_candidate(job, replace(options, repartition="layers"))
    )
    assert value == pytest.approx(optimum, rel=0.001)


def test_unproved_search_against_narrower_search():
    job, joint = (
        build_job("qwen2.5-14b", 8, 8192, 2, microbatches=16),
        PlanOptions(repartition="layers"),
    )
    objective = build_reference_objective(job, joint)
    assert not find_fastest_candidate(job, joint, False).is_optimal
    for narrower in (PlanOptions(repartition="off"), replace(joint, layers=())):
        assert objective(*find_candidate(job, joint)) <= objective(*find_candidate(job, narrower))


def test_tie_avoids_kv_crossing():
    plan = make_plan(build_job("llama2-7b", 8), PlanOptions(max_shared=3, repartition="off"))
    assert plan.sharing.pairs == ((30, 29), (31, 29), (32, 29))


def test_tie_keeps_host_partition():
    job = build_job("llama2-7b", 8, microbatches=1)  # every partition takes the same time
    assert make_plan(job, PlanOptions(repartition="layers", layers=())).partition == job.partition


def test_repartition_with_large_head():
    plan = make_plan(build_job("llama3-8b", 8), PlanOptions(repartition="layers"))
    assert get_layer_counts(plan) == [5, 5, 4, 4, 4, 4, 4, 2]
    assert plan.sharing.layers == ()
    assert estimate(plan).step_time_saving > 0.17


def test_algorithm_1_uses_best_partition_with_repartition():
    job, options = build_job("qwen2.5-14b", 4), PlanOptions(repartition="layers", epsilon=0)
    moved = make_plan(job, replace(options, layers=())).partition
    plan = make_plan(job, replace(options, strategy="balanced"))
    assert plan.partition == moved != job.partition
    assert plan == replace(
        make_plan(replace(job, partition=moved), PlanOptions(strategy="balanced", epsilon=0)),
        job=job,
        options=plan.options,
    )


def test_shared_layer_grouping_by_attention_stage():
    plan = make_plan(build_job("llama3-8b", 4), PlanOptions(repartition="halves", min_gain=0))
    cuts, shared = plan.partition.cuts, plan.sharing.layers
    assert any(start % 2 for start, _ in pairwise(cuts))
    for stage, layers in zip(plan.partition.stages, group_by_stage(cuts, shared), strict=True):
        assert layers == tuple(layer for layer in stage.layers if layer in shared)


def test_search_is_deterministic_without_torch_or_numpy():
    script = """
import sys
from tests.support.planning_cases import *
from kvpipe_megatron.planning import comparisons
from kvpipe_megatron.planning.search.single_search import find_fastest_candidate
job = build_job(build_random_model(random.Random(5), 40), 4, 1024, 2, microbatches=8)
print(find_fastest_candidate(job, PlanOptions(repartition="layers", device_memory=4), True))
assert not {"torch", "numpy"} & set(sys.modules)
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1
    assert "is_optimal=False" in outputs.pop()  # so the random restarts ran too
