"""`kvpipe doctor`."""

import contextlib
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.patch_registry import is_patch_applied, list_patches
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.report.formatting import escape_unprintable
from kvpipe_megatron.tools.doctor.environment import EnvironmentReport, format_error
from kvpipe_megatron.tools.doctor.launch import SelfTestModel, run_self_test
from kvpipe_megatron.tools.doctor.validation import validate_self_test
from kvpipe_megatron.tools.host_output import suppress_host_output

if TYPE_CHECKING:
    from kvpipe_megatron.tools.doctor.parity import ParityResult

MISMATCH_STATUS = 1
_FAILED = "FAILED. Do not train this way, unless your flags change the model's maths."


@click.command("doctor", context_settings={"ignore_unknown_options": True})
@click.option(
    "--checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A Megatron-LM or MindSpeed-LLM checkout. Otherwise MEGATRON_LM_DIR, MINDSPEED_LLM_DIR, "
    "or what is installed.",
)
@click.option("--verbose", is_flag=True, help="Show the host's own output, and its tracebacks.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def run_doctor(checkout: Path | None, verbose: bool, flags: tuple[str, ...]) -> None:
    """Report the host, versions, devices and patches, and test gradients.

    Under torchrun it also compares a small model's loss and gradients with a plain-torch
    reference, across every stage boundary, and exits with status 1 if they differ. The
    boundaries lie inside blocks, unless --kv-pipe-repartition is given:

    \b
      torchrun --nproc-per-node 2 --no-python kvpipe doctor

    FLAGS are Megatron's, and change how that model runs, such as --bf16 or
    --tensor-model-parallel-size 2.
    """
    if flags and not flags[0].startswith("-"):
        raise KVPipeError(f"{flags[0]!r} is not a flag. Give a checkout as --checkout DIRECTORY.")
    model = SelfTestModel.from_world_size(int(os.environ.get("WORLD_SIZE", "1")), flags)
    filter_output: Any = contextlib.nullcontext if verbose else suppress_host_output
    with filter_output():
        report = EnvironmentReport(checkout, model, flags)
    is_torchrun = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    # The patches come first, so that the findings stay on the screen.
    patches = {"Patches": _format_patches()} if verbose or not is_torchrun else {}
    _print_rows(patches | report.findings)
    if not is_torchrun:
        hint = "cannot run" if report.first_error else _format_torchrun_hint(checkout, flags)
        _print_rows({"Self-test": hint})
        return
    if report.first_error:
        raise KVPipeError(f"The self-test cannot run. {report.first_error}")
    validate_self_test(report.settings, report.unsupported_features, model.world_size)

    try:
        with filter_output():
            parity = run_self_test(report.script, model, report.flags, report.unsupported_features)
    except Exception as error:
        if verbose or isinstance(error, KVPipeError):
            raise
        raise KVPipeError(
            f"The self-test stopped with {format_error(error)}\nAdd --verbose to see where."
        ) from None
    _print_rows(_format_result(model, parity))
    _destroy_process_group()
    if not parity.passed:
        sys.exit(MISMATCH_STATUS)


def _print_rows(rows: Mapping[str, str]) -> None:
    for label, text in rows.items() if os.environ.get("RANK", "0") == "0" else ():
        for index, line in enumerate(text.splitlines()):
            click.echo(f"{'' if index else label:<20}{escape_unprintable(line)}")


def _format_patches() -> str:
    return "\n".join(
        f"{', '.join(patch.targets)} ({patch.versions}"
        f"{'; applied' if is_patch_applied(patch.name) else ''})\n  {patch.reason}"
        for patch in list_patches()
    )


def _format_torchrun_hint(checkout: Path | None, flags: Sequence[str]) -> str:
    argv = ["kvpipe", "doctor", *(["--checkout", str(checkout)] if checkout else []), *flags]
    return f"not run. Start it with: torchrun --nproc-per-node 2 --no-python {shlex.join(argv)}"


def _format_result(model: SelfTestModel, parity: "ParityResult") -> dict[str, str]:
    boundaries = "every stage boundary" if model.pp > 1 else "no stage boundary, on one stage"
    is_detected = parity.control.error > parity.tolerance
    return {
        "Self-test": f"{model.world_size} rank(s), PP {model.pp}, {parity.precision}, "
        f"{parity.kernel}",
        "  shared layers": f"{format_layers(model.shared_layers)} of {model.num_layers}; "
        f"K/V cross {boundaries}",
        "  slices": ", ".join(parity.sliced_blocks) or "none",
        "  loss": f"off by {parity.loss:.1e} (limit {parity.loss_tolerance:.0e})",
        "  gradients": f"off by at most {parity.gradient.error:.1e} "
        f"(limit {parity.tolerance:.0e}), in {parity.gradient.parameter_name}",
        "  control": f"without the K/V gradient, off by {parity.control.error:.1e}: "
        + ("fails, as it must" if is_detected else "passes, which it must not"),
        "Result": "PASSED" if parity.passed else _FAILED,
    }


def _destroy_process_group() -> None:
    """Wait for rank 0's report, because torchrun kills every rank as soon as one fails."""
    import torch

    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
