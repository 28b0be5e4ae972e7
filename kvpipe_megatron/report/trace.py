"""A step before and after a plan, in the Trace Event Format that Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.estimate import Timeline, build_timeline
from kvpipe_megatron.planning.job import Workload
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.report.formatting import format_job_summary

_MAX_FORWARDS = 2**16  # stages x micro-batches x sequence chunks; such a trace is about 35 MB
# A reader that truncates to nanoseconds must not see an action overlap the previous one.
_GAP_NANOSECONDS = 2


def validate_timeline_size(partition: Partition, workload: Workload, options: PlanOptions) -> None:
    """Raise KVPipeError if a step of `workload` on `partition` under `options` is too long."""
    stage_count, microbatches = len(partition.sublayer_counts), workload.microbatches
    chunk_count = options.seq_chunks if options.schedule == "seq1f1b" else 1
    if stage_count * microbatches * chunk_count > _MAX_FORWARDS:
        chunks = f" x {chunk_count} chunks" if chunk_count > 1 else ""
        raise KVPipeError(
            f"{stage_count} stages x {microbatches} micro-batches{chunks} exceeds the limit of "
            f"{_MAX_FORWARDS} for a timeline or trace. Draw the step with fewer --microbatches."
        )


def format_trace(plan: Plan) -> str:
    """Return the JSON trace of `plan`. Without hardware or a profile, a baseline step is 1 s."""
    steps = {"before": plan.baseline, "after": plan}
    events = (
        json.dumps(event)
        for pid, (name, step) in enumerate(steps.items(), 1)
        for event in _generate_events(build_timeline(step), pid, name, plan.partition.pp)
    )
    metadata = json.dumps({"job": format_job_summary(plan.job), "simulated": True})
    return f'{{"otherData": {metadata}, "traceEvents": [\n' + ",\n".join(events) + "\n]}\n"


def _generate_events(step: Timeline, pid: int, name: str, pp: int) -> Iterator[dict[str, Any]]:
    scale = "" if step.is_in_seconds else "; the step before is drawn as 1 s"
    label = f"{name} (simulated{scale})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": label}}
    # Perfetto reserves `tid` 0 for the idle thread, and needs each `tid` unique across processes.
    threads = [1000 * pid + rank for rank in range(pp)]
    for rank, thread in enumerate(threads):
        track = {"name": f"rank {rank}"}
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": thread, "args": track}
    for span in step.spans:
        start, end = round(span.start * 1e9), round(span.end * 1e9)
        yield {
            "ph": "X",
            "name": "backward" if span.backward else "forward",
            "pid": pid,
            "tid": threads[span.rank],
            "ts": start / 1000,
            "dur": max(0, end - start - _GAP_NANOSECONDS) / 1000,
            "args": {"microbatch": span.microbatch + 1, "stage": span.stage}
            | ({"chunk": span.sequence_chunk + 1} if step.sequence_chunk_count > 1 else {}),
        }
