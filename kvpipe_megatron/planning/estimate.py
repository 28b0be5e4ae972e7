"""The simulated step time, balance and memory of a plan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from kvpipe_megatron.planning.cost.cost_model import CostModel, get_cost_model
from kvpipe_megatron.planning.cost.flops import compute_kv_cache_size
from kvpipe_megatron.planning.cost.memory import RankMemory, get_memory_model
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.schedules.schedule import build_gpipe_schedule
from kvpipe_megatron.planning.schedules.simulator import (
    StageTime,
    compute_action_spans,
    compute_steady_period,
    simulate_step,
)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """One partition with one set of shared layers."""

    stage_flops: tuple[int, ...]  # forward, per sequence, in model order, the head included
    rank_flops: tuple[int, ...]  # each rank's stages, summed
    fir: float  # over ranks
    step_time: int  # in the cost model's time units
    bubble: float  # the fraction of the step that the average rank is idle
    idle: float  # the same, with the overhead of slices counted as idle time
    boundary_bytes: tuple[int, ...]  # into each stage, per micro-batch and device, each way
    crossing_bytes: tuple[int, ...]  # the part of that which is K/V
    chunk_lengths: tuple[int, ...]  # under Seq1F1B
    step_seconds: float | None  # needs hardware or a profile
    mfu: float | None  # needs hardware
    memory: tuple[RankMemory, ...] | None  # bytes per device; needs either, or device-memory


@dataclass(frozen=True, kw_only=True)
class Estimate(Prediction):
    """A plan beside its job as the host would run it, under 1F1B. Savings are fractions."""

    baseline: Prediction
    step_time_saving: float
    kv_cache_saving: float  # when decoding, at the job's sequence length


class ActionSpan(NamedTuple):
    rank: int
    stage: int  # in model order, from 0
    microbatch: int  # from 0
    sequence_chunk: int  # from 0
    backward: bool
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Times are seconds with hardware or a profile; otherwise the baseline's step takes 1."""

    spans: tuple[ActionSpan, ...]  # by rank, then by start
    step_time: float
    is_in_seconds: bool
    sequence_chunk_count: int


def compute_imbalance(loads: Sequence[int]) -> float:
    return max(loads) * len(loads) / sum(loads)


def sum_by_rank(stage_values: Sequence[int], pp: int) -> tuple[int, ...]:
    return tuple(sum(stage_values[rank::pp]) for rank in range(pp))


def compute_stage_flops(
    costs: CostModel, partition: Partition, shared: Collection[int]
) -> tuple[int, ...]:
    """Return the forward FLOPs of each stage of `partition` with these `shared` layers."""
    spans = enumerate(pairwise(partition.boundaries))
    return tuple(costs.get_sliced_flops(stage, *span, shared) for stage, span in spans)


def compute_stage_times(plan: Plan) -> list[StageTime]:
    """Return a StageTime for each sequence chunk of each stage of `plan`."""
    partition = plan.partition
    costs = get_cost_model(plan.scheduled_job, plan.options)
    return costs.get_stage_times(partition.cuts, plan.sharing.layers, partition.slice_offsets)


def compute_rank_memory(plan: Plan) -> tuple[RankMemory, ...]:
    """Return the estimated peak memory of a device of each rank of `plan`."""
    partition = plan.partition
    memory = get_memory_model(get_cost_model(plan.scheduled_job, plan.options))
    return tuple(
        memory.get_rank_memory(partition.cuts, plan.sharing.layers, partition.slice_offsets)
    )


def estimate(plan: Plan) -> Estimate:
    """Simulate `plan` and its baseline."""
    planned, baseline = _predict_step(plan), _predict_step(plan.baseline)
    cache_sizes = [
        compute_kv_cache_size(layer, plan.job.workload.seq_length)
        for layer in plan.job.model.layers
    ]
    return Estimate(
        **vars(planned),
        baseline=baseline,
        step_time_saving=1 - planned.step_time / baseline.step_time,
        kv_cache_saving=sum(cache_sizes[n - 1] for n in plan.sharing.layers)
        / (sum(cache_sizes) or 1),
    )


