"""Find the tokenizer for an export, and validate it against the checkpoint."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.model_directory import HUGGINGFACE_DIRECTORY
from kvpipe_megatron.hf_config import build_unshared_config
from kvpipe_megatron.inputs.megatron.checkpoint_directory import RELEASE_DIRECTORY
from kvpipe_megatron.model_io.megatron_checkpoint.reader import MegatronCheckpoint
from kvpipe_megatron.model_io.model_directory import read_config, resolve_model_directory
from kvpipe_megatron.model_io.tokenizer_files import TOKENIZER_FILES, has_tokenizer, read_tokenizer

# The argument that names a transformers tokenizer, by tokenizer_type. The last is MindSpeed's.
_TOKENIZER_PATH_ARGUMENTS: dict[object, str] = {
    "HuggingFaceTokenizer": "tokenizer_model",
    "SFTTokenizer": "tokenizer_model",
    "PretrainedFromHF": "tokenizer_name_or_path",
}
# With any of these, the host may append tokens that the tokenizer's files do not have.
_EXTENDING_ARGUMENTS = (
    *("special_tokens", "tokenizer_special_tokens", "vocab_extra_ids"),
    *("tokenizer_kwargs", "prompt_type"),
)
_MAX_UNUSED_ROW_FRACTION = 0.1  # beyond Megatron's padding; Qwen's embedding has unused rows


@dataclass(frozen=True, kw_only=True)
class TokenizerSource:
    directory: Path
    tokenizer: Any  # None for an import of a model that had none
    config: PreTrainedConfig | None  # None if absent, or of an unsupported family

    @property
    def token_count(self) -> int:
        return 0 if self.tokenizer is None else max(self.tokenizer.get_vocab().values()) + 1


def find_tokenizer_source(
    checkpoint: MegatronCheckpoint, like: str | Path | None, row_count: int
) -> TokenizerSource | None:
    """Return the tokenizer of `like`, or else of `checkpoint`, validated against `row_count`."""
    if like is None:
        return _find_run_source(checkpoint, row_count)
    source = _read_source(resolve_model_directory(str(like), TOKENIZER_FILES))
    if source.tokenizer is None:
        raise KVPipeError(f"--like is {like}, which has no tokenizer. Pass a model that has one.")
    run_source = None
    with contextlib.suppress(KVPipeError):  # --like is also the fix for a corrupt run tokenizer
        run_source = _find_run_source(checkpoint, row_count)
    if run_source is None or run_source.tokenizer is None:
        _validate_like_size(source, checkpoint.arguments, row_count)
    elif mismatch := next(_find_token_mismatches(run_source.tokenizer, source.tokenizer), None):
        raise KVPipeError(
            f"--like is {like}, but its tokenizer differs from the run's in "
            f"{run_source.directory}: {mismatch}. Omit --like, or pass a model with the run's "
            "token ids."
        )
    elif source.token_count > max(row_count, run_source.token_count):
        raise _make_size_error(source, row_count)
    return source


def _find_run_source(checkpoint: MegatronCheckpoint, row_count: int) -> TokenizerSource | None:
    source = next(map(_read_source, _find_run_directories(checkpoint)), None)
    # Published models have added tokens without a row, but never ordinary ones.
    if source and source.tokenizer is not None:
        token_ids = _get_ordinary_tokens(source.tokenizer).values()
        if max(token_ids, default=0) >= row_count:
            raise _make_size_error(source, row_count)
    return source


def _find_run_directories(checkpoint: MegatronCheckpoint) -> Iterator[Path]:
    arguments = checkpoint.arguments
    candidates: list[Path] = []
    if checkpoint.directory.name == RELEASE_DIRECTORY:
        candidates.append(checkpoint.directory.with_name(HUGGINGFACE_DIRECTORY))
    name = arguments.get(_TOKENIZER_PATH_ARGUMENTS.get(arguments.get("tokenizer_type"), ""))
    if name:
        candidates += [
            Path(name),
            checkpoint.directory / "tokenizer",
        ]  # Megatron saves a copy from 0.20
    else:
        imports = (arguments.get("pretrained_checkpoint"), arguments.get("load"))
        candidates += [Path(path, HUGGINGFACE_DIRECTORY) for path in imports if path]
    # Not Path.is_dir, which raises for a path that this user cannot access.
    yield from filter(os.path.isdir, candidates)
    if name:
        with contextlib.suppress(KVPipeError, OSError):
            yield resolve_model_directory(name, TOKENIZER_FILES)  # a name on the Hub


def _read_source(directory: Path) -> TokenizerSource:
    config = None
    with contextlib.suppress(KVPipeError):
        config = build_unshared_config(read_config(directory))
    tokenizer = read_tokenizer(directory) if has_tokenizer(directory) else None
    return TokenizerSource(directory=directory, tokenizer=tokenizer, config=config)


def _get_ordinary_tokens(tokenizer: Any) -> dict[str, int]:
    added_tokens = tokenizer.get_added_vocab()
    return {token: i for token, i in tokenizer.get_vocab().items() if token not in added_tokens}


def _find_token_mismatches(run_tokenizer: Any, like_tokenizer: Any) -> Iterator[str]:
    """A chat variant may add special tokens or rename reserved ones, but not change an id."""
    run_ids, like_ids = run_tokenizer.get_vocab(), like_tokenizer.get_vocab()
    compared_tokens = {
        *_get_ordinary_tokens(run_tokenizer),
        *_get_ordinary_tokens(like_tokenizer),
        *(run_ids.keys() & like_ids.keys()),
        *filter(None, (run_tokenizer.bos_token, run_tokenizer.eos_token)),
    }
    for token in sorted(compared_tokens):
        if (run_id := run_ids.get(token)) != (like_id := like_ids.get(token)):
            yield f"token {token!r} has id {like_id} there and {run_id} in the run"


def _validate_like_size(
    source: TokenizerSource, arguments: Mapping[str, Any], row_count: int
) -> None:
    """Without the run's tokenizer, only the sizes can be compared."""
    declared_count = source.config.vocab_size if source.config else None
    unused_count = row_count - source.token_count
    max_unused_count = _get_padding_multiple(arguments) + _MAX_UNUSED_ROW_FRACTION * row_count
    if unused_count < 0 or (unused_count >= max_unused_count and declared_count != row_count):
        raise _make_size_error(source, row_count)


def _make_size_error(source: TokenizerSource, row_count: int) -> KVPipeError:
    return KVPipeError(
        f"The tokenizer in {source.directory} has {source.token_count} tokens, but the "
        f"checkpoint's embedding has {row_count} rows, so the model was not trained with it. "
        "Pass the run's tokenizer as --like."
    )


def _get_padding_multiple(arguments: Mapping[str, Any]) -> int:
    return arguments["make_vocab_size_divisible_by"] * arguments["tensor_model_parallel_size"]


def get_vocab_size(source: TokenizerSource, arguments: Mapping[str, Any], row_count: int) -> int:
    """Return `row_count` unless the rows after the last token are known to be padding."""
    size = max(source.token_count, arguments.get("vocab_size") or 0)
    if source.config and size <= source.config.vocab_size <= row_count:
        size = source.config.vocab_size  # keep the unused rows of the original model
    is_padding = 0 <= row_count - size < _get_padding_multiple(arguments)
    has_added_tokens = any(map(arguments.get, _EXTENDING_ARGUMENTS))
    return size if size and is_padding and not has_added_tokens else row_count
