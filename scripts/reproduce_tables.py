"""Print the 36-cell grid and the paper's tables, as Markdown. KV-Pipe's figures are simulated.

python scripts/reproduce_tables.py
python scripts/reproduce_tables.py --interleave    # granularities, links and large models
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from statistics import mean

from common import print_table

from kvpipe_megatron.planning.comparisons import sweep_budgets
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import Attention, Layer, Mlp, ModelShape
from kvpipe_megatron.planning.options import PlanOptions, format_layers, parse_layers
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import make_plan, make_stock_plan
from kvpipe_megatron.planning.presets import PRESETS

SEQUENCES = (4096, 8192, 16384)
PIPELINES = (2, 4, 8)

# As published: no limit on depth or on the number of layers.
ALGORITHM_1 = PlanOptions(strategy="balanced", min_depth=0, max_shared=10**6)
JOINT = PlanOptions(repartition="layers")
DEFAULT = PlanOptions()
FIXED = PlanOptions(repartition="off")
GRID_ROWS = {
    "`--repartition off`": FIXED,
    "best whole-layer partition, nothing shared": replace(JOINT, layers=(), min_move_gain=0),
    "`--repartition layers`": JOINT,
    "`--max-shared 0`, which leaves the model alone": replace(DEFAULT, layers=()),
    "the default": DEFAULT,
    "`--min-gain 0 --min-move-gain 0`": replace(DEFAULT, min_gain=0, min_move_gain=0),
}

# A memory limit would leave some cells without any plan. 100 GB/s is a 400 Gb/s port, both ways.
LINKS = {
    "free links": None,
    "H100, inside a node": parse_hardware("h100,memory=1e6"),
    "H100, between nodes": parse_hardware("h100,memory=1e6,inter-node=100,devices-per-node=1"),
}
LARGE_MODEL_LINKS = {"free": None, "H100": parse_hardware("h100,memory=1e6,inter-node=100")}
SLICED = PlanOptions(repartition="slices", layers=())
GRANULARITY_ROWS = {
    "whole layers (the best stock layout)": replace(JOINT, layers=(), min_move_gain=0),
    "halves": replace(SLICED, repartition="halves", min_move_gain=0),
    "`--repartition slices`": SLICED,
    "`--repartition auto`": replace(SLICED, repartition="auto"),
    "slices, sharing at `--min-gain 0`": replace(SLICED, layers=None, min_gain=0),
}
# Layers, hidden size, FFN size, heads, vocabulary, and (PP, TP) pairs. All have 8 KV groups of 128.
LARGE_MODELS = {
    "Qwen2.5-32B": (64, 5120, 27648, 40, 152064, [(4, 4), (8, 2)]),
    "Llama 3.1 70B": (80, 8192, 28672, 64, 128256, [(4, 8), (8, 4)]),
    "Llama 3.1 405B": (126, 16384, 53248, 128, 128256, [(8, 8), (16, 8)]),
}

# LLaMA2-7B: sequence length, PP, shared layers, and the paper's FIR.
PAPER_FIRS = [
    (8192, 8, "none", "1.1195"),
    (8192, 8, "17,22,27,32", "1.1038"),
    (8192, 8, "17,18,31,32", "1.0683"),
    (8192, 8, "29-32", "1.0004"),
    (8192, 4, "none", "1.051"),
    (8192, 4, "27-32", "1.018"),
    (8192, 4, "25-32", ""),
    (4096, 2, "none", "1.0182"),
    (4096, 2, "27-32", ""),
    (4096, 2, "25-32", "1.0101"),
]
PAPER_COUNTS = {0.02: 5, 0.05: 4, 0.10: 3}  # by epsilon
PAPER_SAVINGS = [
    (4096, 2, "25-32", "4.90%"),
    (8192, 4, "27-32", "7.56%"),
    (8192, 8, "29-32", "9.80%"),
]
# At PP 8 on 8 V100, in seconds: 1F1B, Seq1F1B, and Seq1F1B with sharing.
PAPER_SEQ1F1B = {("llama2-7b", 8192): (305, 265, 248), ("llama2-13b", 16384): (960, 820, 750)}

DIFFERENCES = """\
1. The paper's FIRs at PP 4 and PP 2 fit the cost model only if their budgets (6 and 8) are swapped.
2. Algorithm 1, as stated, stops with fewer shared layers than the paper reports at each epsilon.
3. Layers 29-32 are the whole last stage at PP 8, so their source is on the rank before. That
   boundary carries {ratio:g} times the bytes, both ways. The simulated savings use free links.
