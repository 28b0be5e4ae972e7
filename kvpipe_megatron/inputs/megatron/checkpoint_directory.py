"""The layout of a Megatron checkpoint root: a tracker file, and a directory per iteration."""

import itertools
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.planning.options import format_layers

TRACKER_FILE, RELEASE_DIRECTORY = "latest_checkpointed_iteration.txt", "release"
TRAIN_STATE_FILE = "latest_train_state.pt"  # Megatron 0.21 prefers it to TRACKER_FILE
DIST_CONFIG_FILE = "metadata.json"  # the last file that a torch_dist save writes
LEGACY_FILE = "model_optim_rng.pt"
REPLACED_DIRECTORY = "replaced"

# Returns the stored arguments of an iteration directory, or raises KVPipeError.
StoredArgumentsLoader = Callable[[Path], dict[str, Any]]


def get_iteration_directory(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def parse_iteration(iteration_directory: Path) -> int | None:
    match = re.fullmatch(r"iter_([0-9]{7,18})", iteration_directory.name)
    return int(match[1]) if match else None


def list_iteration_directories(root: Path) -> list[Path]:
    """Return the iteration directories of `root`, complete or not, the latest first."""
    directories = [path for path in root.glob("iter_*") if parse_iteration(path) is not None]
    return sorted(directories, key=lambda path: parse_iteration(path) or 0, reverse=True)


def detect_format(iteration_directory: Path) -> str | None:
    if (iteration_directory / DIST_CONFIG_FILE).exists():
        return "torch_dist"
    return "torch" if any(iteration_directory.glob("mp_rank_*")) else None


def is_complete(iteration_directory: Path, read_arguments: StoredArgumentsLoader) -> bool:
    """Return whether the save to `iteration_directory` finished, regardless of the tracker."""
    if detect_format(iteration_directory) != "torch":
        return (iteration_directory / DIST_CONFIG_FILE).exists()
    files = list(iteration_directory.glob(f"mp_rank_*/{LEGACY_FILE}"))
    if not files or not all(map(zipfile.is_zipfile, files)):  # a zip file ends with its index
        return False
    arguments = _try_read_arguments(iteration_directory, read_arguments)
    tp, pp = (arguments.get(f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline"))
    return bool(len(files) >= tp * pp)


def find_last_complete_iteration(root: Path, read_arguments: StoredArgumentsLoader) -> Path | None:
    directories = list_iteration_directories(root)
    return next((path for path in directories if is_complete(path, read_arguments)), None)


def describe_tracker_repair(iteration_directory: Path) -> str:
    """Return the instruction that makes `iteration_directory` the latest iteration of its root."""
    root, iteration = iteration_directory.parent, parse_iteration(iteration_directory)
    has_train_state = (root / TRAIN_STATE_FILE).exists()
    deletion = f" and delete {root / TRAIN_STATE_FILE}" if has_train_state else ""
    return f"write {iteration} to {root / TRACKER_FILE}{deletion}"


def validate_not_saved_without_plugin(latest: Path, read_arguments: StoredArgumentsLoader) -> None:
    """Raise if the root of `latest`, an iteration without a record, holds a shared model."""
    others = [path for path in list_iteration_directories(latest.parent) if path != latest]
    # Record version 1 has no file. Reading every iteration of an unshared run would be slow.
    has_record_file = any((path / checkpoint_record.RECORD_FILE).exists() for path in others)
    sample = others if has_record_file else [*others[:2], *others[2:][-1:]]

    def get_shared_layers(path: Path) -> tuple[int, ...]:
        record = checkpoint_record.get_record(_try_read_arguments(path, read_arguments))
        return record.shared_layers if record and is_complete(path, read_arguments) else ()

    if any(map(get_shared_layers, sample)):
        last_good = next(filter(get_shared_layers, others))
        raise KVPipeError(
            f"{latest} was saved without KV-Pipe, but the run in {latest.parent} shares layers "
            f"{format_layers(get_shared_layers(last_good))}, so it does not hold that run's model. "
            f"The last good iteration is {parse_iteration(last_good)}. To resume from it, add "
            f"--ckpt-step {parse_iteration(last_good)} for one launch, or "
            f"{describe_tracker_repair(last_good)}. To export it, give {last_good}."
        )


def archive_iteration(iteration_directory: Path) -> Path:
    """Move `iteration_directory` to a new checkpoint root inside its own, and return that root."""
    parent = iteration_directory.parent / REPLACED_DIRECTORY
    iteration = parse_iteration(iteration_directory)
    candidates = (parent / f"{iteration}.{index}" for index in itertools.count(1))
    archive = next(path for path in candidates if not path.exists())
    archive.mkdir(parents=True)
    (archive / TRACKER_FILE).write_text(str(iteration))
    iteration_directory.rename(archive / iteration_directory.name)
    return archive


def _try_read_arguments(path: Path, read_arguments: StoredArgumentsLoader) -> dict[str, Any]:
    try:
        return read_arguments(path)
    except KVPipeError:
        return {}
