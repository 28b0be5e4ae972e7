"""Read a Megatron checkpoint as one unsharded model, at any format and parallel sizes.

This needs neither Megatron nor a process group, so it opens checkpoints of every version.
"""

import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.formats.documents import read_json
from kvpipe_megatron.inputs.megatron import checkpoint_directory
from kvpipe_megatron.inputs.megatron.checkpoint_directory import RELEASE_DIRECTORY, TRACKER_FILE
from kvpipe_megatron.model_io.megatron_checkpoint.legacy import LegacyReader
from kvpipe_megatron.model_io.megatron_checkpoint.torch_dist import TensorKey, TorchDistReader

CHECKPOINT_VERSION = 3.1  # the latest of Megatron's `checkpoint_version`


@dataclass(frozen=True)
class MegatronCheckpoint:
    directory: Path  # of one iteration
    arguments: dict[str, Any]  # the host's saved arguments, or else the record's
    version: float  # Megatron's `checkpoint_version`
    reader: TorchDistReader | LegacyReader

    @property
    def record(self) -> checkpoint_record.CheckpointRecord | None:
        return checkpoint_record.get_record(self.arguments)

    def read_tensor(self, key: TensorKey) -> Tensor:
        with _report_read_errors(self.directory):
            return self.reader.read_tensor(key)


def open_checkpoint(path: Path) -> MegatronCheckpoint:
    """Open the latest iteration in the --save directory `path`, or the iteration at `path`."""
    with _report_read_errors(path):
        if not path.is_dir():
            raise KVPipeError(f"{path} is not a directory. Pass a run's --save directory.")
        directory = _select_iteration_directory(path)
        reader = _open_reader(directory)
        arguments = checkpoint_record.get_stored_arguments(reader.common)
        if directory != path and not checkpoint_record.get_record(arguments):
            checkpoint_directory.validate_not_saved_without_plugin(directory, _read_arguments)
        if not arguments:
            raise KVPipeError(
                f"The checkpoint in {directory} has no saved arguments to describe the model. "
                "Pass one that Megatron-LM's training loop, `kvpipe import` or a model converted "
                "by kvpipe_megatron.apply() saved."
            )
        # A record's arguments are read from the built model, so no host has ignored any of them.
        has_args = reader.common.get("args") is not None
        version = reader.common.get("checkpoint_version", 0) if has_args else CHECKPOINT_VERSION
        return MegatronCheckpoint(directory, arguments, version, reader)


def _read_arguments(iteration_directory: Path) -> dict[str, Any]:
    with _report_read_errors(iteration_directory):
        return checkpoint_record.get_stored_arguments(_open_reader(iteration_directory).common)


def _select_iteration_directory(path: Path) -> Path:
    if not (path / TRACKER_FILE).exists():
        return path
    latest = (path / TRACKER_FILE).read_text(encoding="utf-8-sig").strip()
    if latest == RELEASE_DIRECTORY:
        return path / RELEASE_DIRECTORY
    if not latest.isdecimal():
        raise KVPipeError(
            f"{path / TRACKER_FILE} holds {latest[:20]!r}, expected an iteration number or "
            f"`{RELEASE_DIRECTORY}`. Repair it, or pass one iteration's directory."
        )
    return checkpoint_directory.get_iteration_directory(path, int(latest))


def _open_reader(directory: Path) -> TorchDistReader | LegacyReader:
    checkpoint_format = checkpoint_directory.detect_format(directory)
    if checkpoint_format == "torch":
        return LegacyReader(directory)
    if checkpoint_format == "torch_dist":
        config = read_json(directory / checkpoint_directory.DIST_CONFIG_FILE)
        if config.get("sharded_backend") == "torch_dist":
            return TorchDistReader(directory)
    raise KVPipeError(
        f"{directory} holds no finished Megatron checkpoint of the torch_dist or torch format. "
        f"Pass a run's --save directory, which has {TRACKER_FILE}, or an iter_ directory in it."
    )


@contextlib.contextmanager
def _report_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except KVPipeError:
        raise
    except (
        *(OSError, EOFError, pickle.UnpicklingError, RuntimeError),
        *(AttributeError, LookupError, TypeError, ValueError),
    ) as error:
        cause = str(error).partition("\n")[0][:200]
        raise KVPipeError(
            f"The checkpoint in {directory} cannot be read ({type(error).__name__}: {cause}). "
            "Copy all of it again, or pass an earlier iteration's directory."
        ) from error
