"""Print step time and MFU from the logs of a baseline run and a KV-Pipe run, for compare.sh."""

import argparse
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.inputs.megatron.yaml_config import read_config
from kvpipe_megatron.planning.hardware import Hardware, parse_hardware
from kvpipe_megatron.report.text import format_table, join_lines, join_sections, wrap_paragraph

_STEP = re.compile(
    r"iteration +(\d+)/.*elapsed time per iteration \(ms\): ([\d.]+) \|"
    r".*\(TFLOP/s/GPU\): ([\d.]+) \|"
)
_CHECKPOINT_ARGUMENTS = ("save", "load", "pretrained_checkpoint")


class StepTimings(NamedTuple):
    steps: list[int]
    milliseconds: list[float]
    teraflops: float  # per second and device


def validate_launch(config: str, flags: list[str]) -> None:
    settings = read_config(config)
    flag_names = {flag.partition("=")[0] for flag in flags}
    for name in _CHECKPOINT_ARGUMENTS:
        if settings.get(name) or format_flag(name) in flag_names:
            raise KVPipeError(
                f"{format_flag(name)} is set, but the two runs train different models, which "
                "cannot use one checkpoint. Remove it from the config and the flags."
            )


def read_timing(log: Path) -> StepTimings:
    """Parse `log` without the first quarter of its steps, which compile and allocate."""
    try:
        matches = _STEP.findall(log.read_text(encoding="utf-8", errors="replace"))
    except OSError as error:
        raise KVPipeError(f"{log} cannot be read: {error.strerror}.") from None
    steady_state = matches[max(1, len(matches) // 4) :]
    if not steady_state:
        raise KVPipeError(
            f"{log} times {len(matches)} steps, and at least 2 are needed. Pass the log of the "
            "last node, from a run with --log-throughput --log-interval 1."
        )
    return StepTimings(
        steps=[int(step) for step, _, _ in steady_state],
        milliseconds=[float(time) for _, time, _ in steady_state],
        teraflops=statistics.median(float(rate) for _, _, rate in steady_state),
    )


def format_report(baseline: StepTimings, shared: StepTimings, hardware: Hardware | None) -> str:
    if baseline.steps != shared.steps:
        raise KVPipeError(
            f"The baseline run ends at step {baseline.steps[-1]} and the KV-Pipe run at step "
            f"{shared.steps[-1]}, but both must time the same steps. Run them again."
        )
    change = statistics.median(shared.milliseconds) / statistics.median(baseline.milliseconds) - 1
    mfu_note = (
        f"MFU is against a peak of {hardware.tflops:g} TFLOP/s, and counts each model's own FLOPs."
        if hardware
        else "MFU needs the device's peak: set HARDWARE to a name such as h100, or to tflops=N."
    )
    return join_sections(
        format_table(
            [_format_row("stock", baseline, hardware), _format_row("KV-Pipe", shared, hardware)],
            left_aligned=["Run"],
        ),
        join_lines(
            f"Step time with KV-Pipe: {change:+.2%}",
            f"Measured: medians of steps {baseline.steps[0]} to {baseline.steps[-1]}.",
            wrap_paragraph(mfu_note),
        ),
    )


def _format_row(name: str, timing: StepTimings, hardware: Hardware | None) -> dict[str, str]:
    return {
        "Run": name,
        "Step, ms": f"{statistics.median(timing.milliseconds):.1f}",
        "Fastest": f"{min(timing.milliseconds):.1f}",
        "Slowest": f"{max(timing.milliseconds):.1f}",
        "TFLOP/s a device": f"{timing.teraflops:.1f}",
        "MFU": f"{timing.teraflops / hardware.tflops:.1%}" if hardware else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", help="The device, as `kvpipe plan --hardware` takes it.")
    commands = parser.add_subparsers(dest="command", required=True)
    check_parser = commands.add_parser("check", help="Reject a launch that cannot be compared.")
    check_parser.add_argument("config")
    check_parser.add_argument("flags", nargs=argparse.REMAINDER)
    report_parser = commands.add_parser("report", help="Print the table.")
    report_parser.add_argument("baseline_log", type=Path)
    report_parser.add_argument("kv_pipe_log", type=Path)
    args = parser.parse_args()
    try:
        hardware = parse_hardware(args.hardware) if args.hardware else None
        if args.command == "check":
            validate_launch(args.config, args.flags)
        else:
            print(
                format_report(
                    read_timing(args.baseline_log), read_timing(args.kv_pipe_log), hardware
                )
            )
    except KVPipeError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
