"""Import and export with no training between them, through the commands."""

import json
import shlex
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpipe_megatron.inputs.megatron.yaml_config import read_config
from kvpipe_megatron.model_io import safetensors_files
from kvpipe_megatron.model_io.training_config import compute_vocab_multiple
from tests.support.model_io_commands import (
    edit_arguments,
    edit_json,
    edit_weights,
    get_error,
    read_json,
    run_kvpipe,
)
from tests.support.model_io_models import (
    LLAMA3_ROPE,
    load_model,
    load_tensors,
    read_files,
    read_tensor_bytes,
    save_model,
)


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "llama", "dtype": torch.bfloat16, "rope_parameters": LLAMA3_ROPE},
        {"family": "mistral", "dtype": torch.float16, "shared": [2, 4], "sliding_window": None},
        {"family": "qwen2", "shared": [3, 4], "tie_word_embeddings": True, "max_window_layers": 1},
        {"family": "qwen3", "dtype": torch.bfloat16, "shared": [2]},
    ],
    ids=lambda settings: settings["family"],
)
def test_import_export_round_trip_is_bit_identical(tmp_path, settings):
    source = save_model(tmp_path / "my model", **settings)
    before = read_files(source)
    run_kvpipe("import", source, "--out", tmp_path / "import")
    run_kvpipe("export", tmp_path / "import", "--out", tmp_path / "out")
    assert read_files(source) == before
    assert read_tensor_bytes(tmp_path / "out") == read_tensor_bytes(source)
    after = read_files(tmp_path / "out")
    assert json.loads(after.pop("kvpipe.json"))["version"] == 1
    config = json.loads(after.pop("config.json"))
    assert config.pop("rope_theta") == config["rope_parameters"]["rope_theta"]
    del config["rope_scaling"]
    assert config == json.loads(before.pop("config.json"))
    tokenizer_config = json.loads(before.pop("tokenizer_config.json"))
    tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    assert json.loads(after.pop("tokenizer_config.json")).items() >= tokenizer_config.items()
    assert ("tokenization_kvpipe.py" in after) == (settings["family"] == "qwen2")
    after.pop("tokenization_kvpipe.py", None)
    assert after == before


def test_sharded_safetensors_round_trip(model, tmp_path, monkeypatch):
    load_model(model).save_pretrained(tmp_path / "sharded", max_shard_size=20_000)
    run_kvpipe("import", tmp_path / "sharded", "--out", tmp_path / "import")
    monkeypatch.setattr(safetensors_files, "SHARD_BYTES", 30_000)
    run_kvpipe("export", tmp_path / "import", "--out", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        load_model(tmp_path / "out").state_dict(), load_model(model).state_dict(), rtol=0, atol=0
    )


def test_training_config_with_existing_save_directory(model, tmp_path):
    out = tmp_path / "it's: #1"
    (tmp_path / "it's: #1-trained").mkdir()
    output = run_kvpipe("import", model, "--out", out, "--precision", "bf16")
    assert shlex.split(output.splitlines()[-1])[2] == str(out / "train.yaml")
    config = read_config(out / "train.yaml")
    assert config["pretrained_checkpoint"] == str(out)
    assert config["save"] == config["load"] == f"{out}-trained-2"
    assert config["bf16"] is True
    assert json.loads(run_kvpipe("plan", out / "train.yaml", "--pp", 2, "--json"))[
        "shared_layers"
    ] == [3]


def pad_vocab_size(tokens, multiple, tp):
    return -(-tokens // (multiple * tp)) * multiple * tp


@pytest.mark.parametrize(
    ("rows", "tokens"), [(151936, 151665), (152064, 151665), (128256, 128256), (32000, 32000)]
)
def test_vocab_multiple_preserves_published_sizes(rows, tokens):
    multiple = compute_vocab_multiple(rows, tokens)
    assert {pad_vocab_size(tokens, multiple, tp) for tp in (1, 2, 4, 8)} == {rows}


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.integers(0, 500), st.integers(1, 16))
def test_vocab_multiple_never_truncates_rows(tokens, unused_count, tp):
    multiple = compute_vocab_multiple(tokens + unused_count, tokens)
    assert (
        pad_vocab_size(tokens, multiple, 1)
        == tokens + unused_count
        <= pad_vocab_size(tokens, multiple, tp)
    )


def test_export_precision_casts_every_tensor(checkpoint, tmp_path):
    run_kvpipe("export", checkpoint, "--out", tmp_path / "out", "--precision", "bf16")
    assert read_json(tmp_path / "out/config.json")["dtype"] == "bfloat16"
    assert {t.dtype for t in load_tensors(tmp_path / "out").values()} == {torch.bfloat16}


def test_like_without_tokenizer_is_rejected(checkpoint, tmp_path):
    assert "has no tokenizer" in get_error("export", checkpoint, "--like", tmp_path)


def test_export_of_import_reports_save_directory(checkpoint, tmp_path):
    edit_arguments(checkpoint, save=str(tmp_path))
    assert f"Its run saves to {tmp_path}" in run_kvpipe(
        "export", checkpoint, "--out", tmp_path / "out"
    )


