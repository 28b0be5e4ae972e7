"""Idle time and step time of real Megatron launches, replayed from the CPU time of each action.

    python scripts/benchmark_replay.py shapes     # six shapes at PP 8 against the best stock layout
    python scripts/benchmark_replay.py seq1f1b    # Seq1F1B against 1F1B and the cost model

Every variant has the same attention kernel. See replay.py for the method.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from common import print_table
from model_shapes import (
    LONG_SHAPE,
    PP8_SHAPES,
    get_layout_flags,
    plan_best_stock,
    plan_shape,
    profile_shape,
)
from paused_jobs import load_megatron
from replay import Replay, Variant, replay_variants

MAX_WORKER_COUNT = 2  # together they need up to 23 GB
CONTROL_SHAPE = "Llama 2 7B, short"
_UNSHARED = "--kv-pipe --kv-pipe-layers none --kv-pipe-min-move-gain 0 --kv-pipe-interleave auto"
_CHUNKED = "--kv-pipe --kv-pipe-repartition off --kv-pipe-schedule seq1f1b"
SEQ1F1B_VARIANTS = {
    "1F1B": "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers none",
    "Seq1F1B": f"{_CHUNKED} --kv-pipe-layers none",
    "Seq1F1B, layers 7-8 shared": f"{_CHUNKED} --kv-pipe-layers 7-8",
}


class ShapeResult(NamedTuple):
    label: str
    virtual_stages: str
    stock_idle: float
    idle: float
    saving: float


def replay_shape(name: str, step_count: int, core: int) -> list[ShapeResult]:
    """Replay the best stock layout against our plan, and on CONTROL_SHAPE against its repeat."""
    shape = PP8_SHAPES[name]
    with tempfile.TemporaryDirectory() as directory:
        flags, plan_path = f"{_UNSHARED} {profile_shape(shape, directory)}", Path(directory, "plan")
        stock = plan_best_stock(shape, flags)
        sliced = plan_shape(shape, f"{flags} --kv-pipe-repartition slices", plan_path)
        variants = {"stock": Variant(get_layout_flags(stock), stock)}
        labels = [name, f"{name}, repeated"] if name == CONTROL_SHAPE else [name]
        variants |= dict.fromkeys(labels, Variant(f"--kv-pipe --kv-pipe-plan {plan_path}", sliced))
        replays = replay_variants(shape, variants, step_count, core)
    results = [
        ShapeResult(
            label,
            f"{stock['virtual_stages']}, {sliced['virtual_stages']}",
            replays["stock"].idle_fraction,
            replays[label].idle_fraction,
            1 - replays[label].step_seconds / replays["stock"].step_seconds,
        )
        for label in labels
    ]
    print(*results, sep="\n", file=sys.stderr, flush=True)  # progress, in case a later shape fails
    return results


def replay_shapes(names: list[str], step_count: int, core: int) -> list[ShapeResult]:
    load_megatron()
    return [result for name in names for result in replay_shape(name, step_count, core)]


def benchmark_shapes(step_count: int, names: list[str]) -> None:
    cores = sorted(os.sched_getaffinity(0))[: min(MAX_WORKER_COUNT, len(names))]
    # Not forked: each worker needs an action lock of its own.
    with ProcessPoolExecutor(len(cores), multiprocessing.get_context("spawn")) as pool:
        workers = [
            pool.submit(replay_shapes, names[index :: len(cores)], step_count, core)
            for index, core in enumerate(cores)
        ]
        results = sorted(result for worker in workers for result in worker.result())
    columns = zip(*(result[2:] for result in results if result.label in names), strict=True)
    results.append(ShapeResult("mean", "", *map(fmean, columns)))
    print_table(
        "replayed|virtual stages: stock, KV-Pipe|idle: best stock|idle: KV-Pipe|step time saved",
        [[*result[:2], *(f"{figure:.1%}" for figure in result[2:])] for result in results],
    )


def benchmark_seq1f1b(step_count: int) -> None:
    variants = {
        name: Variant(flags, plan_shape(LONG_SHAPE, flags))
        for name, flags in SEQ1F1B_VARIANTS.items()
    }
    with tempfile.TemporaryDirectory() as directory:
        profile_flag = profile_shape(LONG_SHAPE, directory)
        profiled = {
            name: Variant(
                f"{flags} {profile_flag}", plan_shape(LONG_SHAPE, f"{flags} {profile_flag}")
            )
            for name, flags in SEQ1F1B_VARIANTS.items()
        }
        load_megatron()
        replays = replay_variants(LONG_SHAPE, profiled, step_count, max(os.sched_getaffinity(0)))
    baseline = replays["1F1B"]
    rows = []
    for name, replay in replays.items():
        work_ratio = compute_work_seconds(replay) / compute_work_seconds(baseline)
        figures = (
            variants[name].plan["step_time_saving"],
            profiled[name].plan["step_time_saving"],
            1 - replay.step_seconds / baseline.step_seconds,
            replay.idle_fraction,
            work_ratio - 1,
        )
        rows.append([name, *(f"{figure:.1%}" for figure in figures)])
    print_table("run|saved: from FLOPs|from a profile|replayed|replayed idle|added CPU time", rows)


def compute_work_seconds(replay: Replay) -> float:
    return replay.step_seconds * (1 - replay.idle_fraction)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=("shapes", "seq1f1b"))
    parser.add_argument("--steps", type=int, default=4, help="recorded steps of each variant")
    parser.add_argument("--shape", action="append", choices=PP8_SHAPES, help="default: all")
    arguments = parser.parse_args()
    if arguments.benchmark == "shapes":
        benchmark_shapes(arguments.steps, arguments.shape or list(PP8_SHAPES))
    else:
        benchmark_seq1f1b(arguments.steps)
