"""Seq1F1B as data: 1F1B over sequence chunks, for both the simulator and the runtime."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.limits import MAX_STAGE_MICROBATCHES
from kvpipe_megatron.planning.schedules.schedule import Action, Schedule, build_1f1b_order


class P2PAction(NamedTuple):
    """One blocking transfer with a neighbor: an action's output, another's input, or both."""

    sends: Action | None
    receives: Action | None


@lru_cache(maxsize=4)
def build_rank_actions(pp: int, rank: int, microbatches: int, chunks: int) -> tuple[Action, ...]:
    """Return the actions of `rank`. A sequence's `chunks` run backward in reverse order."""
    indices = range(microbatches * chunks)
    forwards = [Action(rank, index, False) for index in indices]
    backwards = [Action(rank, i + chunks - 1 - 2 * (i % chunks), True) for i in indices]
    return build_1f1b_order(forwards, backwards, warmup_count=pp - rank - 2 + chunks)


@lru_cache(maxsize=1)
def build_seq1f1b_schedule(pp: int, microbatches: int, chunk_lengths: tuple[int, ...]) -> Schedule:
    """Return the schedule for `microbatches` sequences that are split into `chunk_lengths`."""
    chunks = len(chunk_lengths)
    actions = tuple(build_rank_actions(pp, rank, microbatches, chunks) for rank in range(pp))
    # A micro-batch's cache lives from its first chunk's forward pass to that chunk's backward pass.
    cache_counts = (min(microbatches, 2 - (rank + 2 - pp) // chunks) for rank in range(pp))
    return Schedule(actions, pp, microbatches, chunk_lengths, tuple(cache_counts))


def build_job_seq1f1b_schedule(job: Job, chunk_lengths: tuple[int, ...]) -> Schedule:
    """Return the schedule with `chunk_lengths`, or raise if `job` cannot run it."""
    pp, virtual_stages, workload = job.partition.pp, job.partition.virtual_stages, job.workload
    if virtual_stages > 1:
        raise KVPipeError(
            f"The job has {virtual_stages} virtual stages, which Seq1F1B cannot be combined with: "
            "it is not interleaved. Drop them, or use the 1f1b schedule."
        )
    if workload.cp > 1:
        raise KVPipeError(
            f"The job has CP {workload.cp}, which Seq1F1B cannot be combined with: both would cut "
            "the sequence. Use CP 1, or the 1f1b schedule."
        )
    if pp * workload.microbatches * len(chunk_lengths) > MAX_STAGE_MICROBATCHES:
        raise KVPipeError(
            f"{pp} stages x {workload.microbatches} micro-batches x {len(chunk_lengths)} chunks is "
            f"past the planner's limit of {MAX_STAGE_MICROBATCHES}. Lower seq-chunks."
        )
    return build_seq1f1b_schedule(pp, workload.microbatches, chunk_lengths)


def insert_p2p_actions(actions: Sequence[Action], pp: int) -> Iterator[Action | P2PAction]:
    """Yield one rank's `actions` in a pipeline of `pp` ranks, with the transfers between them."""
    for last, current in pairwise([None, *actions, None]):
        sends = last if last and last.stage != (0 if last.backward else pp - 1) else None
        first_stage = pp - 1 if current and current.backward else 0
        receives = current if current and current.stage != first_stage else None
        if sends and receives and sends.backward != receives.backward:
            yield P2PAction(sends, receives)  # if separate, two neighbors would block in send
        else:
            if sends:
                yield P2PAction(sends, None)
            if receives:
                yield P2PAction(None, receives)
        if current:
            yield current
