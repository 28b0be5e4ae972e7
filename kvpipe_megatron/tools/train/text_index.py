"""Write a text as one of Megatron's indexed datasets, once for all ranks and in constant memory."""

import copy
import fcntl
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.training import print_rank_0

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.plain_text import Text, iterate_chunks, make_temporary_file_error
from kvpipe_megatron.inputs.tokenization import tokenize_in_windows
from kvpipe_megatron.tools.train.ranks import SCRATCH_VARIABLE
from kvpipe_megatron.tools.train.text_data import split_into_documents

_BYTE_VALUES = 256
_TOKEN_DTYPE = numpy.int32


def uses_byte_tokens(args: Namespace) -> bool:
    return args.tokenizer_type == "NullTokenizer"


def index_text(
    read_text: Callable[[], Text], text_name: str, label: str, args: Namespace, is_split: bool
) -> str:
    """Index the text with `args`, and return the prefix. `label` identifies it within this run.

    No process group exists yet, so a file lock selects the one rank that calls `read_text`.
    """
    if SCRATCH_VARIABLE not in os.environ:
        raise KVPipeError(
            f"{text_name} is text, which only `kvpipe train` indexes. Use that, or give an indexed "
            "dataset as --data-path, or --mock-data."
        )
    prefix = Path(os.environ[SCRATCH_VARIABLE], label)
    try:
        # The token count is written last, so an empty file means that the dataset is incomplete.
        with Path(f"{prefix}.count").open("a+") as count_file:
            fcntl.lockf(count_file, fcntl.LOCK_EX)
            count_file.seek(0)
            if not (token_count := count_file.read()):
                token_count = str(_write_dataset(prefix, read_text(), text_name, args, is_split))
                count_file.write(token_count)
    except OSError as error:
        raise make_temporary_file_error(text_name, error) from error
    print_rank_0(f"> training data: {text_name}, {token_count} tokens")
    return str(prefix)


def _write_dataset(
    prefix: Path, text: Text, text_name: str, args: Namespace, is_split: bool
) -> int:
    """Return the token count. Document lengths depend on it, so tokens are spooled first."""
    try:
        tokenizer = build_tokenizer(copy.copy(args))  # a copy, as 0.19 writes to it
    except OSError as error:
        raise KVPipeError(f"Cannot load the tokenizer: {error} Check --tokenizer-model.") from error
    with tempfile.TemporaryFile(dir=prefix.parent) as token_file:
        token_count = 0
        for tokens in _tokenize_text(text, text_name, tokenizer, args):
            token_file.write(numpy.asarray(tokens, dtype=_TOKEN_DTYPE).tobytes())
            token_count += len(tokens)
        documents = split_into_documents(range(token_count), args.seq_length)
        _validate_split(text_name, token_count, len(documents), args, is_split)
        token_file.seek(0)
        eod_bytes = _TOKEN_DTYPE(tokenizer.eod).tobytes()
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=_TOKEN_DTYPE)
        for document in documents:
            data = token_file.read(len(document) * len(eod_bytes))
            with_eod = numpy.frombuffer(data + eod_bytes, _TOKEN_DTYPE)
            builder.add_document(with_eod, [len(with_eod)])
        builder.finalize(f"{prefix}.idx")
    return token_count


def _tokenize_text(
    text: Text, text_name: str, tokenizer: Any, args: Namespace
) -> Iterator[list[int]]:
    if not uses_byte_tokens(args):
        return tokenize_in_windows(text, tokenizer.tokenize, text_name)
    if tokenizer.vocab_size <= _BYTE_VALUES:
        raise KVPipeError(
            f"--vocab-size {args.vocab_size} is too small for text: with NullTokenizer each byte "
            f"is a token and one more ends a document. Give at least {_BYTE_VALUES + 1}."
        )
    return (list(chunk.encode()) for chunk in iterate_chunks(text))


def _validate_split(
    text_name: str, token_count: int, document_count: int, args: Namespace, is_split: bool
) -> None:
    """Megatron would loop for ever on a part of `--split` that has no document."""
    split = (args.split if is_split else None) or "100"
    parts = convert_split_vector_to_split_matrix(parse_and_normalize_split(split))
    if any(
        round(start * document_count) == round(end * document_count)
        for start, end in filter(None, parts)
    ):
        raise KVPipeError(
            f"{text_name} has {token_count} tokens, too few for each part of the split {split} to "
            f"get a sequence of {args.seq_length}. Give more text, or change --split or "
            "--seq-length."
        )