4. The simulated steps have 64 micro-batches unless stated. We do not know how many the paper's
   had, nor its number of chunks."""


def build_job(model: str, pp: int, seq_length: int, microbatches: int = 64) -> Job:
    shape = PRESETS[model]
    partition = Partition.even(len(shape.layers), pp)
    workload = Workload(seq_length=seq_length, microbatches=microbatches)
    return Job(model=shape, workload=workload, partition=partition)


def build_paper_plan(seq_length: int, pp: int, layers: str) -> Plan:
    options = replace(FIXED, layers=parse_layers(layers))
    return make_plan(build_job("llama2-7b", pp, seq_length), options)


def print_section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"### {title}\n")
    print_table("|".join(header), rows)


def compute_means(plans: Sequence[Plan]) -> tuple[float, float]:
    return (
        mean(estimate(plan).step_time_saving for plan in plans),
        mean(len(plan.sharing.layers) for plan in plans),
    )


def print_grid() -> None:
    cells = list(product(PRESETS, PIPELINES, SEQUENCES))
    jobs = [build_job(*cell) for cell in cells]
    unlimited_depth = PlanOptions(strategy="balanced", min_depth=0)
    rows = {
        "Algorithm 1, epsilon 0.05": [make_plan(job, ALGORITHM_1) for job in jobs],
        "Algorithm 1 at its best budget up to 25%": [
            sweep_budgets(job, unlimited_depth).fastest.plan for job in jobs
        ],
    }
    by_job = [[make_plan(job, options) for options in GRID_ROWS.values()] for job in jobs]
    rows |= dict(zip(GRID_ROWS, map(list, zip(*by_job, strict=True)), strict=True))
    default_plans = rows["the default"]
    entries = {
        cell: f"{estimate(plan).step_time_saving:.2%} ({len(plan.sharing.layers)})"
        for cell, plan in zip(cells, default_plans, strict=True)
    }
    print_section(
        "Step time saved by the default plan (layers shared)",
        ["model", "PP", *(f"sequence {seq_length}" for seq_length in SEQUENCES)],
        (
            [model, pp, *(entries[model, pp, seq_length] for seq_length in SEQUENCES)]
            for model, pp in product(PRESETS, PIPELINES)
        ),
    )
    summary = {name: compute_means(plans) for name, plans in rows.items()}
    print_section(
        "Means over the 36 cells",
        ["planner", "step time saved", "layers shared"],
        ([name, f"{saving:.2%}", f"{shared:.2f}"] for name, (saving, shared) in summary.items()),
    )


def format_mean_result(plans: Iterable[Plan]) -> list[str]:
    """Return the mean step time saved and the mean idle time of `plans`."""
    results = list(map(estimate, plans))
    saving = mean(result.step_time_saving for result in results)
    return [f"{saving:.2%}", f"{mean(result.idle for result in results):.2%}"]


def print_granularities() -> None:
    jobs = [build_job(*cell) for cell in product(PRESETS, PIPELINES, SEQUENCES)]
    for title, hardware in LINKS.items():
        variants = [
            replace(options, hardware=hardware, interleave=interleave)
            for options, interleave in product(GRANULARITY_ROWS.values(), ("keep", "auto"))
        ]
        by_job = ([make_plan(job, options) for options in variants] for job in jobs)
        results = list(map(format_mean_result, zip(*by_job, strict=True)))
        print_section(
            f"Means over the 36 cells: {title}",
            ["partition", "saved, 1F1B", "idle", "saved, `--interleave auto`", "idle"],
            (
                [name, *results[2 * i], *results[2 * i + 1]]
                for i, name in enumerate(GRANULARITY_ROWS)
            ),
        )


def generate_large_jobs() -> Iterator[Job]:
    for name, (layer_count, hidden, ffn, heads, vocab, sizes) in LARGE_MODELS.items():
        attention = Attention(heads=heads, kv_heads=8, head_size=128)
        layers = (Layer(mixer=attention, mlp=Mlp(ffn=ffn, gated=True)),) * layer_count
        for pp, tp in sizes:
            yield Job(
                model=ModelShape(name=name, hidden=hidden, vocab=vocab, layers=layers),
                workload=Workload(seq_length=8192, tp=tp, sequence_parallel=True),
                partition=Partition.from_nearly_even_split(layer_count, pp),
            )


def print_large_models() -> None:
    rows = []
    for job, (links, hardware) in product(generate_large_jobs(), LARGE_MODEL_LINKS.items()):
        options = replace(SLICED, hardware=hardware)
        interleaved = replace(options, interleave="auto")
        plans = [
            make_stock_plan(job, options),
            make_plan(job, options),
            make_plan(job, interleaved),
        ]
        plans.append(make_plan(job, replace(interleaved, layers=None, min_gain=0)))
        cells = ["{} ({})".format(*format_mean_result([plan])) for plan in plans]
        rows.append([job.model.name, job.partition.pp, job.workload.tp, links, *cells])
    columns = ["best stock", "slices, 1F1B", "slices, `--interleave auto`", "and sharing"]
    print_section(
        "Step time saved (idle time) at sequence 8192, with sequence parallelism",
        ["model", "PP", "TP", "links", *columns],
        rows,
    )


def print_seq1f1b() -> None:
    chunked = replace(FIXED, schedule="seq1f1b")
    rows: list[list[object]] = []
    for (model, seq_length), (baseline, *others) in PAPER_SEQ1F1B.items():
        for microbatches in (16, 32, 64):
            job = build_job(model, 8, seq_length, microbatches)
            plans = make_plan(job, replace(chunked, layers=())), make_plan(job, chunked)
            savings = (f"{estimate(plan).step_time_saving:.1%}" for plan in plans)
            source = f"simulated, {microbatches} micro-batches"
            rows.append(
                [model, seq_length, source, *savings, format_layers(plans[1].sharing.layers)]
            )
        savings = (f"{1 - seconds / baseline:.1%}" for seconds in others)
        rows.append([model, seq_length, "paper, measured on 8 V100", *savings, ""])
    print_section(
        "Step time saved by Seq1F1B at PP 8, against 1F1B (4 chunks in the simulation)",
        ["model", "sequence", "source", "Seq1F1B", "with sharing", "shared layers"],
        rows,
    )


def print_paper() -> None:
    print_section(
        "FIR of LLaMA2-7B on the even partition",
        ["sequence", "PP", "shared layers", "cost model", "paper"],
        (
            [seq, pp, layers, f"{estimate(build_paper_plan(seq, pp, layers)).fir:.4f}", paper]
            for seq, pp, layers, paper in PAPER_FIRS
        ),
    )
    job = build_job("llama2-7b", 8, 8192)
    shared = {
        epsilon: make_plan(job, replace(ALGORITHM_1, epsilon=epsilon)).sharing.layers
        for epsilon in PAPER_COUNTS
    }
    print_section(
        "Algorithm 1 at PP 8 and sequence 8192",
        ["epsilon", "shared layers", "how many", "paper"],
        (
            [f"{epsilon:.2f}", format_layers(layers), len(layers), PAPER_COUNTS[epsilon]]
            for epsilon, layers in shared.items()
        ),
    )
    print_section(
        "Step time saved on LLaMA2-7B",
        ["sequence", "PP", "shared layers", "simulated", "paper, measured on 8 Ascend 910B"],
        (
            [
                seq,
                pp,
                layers,
                f"{estimate(build_paper_plan(seq, pp, layers)).step_time_saving:.2%}",
                paper,
            ]
            for seq, pp, layers, paper in PAPER_SAVINGS
        ),
    )
    print_seq1f1b()
    sent = estimate(build_paper_plan(8192, 8, "29-32")).boundary_bytes
    print("\n### Known differences\n")
    print(DIFFERENCES.format(ratio=sent[-1] / sent[-2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interleave", action="store_true", help="print the slower tables")
    if parser.parse_args().interleave:
        print("Simulated against the even partition under 1F1B, with 64 micro-batches.")
        print_granularities()
        print_large_models()
    else:
        print("Simulated 1F1B against the even partition: 64 micro-batches, free links.")
        print_grid()
        print_paper()


if __name__ == "__main__":
    main()
