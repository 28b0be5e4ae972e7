import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.plain_text import MAX_TEXT_BYTES
from kvpipe_megatron.tools.train import text_data

TEXT = "Café au lait, 3 €.\n\nA second paragraph."


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        f"\n{TEXT}\n  \n".encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_bom_newlines_and_unicode_form_are_normalized(tmp_path, content):
    (tmp_path / "notes.txt").write_bytes(content)
    assert str(text_data.read_text(tmp_path / "notes.txt")) == TEXT


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", TEXT.encode("cp1252"), "Save it as UTF-8"),
        ("notes.txt", TEXT.encode("utf-16"), "Save it as UTF-8"),
        ("notes.txt", "plain".encode("utf-16-le"), "NUL bytes"),
        ("notes.jsonl", b'{"text": "a"}', "preprocess_data.py"),
        ("notes.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("notes.txt", b"a" * 70_000 + b"\xff", "byte offset 70000"),
        ("notes.txt", "€".encode()[:2], "unexpected end of data"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_non_text_file_is_rejected(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KVPipeError, match=cause):
        text_data.read_text(tmp_path / name)


def test_oversized_file_is_rejected(tmp_path):
    with (tmp_path / "large.txt").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(KVPipeError, match="limit of 100 MiB"):
        text_data.read_text(tmp_path / "large.txt")


def test_sample_text_is_english():
    assert text_data.load_sample_text().split().count("the") > 1000


@settings(derandomize=True, max_examples=50, deadline=None)
@given(length=st.integers(0, 20_000), min_length=st.integers(1, 64))
def test_documents_preserve_token_order(length, min_length):
    documents = text_data.split_into_documents(range(length), min_length)
    tokens = [token for document in documents for token in document]
    assert tokens == (list(range(length)) if length >= min_length else [])
    assert all(len(document) >= min_length for document in documents)
    assert len(documents) <= text_data.MAX_DOCUMENTS
