"""Tokenize a long text in overlapping windows, with the result of one call on the whole text.

A tokenizer needs about 150 bytes of memory per character of a call. Its tokens depend only on
nearby text, so two windows agree inside their overlap, away from its ends. The overlap is also
tokenized alone: it shares its end with the first window and its start with the second, which
aligns both by token count. That needs no character offsets, which Megatron's tokenizers lack, and
is unaffected by added BOS and EOS tokens.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.plain_text import Text

WINDOW_CHARS = 2**16
MAX_WINDOW_CHARS = 16 * WINDOW_CHARS
_OVERLAP_DIVISOR = 32  # the overlap is this fraction of the window
_MIN_AGREED_TOKENS = 8
_MIN_DISTINCT_TOKENS = 4
_WORD_BOUNDARY = re.compile(r"\S\s+\S")


def tokenize_in_windows(
    text: Text, tokenize: Callable[[str], list[int]], text_name: str
) -> Iterator[list[int]]:
    """Yield lists whose concatenation is `tokenize(str(text))`. Errors mention `text_name`."""
    start, window_chars, emitted_count = 0, WINDOW_CHARS, 0
    tokens = tokenize(str(text[:window_chars]))
    while (stop := start + window_chars) < len(text):
        next_start = stop - window_chars // _OVERLAP_DIVISOR
        next_tokens = tokenize(str(text[next_start : next_start + WINDOW_CHARS]))
        overlap = str(text[next_start:stop])
        if splice := _find_splice(tokens[emitted_count:], overlap, tokenize(overlap), next_tokens):
            tail_count, next_emitted_count = splice
            yield tokens[emitted_count:-tail_count]
            start, window_chars = next_start, WINDOW_CHARS
            tokens, emitted_count = next_tokens, next_emitted_count
        elif window_chars < MAX_WINDOW_CHARS:
            window_chars = min(window_chars * 5 // 4 + 1, MAX_WINDOW_CHARS)
            tokens = tokenize(str(text[start : start + window_chars]))
        else:
            raise KVPipeError(
                f"{text_name} has no word boundary for the tokenizer within the limit of "
                f"{MAX_WINDOW_CHARS} characters after offset {start}. Remove the run of repeated "
                "characters there."
            )
    yield tokens[emitted_count:]


def _find_splice(
    tokens: list[int], overlap: str, overlap_tokens: list[int], next_tokens: list[int]
) -> tuple[int, int] | None:
    """Return the token counts to drop from the end of `tokens` and the start of `next_tokens`."""
    tail_count = _count_common_prefix(reversed(tokens), reversed(overlap_tokens))
    head_count = len(overlap_tokens) - tail_count
    agreed_tokens = overlap_tokens[head_count : _count_common_prefix(overlap_tokens, next_tokens)]
    # The segmentation of a run such as "aaaa" depends on both of its ends, and can agree by chance.
    is_run = len(set(agreed_tokens)) < _MIN_DISTINCT_TOKENS and not _WORD_BOUNDARY.search(overlap)
    if len(agreed_tokens) < _MIN_AGREED_TOKENS or is_run:
        return None
    return tail_count, head_count


def _count_common_prefix(first: Iterable[int], second: Iterable[int]) -> int:
    count = 0
    for first_token, second_token in zip(first, second, strict=False):
        if first_token != second_token:
            break
        count += 1
    return count