def test_import_accepts_legacy_buffers_and_tied_head(model, originals, tmp_path):
    head = load_tensors(model)["model.embed_tokens.weight"].clone()
    frequencies = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_weights(model, {"lm_head.weight": head, frequencies: torch.ones(6)})
    run_kvpipe("import", model, "--out", tmp_path / "import")
    run_kvpipe("export", tmp_path / "import", "--out", tmp_path / "out")
    assert read_tensor_bytes(tmp_path / "out") == read_tensor_bytes(originals / "hf")


def test_export_does_not_instantiate_pickled_objects(checkpoint, tmp_path, monkeypatch):
    edit_arguments(checkpoint, lr=Fraction(1, 3), init_method=torch.nn.init.normal_)
    with monkeypatch.context() as patch:
        patch.setattr("fractions.Fraction", lambda *_: pytest.fail("it was built"))
        run_kvpipe("export", checkpoint, "--out", tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mixtral"}, "'mixtral'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.k_proj.bias"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}},
            "dynamic",
        ),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.5}}, "2.5"),
        ({"rope_parameters": {**LLAMA3_ROPE, "low_freq_factor": 2.0}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 10.5}}, "rope_theta"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "hold model.layers.3"),
        ({"shared_layers": [2]}, "lack model.layers.2.self_attn.k_proj"),
        ({"shared_layers": [3, 4]}, "hold model.layers.3.self_attn.k_proj"),
        ({"kvpipe_format": 2}, "Upgrade"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
    ],
)
def test_import_rejects_invalid_config(model, changes, cause):
    edit_json(model / "config.json", **changes)
    assert cause in get_error("import", model)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.norm.weight", torch.ones(32, dtype=torch.int8), "torch.int8"),
        ("model.norm.weight", torch.tensor([1.0] * 31 + [torch.nan]), "NaN"),
    ],
)
def test_import_rejects_invalid_weight(model, name, tensor, cause):
    edit_weights(model, {name: tensor})
    message = get_error("import", model)
    assert name in message
    assert cause in message


def test_import_rejects_invalid_files(model):
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in get_error("import", model)
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert "save_pretrained" in get_error("import", model)
    assert "not a directory" in get_error("import", model / "config.json")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts": 4}, "num_experts"),
        ({"attention_output_gate": True}, "attention_output_gate"),
        ({"normalization": "LayerNorm"}, "normalization"),
        ({"position_embedding_type": "learned_absolute"}, "position_embedding_type"),
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"apply_layernorm_1p": True}, "apply_layernorm_1p"),
        ({"window_size": (4, 4)}, "window_size"),
        ({"window_size": (4, 0), "window_attn_skip_freq": 2}, "--window-attn-skip-freq"),
        ({"qk_layernorm": True, "add_qkv_bias": True}, "--add-qkv-bias"),
        ({"qk_layernorm": True, "add_bias_linear": True}, "--add-bias-linear"),
        ({"qk_layernorm": True}, "lacks decoder.layers.0.self_attention.k_layernorm"),
        ({"num_layers": 3}, "holds decoder.layers.3"),
        ({"kv_channels": 8}, "linear_qkv.weight has shape"),
        ({"kv_pipe_record": None}, "layers.2.self_attn.k_proj.weight holds NaN"),
        ({"kv_pipe_record": '{"version": 99}'}, "Upgrade"),
    ],
)
def test_export_rejects_invalid_arguments(checkpoint, changes, cause):
    edit_arguments(checkpoint, **changes)
    assert cause in get_error("export", checkpoint)


def test_export_rejects_kv_weights_in_shared_layer(checkpoint):
    record = {"version": 1, "shared_layers": [3, 4], "pp": 1, "stage_halves": [8]}
    edit_arguments(checkpoint, kv_pipe_record=json.dumps({**record, "replaces_stage_halves": None}))
    assert "holds its K/V weights in decoder.layers.3" in get_error("export", checkpoint)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "common.pt"])
def test_export_rejects_truncated_checkpoint(checkpoint, name):
    path = checkpoint / "release" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cannot be read" in get_error("export", checkpoint)


def test_commands_reject_incompatible_directory(model, checkpoint):
    assert "no finished Megatron checkpoint" in get_error("export", model)
    assert "is not a" in get_error("export", model.with_name("missing"))
    assert "config.json" in get_error("import", checkpoint)
    for command, directory in (("import", model), ("export", checkpoint)):
        (directory / "kvpipe.json").write_text('{"version": 2}')
        assert "Upgrade" in get_error(command, directory)


def test_existing_output_is_not_overwritten(model, checkpoint, tmp_path):
    (tmp_path / "link").symlink_to(model)
    before = read_files(tmp_path)
    for out in (model, checkpoint, tmp_path / "link", model / "config.json"):
        assert "exists" in get_error("import", model, "--out", out)
        assert "exists" in get_error("export", checkpoint, "--out", out)
    assert read_files(tmp_path) == before
