"""An export takes its token ids and vocabulary size from a tokenizer that matches the run."""

import shutil

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.model_io_commands import (
    edit_arguments,
    edit_json,
    get_error,
    read_json,
    run_kvpipe,
)
from tests.support.model_io_models import TOKEN_COUNT, load_model, save_model, save_tokenizer

PADDING = {"vocab_size": None, "make_vocab_size_divisible_by": 32}  # pads TOKENS to 96 rows


def remove_carried_files(checkpoint, *names):
    for name in names:
        (checkpoint / "huggingface" / name).unlink()


def get_stop_ids(directory):
    model = load_model(directory)
    assert model.config.eos_token_id is not None
    return model.generation_config.eos_token_id


def test_tokenizer_without_config_gives_ids_and_size(checkpoint, tmp_path):
    remove_carried_files(checkpoint, "config.json", "generation_config.json")
    edit_arguments(checkpoint, **PADDING)
    run_kvpipe("export", checkpoint, "--out", tmp_path / "out")
    model = load_model(tmp_path / "out")
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, 2, 3)
    assert model.config.vocab_size == len(model.lm_head.weight) == TOKEN_COUNT


def test_export_keeps_rows_of_host_added_tokens(checkpoint, tmp_path):
    remove_carried_files(checkpoint, "config.json")
    edit_arguments(checkpoint, **PADDING, special_tokens=["<tool>"])
    run_kvpipe("export", checkpoint, "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == 96


@pytest.mark.parametrize(
    ("declared", "expected"),
    [(None, 2), (40, 2), (500, 2), (3, [2, 3]), ([40, 2], [40, 2])],
    ids=["absent", "ordinary token", "out of range", "special token", "chat model"],
)
def test_stop_tokens_include_tokenizer_eos(checkpoint, tmp_path, declared, expected):
    for name in ("config.json", "generation_config.json"):
        edit_json(checkpoint / "huggingface" / name, eos_token_id=declared)
    run_kvpipe("export", checkpoint, "--out", tmp_path / "out")
    assert get_stop_ids(tmp_path / "out") == expected
    assert read_json(tmp_path / "out/generation_config.json")["temperature"] == 0.6


def test_like_with_permuted_ids_is_rejected(checkpoint, tmp_path):
    vocabulary = {f"w{n}": n for n in range(TOKEN_COUNT)} | {"w10": 11, "w11": 10}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, [])))
    tokenizer.save_pretrained(tmp_path / "other")
    assert "'w10' has id 11" in get_error("export", checkpoint, "--like", tmp_path / "other")


@pytest.mark.parametrize("size", [40, 400])
@pytest.mark.parametrize("has_run_tokenizer", [False, True])
def test_like_of_another_size_is_rejected(checkpoint, tmp_path, size, has_run_tokenizer):
    if not has_run_tokenizer:
        shutil.rmtree(checkpoint / "huggingface")
        edit_arguments(checkpoint, tokenizer_type="NullTokenizer", pretrained_checkpoint=None)
    save_tokenizer(tmp_path / "other", size)
    message = get_error("export", checkpoint, "--like", tmp_path / "other")
    assert ("differs from the run's" if has_run_tokenizer else f"has {size} tokens") in message


@pytest.mark.parametrize("added_count", [1, 7])
def test_like_with_added_special_tokens_requires_rows(checkpoint, tmp_path, added_count):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint / "huggingface")
    tokenizer.add_tokens([f"<turn{n}>" for n in range(added_count)], special_tokens=True)
    tokenizer.eos_token = "<turn0>"
    tokenizer.save_pretrained(tmp_path / "chat")
    if TOKEN_COUNT + added_count > 96:
        assert "has 97 tokens" in get_error("export", checkpoint, "--like", tmp_path / "chat")
    else:
        run_kvpipe("export", checkpoint, "--out", tmp_path / "out", "--like", tmp_path / "chat")
        assert get_stop_ids(tmp_path / "out") == TOKEN_COUNT


def test_like_supplies_missing_tokenizer(tmp_path):
    run_kvpipe("import", save_model(tmp_path / "hf", tokenizer=False), "--out", tmp_path / "import")
    save_tokenizer(tmp_path / "tokenizer")
    like = ("--like", tmp_path / "tokenizer")
    run_kvpipe("export", tmp_path / "import", "--out", tmp_path / "out", *like)
    assert get_stop_ids(tmp_path / "out") == 2


def test_replaced_run_tokenizer_is_rejected(checkpoint):
    save_tokenizer(checkpoint / "huggingface", 400)
    assert "has 400 tokens" in get_error("export", checkpoint)
