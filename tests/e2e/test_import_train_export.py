"""Import, a real launch, and export: Megatron and transformers must compute the same logits."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hf import get_shared_layers
from kvpipe_megatron.model_io.exporter import export_model
from kvpipe_megatron.model_io.importer import import_model
from kvpipe_megatron.model_io.megatron_checkpoint.unpickling import load_torch_file
from kvpipe_megatron.tools.train.text_data import load_sample_text
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import MODEL, parse_logged_steps
from tests.support.model_io_models import (
    CUSTOM_YARN_ROPE,
    LINEAR_ROPE,
    LLAMA3_ROPE,
    TOLERANCE,
    YARN_ROPE,
    compute_cache_error,
    load_model,
    read_files,
    read_tensor_bytes,
    run_training,
    save_model,
)

LEGACY = "--ckpt-format torch --init-method-std 0.2"
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 1"
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
# The model, the parallel sizes and more flags. Layer 3's source is on the stage before it at PP 2.
CASES = {
    "llama with a crossing": ({"shared": [3, 4], "tie_word_embeddings": True}, {"pp": 2}, ""),
    "stock llama 3 with biases": (
        {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
        {},
        "",
    ),
    "mistral with a window": ({"family": "mistral", "sliding_window": 5}, {"tp": 2}, ""),
    "qwen2 with mixed windows": (
        {"family": "qwen2", "shared": [2, 4], **MIXED_WINDOWS},
        {},
        "--use-distributed-optimizer",
    ),
    "qwen3, interleaved": (
        {"family": "qwen3", "shared": [3], "tie_word_embeddings": True},
        {"pp": 2, "tp": 2},
        VIRTUAL,
    ),
    "linear RoPE, attention biases only": (
        {"rope_parameters": LINEAR_ROPE, "attention_bias": True, "shared": [3]},
        {},
        "",
    ),
    "YaRN": ({"family": "qwen2", "rope_parameters": YARN_ROPE, "shared": [3]}, {"pp": 2}, ""),
    "YaRN with every parameter": ({"family": "qwen3", "rope_parameters": CUSTOM_YARN_ROPE}, {}, ""),
    "one K/V head on two ranks, and a padded vocabulary": (
        {"shared": [4], "num_key_value_heads": 1, "vocab_size": 91, "tokenizer": False},
        {"tp": 2},
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_before_and_after_training(tmp_path, case):
    settings, sizes, flags = CASES[case]
    is_recent = "sliding_window" in settings or "num_key_value_heads" in settings
    needs_0_19 = settings.get("rope_parameters", LLAMA3_ROPE) is not LLAMA3_ROPE
    if get_megatron_series() < ((0, 19) if needs_0_19 else (0, 16) if is_recent else (0, 12)):
        pytest.skip("this Megatron has no flags for it")
    source = save_model(tmp_path / "hf", **settings)
    imported = import_model(source, tmp_path / "import")
    before = read_files(tmp_path / "import")
    run = run_training(imported.config_path, flags, **sizes)
    export_model(imported.save_directory, tmp_path / "out")

    original, trained = load_model(source), load_model(tmp_path / "out")
    assert run.first.compute_error(original) < TOLERANCE
    assert run.last.compute_error(trained) < TOLERANCE
    assert run.last.compute_error(original) > 100 * TOLERANCE
    assert compute_cache_error(trained, run.last.tokens) < TOLERANCE
    assert type(trained) is type(original)
    assert trained.config.vocab_size == original.config.vocab_size
    assert list(get_shared_layers(trained.config)) == settings.get("shared", [])
    assert trained.generation_config.temperature == 0.6
    assert read_files(tmp_path / "import") == before

    # Without the import, the checkpoint's arguments alone must describe the model.
    shutil.rmtree(tmp_path / "import")
    standalone = export_model(imported.save_directory, tmp_path / "alone")
    assert run.last.compute_error(load_model(tmp_path / "alone")) < TOLERANCE
    has_saved_tokenizer = any(standalone.iteration.glob("tokenizer/*"))  # from Megatron 0.20
    assert ("No tokenizer" in standalone.notes[0]) != has_saved_tokenizer


@pytest.mark.skipif("KVPIPE_TEST_MODEL" not in os.environ, reason="needs a pretrained model")
@pytest.mark.parametrize("kernel", ["fused", "stock"])
def test_pretrained_model_logits_match(tmp_path, kernel):
    """Run it with -s for the figures in docs/benchmarks.md."""
    source, text = Path(os.environ["KVPIPE_TEST_MODEL"]), tmp_path / "text.txt"
    text.write_text(load_sample_text()[:50_000])
    imported = import_model(source, tmp_path / "import", "fp32")
    export_model(tmp_path / "import", tmp_path / "back")
    assert read_tensor_bytes(tmp_path / "back") == read_tensor_bytes(source)
    flags = "--seq-length 64 --micro-batch-size 1 --global-batch-size 2 --lr 3e-5 --no-save-optim"
    run = run_training(
        imported.config_path,
        flags,
        f"--kv-pipe-attention {kernel}",
        pp=2,
        data=("--data-path", text),
    )
    export_model(imported.save_directory, tmp_path / "out")

    original, trained = load_model(source), load_model(tmp_path / "out")
    errors = {
        "imported": run.first.compute_error(original),
        "trained": run.last.compute_error(trained),
        "cache": compute_cache_error(trained, run.last.tokens[:, :24]),
    }
    control, largest = run.last.compute_error(original), run.first.logits.abs().max().item()
    print(f"\nlargest differences: {errors}, control: {control}, largest logit: {largest}")
    assert max(errors.values()) < TOLERANCE < control


def test_resume_after_bf16_import(tmp_path):
    source = save_model(tmp_path / "hf", shared=[4], dtype=torch.bfloat16)
    imported = import_model(source, tmp_path / "import")
    run_training(imported.config_path)
    assert list(parse_logged_steps(run_training(imported.config_path, "--train-iters 3").log)) == [
        3
    ]
    exported = export_model(imported.save_directory, tmp_path / "out")
    assert (exported.iteration.name, exported.config.dtype) == ("iter_0000003", torch.bfloat16)


def test_logits_differ_with_ungrouped_qkv_rows(tmp_path, monkeypatch):
    from kvpipe_megatron.model_io import state_dict_adapter

    original_class = state_dict_adapter.ParamMapping
    monkeypatch.setattr(
        state_dict_adapter,
        "ParamMapping",
        lambda group_count, **rest: original_class(group_count=1, **rest),
    )
    source = save_model(tmp_path / "hf")
    run = run_training(import_model(source, tmp_path / "import").config_path)
    assert run.first.compute_error(load_model(source)) > 100 * TOLERANCE


def write_config_without_keys(directory, *keys, **settings):
    imported = import_model(save_model(directory / "hf", **settings), directory / "import")
    lines = imported.config_path.read_text().splitlines()
    (directory / "less.yaml").write_text("\n".join(x for x in lines if not x.startswith(keys)))
    return directory / "less.yaml"


def test_import_record_supplies_shared_layers(tmp_path):
    config_path = write_config_without_keys(
        tmp_path, "kv_pipe", "pretrained_checkpoint", "save:", shared=[3]
    )
    run = run_training(config_path, "--load", tmp_path / "import")
    assert run.first.compute_error(load_model(tmp_path / "hf")) < TOLERANCE


def test_legacy_export_with_interleaving_and_tp(tmp_path):
    biases = {"attention_bias": True, "mlp_bias": True}
    config_path = write_config_without_keys(tmp_path, "pretrained_checkpoint", shared=[3], **biases)
    run = run_training(config_path, LEGACY, VIRTUAL, pp=2, tp=2)
    export_model(tmp_path / "import-trained", tmp_path / "out")
    assert run.last.compute_error(load_model(tmp_path / "out")) < TOLERANCE


@pytest.fixture(scope="module")
def legacy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("legacy")
    settings = {"family": "qwen3", "shared": [2], "tie_word_embeddings": True}
    config_path = write_config_without_keys(directory, "pretrained_checkpoint", **settings)
    run = run_training(config_path, LEGACY, "--decoder-first-pipeline-num-layers 1", pp=2)
    export_model(directory / "import-trained", directory / "out")
    assert run.last.compute_error(load_model(directory / "out")) < TOLERANCE
    return directory


def test_legacy_export_with_transformer_engine_names(legacy, tmp_path):
    """Transformer Engine fuses the norms into the projections, and has bytes as extra state."""
    checkpoint = shutil.copytree(legacy / "import-trained", tmp_path / "renamed")
    for path in checkpoint.rglob("model_optim_rng.pt"):
        state = load_torch_file(io.BytesIO(path.read_bytes()))
        state["model"] = {
            name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
                "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
            ): torch.empty(0, dtype=torch.uint8) if name.endswith("_extra_state") else value
            for name, value in state["model"].items()
        }
        torch.save(state, path)
    export_model(checkpoint / "iter_0000002", tmp_path / "out")
    assert read_tensor_bytes(tmp_path / "out") == read_tensor_bytes(legacy / "out")


def test_legacy_export_reports_missing_rank_file(legacy, tmp_path):
    checkpoint = shutil.copytree(legacy / "import-trained", tmp_path / "partial")
    shutil.rmtree(checkpoint / "iter_0000002/mp_rank_00_001")
    with pytest.raises(KVPipeError, match="mp_rank_00_001"):
        export_model(checkpoint, tmp_path / "out")


def test_export_from_scratch_run_has_planned_layers(tmp_path):
    (tmp_path / "on.yaml").write_text("kv_pipe: true")
    run = run_training(
        tmp_path / "on.yaml",
        "--kv-pipe-repartition off",
        MODEL,
        VIRTUAL,
        "--save",
        tmp_path / "saved",
        pp=2,
    )
    export_model(tmp_path / "saved", tmp_path / "out")
    assert run.last.compute_error(load_model(tmp_path / "out")) < TOLERANCE
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert 8 in config["shared_layers"]
    assert config["vocab_size"] == run.last.logits.shape[-1]
