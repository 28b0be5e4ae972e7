"""The data sources and early checks of the script that `kvpipe train` runs."""

import os
from argparse import ArgumentParser

import numpy
import pytest

from kvpipe_megatron.tools.train.ranks import SCRATCH_VARIABLE
from kvpipe_megatron.tools.train.text_data import (
    load_sample_text,
    read_text,
    split_into_documents,
)
from tests.support.baseline_runs import VOCAB_SIZE, run_baseline
from tests.support.forked_ranks import CHECKOUT, run_on_ranks
from tests.support.launches import download_tokenizer

pytestmark = pytest.mark.skipif(bool(CHECKOUT), reason="the ranks run the checkout's script")

TEXT = "The quick brown fox jumps over the lazy dog. " * 40


def get_training_losses(*flags):
    return run_baseline(1, *flags).losses


def write_indexed_dataset(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.uint16)
    for document in split_into_documents(TEXT.encode().rstrip(), 16):
        builder.add_document([*document, VOCAB_SIZE - 1], [len(document) + 1])
    builder.finalize(f"{prefix}.idx")


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "my notes.txt"
    path.write_text(TEXT)
    return path


def test_byte_text_matches_indexed_dataset(text_file, tmp_path):
    run_on_ranks(1, write_indexed_dataset, tmp_path / "fox")
    steps = get_training_losses("--data-path", text_file)
    assert steps[6][0] < steps[1][0] - 1
    assert get_training_losses("--data-path", tmp_path / "fox") == steps
    assert get_training_losses("--data-path", tmp_path / "fox.bin") == steps
    assert text_file.read_text() == TEXT


def compare_indexed_tokens(directory, tokenizer_directory):
    """Compare the indexed dataset with the documents of one tokenizer call on the whole text."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
    from megatron.training.arguments import add_megatron_arguments

    from kvpipe_megatron.tools.train.text_index import index_text

    def read_text_with_marker():
        (directory / f"read-by-{os.getpid()}").touch()
        return read_text(directory / "text.txt")

    os.environ[SCRATCH_VARIABLE] = str(directory)
    flags = "--tokenizer-type HuggingFaceTokenizer --seq-length 16 --tokenizer-model"
    parser = add_megatron_arguments(ArgumentParser())
    args = parser.parse_args([*flags.split(), str(tokenizer_directory)])
    args.rank = 0
    dataset = IndexedDataset(index_text(read_text_with_marker, "text", "label", args, False))
    tokenizer = build_tokenizer(args)
    tokens = tokenizer.tokenize((directory / "text.txt").read_text().strip())
    expected = [[*document, tokenizer.eod] for document in split_into_documents(tokens, 16)]
    assert [dataset[index].tolist() for index in range(len(dataset))] == expected


def test_text_tokenization_matches_single_call(tmp_path):
    (tmp_path / "text.txt").write_text(load_sample_text()[:150_000])
    run_on_ranks(2, compare_indexed_tokens, tmp_path, download_tokenizer())
    assert len(list(tmp_path.glob("read-by-*"))) == 1


def test_loss_by_data_source(text_file, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(TEXT.upper())
    sources = [
        [""],
        ["--mock-data"],
        ["--data-path", text_file],
        ["--data-path 0.5", text_file, "0.5", other],
    ]
    assert len({get_training_losses(*source)[1] for source in sources}) == len(sources)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data-path missing.txt", "neither a text file nor the prefix"),
        ("--split 100000,1,0", "too few for each part of the split"),
        ("--vocab-size 256", "at least 257"),
        ("--global-batch-size 7", "Megatron rejects these arguments"),
        ("--num-attention-heads 5", "Megatron rejects these arguments"),
        ("--check-for-spiky-loss", "needs a script from a Megatron-LM checkout"),
    ],
)
def test_invalid_arguments_are_rejected_before_model_build(flags, cause):
    assert cause in run_baseline(1, flags).error_message
