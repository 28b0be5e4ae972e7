"""Write an output file atomically, replacing only an earlier output of the same kind."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.cleanup import cleanup_on_exit
from kvpipe_megatron.formats.output_kinds import IDENTIFYING_BYTES, identify_output_kind


def write_output(path: str | Path, content: str | bytes, input_paths: Iterable[Path]) -> None:
    """Write `content`, which identifies its kind, to `path`, unless that is in `input_paths`."""
    path = Path(path)
    data = content.encode() if isinstance(content, str) else content
    validate_output_file(path, identify_output_kind(data[:IDENTIFYING_BYTES]), input_paths)
    with _translate_os_error(path):
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or device must be written to, not replaced
        else:
            _replace_file(Path(os.path.realpath(path)), data)


def validate_output_file(path: Path, kind: str | None, input_paths: Iterable[Path] = ()) -> None:
    """Raise unless an output of `kind`, such as "plan", may be written to `path`.

    Commands call this before their work, so that a bad path costs no time and writes no file.
    """
    with _translate_os_error(path):
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            Path(os.path.realpath(path)).parent.stat()  # raises if the directory is missing
            return
        if any(source.exists() and path.samefile(source) for source in input_paths):
            raise KVPipeError(
                f"{path} is an input, and inputs are never overwritten. Choose another name."
            )
        if not path.is_file() or size == 0:
            return
        with path.open("rb") as file:
            existing_kind = identify_output_kind(file.read(IDENTIFYING_BYTES))
    if existing_kind is None or existing_kind != kind:
        description = f"a KV-Pipe {existing_kind}" if existing_kind else "not a KV-Pipe output"
        raise KVPipeError(
            f"{path} exists and is {description}, but a {kind or 'file'} replaces only an earlier "
            f"{kind or 'output'}. Choose another name, or delete the file."
        )


@contextmanager
def _translate_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KVPipeError(
            f"cannot write {path}: {error.strerror}. Name a file in an existing, writable "
            "directory."
        ) from error


def _replace_file(path: Path, data: bytes) -> None:
    temporary_path = path.with_name(f".kvpipe-{os.urandom(8).hex()}.partial")

    def remove_temporary_file() -> None:
        with suppress(OSError):
            temporary_path.unlink()

    with cleanup_on_exit(remove_temporary_file):
        with temporary_path.open("xb") as file:
            if path.exists():
                temporary_path.chmod(path.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
