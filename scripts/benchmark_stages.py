"""Time each stage of a pipeline in turn on one device, and replay them through the simulator.

    python scripts/benchmark_stages.py llama3-8b    # at PP 8 and 8K: one 80 GB GPU
    python scripts/benchmark_stages.py configs/demo.yaml --pp 2 --seq-length 128    # any CPU

The step times are replayed, not measured: no stage runs beside another, and links are free.
"""

import argparse
import gc
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from common import print_table

from kvpipe_megatron.inputs.job_loader import JobOverrides, LoadedJob, load_job
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions, format_layers
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.profile import Profile
from kvpipe_megatron.planning.schedules.simulator import StageTime, simulate_step
from kvpipe_megatron.report.profile_table import format_profile
from kvpipe_megatron.tools.profiling.profiler import build_profile, measure_job

PLANS = {
    "even partition": PlanOptions(layers=(), repartition="off"),
    "Algorithm 1": PlanOptions(strategy="balanced"),
    "whole layers": PlanOptions(layers=(), repartition="layers"),
    "slices": PlanOptions(layers=(), repartition="slices"),
    "`--kv-pipe`": PlanOptions(),
    "best stock layout": PlanOptions(layers=(), repartition="layers", interleave="auto"),
    "slices, interleaved": PlanOptions(layers=(), repartition="slices", interleave="auto"),
    "slices, interleaved, `min-gain 0`": PlanOptions(min_gain=0, interleave="auto"),
    "even partition again": PlanOptions(layers=(), repartition="off"),  # shows any drift
}
WARMUP_COUNT = 2


def measure_stage(builder: Any, model: Any, input_tensor: Any, repeat_count: int) -> Any:
    """Return the median forward and backward nanoseconds of `model`, and its output."""
    import torch

    from kvpipe_megatron.tools.profiling.markers import IGNORED, Label, PartRecorder

    recorder, labels = PartRecorder(), (Label("stage"), Label("stage", backward=True))

    def run_microbatch() -> Any:
        received = None if input_tensor is None else input_tensor.detach().requires_grad_()
        recorder.start_part(labels[0])
        output = builder.run_forward(model, received)
        recorder.start_part(IGNORED)
        output_grad = torch.ones_like(output)
        recorder.start_part(labels[1])
        output.backward(output_grad)
        recorder.start_part(IGNORED)
        return output.detach()

    for _ in range(WARMUP_COUNT):
        output = run_microbatch()
    with recorder.record_times():
        for _ in range(repeat_count):
            run_microbatch()
    return *map(recorder.get_times().get, labels), output


def measure_stage_times(
    plan: Plan, profile: Profile, builder: Any, repeat_count: int
) -> Iterator[StageTime]:
    """Each stage receives the previous one's output. Other times come from `profile`."""
    stages, tensor = plan.partition.stages, None
    for index, stage in enumerate(stages):
        model = builder.build_stage(
            stage,
            plan.sharing.layers,
            pre_process=index == 0,
            post_process=index == len(stages) - 1,
        )
        forward_ns, backward_ns, tensor = measure_stage(builder, model, tensor, repeat_count)
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        yield StageTime(
            forward=forward_ns + profile.overhead.forward_ns + profile.transfer.forward_ns,
            backward=backward_ns + profile.overhead.backward_ns + profile.transfer.backward_ns,
            update=profile.update.ns * parameter_count // profile.update.parameters,
        )
        del model
        gc.collect()  # DDP's hooks form reference cycles, which hold the stage's device memory


def generate_rows(
    job: Job, profile: Profile, builder: Any, plans: Mapping[str, PlanOptions], repeat_count: int
) -> Iterator[list[object]]:
    pp, baseline_seconds = job.partition.pp, None
    for name, options in plans.items():
        plan = make_plan(job, replace(options, profile=profile))
        times = list(measure_stage_times(plan, profile, builder, repeat_count))
        seconds = (
            simulate_step(CostModel(plan.scheduled_job, plan.options).schedule, times).time / 1e9
        )
        baseline_seconds = baseline_seconds or seconds
        rank_ms = [sum(t.forward + t.backward for t in times[rank::pp]) / 1e6 for rank in range(pp)]
        busy_ns = job.workload.microbatches * sum(rank_ms) * 1e6 + sum(t.update for t in times)
        yield [
            name,
            plan.partition.virtual_stages,
            sum(map(bool, plan.partition.slice_offsets)),
            format_layers(plan.sharing.layers),
            ", ".join(f"{milliseconds:.1f}" for milliseconds in rank_ms),
            f"{seconds:.3f}",
            f"{1 - seconds / baseline_seconds:.1%}",
            f"{1 - busy_ns / 1e9 / (pp * seconds):.1%}",
            f"{estimate(plan).step_seconds:.3f}",
        ]


def print_replays(loaded: LoadedJob, plans: Mapping[str, PlanOptions], repeat_count: int) -> None:
    """Profile `loaded`, then plan and replay each of `plans`. Megatron starts once per process."""
    job = loaded.job
    measurement = measure_job(job, {"kv_pipe_attention": "fused", **loaded.arguments}, repeat_count)
    profile = build_profile(job, measurement)
    from kvpipe_megatron.tools.profiling import stages  # Megatron must import after the CPU shim

    stages.reinitialize_parallel_state()
    print(
        f"{job.model.name}, PP {job.partition.pp}, sequence length {job.workload.seq_length}, "
        f"{job.workload.microbatches} micro-batches.\n\n{format_profile(profile)}\n"
    )
    print_table(
        "plan|virtual stages|sliced boundaries|shared|ranks, ms per micro-batch|replayed step, s"
        "|replayed saving|replayed idle|predicted step, s",
        generate_rows(job, profile, measurement.stage_builder, plans, repeat_count),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="as for `kvpipe plan`")
    parser.add_argument("--pp", type=int, default=8)
    parser.add_argument("--seq-length", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each stage")
    args = parser.parse_args()
    overrides = JobOverrides(pp=args.pp, seq_length=args.seq_length)
    print_replays(load_job(args.model, overrides=overrides), PLANS, args.repeats)
