"""Plans side by side: alternatives, compare, sweep, drift and the repartition hint."""

from dataclasses import replace

import pytest

from kvpipe_megatron.planning import comparisons
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.recommendations import find_repartition_alternative
from tests.support.planning_cases import build_job

LLAMA2_JOB = build_job("llama2-7b", 8)
UNSLICED = PlanOptions(repartition="halves")


def get_savings(comparison):
    return {row.name: round(row.estimate.step_time_saving, 3) for row in comparison.rows}


def test_alternatives_have_expected_savings():
    assert get_savings(comparisons.compare_with_alternatives(make_plan(LLAMA2_JOB))) == {
        "stock": 0,
        "best stock": 0.066,
        "best partition": 0,
        "Algorithm 1": 0.085,
        "this plan": 0.126,
    }


def test_exact_minimizes_objective():
    rows = comparisons.compare_strategies(build_job("llama2-13b", 4), PlanOptions()).rows
    values = {row.name: row.objective for row in rows}
    assert values["exact + slices"] == min(values.values())
    fixed = ("stock", "tail", "bipolar", "uniform", "balanced")
    assert values["exact"] <= min(values[name] for name in fixed)


def test_comparison_with_failed_row():
    comparison = comparisons.compare_strategies(LLAMA2_JOB, PlanOptions(max_shared=20))
    assert {name for name, _ in comparison.errors} == {"tail", "bipolar", "uniform"}
    assert get_savings(comparison)["exact"] == 0.111


def test_repartition_alternative_without_gain():
    job, fixed = build_job("llama3-8b", 8), PlanOptions(repartition="off")
    assert find_repartition_alternative(make_plan(job, fixed)).estimate.step_time_saving > 0.17
    assert find_repartition_alternative(make_plan(job)) is None
    assert find_repartition_alternative(make_plan(build_job("llama2-7b", 1), fixed)) is None


def test_repartition_alternative_at_launch_over_memory_limit():
    options = PlanOptions(device_memory=1, repartition="off")
    alternative = find_repartition_alternative(
        make_plan(build_job("llama3-8b", 8), options, at_launch=True)
    )
    alternative = alternative.estimate
    assert max(r.total for r in alternative.memory) <= max(
        r.total for r in alternative.baseline.memory
    )


def test_sweep_optimum_matches_plan():
    sweep = comparisons.sweep_budgets(LLAMA2_JOB, UNSLICED)
    times = [point.estimate.step_time for point in sweep.points]
    assert [point.budget for point in sweep.points] == list(range(9))
    assert times == sorted(times, reverse=True)
    assert sweep.best.plan == make_plan(LLAMA2_JOB, UNSLICED)
    assert (sweep.best.budget, sweep.fastest.budget) == (4, 8)


def test_regret_on_same_and_changed_job():
    stored, job = (
        make_plan(build_job("llama2-7b", 16), PlanOptions(repartition="layers")),
        LLAMA2_JOB,
    )
    assert comparisons.compute_drift(stored, stored.job, stored.options).regret == 0
    drift = comparisons.compute_drift(stored, job, stored.options)
    assert not drift.is_partition_kept
    assert drift.current.plan == replace(stored, job=job, partition=job.partition)
    assert drift.best.plan == make_plan(job, stored.options)
    assert 1 + drift.regret == pytest.approx(
        (1 - drift.current.estimate.step_time_saving) / (1 - drift.best.estimate.step_time_saving)
    )
    assert drift.regret > 0


def test_drift_keeps_applicable_partition():
    stored = make_plan(build_job("llama3-8b", 8), PlanOptions(repartition="layers"))
    drift = comparisons.compute_drift(stored, build_job("llama3-8b", 8, 32768), stored.options)
    assert drift.is_partition_kept
    assert drift.current.plan.partition == stored.partition
