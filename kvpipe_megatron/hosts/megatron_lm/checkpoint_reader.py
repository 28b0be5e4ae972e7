"""Reads a checkpoint's arguments through the host, before the process groups exist."""

import contextlib
import copy
import io
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.training import checkpointing
from torch.distributed.checkpoint import CheckpointException

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.hosts.patch_registry import apply_scoped_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.inputs.megatron import checkpoint_directory
from kvpipe_megatron.inputs.megatron.ignored_rope import get_rope_overrides

# The argument that names the iteration directory which a run first loaded. Empty: it loaded none.
ORIGIN_ARGUMENT = "kv_pipe_origin"


@dataclass(frozen=True, kw_only=True)
class StoredIteration:
    directory: Path
    arguments: dict[str, Any]
    version: float  # Megatron's `checkpoint_version`
    optimizer_sharding: str | None  # its `distrib_optim_sharding_type`, stored from 0.13

    @property
    def effective_arguments(self) -> dict[str, Any]:
        """`arguments`, with the values that the host used in place of those that it ignored."""
        is_parsed = "train_iters" in self.arguments and not self.is_import
        overrides = get_rope_overrides(self.arguments, self.version) if is_parsed else {}
        return self.arguments | overrides

    @property
    def record(self) -> checkpoint_record.CheckpointRecord | None:
        return checkpoint_record.get_record(self.arguments)

    @property
    def is_import(self) -> bool:
        is_release = self.directory.name == checkpoint_directory.RELEASE_DIRECTORY
        return is_release and self.directory.with_name("train.yaml").exists()

    @property
    def is_written_by_kv_pipe(self) -> bool:
        """The first release wrote no record for an import that shares nothing."""
        return bool(self.record) or ORIGIN_ARGUMENT in self.arguments or self.is_import


def read_selected_iteration(args: Namespace, root: str | None) -> StoredIteration | None:
    """Return the iteration that Megatron selects under `args` if `root` is its load directory."""
    if root is None:
        return None
    args_copy = copy.copy(args)
    args_copy.load, args_copy.pretrained_checkpoint = root, None
    args_copy.exit_on_missing_checkpoint = False
    if args_copy.non_persistent_ckpt_type == "local":  # reading those needs the process groups
        args_copy.non_persistent_ckpt_type = None
    results = []

    def wrap_load(original: Function) -> Function:
        def capture_loaded_state(*load_args: Any, **kwargs: Any) -> Any:
            results.append(original(*load_args, **kwargs))
            return results[-1]

        return capture_loaded_state

    # The private function's signature varies by version, and the public one drops its result.
    with _report_read_errors(Path(root)), apply_scoped_patch("capture_checkpoint", wrap_load):
        checkpointing.load_args_from_checkpoint(args_copy, "load")
    state_dict, name, *_ = results[0]
    if state_dict is None:
        return None
    content_metadata = state_dict.get("content_metadata") or {}
    is_legacy_file = Path(name).name == checkpoint_directory.LEGACY_FILE
    return StoredIteration(
        directory=Path(name).parents[1] if is_legacy_file else Path(name),
        arguments=checkpoint_record.get_stored_arguments(state_dict),
        version=state_dict.get("checkpoint_version", 0),
        optimizer_sharding=content_metadata.get("distrib_optim_sharding_type"),
    )


def read_arguments(iteration_directory: Path) -> dict[str, Any]:
    with _report_read_errors(iteration_directory):
        if checkpoint_directory.detect_format(iteration_directory) == "torch":
            file = min(iteration_directory.glob(f"mp_rank_*/{checkpoint_directory.LEGACY_FILE}"))
            state_dict = torch.load(file, map_location="cpu")
        else:
            state_dict = dist_checkpointing.load_common_state_dict(str(iteration_directory))
    return checkpoint_record.get_stored_arguments(state_dict)


@contextlib.contextmanager
def _report_read_errors(path: Path) -> Iterator[None]:
    """Megatron reports some errors by printing them and exiting with status 0."""
    output = io.StringIO()
    try:
        with apply_scoped_patch("mmap_checkpoint", _wrap_load), contextlib.redirect_stdout(output):
            yield
    except (Exception, SystemExit, CheckpointException) as error:
        cause = (str(error) or output.getvalue().strip() or type(error).__name__).rstrip(".")
        advice = "Every rank must be able to read all of it. Restore it, or give another directory."
        if last_complete := checkpoint_directory.find_last_complete_iteration(path, read_arguments):
            advice = (
                f"The last complete iteration is {last_complete}. To resume from it, "
                f"{checkpoint_directory.describe_tracker_repair(last_complete)}."
            )
        raise KVPipeError(f"The checkpoint in {path} cannot be read: {cause}. {advice}") from error


def _wrap_load(original: Function) -> Function:
    """The legacy format stores the arguments in the file that has rank 0's weights."""
    return lambda source, *args, **kwargs: original(
        source, *args, **{**kwargs, "mmap": isinstance(source, str | Path)}
    )
