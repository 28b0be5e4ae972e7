"""Print a table of docs/benchmarks.md: perplexity and passkey accuracy, before and after.

python scripts/measure_conversion.py CALIBRATION HELD_OUT --out DIR

Results that are already in DIR are reused, so an interrupted run can be resumed.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from common import print_table, run_kvpipe


def run_cached_command(result_path: Path, *arguments: object) -> dict:
    if not result_path.exists():
        result_path.write_text(run_kvpipe(*arguments, "--json"))
    return json.loads(result_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration")
    parser.add_argument("held_out")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", nargs="+", default=["none", "27-30", "23-30"])
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--distil-steps", type=int, default=0)
    parser.add_argument("--passkey", type=int, default=1024, metavar="LENGTH")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    header = f"shared layers|step|perplexity|added log-loss removed|passkey, {args.passkey}"
    print_table(header, measure_rows(args))


def measure_rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for layers in args.layers:
        model, report = args.model, {"steps": {"original": {}}, "saved": "original"}
        if layers != "none":
            model = args.out / layers
            report = run_cached_command(
                args.out / f"{layers}.convert.json",
                *("convert", args.model, "--layers", layers, "--out", model),
                *("--calibration", args.calibration, "--held-out", args.held_out),
                *("--calibration-tokens", args.calibration_tokens),
                *("--distil-steps", args.distil_steps),
            )
        result_path = args.out / f"{layers}.passkey-{args.passkey}.json"
        (passkey,) = run_cached_command(result_path, "eval", model, "--passkey", args.passkey)[
            "passkey"
        ]
        for name, step in report["steps"].items():
            removed_fraction = step.get("added_loss_removed")
            yield [
                layers,
                name,
                f"{step['perplexity']:.2f}" if step else "",
                f"{removed_fraction:.1%}" if removed_fraction else "",
                f"{passkey['accuracy']:.0%}" if name == report["saved"] else "",
            ]


if __name__ == "__main__":
    main()
