"""Step time and memory of real Megatron launches at PP 2, on two idle CPU cores.

    python scripts/benchmark_training.py {step-time,seq1f1b,shapes,memory,long-run}

Every variant has the same attention kernel, and the variants take their steps round-robin.
"""

import argparse
import re
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace

from common import print_table
from model_shapes import (
    HEADLINE_SHAPE,
    LONG_SHAPE,
    PP8_SHAPES,
    Shape,
    get_layout_flags,
    plan_best_stock,
    plan_shape,
    profile_shape,
)
from paused_jobs import PausedJob, load_megatron, start_paused_job

MIB = 2**20
FIXED_PARTITION = "--kv-pipe --kv-pipe-repartition off"


def start_jobs(shape: Shape, variants: dict[str, str], running: ExitStack) -> dict[str, PausedJob]:
    jobs = {
        name: running.enter_context(start_paused_job(shape.build_flags(flags)))
        for name, flags in variants.items()
    }
    for job in jobs.values():
        job.measure_step_seconds()  # the first step allocates the optimizer's state
    return jobs


def time_round_robin(jobs: dict[str, PausedJob], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for index in range(rounds):
        for name in reversed(jobs) if index % 2 else jobs:
            times[name].append(jobs[name].measure_step_seconds())
    return times


def compute_saving(times: dict[str, list[float]], name: str) -> float:
    return 1 - statistics.median(times[name]) / statistics.median(next(iter(times.values())))


def read_shared_layers(job: PausedJob) -> str:
    match = re.search(r"Shared layers +(none|[\d, -]*\d)", job.read_log())
    return match[1] if match else "none"


def format_mib_by_rank(sizes: list[int]) -> str:
    return ", ".join(f"{size / MIB:.1f}" for size in sizes)


def compare_variants(shape: Shape, variants: dict[str, str], rounds: int) -> None:
    with ExitStack() as running:
        jobs = start_jobs(shape, variants, running)
        times = time_round_robin(jobs, rounds)
        rows: list[list[object]] = [
            [
                name,
                read_shared_layers(job),
                f"{statistics.median(times[name]):.3f}",
                "{0:.3f}-{2:.3f}".format(*statistics.quantiles(times[name])),
                f"{compute_saving(times, name):.1%}",
                format_mib_by_rank(job.measure_activation_bytes()),
            ]
            for name, job in jobs.items()
        ]
    print_table("run|shared|median step, s|quartiles, s|saved|peak activations by rank, MiB", rows)


def benchmark_step_time(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        tuned = f"--kv-pipe --kv-pipe-interleave auto {profile_shape(HEADLINE_SHAPE, directory)}"
        variants = {
            "stock": "",
            "best stock layout": get_layout_flags(plan_best_stock(HEADLINE_SHAPE, tuned)),
            "`--kv-pipe`": "--kv-pipe",
            "with a profile and `interleave auto`": tuned,
            "with those and nothing shared": f"{tuned} --kv-pipe-layers none",
        }
        compare_variants(HEADLINE_SHAPE, variants, rounds)


def benchmark_seq1f1b(rounds: int) -> None:
    chunked = f"{FIXED_PARTITION} --kv-pipe-schedule seq1f1b"
    variants = {
        "1F1B": "",
        "Seq1F1B": f"{chunked} --kv-pipe-max-shared 0",
        "Seq1F1B with sharing": chunked,
    }
    compare_variants(LONG_SHAPE, variants, rounds)


def benchmark_shapes(rounds: int) -> None:
    """Compare the predictions from a profile with launches of each shape at 8 layers."""
    rows: list[list[object]] = []
    for name, full_shape in PP8_SHAPES.items():
        print(f"Measuring {name}", file=sys.stderr)
        shape = replace(full_shape, layer_count=8, pp=2, microbatch_count=8)
        with ExitStack() as running:
            directory = running.enter_context(tempfile.TemporaryDirectory())
            flags = f"--kv-pipe --kv-pipe-min-move-gain 0 {profile_shape(shape, directory)}"
            jobs = start_jobs(shape, {name: flags}, running)
            predicted = plan_shape(shape, flags)
            rows.append(
                [
                    name,
                    read_shared_layers(jobs[name]),
                    f"{statistics.median(time_round_robin(jobs, rounds)[name]):.3f}",
                    f"{predicted['step_seconds']:.3f}",
                    format_mib_by_rank(jobs[name].measure_activation_bytes()),
                    format_mib_by_rank([rank["activation_bytes"] for rank in predicted["memory"]]),
                ]
            )
    print_table("shape|shared|step, s|predicted|activations, MiB|predicted", rows)


def benchmark_memory(rounds: int) -> None:
    shape = replace(HEADLINE_SHAPE, microbatch_count=4)
    modes = {
        "none": "",
        "selective": "--recompute-activations",
        "full": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    }
    rows: list[list[object]] = []
    for mode, flags in modes.items():
        variants = {"stock": flags}
        for layers in ("7-8", "5-8"):
            variants[layers] = f"{flags} {FIXED_PARTITION} --kv-pipe-layers {layers}"
        with ExitStack() as running:
            jobs = start_jobs(shape, variants, running).values()
            rows.append(
                [mode, *(format_mib_by_rank(job.measure_activation_bytes()) for job in jobs)]
            )
    print_table("recompute; peak MiB by rank|stock|7-8 shared|5-8 shared, with a crossing", rows)


def benchmark_long_run(rounds: int) -> None:
    shape, step_numbers = Shape(64, 176, 4, 4, 512, 64, 4), (50, 200, 350, 500)
    rows: list[list[object]] = []
    for schedule in ("1f1b", "seq1f1b --kv-pipe-seq-chunks 2"):
        with start_paused_job(
            shape.build_flags(
                f"{FIXED_PARTITION} --kv-pipe-layers 5-8 --kv-pipe-schedule {schedule}"
            )
        ) as job:
            sizes = [job.measure_resident_bytes() for _ in range(step_numbers[-1])]
        rows.append(
            [
                schedule.split()[0],
                *(format_mib_by_rank(sizes[number - 1]) for number in step_numbers),
            ]
        )
    print_table(
        "resident MiB by rank|" + "|".join(f"step {number}" for number in step_numbers), rows
    )


BENCHMARKS = {
    "step-time": benchmark_step_time,
    "seq1f1b": benchmark_seq1f1b,
    "shapes": benchmark_shapes,
    "memory": benchmark_memory,
    "long-run": benchmark_long_run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=BENCHMARKS, nargs="?", default="step-time")
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each variant")
    arguments = parser.parse_args()
    load_megatron()
    BENCHMARKS[arguments.benchmark](arguments.rounds)
