"""Pipeline schedules as data: the actions that each rank runs, in order."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import le
from typing import NamedTuple

from kvpipe_megatron.planning.job import Job


class Action(NamedTuple):
    """One forward or backward pass of a stage over one sequence chunk."""

    stage: int  # in model order, from 0
    microbatch: int  # chunk c of micro-batch m has index m * sequence_chunk_count + c
    backward: bool


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that the cost model, the memory model and the simulator know of a schedule."""

    rank_actions: tuple[tuple[Action, ...], ...]
    stage_count: int
    microbatch_count: int
    chunk_sizes: tuple[int, ...] = (1,)  # relative lengths of a micro-batch's sequence chunks
    kv_cache_counts: tuple[int, ...] = ()  # per stage, the most micro-batches with cached K/V

    @property
    def sequence_chunk_count(self) -> int:
        return len(self.chunk_sizes)


def build_job_schedule(job: Job) -> Schedule:
    """Return the schedule that Megatron runs for `job`."""
    pp, virtual_stages, count = (
        job.partition.pp,
        job.partition.virtual_stages,
        job.workload.microbatches,
    )
    if virtual_stages == 1:
        return build_1f1b_schedule(pp, count)
    return build_interleaved_schedule(pp, count, virtual_stages, job.microbatch_group)


def build_gpipe_schedule(pp: int, microbatches: int, virtual_stages: int = 1) -> Schedule:
    """Run all forward passes of the `microbatches` on `pp` ranks, then all backward passes."""
    warmup_counts = [microbatches * virtual_stages] * pp
    return _build_schedule(warmup_counts, microbatches, virtual_stages, group=microbatches)


@lru_cache(maxsize=1)
def build_1f1b_schedule(pp: int, microbatches: int) -> Schedule:
    """Return Megatron's non-interleaved schedule for `microbatches` on `pp` ranks."""
    return _build_schedule([pp - rank - 1 for rank in range(pp)], microbatches, 1, microbatches)


@lru_cache(maxsize=4)
def build_interleaved_schedule(
    pp: int, microbatches: int, virtual_stages: int, group: int
) -> Schedule:
    """Return 1F1B in which `group` micro-batches at a time pass each of the `virtual_stages`."""
    warmup_counts = [2 * (pp - rank - 1) + (virtual_stages - 1) * group for rank in range(pp)]
    return _build_schedule(warmup_counts, microbatches, virtual_stages, group)


def build_1f1b_order(
    forwards: list[Action], backwards: list[Action], warmup_count: int
) -> tuple[Action, ...]:
    """Return `warmup_count` of `forwards`, then alternate with `backwards`, then the cooldown."""
    steady = forwards[warmup_count:]
    pairs = chain.from_iterable(zip(steady, backwards, strict=False))
    return (*forwards[:warmup_count], *pairs, *backwards[len(steady) :])


def _build_schedule(
    warmup_counts: list[int], microbatches: int, virtual_stages: int, group: int
) -> Schedule:
    pp = len(warmup_counts)
    order = [
        (vp_stage * pp, microbatch)
        for first in range(0, microbatches, group)
        for vp_stage in range(virtual_stages)
        for microbatch in range(first, min(first + group, microbatches))
    ]
    last_offset = (virtual_stages - 1) * pp
    rank_actions = []
    for rank, warmup_count in enumerate(warmup_counts):
        forwards = [Action(rank + offset, index, False) for offset, index in order]
        backwards = [Action(rank + last_offset - offset, index, True) for offset, index in order]
        rank_actions.append(build_1f1b_order(forwards, backwards, warmup_count))
    return Schedule(tuple(rank_actions), pp * virtual_stages, microbatches)


@lru_cache(maxsize=6)
def find_in_flight_peaks(schedule: Schedule) -> list[set[tuple[int, ...]]]:
    """Return per rank the undominated maxima of what its stages hold, in `schedule.chunk_sizes`."""
    pp, sizes = len(schedule.rank_actions), schedule.chunk_sizes
    peaks = []
    for actions in schedule.rank_actions:
        in_flight = [0] * (schedule.stage_count // pp)
        rank_peaks = set()
        is_rising = False
        for stage, microbatch, backward in actions:
            if backward and is_rising:
                rank_peaks.add(tuple(in_flight))
            in_flight[stage // pp] += (-1 if backward else 1) * sizes[microbatch % len(sizes)]
            is_rising = not backward
        total = max(map(sum, rank_peaks))
        largest = [peak for peak in rank_peaks if sum(peak) == total]
        others = (p for p in rank_peaks if not any(all(map(le, p, each)) for each in largest))
        peaks.append({*largest, *others})
    return peaks
