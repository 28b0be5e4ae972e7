"""Plain text as training data: reads it, and splits its tokens into documents."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from kvpipe_megatron.inputs import plain_text

# Megatron's --split counts whole documents, and its usual smallest fraction is 1/1000.
MAX_DOCUMENTS = 1000

_PREPROCESS_HINT = (
    "Index it with Megatron's tools/preprocess_data.py and give the prefix that it writes."
)


def read_text(path: Path) -> plain_text.PlainText:
    return plain_text.read_text(path, error_hint=_PREPROCESS_HINT)


def load_sample_text() -> str:
    """Return Python's language reference, about 0.5 MB of English."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def split_into_documents(tokens: Sequence[int], min_length: int) -> list[Sequence[int]]:
    """Split `tokens` into runs of nearly equal length, none shorter than `min_length`."""
    count = min(MAX_DOCUMENTS, len(tokens) // min_length)
    if count == 0:
        return []
    offsets = [index * len(tokens) // count for index in range(count + 1)]
    return [tokens[start:end] for start, end in pairwise(offsets)]
