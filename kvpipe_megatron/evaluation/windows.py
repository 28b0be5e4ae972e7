"""Split text into token windows, each of which is a separate input of the model."""

from array import array
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs import plain_text
from kvpipe_megatron.inputs.plain_text import PlainText, Text
from kvpipe_megatron.inputs.tokenization import tokenize_in_windows

MIN_WINDOW_LENGTH = 8
# Far above the average token length. It bounds how much of a large file is tokenized.
_CHARACTERS_PER_TOKEN = 16


def open_text(path: Path) -> PlainText:
    return plain_text.read_text(path, error_hint="Give a sample of it as a plain text file.")


class WindowTokenizer:
    def __init__(self, tokenizer: Any, config: PreTrainedConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config
        first_ids = tokenizer("a").input_ids[:1]
        self.prefix_ids: list[int] = first_ids if first_ids == [tokenizer.bos_token_id] else []

    def resolve_length(self, option: str, requested: int | None, default: int) -> int:
        """Return `requested`, the value of `option`, or `default`, within the model's limit."""
        max_length = self.config.max_position_embeddings
        if requested is not None and requested > max_length:
            raise KVPipeError(
                f"{option} is {requested}, which exceeds the model's {max_length} positions."
                " Lower it."
            )
        return requested or min(default, max_length)

    def encode_text(self, text: str) -> list[int]:
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if (max_id := max(tokens, default=0)) >= self.config.vocab_size:
            raise KVPipeError(
                f"The tokenizer returns token id {max_id}, but the model has vocab_size="
                f"{self.config.vocab_size}. Copy the model's own tokenizer into its directory."
            )
        return tokens

    def read_tokens(self, text: Text, name: str, max_tokens: int | None = None) -> "array[int]":
        """Return the first `max_tokens` tokens of `text`, without tokenizing the remainder."""
        tokens = array("i")
        for batch in tokenize_in_windows(text, self.encode_text, name):
            tokens.extend(batch)
            if max_tokens is not None and len(tokens) >= max_tokens:
                del tokens[max_tokens:]
                break
        return tokens

    def split_tokens(self, tokens: "array[int]", name: str, length: int) -> list[Tensor]:
        """Return consecutive windows of `length` tokens. The last one may be shorter."""
        _validate_token_count(name, len(tokens), MIN_WINDOW_LENGTH)
        step = length - len(self.prefix_ids)
        rows = ([*self.prefix_ids, *tokens[i : i + step]] for i in range(0, len(tokens), step))
        return [torch.tensor(row) for row in rows if len(row) > 1]

    def sample_windows(
        self, text: Text, name: str, length: int, max_tokens: int, min_count: int
    ) -> Tensor:
        """Return evenly spaced windows of `length` tokens, up to `max_tokens` in total.

        The windows are shortened if `text` cannot fill `min_count` of them. Errors refer to `name`.
        """
        count = max(min_count, max_tokens // length)
        length = min(length, max_tokens // min_count)
        span, stride = length * _CHARACTERS_PER_TOKEN, len(text) // count
        rows = []
        if stride >= span:
            samples = (text[n * stride : n * stride + span] for n in range(count))
            rows = [self.read_tokens(sample, name, length) for sample in samples]
            rows = [row for row in rows if len(row) >= length]
        if len(rows) < min_count:
            tokens = self.read_tokens(text, name)
            _validate_token_count(name, len(tokens), min_count * MIN_WINDOW_LENGTH)
            length = min(length, len(tokens) // min_count)
            count = min(count, len(tokens) // length)
            starts = (n * len(tokens) // count for n in range(count))
            rows = [tokens[start : start + length] for start in starts]
        return torch.tensor([[*self.prefix_ids, *row][:length] for row in rows])


def _validate_token_count(name: str, count: int, min_count: int) -> None:
    if count < min_count:
        raise KVPipeError(f"{name} has {count} tokens, fewer than {min_count}. Give a longer text.")
