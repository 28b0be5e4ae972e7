"""Streamed text and tokens equal those of the whole text, on which earlier releases trained."""

import os
import random
import threading
import unicodedata
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, processors, trainers

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs import plain_text, tokenization
from kvpipe_megatron.inputs.plain_text import read_text
from kvpipe_megatron.inputs.tokenization import tokenize_in_windows
from kvpipe_megatron.tools.train.text_data import load_sample_text
from tests.support.hub_files import download_files

SAMPLE = load_sample_text()
WINDOW_CHARS = 4096
SEED_COUNT = int(os.environ.get("KVPIPE_TOKENIZATION_SEEDS", 8))
REPEATED_UNITS = [*"a \n=7語🙂", "ab", "hello ", "- ", "<|endoftext|>", "</s>"]


def train_llama_2_style_tokenizer():
    """SentencePiece BPE: a dummy prefix, a BOS token, and no pre-tokenizer."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    runs = [unit * 64 for unit in REPEATED_UNITS] * 20
    tokenizer.train_from_iterator([*SAMPLE[:50_000].splitlines(keepends=True), *runs], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small", "llama-2-style"]
)
def tokenize(request):
    """Byte-level BPE, SentencePiece Unigram with an EOS token, and SentencePiece BPE."""
    if request.param == "llama-2-style":
        tokenizer = train_llama_2_style_tokenizer()
    else:
        directory = download_files(request.param, ["tokenizer.json"])
        tokenizer = Tokenizer.from_file(f"{directory}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(tokenization, "WINDOW_CHARS", WINDOW_CHARS)
    monkeypatch.setattr(tokenization, "MAX_WINDOW_CHARS", 16 * WINDOW_CHARS)


def generate_text(seed):
    generator = random.Random(seed)
    pieces = []
    for _ in range(40):
        start, length = generator.randrange(len(SAMPLE)), generator.choice([1, 9, 150, 1500, 5000])
        unit = generator.choice(REPEATED_UNITS)
        alphabet = generator.choice(["0123456789", "ACGT", "日本語の文章です。", " \n\t'sa."])
        candidates = [
            SAMPLE[start : start + length],
            unit * (length // len(unit) + generator.randrange(7)),
            "".join(generator.choices(alphabet, k=length)),
        ]
        pieces.append(generator.choice(candidates))
    return "".join(pieces)


def collect_window_tokens(text, tokenize):
    return list(chain.from_iterable(tokenize_in_windows(text, tokenize, "text")))


@pytest.mark.usefixtures("small_windows")
def test_windows_match_whole_text(tokenize):
    for seed in range(SEED_COUNT):
        text = generate_text(seed)
        assert collect_window_tokens(text, tokenize) == tokenize(text), seed
    for length in (0, 1, WINDOW_CHARS - 1, WINDOW_CHARS, WINDOW_CHARS + 1):
        assert collect_window_tokens(SAMPLE[:length], tokenize) == tokenize(SAMPLE[:length])


def test_disjoint_windows_differ_from_whole_text(tokenize):
    text = SAMPLE[: 8 * WINDOW_CHARS]
    windows = (text[start : start + WINDOW_CHARS] for start in range(0, len(text), WINDOW_CHARS))
    assert list(chain.from_iterable(map(tokenize, windows))) != tokenize(text)


@pytest.mark.parametrize("text", [SAMPLE[:160_000], "zyx " * 40_000], ids=["prose", "repeated"])
def test_call_size_is_bounded(tokenize, text):
    call_sizes = []

    def record_call(window):
        call_sizes.append(len(window))
        return tokenize(window)

    assert collect_window_tokens(text, record_call) == tokenize(text)
    assert max(call_sizes) == tokenization.WINDOW_CHARS
    assert sum(call_sizes) < 1.1 * len(text)


@pytest.mark.usefixtures("small_windows")
def test_run_past_limit_raises(tokenize):
    with pytest.raises(KVPipeError, match="limit of 65536 characters"):
        collect_window_tokens("a" * 70_000, tokenize)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    # Line ends, a byte order mark, combining marks, Hangul jamo and two-part vowel signs.
    content=st.text("ae \r\n\ufeff\u0301\u0323\u0338=\u1100\u1161\u11a8\u0b47\u0b3e\u0f73\u2000🙂"),
    chunk_size=st.integers(1, 9),
    span=st.tuples(st.integers(-20, 20), st.integers(-20, 20)),
)
def test_chunked_read_matches_whole_file(tmp_path_factory, content, chunk_size, span):
    path = tmp_path_factory.getbasetemp() / "chunked.txt"
    path.write_bytes(content.encode())
    expected = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig").strip())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(plain_text, "CHUNK_SIZE", chunk_size)
        text = read_text(path, "")
        assert (str(text), len(text)) == (expected, len(expected))
        assert str(text[slice(*span)]) == expected[slice(*span)]
        assert text[slice(*span)] in text
        assert "x" not in text


def test_pipe_input_read_count_and_limit(tmp_path, monkeypatch):
    def read_pipe_text(content):
        writer = threading.Thread(target=(tmp_path / "pipe").write_text, args=[content])
        writer.start()
        try:
            return str(read_text(tmp_path / "pipe", ""))
        finally:
            writer.join()

    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setattr(plain_text, "MAX_TEXT_BYTES", 10)
    assert read_pipe_text("0123456789") == "0123456789"
    with pytest.raises(KVPipeError, match="over the limit"):
        read_pipe_text("0123456789a")
