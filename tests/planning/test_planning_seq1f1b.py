"""Seq1F1B in the simulator, the search and the estimates."""

import random
from dataclasses import replace
from itertools import accumulate, product

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.comparisons import recommend_seq_chunks
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.estimate import build_timeline, estimate
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.schedules.schedule import find_in_flight_peaks
from kvpipe_megatron.planning.schedules.seq1f1b import build_seq1f1b_schedule
from kvpipe_megatron.planning.schedules.simulator import StageTime, simulate_step
from kvpipe_megatron.planning.search.single_search import find_fastest_candidate
from tests.support.planning_cases import (
    build_job,
    build_random_case,
    build_reference_objective,
    enumerate_plans,
)

CHUNKED = PlanOptions(schedule="seq1f1b")


def test_equal_chunks_match_closed_forms():
    for pp, microbatches, chunks in product((1, 2, 3, 8), (1, 2, 5, 16), (1, 2, 3, 4)):
        schedule = build_seq1f1b_schedule(pp, microbatches, (1,) * chunks)
        time = simulate_step(schedule, [StageTime(2, 5)] * (pp * chunks)).time
        assert time == 7 * (microbatches * chunks + pp - 1)
        in_flight = [max(peaks)[0] for peaks in find_in_flight_peaks(schedule)]
        assert in_flight == [
            min(pp - rank - 1 + chunks, microbatches * chunks) for rank in range(pp)
        ]
        for actions, cache_count in zip(
            schedule.rank_actions, schedule.kv_cache_counts, strict=True
        ):
            changes = (1 - 2 * backward for _, index, backward in actions if index % chunks == 0)
            assert max(accumulate(changes)) == cache_count


@pytest.mark.parametrize("recompute", ["none", "selective", "uniform"])
def test_chunk_times_sum_to_sequence_time(recompute):
    job = build_job("llama3-8b", 4, 32768, recompute=recompute)
    whole = CostModel(job).get_stage_times(job.partition.cuts, (31, 32))
    chunks = CostModel(job, CHUNKED).get_stage_times(job.partition.cuts, (31, 32))
    for stage, time in enumerate(whole):
        assert tuple(map(sum, zip(*chunks[4 * stage : 4 * stage + 4], strict=True))) == time
    assert chunks[0].forward < chunks[3].forward
    assert chunks[12].forward > chunks[15].forward


def test_single_chunk_equals_1f1b():
    job = build_job("llama2-7b", 8)
    plans = [make_plan(job, options) for options in (None, replace(CHUNKED, seq_chunks=1))]
    assert len({(plan.sharing, estimate(plan).step_time) for plan in plans}) == 1


@pytest.mark.parametrize("repartition", ["off", "layers", "halves"])
def test_search_matches_brute_force(repartition):
    for seed in range(25):
        rng = random.Random(f"chunks {repartition} {seed}")
        job, options = build_random_case(rng, repartition)
        if job.partition.virtual_stages == 1:
            options = replace(options, schedule="seq1f1b", seq_chunks=rng.randint(2, 4))
            objective, plan = (
                build_reference_objective(job, options),
                find_fastest_candidate(job, options, False).candidate,
            )
            best = min(objective(*other) for other in enumerate_plans(job, options))
            assert objective(*plan) == best, (job, options)


def test_baseline_is_1f1b():
    job = build_job("llama2-7b", 8, microbatches=16)
    sized = replace(CHUNKED, device_memory=500)
    plan = make_plan(job, sized)
    shared, unshared = estimate(plan), estimate(make_plan(job, replace(sized, layers=())))
    assert shared.baseline == estimate(make_plan(job, sized.with_1f1b_schedule)).baseline
    assert 0.15 < unshared.step_time_saving < shared.step_time_saving
    assert 0.3 < unshared.memory[0].activations / unshared.baseline.memory[0].activations < 0.6
    step = build_timeline(plan)
    assert step.step_time == pytest.approx(1 - shared.step_time_saving)
    last_rank = [span[2:5] for span in step.spans if span.rank == 7]
    assert last_rank[3:6] == [(0, 3, False), (0, 3, True), (1, 0, False)]


@pytest.mark.parametrize(
    ("pp", "seq_length", "microbatches", "expected"),
    [(8, 8192, 16, 8), (8, 2048, 16, 4), (8, 512, 16, 1), (2, 8192, 256, 1)],
)
def test_recommended_chunk_count_by_gain_and_length(pp, seq_length, microbatches, expected):
    job = build_job("llama2-7b", pp, seq_length, microbatches=microbatches)
    assert recommend_seq_chunks(make_plan(job, CHUNKED)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"virtual_stages": 2}, "not interleaved"),
        ({"cp": 2}, "CP 2"),
        ({"microbatches": 16384}, "x 8 chunks is past"),
        ({"tp": 3}, "divide the model's 32 attention heads"),
    ],
)
def test_unsupported_job_raises(change, message):
    with pytest.raises(KVPipeError, match=message):
        make_plan(build_job("llama2-7b", 8, **change), replace(CHUNKED, seq_chunks=8))
