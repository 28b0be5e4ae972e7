"""Every stored form that transformers loads imports as the model that transformers builds."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support.model_io_commands import edit_json, edit_weights, read_json, run_kvpipe
from tests.support.model_io_models import load_model, load_tensors, save_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = torch.arange(16)[None]


def rename_weights(directory, rename):
    tensors = {rename(name): tensor.clone() for name, tensor in load_tensors(directory).items()}
    save_file(tensors, directory / "model.safetensors")


def remove_prefix(directory):
    rename_weights(directory, lambda name: name.removeprefix("model."))


def add_prefix(directory):
    rename_weights(directory, lambda name: f"model.{name}")


def store_head_only(directory):
    rename_weights(directory, lambda name: HEAD if name == EMBEDDING else name)


def store_distinct_head(directory):
    edit_weights(directory, {HEAD: load_tensors(directory)[EMBEDDING].flip(0)})


def add_value_head(directory):
    edit_weights(directory, {"v_head.summary.weight": torch.ones(1, 32)})


def mix_dtypes(directory):
    dtypes = {"0.mlp.up": torch.bfloat16, "1.mlp.up": torch.float16, "2.mlp.up": torch.float64}
    tensors = load_tensors(directory)
    names = {f"model.layers.{part}_proj.weight": dtype for part, dtype in dtypes.items()}
    edit_weights(directory, {name: tensors[name].to(dtype) for name, dtype in names.items()})


def set_weight_file_in_config(directory):
    (directory / "model.safetensors").rename(directory / "weights.safetensors")
    edit_json(directory / "config.json", transformers_weights="weights.safetensors")


def set_shard_name_in_index(directory):
    weight_map = dict.fromkeys(load_tensors(directory), "part.safetensors")
    (directory / "model.safetensors").rename(directory / "part.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def write_transformers_4_rope_keys(directory):
    config = read_json(directory / "config.json")
    del config["rope_parameters"]
    config |= {"rope_theta": 700, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("edit_directory", "is_tied"),
    [
        (remove_prefix, True),
        (remove_prefix, False),
        (add_prefix, False),
        (store_head_only, True),
        (store_distinct_head, True),
        (add_value_head, False),
        (mix_dtypes, False),
        (set_weight_file_in_config, False),
        (set_shard_name_in_index, False),
        (write_transformers_4_rope_keys, False),
    ],
)
@torch.no_grad()
def test_import_and_convert_match_transformers(tmp_path, edit_directory, is_tied):
    source = save_model(tmp_path / "hf", tie_word_embeddings=is_tied)
    # Sharing layer 4 then changes nothing.
    edit_weights(source, {"model.layers.3.self_attn.o_proj.weight": torch.zeros(32, 48)})
    edit_directory(source)
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(TOKENS).logits

    output = run_kvpipe("import", source, "--out", tmp_path / "import")
    assert ("v_head.summary.weight" in output) == (edit_directory is add_value_head)
    run_kvpipe("export", tmp_path / "import", "--out", tmp_path / "exported")
    (tmp_path / "text.txt").write_text("w" * 200)
    options = ("--layers", 4, "--no-fit", "--calibration", tmp_path / "text.txt")
    run_kvpipe("convert", source, *options, "--out", tmp_path / "converted")
    for name in ("exported", "converted"):
        torch.testing.assert_close(load_model(tmp_path / name)(TOKENS).logits, expected)
