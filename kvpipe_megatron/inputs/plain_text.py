"""Read a file of plain text, to train, calibrate or evaluate on, in constant memory."""

import codecs
import io
import tempfile
import unicodedata
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvpipe_megatron.errors import KVPipeError

MAX_TEXT_BYTES = 100 * 2**20
CHUNK_SIZE = 2**16  # bytes when reading a file, characters when iterating over a text

_LFS_POINTER_HEADER = b"version https://git-lfs.github.com/spec/"


class _ChunkFile:
    """Text in an unnamed temporary file, with an index from character to byte offsets."""

    def __init__(self, chunks: Iterable[str]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._char_offsets, self._byte_offsets = [0], [0]
        for chunk in chunks:
            self._char_offsets.append(self._char_offsets[-1] + len(chunk))
            self._byte_offsets.append(self._byte_offsets[-1] + self._file.write(chunk.encode()))
        self._file.flush()
        self.char_count = self._char_offsets[-1]

    def read_text(self, start: int, stop: int) -> str:
        if start >= stop:
            return ""
        first = bisect_right(self._char_offsets, start) - 1
        end = bisect_right(self._char_offsets, stop - 1)
        self._file.seek(self._byte_offsets[first])
        text = self._file.read(self._byte_offsets[end] - self._byte_offsets[first]).decode()
        return text[start - self._char_offsets[first] : stop - self._char_offsets[first]]


@dataclass(frozen=True)
class PlainText:
    """A text on disk. `len` and slices count characters, and only `str` loads them."""

    _file: _ChunkFile
    _span: range

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, span: slice) -> "PlainText":
        return PlainText(self._file, self._span[span])

    def __str__(self) -> str:
        return self._file.read_text(self._span.start, self._span.stop)

    def __contains__(self, other: "Text") -> bool:
        """Search for `other`. Only its first `CHUNK_SIZE` characters are compared."""
        prefix = str(other[:CHUNK_SIZE])
        starts = range(0, len(self) - len(other) + 1, CHUNK_SIZE)
        return any(prefix in str(self[start : start + 2 * CHUNK_SIZE]) for start in starts)


Text = str | PlainText


def read_text(path: Path, error_hint: str) -> PlainText:
    """Return a UTF-8 file's text: stripped, in NFC, with `\\n` line ends and no byte order mark.

    `error_hint` ends the error message if the file at `path` is JSON or too large.
    """
    if path.suffix.lower() in (".json", ".jsonl"):
        raise KVPipeError(f"{path} is JSON, whose markup would be taken for text. {error_hint}")
    chunks = _normalize_chunks(_decode_chunks(path, _read_blocks(path, error_hint)))
    try:
        file = _ChunkFile(chunks)
    except OSError as error:
        raise make_temporary_file_error(str(path), error) from error
    return _strip_whitespace(PlainText(file, range(file.char_count)))


def iterate_chunks(text: Text) -> Iterator[str]:
    """Yield `text` in strings of at most `CHUNK_SIZE` characters."""
    for start in range(0, len(text), CHUNK_SIZE):
        yield str(text[start : start + CHUNK_SIZE])


def make_temporary_file_error(text_name: str, error: OSError) -> KVPipeError:
    return KVPipeError(
        f"cannot write the temporary files for {text_name} in {tempfile.gettempdir()}: "
        f"{error.strerror}. Set TMPDIR to a writable directory with more free space."
    )


def _read_blocks(path: Path, error_hint: str) -> Iterator[bytes]:
    try:
        file_size, byte_count = path.stat().st_size, 0  # the size of a pipe is 0
        with path.open("rb") as file:
            while block := file.read(CHUNK_SIZE):
                if byte_count == 0 and block.startswith(_LFS_POINTER_HEADER):
                    raise KVPipeError(
                        f"{path} is a Git LFS pointer, not the text itself. "
                        "Run `git lfs pull` in its repository."
                    )
                byte_count += len(block)
                if max(file_size, byte_count) > MAX_TEXT_BYTES:
                    raise KVPipeError(
                        f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for plain "
                        f"text. {error_hint}"
                    )
                yield block
    except OSError as error:
        raise KVPipeError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def _decode_chunks(path: Path, blocks: Iterable[bytes]) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), True)
    byte_count = 0
    try:
        for block in blocks:
            byte_count += len(block)
            chunk = decoder.decode(block)
            if "\0" in chunk:
                raise KVPipeError(
                    f"{path} contains NUL bytes, so it is not UTF-8 text. Save it as UTF-8."
                )
            yield chunk
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        offset = byte_count - len(error.object) + error.start
        raise KVPipeError(
            f"{path} is not UTF-8 text ({error.reason} at byte offset {offset}). Save it as UTF-8."
        ) from error


def _normalize_chunks(chunks: Iterable[str]) -> Iterator[str]:
    """Apply NFC. Text from the last starter onward may still compose, so it is carried over."""
    pending = ""
    for chunk in chunks:
        text = unicodedata.normalize("NFC", pending + chunk)
        indices = reversed(range(len(text)))
        last_starter = next((i for i in indices if not unicodedata.combining(text[i])), 0)
        yield text[:last_starter]
        pending = text[last_starter:]
    yield pending


def _strip_whitespace(text: PlainText) -> PlainText:
    while (head := str(text[:CHUNK_SIZE]))[:1].isspace():
        text = text[len(head) - len(head.lstrip()) :]
    while (tail := str(text[-CHUNK_SIZE:]))[-1:].isspace():
        text = text[: len(tail.rstrip()) - len(tail)]
    return text
