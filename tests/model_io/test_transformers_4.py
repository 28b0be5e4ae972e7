"""Written directories load as the same model in transformers 4.57 and 5, or fail to load.

TRANSFORMERS_4_DIR names a `pip install --target` of transformers 4.57. scripts/test.sh sets it.
"""

import os
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import transformers_probe
from tests.support.model_io_commands import edit_json, read_json, run_kvpipe
from tests.support.model_io_models import (
    CUSTOM_YARN_ROPE,
    LINEAR_ROPE,
    LLAMA3_ROPE,
    YARN_ROPE,
    save_model,
)

pytestmark = pytest.mark.skipif(
    "TRANSFORMERS_4_DIR" not in os.environ, reason="needs transformers 4.57 in TRANSFORMERS_4_DIR"
)
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
UNSHARED_CASES = {
    "llama": {"tie_word_embeddings": True},
    "llama3": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral-linear": {"family": "mistral", "rope_parameters": LINEAR_ROPE, "sliding_window": 5},
    "qwen2-yarn": {"family": "qwen2", "rope_parameters": YARN_ROPE, **WINDOWS},
    "qwen3-yarn": {"family": "qwen3", "rope_parameters": CUSTOM_YARN_ROPE},
}


def save_byte_tokenizer(directory):
    """Its merge of two digits is one that Qwen2Tokenizer's pre-tokenizer would prevent."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("1", "2")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special_tokens = {"eos_token": "<end>", "extra_special_tokens": ["<turn>"]}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(directory)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the sources, the outputs in `written`, and the results of 4.57 in `4.json`."""
    root = tmp_path_factory.mktemp("transformers-4")
    written, like = root / "written", ("--like", root / "tokenizer")
    save_byte_tokenizer(root / "tokenizer")
    for name, settings in {**UNSHARED_CASES, "exported": {"shared": [3]}}.items():
        save_model(root / name, tokenizer=False, vocab_size=260, **settings)
        run_kvpipe("import", root / name, "--out", root / f"{name}-import")
        run_kvpipe("export", root / f"{name}-import", "--out", written / name, *like)
    (root / "text.txt").write_text(transformers_probe.TEXT * 20)
    options = ("--layers", 4, "--no-fit", "--calibration", root / "text.txt")
    run_kvpipe("convert", written / "llama", *options, "--out", written / "converted")
    run_kvpipe("export", root / "llama-import", "--out", written / "control", *like)
    edit_json(written / "control/config.json", rope_theta=10000.0)  # 4.57's value without the key
    subprocess.run(
        [sys.executable, transformers_probe.__file__, root / "4.json", *written.iterdir()],
        env=os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4_DIR"]},
        check=True,
    )
    assert read_json(root / "4.json")["version"].startswith("4.57.")
    return root


def get_max_difference(first, second):
    return (torch.tensor(first["logits"]) - torch.tensor(second["logits"])).abs().max()


@pytest.mark.parametrize("name", UNSHARED_CASES)
def test_export_matches_source_in_both_versions(root, name):
    expected = transformers_probe.probe_model(root / name)
    for result in (
        read_json(root / "4.json")[name],
        transformers_probe.probe_model(root / "written" / name),
    ):
        assert get_max_difference(result, expected) < 1e-5
        assert result["stop_ids"] == result["generated"] == [257]


def test_default_rope_theta_changes_logits_in_transformers_4(root):
    results = read_json(root / "4.json")
    assert get_max_difference(results["control"], results["llama"]) > 1e-2


@pytest.mark.parametrize("name", [*UNSHARED_CASES, "exported", "converted"])
def test_tokenizer_ids_match_source_in_both_versions(root, name):
    expected = transformers_probe.probe_tokenizer(root / "tokenizer")
    assert read_json(root / "4.json")[name]["tokenizer"] == expected
    assert transformers_probe.probe_tokenizer(root / "written" / name) == expected


@pytest.mark.parametrize("name", ["exported", "converted"])
def test_shared_model_load_fails_without_plugin(root, name):
    auto_error, original_class_error = read_json(root / "4.json")[name]["errors"]
    assert "kvpipe_llama" in auto_error
    assert "size mismatch" in original_class_error
    assert (
        "mismatch" in transformers_probe.collect_load_errors(root / "written" / name)["errors"][1]
    )
