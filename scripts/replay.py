"""Record the CPU time of each action of real launches, and replay it through the schedule.

A shared core's speed drifts by over 10% within a second. So all jobs step together on one core,
an action at a time, and each action is compared with those that ran just before and after it.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from math import exp, log
from statistics import fmean, median
from typing import Any, NamedTuple

from model_shapes import Shape
from paused_jobs import start_paused_job
from step_probes import StepTrace, trace_actions

from kvpipe_megatron.planning.schedules.schedule import (
    Schedule,
    build_1f1b_schedule,
    build_interleaved_schedule,
)
from kvpipe_megatron.planning.schedules.seq1f1b import build_seq1f1b_schedule
from kvpipe_megatron.planning.schedules.simulator import StageTime, simulate_step

_NEIGHBOR_COUNT = 3  # on each side
_FIT_ITERATIONS = 20


class Variant(NamedTuple):
    flags: str
    plan: dict[str, Any]  # the output of `kvpipe plan --json`


class Replay(NamedTuple):
    step_seconds: float
    idle_fraction: float  # 1 - total work / (ranks x step time)
    stage_times: list[StageTime]  # by stage, then by sequence chunk


class _ActionKind(NamedTuple):
    variant: str
    stage: int
    sequence_chunk: int
    is_backward: bool


def replay_variants(
    shape: Shape, variants: Mapping[str, Variant], step_count: int, core: int
) -> dict[str, Replay]:
    """Record `step_count` steps of PP micro-batches on `core`, and replay a step of `shape`."""
    os.sched_setaffinity(0, {core})
    launched = replace(shape, microbatch_count=min(shape.pp, shape.microbatch_count))
    traces = _record_steps(launched, variants, step_count)
    samples = []
    for name, steps in traces.items():
        schedule = _build_schedule(variants[name].plan, launched.microbatch_count)
        for step in steps:
            for actions, trace in zip(schedule.rank_actions, step, strict=True):
                for action, timed in zip(actions, trace.actions, strict=True):
                    if action.backward != timed.is_backward:
                        raise SystemExit(f"{name} did not run the schedule of its plan.")
                    chunk = action.microbatch % schedule.sequence_chunk_count
                    kind = _ActionKind(name, action.stage, chunk, action.backward)
                    samples.append((timed.timestamp, kind, timed.cpu_ns))
    durations = fit_durations([(kind, cpu_ns) for _, kind, cpu_ns in sorted(samples)])
    return {
        name: _replay_step(
            name, _build_schedule(variant.plan, shape.microbatch_count), durations, traces[name]
        )
        for name, variant in variants.items()
    }


def fit_durations(samples: list[tuple[Any, int]]) -> dict[Any, int]:
    """Return the typical duration of each kind in `samples`, at the machine's mean speed.

    `samples` are (kind, duration) in execution order. Their logarithms are fitted as the sum of a
    term for the kind and a term for the moment, which are updated alternately.
    """
    kinds, values = [kind for kind, _ in samples], [log(duration) for _, duration in samples]
    slowdowns = [0.0] * len(values)
    for _ in range(_FIT_ITERATIONS):
        by_kind = defaultdict(list)
        for kind, value, slowdown in zip(kinds, values, slowdowns, strict=True):
            by_kind[kind].append(value - slowdown)
        fitted = {kind: _compute_trimmed_mean(corrected) for kind, corrected in by_kind.items()}
        residuals = [value - fitted[kind] for kind, value in zip(kinds, values, strict=True)]
        slowdowns = [
            _compute_trimmed_mean(
                residuals[max(0, index - _NEIGHBOR_COUNT) : index + _NEIGHBOR_COUNT + 1]
            )
            for index in range(len(residuals))
        ]
        mean_slowdown = fmean(slowdowns)
        slowdowns = [slowdown - mean_slowdown for slowdown in slowdowns]
    return {kind: round(exp(value)) for kind, value in fitted.items()}


def _compute_trimmed_mean(values: list[float]) -> float:
    """Average the middle half of `values`. With medians, the fit stalls about 1% short."""
    quartile_count = len(values) // 4
    return fmean(sorted(values)[quartile_count : len(values) - quartile_count])


def _record_steps(
    shape: Shape, variants: Mapping[str, Variant], step_count: int
) -> dict[str, list[list[StepTrace]]]:
    """Return the traces by variant, step and rank."""
    traces = defaultdict(list)
    with ExitStack() as running:
        jobs = {
            name: running.enter_context(start_paused_job(shape.build_flags(flags), shape.pp))
            for name, (flags, _) in variants.items()
        }
        for _ in range(step_count + 1):
            for job in jobs.values():
                job.start_step(trace_actions)
            for name, job in jobs.items():
                traces[name].append(job.wait_for_step())
    # The first step allocates the optimizer state.
    return {name: steps[1:] for name, steps in traces.items()}


def _build_schedule(plan: dict[str, Any], microbatch_count: int) -> Schedule:
    pp = plan["pp"]
    if plan["chunk_lengths"]:
        return build_seq1f1b_schedule(pp, microbatch_count, tuple(plan["chunk_lengths"]))
    if (virtual_stages := len(plan["stages"]) // pp) > 1:
        return build_interleaved_schedule(pp, microbatch_count, virtual_stages, pp)
    return build_1f1b_schedule(pp, microbatch_count)


def _replay_step(
    name: str, schedule: Schedule, durations: dict[Any, int], steps: list[list[StepTrace]]
) -> Replay:
    stage_times = [
        StageTime(*(durations[name, stage, chunk, is_backward] for is_backward in (False, True)))
        for stage in range(schedule.stage_count)
        for chunk in range(schedule.sequence_chunk_count)
    ]
    update_ns = [median(trace.update_ns for trace in rank) for rank in zip(*steps, strict=True)]
    step_ns = simulate_step(schedule, stage_times).time + max(update_ns)
    action_ns = sum(time.forward + time.backward for time in stage_times)
    work_ns = schedule.microbatch_count * action_ns + sum(update_ns)
    return Replay(step_ns / 1e9, 1 - work_ns / (len(update_ns) * step_ns), stage_times)
