"""The simulator against closed forms."""

import random
from dataclasses import replace
from itertools import pairwise, product
from operator import mul

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.schedules.schedule import (
    build_1f1b_schedule,
    build_gpipe_schedule,
    build_interleaved_schedule,
    find_in_flight_peaks,
)
from kvpipe_megatron.planning.schedules.simulator import (
    StageTime,
    compute_action_spans,
    compute_steady_period,
    replay_step,
    simulate_step,
)

SIZES = list(product((1, 2, 3, 8), (1, 2, 8, 21)))


def sample_stage_times(rng, stages, link=0):
    return [
        StageTime(rng.randint(1, 50), rng.randint(1, 100), rng.randint(0, link) if stage else 0)
        for stage in range(stages)
    ]


@pytest.mark.parametrize("schedule", [build_gpipe_schedule, build_1f1b_schedule])
def test_equal_stages_match_closed_form(schedule):
    for pp, microbatches in SIZES:
        time = simulate_step(schedule(pp, microbatches), [StageTime(3, 7)] * pp).time
        assert time == (microbatches + pp - 1) * 10


def test_interleaved_bubble_matches_closed_form():
    for pp, chunks, groups in product((2, 3, 8), (2, 3, 4), (1, 2, 5)):
        microbatches = groups * pp
        run = simulate_step(
            build_interleaved_schedule(pp, microbatches, chunks, pp),
            [StageTime(3, 6)] * (pp * chunks),
        )
        assert run.time == (microbatches * chunks + pp - 1) * 9


def test_gpipe_matches_closed_form():
    rng = random.Random(0)
    for pp, microbatches in SIZES:
        times = sample_stage_times(rng, pp, link=20)
        forwards, backwards, links, _ = zip(*times, strict=True)
        round_trip = sum(forwards) + sum(backwards) + 2 * sum(links)
        repeated = (microbatches - 1) * (max(forwards) + max(backwards))
        assert (
            simulate_step(build_gpipe_schedule(pp, microbatches), times).time
            == round_trip + repeated
        )


def test_1f1b_with_slowest_last_stage_matches_closed_form():
    rng = random.Random(1)
    for pp, microbatches in SIZES:
        times = sample_stage_times(rng, pp, link=20)
        times[-1] = times[-1]._replace(forward=100, backward=200)
        round_trip = sum(forward + backward + 2 * link for forward, backward, link, _ in times)
        assert (
            simulate_step(build_1f1b_schedule(pp, microbatches), times).time
            == round_trip + (microbatches - 1) * 300
        )


def test_steady_period_matches_marginal_microbatch_time():
    rng = random.Random(2)
    for pp, link in product((1, 2, 3, 4), (0, 30, 300)):
        times = sample_stage_times(rng, pp, link)
        short, long = (
            simulate_step(build_1f1b_schedule(pp, microbatches), times).time
            for microbatches in (600, 720)
        )
        assert compute_steady_period(times) == pytest.approx((long - short) / 120)
        if not link:
            assert compute_steady_period(times) == max(
                time.forward + time.backward for time in times
            )


SCHEDULES = [
    build_gpipe_schedule(3, 4),
    build_gpipe_schedule(2, 3, 2),
    build_1f1b_schedule(4, 6),
    build_interleaved_schedule(3, 8, 2, 4),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_critical_path_is_tight_lower_bound(schedule):
    rng = random.Random(3)
    all_times = [sample_stage_times(rng, schedule.stage_count, link=40) for _ in range(12)]
    runs = [simulate_step(schedule, times) for times in all_times]
    for run, (times, other) in product(runs, zip(all_times, runs, strict=True)):
        length = sum(sum(map(mul, *pair)) for pair in zip(run.path, times, strict=True))
        assert length == other.time if run is other else length <= other.time


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_action_start_times(schedule):
    times = sample_stage_times(random.Random(4), schedule.stage_count, link=40)
    timed = {action: (start, end) for action, start, end in compute_action_spans(schedule, times)}
    for actions in schedule.rank_actions:
        assert all(timed[first][1] <= timed[second][0] for first, second in pairwise(actions))
    for stage, microbatch in product(
        range(1, schedule.stage_count), range(schedule.microbatch_count)
    ):
        link = times[stage].link
        assert timed[stage - 1, microbatch, False][1] + link <= timed[stage, microbatch, False][0]
        assert timed[stage, microbatch, True][1] + link <= timed[stage - 1, microbatch, True][0]


def test_in_flight_peaks_match_warmup():
    assert [max(peaks) for peaks in find_in_flight_peaks(build_1f1b_schedule(4, 9))] == [
        (4,),
        (3,),
        (2,),
        (1,),
    ]
    first_rank = find_in_flight_peaks(build_interleaved_schedule(4, 16, 2, 4))[0]
    assert max(map(sum, first_rank)) == 2 * 3 + 4 + 1


def test_invalid_schedule_raises():
    schedule, times = build_1f1b_schedule(2, 2), [StageTime(1, 2)] * 2
    with pytest.raises(KVPipeError, match="deadlocks"):
        simulate_step(
            replace(
                schedule, rank_actions=(schedule.rank_actions[0][::-1], schedule.rank_actions[1])
            ),
            times,
        )
    with pytest.raises(KVPipeError, match="exactly once"):
        simulate_step(
            replace(
                schedule, rank_actions=(schedule.rank_actions[0][:-1], schedule.rank_actions[1])
            ),
            times,
        )


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_replay_matches_simulation(schedule):
    times = sample_stage_times(random.Random(5), schedule.stage_count, link=40)
    actions = [action for actions in schedule.rank_actions for action in actions]
    durations = {action: times[action.stage][action.backward] for action in actions}
    links, expected = [time.link for time in times], simulate_step(schedule, times).time
    assert replay_step(schedule, durations, links) == expected
    durations[actions[0]] += 1000  # every other action depends on the first
    assert replay_step(schedule, durations, links) == expected + 1000