@lru_cache(maxsize=16)  # a report estimates its baseline once for each row
def _predict_step(plan: Plan) -> Prediction:
    costs = get_cost_model(plan.scheduled_job, plan.options)
    partition, shared, pp = plan.partition, set(plan.sharing.layers), plan.partition.pp
    workload, hardware = plan.job.workload, plan.options.hardware
    flops, times = compute_stage_flops(costs, partition, shared), compute_stage_times(plan)
    step_time = simulate_step(costs.schedule, times).time
    unsliced_times = costs.get_stage_times(partition.cuts, shared)
    bubble, idle = (
        1 - _sum_busy_time(each, workload.microbatches) / (pp * step_time)
        for each in (times, unsliced_times if partition.has_slices else times)
    )
    inner = partition.boundaries[1:-1]
    payloads = [costs.get_payload_bytes(boundary, shared) for boundary in inner]
    residuals = [costs.get_residual_bytes(boundary.sublayer) for boundary in inner]
    model_flops = 3 * workload.microbatches * workload.micro_batch_size * sum(flops)
    seconds = costs.time_unit_seconds and step_time * costs.time_unit_seconds
    peak = hardware and hardware.tflops * 1e12 * pp * workload.tp * workload.cp
    return Prediction(
        stage_flops=flops,
        rank_flops=sum_by_rank(flops, pp),
        fir=compute_imbalance(sum_by_rank(flops, pp)),
        step_time=step_time,
        bubble=bubble,
        idle=idle,
        boundary_bytes=(0, *map(sum, payloads, residuals)),
        crossing_bytes=(0, *(kv_bytes for kv_bytes, _ in payloads)),
        chunk_lengths=costs.chunk_lengths,
        step_seconds=seconds,
        mfu=model_flops / (seconds * peak) if seconds and peak else None,
        memory=compute_rank_memory(plan) if seconds or plan.options.device_memory else None,
    )


def _sum_busy_time(times: Sequence[StageTime], microbatches: int) -> int:
    return sum(microbatches * (time.forward + time.backward) + time.update for time in times)


def compute_step_time(plan: Plan) -> int:
    """Return the simulated step time of `plan`, in the cost model's time units."""
    return _predict_step(plan).step_time


def build_timeline(plan: Plan) -> Timeline:
    """Return the actions of one step of `plan`, on the same time scale as `plan.baseline`."""
    costs, pp = get_cost_model(plan.scheduled_job, plan.options), plan.partition.pp
    chunk_count = costs.schedule.sequence_chunk_count
    scale = costs.time_unit_seconds or 1 / compute_step_time(plan.baseline)
    actions = compute_action_spans(costs.schedule, compute_stage_times(plan))
    spans = [
        ActionSpan(stage % pp, stage, *divmod(index, chunk_count), backward, t0 * scale, t1 * scale)
        for (stage, index, backward), t0, t1 in actions
    ]
    return Timeline(
        spans=tuple(sorted(spans, key=lambda span: span.rank)),
        step_time=compute_step_time(plan) * scale,
        is_in_seconds=costs.time_unit_seconds is not None,
        sequence_chunk_count=chunk_count,
    )


def compute_savings_by_schedule(plan: Plan) -> dict[str, float]:
    """Return the fraction of the step time that `plan` saves under each schedule it could run."""
    pair = replace(plan, options=plan.options.with_1f1b_schedule), plan.baseline
    is_interleaved = any(each.partition.virtual_stages > 1 for each in pair)

    def compute_saving(get_time: Callable[[Plan], float]) -> float:
        return 1 - get_time(pair[0]) / get_time(pair[1])

    def compute_gpipe_time(each: Plan) -> int:
        pp, virtual_stages = each.partition.pp, each.partition.virtual_stages
        schedule = build_gpipe_schedule(pp, each.job.workload.microbatches, virtual_stages)
        return simulate_step(schedule, compute_stage_times(each)).time

    savings = {
        "interleaved" if is_interleaved else "1f1b": compute_saving(compute_step_time),
        "gpipe": compute_saving(compute_gpipe_time),
    }
    if not is_interleaved:
        savings["asynchronous"] = compute_saving(
            lambda each: compute_steady_period(compute_stage_times(each))
        )
    if plan.options.schedule == "seq1f1b":
        unplanned = replace(plan.baseline, options=plan.options)
        savings["seq1f1b"] = 1 - compute_step_time(plan) / compute_step_time(unplanned)
    return savings
