"""Write an output directory completely or not at all, and never over existing files."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.cleanup import cleanup_on_exit

_LOCK_FILE = "lock"
# Readers open these first, so a directory without them is never taken for a complete model.
_ENTRY_POINT_FILES = ("config.json", "latest_checkpointed_iteration.txt")


@contextmanager
def create_output_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory whose files appear in `output_directory` if the block succeeds.

    `output_directory` must be absent or empty. An existing one is filled in place, so it keeps its
    inode, mode and owner, and may be a mount point or the working directory.
    """
    try:
        target = Path(os.path.realpath(output_directory))
        existing_ancestor = next(path for path in (target, *target.parents) if path.exists())
        prefix = f".kvpipe-{zlib.crc32(os.fsencode(target)):08x}-"
        for directory in existing_ancestor.glob(f"{prefix}*.partial"):
            _remove_abandoned_directory(directory)
        _validate_empty_directory(output_directory, target)
        staging_directory = existing_ancestor / f"{prefix}{os.urandom(8).hex()}.partial"
        with _create_staging_directory(staging_directory):
            content_directory = staging_directory / "output"
            content_directory.mkdir()
            yield content_directory
            _sync_files(content_directory)
            # Raises if a process that could not see our lock removed the files written so far.
            (staging_directory / _LOCK_FILE).stat()
            _validate_empty_directory(output_directory, target, staging_directory)
            if target.exists():
                _move_entries(content_directory, target)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                content_directory.rename(target)
    except OSError as error:
        raise KVPipeError(
            f"cannot write {output_directory}: {error}. Name a directory on a writable file "
            "system with enough free space for the model."
        ) from error


def _validate_empty_directory(
    name: Path, target: Path, staging_directory: Path | None = None
) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        description = "is not a directory"
    elif entries := [path.name for path in target.iterdir() if path != staging_directory]:
        description = f"contains {min(entries)}"
    else:
        return
    raise KVPipeError(
        f"--out is {name}, which exists and {description}, and nothing is ever overwritten. "
        "Give a new or empty directory."
    )


@contextmanager
def _create_staging_directory(directory: Path) -> Iterator[None]:
    """Hold a lock in `directory`, by which a later run can tell whether this one is alive."""
    with cleanup_on_exit(lambda: shutil.rmtree(directory, ignore_errors=True)):
        directory.mkdir()
        # Closed before the removal: NFS keeps a directory until its open files are closed.
        with (directory / _LOCK_FILE).open("xb") as lock_file, cleanup_on_exit(lock_file.close):
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


def _remove_abandoned_directory(staging_directory: Path) -> None:
    """SIGKILL permits no cleanup, so the next run for the same output does it."""
    with suppress(OSError):
        with (staging_directory / _LOCK_FILE).open("r+b") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (staging_directory / _LOCK_FILE).unlink()
        shutil.rmtree(staging_directory)


def _sync_files(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _move_entries(source: Path, target: Path) -> None:
    """Move every entry of `source` into `target`, or none of them."""
    names = sorted((path.name for path in source.iterdir()), key=_ENTRY_POINT_FILES.__contains__)

    def roll_back_renames() -> None:
        for name in reversed(names):
            if not (source / name).exists():
                with suppress(OSError):
                    (target / name).rename(source / name)

    with cleanup_on_exit(roll_back_renames):
        for name in names:
            (source / name).rename(target / name)
        names.clear()
