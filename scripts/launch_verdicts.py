"""The verdict of `kvpipe plan` on a launch, and that of the launch's own planning path."""

import argparse
import contextlib
import functools
import importlib
import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from click.testing import CliRunner

from kvpipe_megatron.cli.main import main as kvpipe_main
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_options import add_launch_arguments
from kvpipe_megatron.hosts.patching import override_attributes
from kvpipe_megatron.planning.capabilities import UnsupportedFeatureError

# Megatron rejects these without Transformer Engine, and no plan depends on them.
_DISABLED_KERNELS = {
    "apply_rope_fusion": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
    "dsa_kernel_backend": "none",
}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    status: str  # trainable, rejected, not priced, or invalid (Megatron rejects the arguments)
    causes: frozenset[str] = frozenset()  # the settings that reject the plan, or limit the search
    stage_sublayers: tuple[int, ...] = ()
    slice_offsets: tuple[int, ...] = ()  # of the stages that start inside a block
    shared_layers: tuple[int, ...] = ()
    baseline_sublayers: tuple[int, ...] = ()
    message: str = field(default="", compare=False)

    @property
    def kind(self) -> str:
        """The largest change that the plan makes."""
        if self.status != "trainable":
            return self.status
        if self.shared_layers:
            return "shares"
        if self.slice_offsets:
            return "slices"
        if any(count % 2 for count in self.stage_sublayers):
            return "cuts"
        return "unchanged" if self.stage_sublayers == self.baseline_sublayers else "moves"

    def is_consistent_with(self, other: "Verdict") -> bool:
        """Compare the status, the causes and the plan. A job without costs runs unchanged."""
        return self == other or {self.kind, other.kind} == {"not priced", "unchanged"}


def get_plan_verdict(argv: Sequence[str]) -> Verdict:
    """Run `kvpipe plan --json ARGV` in this process."""
    result = CliRunner().invoke(kvpipe_main, ["plan", "--json", *argv], catch_exceptions=False)
    if names := re.findall(r"(\w+) is .*?, which rules out", result.stderr):
        return Verdict(status="rejected", causes=frozenset(names))
    if result.exit_code:
        return Verdict(status="not priced", message=" ".join(result.stderr.split()))
    return read_verdict(json.loads(result.stdout))


def read_verdict(record: dict[str, Any]) -> Verdict:
    """Return the verdict in `record`, the output of `kvpipe plan --json`."""
    if not record["trainable"]:
        causes = frozenset(feature["name"] for feature in record["unsupported_features"])
        return Verdict(status="rejected", causes=causes)
    slices = (part for stage in record["stages"] for part in stage["slices"])
    return Verdict(
        status="trainable",
        causes=frozenset(feature["name"] for feature in record["limited_by"]),
        stage_sublayers=_count_sublayers(record["stages"]),
        slice_offsets=tuple(part["start"] for part in slices if part["start"]),
        baseline_sublayers=_count_sublayers(record["baseline_stages"]),
        shared_layers=tuple(record["shared_layers"]),
    )


def _count_sublayers(stages: list[dict[str, Any]]) -> tuple[int, ...]:
    return tuple(len(stage["layers"]) + len(stage["mlp_layers"]) for stage in stages)


def get_launch_verdict(argv: Sequence[str], world_size: int) -> Verdict:
    """Run Megatron's parser and `validate_args`, then `resolve_launch`. No model is built."""
    arguments = _import_megatron_arguments()
    from kvpipe_megatron.hosts.argument_validator import ArgumentValidator
    from kvpipe_megatron.hosts.detection import get_host
    from kvpipe_megatron.hosts.mcore import compat
    from kvpipe_megatron.hosts.plan_resolution import (
        PlanningSkipped,
        resolve_launch,
        validate_flags,
    )
    from kvpipe_megatron.planning.recommendations import find_search_limits

    def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        add_launch_arguments(parser)
        return parser

    os.environ["WORLD_SIZE"] = str(world_size)
    # Megatron validates this against the flags: FSDP needs more than 1, and TP needs 1.
    uses_fsdp = any(token in argv for token in ("--use-megatron-fsdp", "--use-torch-fsdp2"))
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if uses_fsdp else "1"
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            with override_attributes(sys, argv=["pretrain_gpt.py", *argv]):
                args = arguments.parse_args(add_flags, ignore_unknown_args=True)
            vars(args).update(_DISABLED_KERNELS)
            validator = ArgumentValidator(arguments.validate_args, args)
            arguments.validate_args(args)
            compat.get_config_builder_module().core_transformer_config_from_args(args)
        except SystemExit:
            return Verdict(status="invalid", message=output.getvalue().splitlines()[-1])
        except Exception as error:
            return Verdict(status="invalid", message=repr(error))
        try:
            validate_flags(args)
            plan = resolve_launch(args, None, get_host(), validator).plan
        except UnsupportedFeatureError as error:
            causes = frozenset(feature.name for feature in error.features)
            return Verdict(status="rejected", causes=causes)
        except (PlanningSkipped, KVPipeError) as error:
            return Verdict(status="not priced", message=str(error))
    boundaries = dict.fromkeys(plan.partition.boundaries)  # an empty stage repeats one
    return Verdict(
        status="trainable",
        causes=frozenset(feature.name for feature in find_search_limits(plan)),
        stage_sublayers=plan.partition.sublayer_counts,
        slice_offsets=tuple(boundary.offset for boundary in boundaries if boundary.offset),
        baseline_sublayers=plan.job.partition.sublayer_counts,
        shared_layers=plan.sharing.layers,
    )


@functools.cache
def _import_megatron_arguments() -> Any:
    """Import Megatron so that it validates GPU settings on a machine without a GPU."""
    from kvpipe_megatron.hosts import cpu
    from kvpipe_megatron.hosts.cpu import megatron_patches

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # The CPU back end would replace the launch's kernels, and reject fp8.
    with override_attributes(megatron_patches, patch_argument_validation=lambda: None):
        cpu.install()
    arguments = importlib.import_module("megatron.training.arguments")
    utils = importlib.import_module("megatron.core.utils")
    if not cpu.count_accelerators():
        utils._te_version = utils.PkgVersion("99")  # passes every check for a minimum version
        importlib.import_module("torch.cuda").get_device_capability = lambda *_: (10, 0)
    os.environ.setdefault("NVTE_CPU_OFFLOAD_V1", "1")  # which offloading is validated against
    return arguments
