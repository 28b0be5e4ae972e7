"""Report what the bare --kv-pipe would do to each launch in a file. Savings are simulated.

    python scripts/report_launches.py LAUNCHES.jsonl.xz [--compare]

Each line is a JSON object with `name`, `world_size`, and either `arguments` (Megatron's flags) with
`vocab_size`, or `run_config` (a Megatron-Bridge run_config.yaml).
"""

import argparse
import json
import lzma
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from common import print_table
from launch_verdicts import Verdict, get_launch_verdict, get_plan_verdict, read_verdict

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.job_loader import load_job
from kvpipe_megatron.planning.comparisons import evaluate_best_stock
from kvpipe_megatron.planning.estimate import compute_rank_memory, estimate
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.report.json_output import build_plan_record

KINDS = ("unchanged", "moves", "cuts", "slices", "shares", "not priced", "rejected")


@dataclass(frozen=True, kw_only=True)
class LaunchReport:
    name: str
    verdict: Verdict
    comparison: str  # with the launch path: agree, disagree or invalid, then any details
    saving: float = 0
    stock_saving: float = 0  # of the best layout and interleaving without KV-Pipe
    memory_change: float = 0  # of the estimated peak, as a fraction


def read_launches(path: Path) -> list[dict[str, Any]]:
    with lzma.open(path, "rt", encoding="utf-8") as lines:
        launches = [json.loads(line) for line in lines if line.strip()]
    for line_number, launch in enumerate(launches, 1):
        keys = launch.keys() if isinstance(launch, dict) else set()
        has_job = "run_config" in keys or {"arguments", "vocab_size"} <= keys
        if not (has_job and {"name", "world_size"} <= keys):
            raise ValueError(
                f"launch {line_number} needs name, world_size, and either run_config, or "
                "arguments and vocab_size"
            )
    return launches


def build_megatron_flags(launch: dict[str, Any]) -> list[str]:
    """Return the flags of `launch`, with a NullTokenizer in place of the unavailable files."""
    tokenizer = ["--tokenizer-type", "NullTokenizer", "--vocab-size", str(launch["vocab_size"])]
    return [*launch["arguments"], *tokenizer, "--kv-pipe"]


def compare_verdicts(launch: dict[str, Any]) -> str:
    # The checkpoint is absent too. `plan` takes --finetune to mean that it will be there.
    flags = [token for token in build_megatron_flags(launch) if token != "--finetune"]
    launch_verdict = get_launch_verdict(flags, launch["world_size"])
    if launch_verdict.status == "invalid":
        return f"invalid: {launch_verdict.message:.150}"
    verdict = get_plan_verdict(["--", "--world-size", str(launch["world_size"]), *flags])
    if verdict.is_consistent_with(launch_verdict):
        return "agree"
    return f"disagree: plan {verdict}, launch {launch_verdict}"


def report_launch(launch: dict[str, Any], directory: Path, *, compare: bool) -> LaunchReport:
    config_path, comparison = None, ""
    flags = ["--world-size", str(launch["world_size"])]
    if "run_config" in launch:
        config_path = directory / "run_config.yaml"
        config_path.write_text(yaml.safe_dump(launch["run_config"]), encoding="utf-8")
    else:
        flags += build_megatron_flags(launch)
        comparison = compare_verdicts(launch) if compare else ""
    # As `kvpipe plan`, without its searches for alternatives, which take most of its time.
    try:
        loaded = load_job(config_path, flags)
        plan = make_plan(loaded.job, loaded.options)
    except KVPipeError as error:
        verdict = Verdict(status="not priced", message=str(error))
        return LaunchReport(name=launch["name"], verdict=verdict, comparison=comparison)
    prediction, best_stock = estimate(plan), evaluate_best_stock(plan.job, plan.options)
    peak, baseline_peak = (
        max(rank.total for rank in compute_rank_memory(side)) for side in (plan, plan.baseline)
    )
    return LaunchReport(
        name=launch["name"],
        verdict=read_verdict(build_plan_record(plan, prediction)),
        comparison=comparison,
        saving=prediction.step_time_saving,
        memory_change=peak / baseline_peak - 1,
        stock_saving=best_stock.estimate.step_time_saving if best_stock else 0,
    )


def format_row(report: LaunchReport) -> list[str]:
    verdict, has_estimate = report.verdict, report.verdict.status == "trainable"
    error = re.sub(r"\S*/(run_config\.yaml)", r"\1", verdict.message)
    cells = [
        report.name,
        # The bare flag leaves a job that it cannot estimate unchanged.
        "rejected" if verdict.status == "rejected" else "trainable",
        verdict.kind,
        f"{report.saving:.1%}" if has_estimate else "",
        f"{report.memory_change:+.1%}" if has_estimate else "",
        error or ", ".join(sorted(verdict.causes)),
        report.comparison,
        f"{report.stock_saving:.1%}" if has_estimate else "",
    ]
    return [" ".join(cell.split()).replace("|", "\\|") for cell in cells]


def build_total_rows(reports: list[LaunchReport]) -> Iterator[list[object]]:
    groups = {kind: [report for report in reports if report.verdict.kind == kind] for kind in KINDS}
    groups["all priced"] = [report for report in reports if report.verdict.status == "trainable"]
    groups["all"] = reports
    for name, group in groups.items():
        savings = [report.saving for report in group] or [0]
        changes = [report.memory_change for report in group] or [0]
        saving_cells = (f"{fmean(savings):.1%}", f"{max(savings):.1%}")
        stock_cell = f"{fmean([report.stock_saving for report in group] or [0]):.1%}"
        memory_cells = (f"{fmean(changes):+.1%}", f"{max(changes):+.1%}")
        yield [name, len(group), *saving_cells, stock_cell, *memory_cells]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("launches", type=Path)
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also plan each line of flags as a launch does, and exit 1 if the two disagree; "
        "needs megatron.training on the import path",
    )
    args = parser.parse_args()
    try:
        launches = read_launches(args.launches)
    except (OSError, EOFError, ValueError, lzma.LZMAError) as error:
        parser.error(f"cannot read {args.launches} as xz-compressed JSON lines: {error}")
    reports: list[LaunchReport] = []

    def generate_rows(directory: Path) -> Iterator[list[str]]:
        for launch in launches:
            reports.append(report_launch(launch, directory, compare=args.compare))
            yield format_row(reports[-1])

    with tempfile.TemporaryDirectory() as directory:
        header = (
            "launch|verdict|plan|simulated saving|peak memory|limited by|launch path|best stock"
        )
        print_table(header, generate_rows(Path(directory)))
    print_table(
        "plan|launches|mean saving|largest saving|best stock's mean saving|"
        "mean memory change|largest memory change",
        build_total_rows(reports),
    )
    counts = Counter(report.comparison.partition(":")[0] for report in reports)
    if args.compare:
        print(
            f"The launch path agrees on {counts['agree']} and disagrees on {counts['disagree']}. "
            f"Megatron rejects the arguments of {counts['invalid']}."
        )
    return int(counts["disagree"] > 0)


if __name__ == "__main__":
    sys.exit(main())
