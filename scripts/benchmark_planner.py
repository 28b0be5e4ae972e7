"""Time whole `kvpipe plan` and `sweep` processes. Exits 1 if one exceeds its limit.

python scripts/benchmark_planner.py [--repeats N] [--cpu-time]
python scripts/benchmark_planner.py --quality    # what the limit on the search's work costs
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from itertools import product
from statistics import mean, median
from typing import NamedTuple

from common import KVPIPE, print_table

from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.presets import PRESETS

MAX_MEGABYTES = 500
MAX_SWEEP_PLANS = 5
SEVEN_B = "llama2-7b --pp 8 --seq-length 8192"
EVERYTHING = "--repartition slices --interleave auto"
HARDWARE = "--hardware h100,inter-node=50 --tp 8 --sequence-parallel"
HYBRID = "--mamba-state-dim 128 --hybrid-override-pattern " + "M-M-M-*-" * 16
EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-layer-freq 2"


def format_deep_job(layers: int, options: str = "", flags: str = "--hidden-dropout 0") -> str:
    """Return the arguments for `layers` layers of LLaMA2-7B at PP 16."""
    return (
        f"--pp 16 --seq-length 8192 --vocab-size 32000 {options} -- --num-layers {layers} "
        f"--hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 --swiglu {flags}"
    )


# The name, the arguments, and the limit in seconds if there is one.
CASES = [
    ("LLaMA2-7B, PP 8", SEVEN_B, 0.5),
    ("LLaMA2-7B, slices and interleaving", f"{SEVEN_B} {EVERYTHING}", 0.5),
    ("LLaMA2-7B, the same at min-gain 0", f"{SEVEN_B} {EVERYTHING} --min-gain 0", 0.5),
    ("LLaMA2-7B, the same on H100", f"{SEVEN_B} {EVERYTHING} --hardware h100", 0.5),
    ("LLaMA3-8B, slices and interleaving", f"llama3-8b --pp 8 --seq-length 8192 {EVERYTHING}", 0.5),
    ("128 layers, PP 16", format_deep_job(128), 2),
    ("128 layers, slices and interleaving", format_deep_job(128, EVERYTHING), 2),
    ("128 layers, the same on H100 at TP 8", format_deep_job(128, f"{EVERYTHING} {HARDWARE}"), 2),
    ("128 layers, dropout rules out slices", format_deep_job(128, flags=""), 2),
    ("128 layers, 640 micro-batches", format_deep_job(128, "--microbatches 640"), 10),
    ("1280 layers", format_deep_job(1280), 10),
    ("LLaMA2-7B, Seq1F1B", f"{SEVEN_B} --schedule seq1f1b", None),
    ("128 layers, Seq1F1B", format_deep_job(128, "--schedule seq1f1b"), None),
    ("128 layers, half of them MoE", format_deep_job(128, flags=EXPERTS), None),
    ("128 Mamba hybrid blocks", format_deep_job(128, "--repartition layers", HYBRID), None),
]
SWEEP_CASES = [CASES[index] for index in (0, 1, 5, 6, 8)]
QUALITY_OPTIONS = {
    "slices": PlanOptions(repartition="slices"),
    "slices on H100": PlanOptions(repartition="slices", hardware=parse_hardware("h100,memory=1e6")),
    "halves": PlanOptions(repartition="halves"),
    "layers": PlanOptions(repartition="layers"),
}
QUALITY_SIZES = [(32, 8, 4), (64, 8, 2), (128, 16, 2), (128, 16, 4)]  # layers, PP, virtual stages


class Usage(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure_process(arguments: str) -> Usage:
    start = time.perf_counter()
    process = subprocess.Popen([KVPIPE, *shlex.split(arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"kvpipe {arguments} exited with {process.returncode}")
    resident_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(wall, usage.ru_utime + usage.ru_stime, resident_bytes / 1e6)


def measure_median(arguments: str, repeats: int) -> Usage:
    """Return the median usage of `repeats` runs of `kvpipe` with `arguments`."""
    runs = [measure_process(arguments) for _ in range(repeats)]
    return Usage(*map(median, zip(*runs, strict=True)))


def compute_objective(plan: Plan) -> float:
    return 1 - estimate(plan).step_time_saving + plan.options.min_gain * len(plan.sharing.layers)


def compute_gap(job: Job, options: PlanOptions) -> float:
    """Return how much worse the plan for `job` is than that of a search with ten times the work."""
    options = replace(options, min_move_gain=0)
    default, longer = (compute_objective(make_plan(job, options, effort=n)) for n in (1, 10))
    return max(0, default / longer - 1)


def print_quality() -> None:
    jobs = [
        Job(
            model=replace(PRESETS[name], layers=PRESETS[name].layers[:1] * layers),
            workload=Workload(seq_length=8192, microbatches=microbatches),
            partition=Partition.even(layers, pp, virtual_stages),
        )
        for layers, pp, virtual_stages in QUALITY_SIZES
        for name, microbatches in product(("llama2-7b", "llama3-8b"), (2 * pp, 64))
    ]

    def build_row(name: str) -> list[object]:
        gaps = [compute_gap(job, QUALITY_OPTIONS[name]) for job in jobs]
        return [name, len(gaps), f"{mean(gaps):.2%}", f"{max(gaps):.2%}"]

    print_table("repartition|interleaved jobs|mean gap|worst gap", map(build_row, QUALITY_OPTIONS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="runs of each case (default 5)")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="apply the limits to CPU seconds, for a busy machine",
    )
    parser.add_argument("--quality", action="store_true", help="compare with a longer search")
    options = parser.parse_args()
    if options.quality:
        print_quality()
        return 0
    print(
        f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f}. Medians of {options.repeats}.\n"
    )
    measure_process(f"plan {SEVEN_B}")  # compiles the bytecode
    failures, rows = [], []
    plan_seconds: dict[str, float] = {}
    for command, cases in (("plan", CASES), ("sweep", SWEEP_CASES)):
        for name, arguments, max_seconds in cases:
            wall, cpu, megabytes = measure_median(f"{command} {arguments}", options.repeats)
            seconds = cpu if options.cpu_time else wall
            plan_seconds.setdefault(name, seconds)
            limit = MAX_SWEEP_PLANS * plan_seconds[name] if command == "sweep" else max_seconds
            if (limit and seconds >= limit) or megabytes >= MAX_MEGABYTES:
                failures.append(f"{command} {name}: {seconds:.2f} s and {megabytes:.0f} MB")
            rows.append([command, name, f"{wall:.2f}", f"{cpu:.2f}", f"{megabytes:.0f}"])
    print_table("command|job|wall s|CPU s|peak MB", rows)
    for failure in failures:
        print(f"Over the limit: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
