"""`kvpipe convert` and `kvpipe eval`, as users call them."""

import json
import math
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvpipe_megatron.cli.main import main
from kvpipe_megatron.conversion import layerwise_fit
from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.evaluation import metrics
from kvpipe_megatron.evaluation.windows import WindowTokenizer
from kvpipe_megatron.hf import requirements
from kvpipe_megatron.tools.train.text_data import load_sample_text
from tests.support.tiny_models import (
    build_byte_tokenizer,
    build_shared_model,
    build_tiny_config,
    build_unshared_model,
    save_with_tokenizer,
)

CONVERT = "convert stock --calibration text.txt --calibration-tokens 256 --seq-length 64 --out out"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    unshared = build_unshared_model("llama").to(torch.bfloat16)
    save_with_tokenizer(unshared, directory / "stock")
    save_with_tokenizer(build_shared_model(unshared, [6]), directory / "shared")
    (directory / "text.txt").write_text(load_sample_text()[:2000].strip(), encoding="utf-8")
    (directory / "other.txt").write_text(load_sample_text()[3000:3256].strip(), encoding="utf-8")
    (directory / "short.txt").write_text("Hi")
    return directory


@pytest.fixture(autouse=True)
def working_directory(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke_kvpipe(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def invoke_json(line):
    return json.loads(invoke_kvpipe(f"{line} --json").stdout)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_reported_perplexities_match_saved_models(working_directory):
    before = read_files(working_directory / "stock")
    report = invoke_json(f"{CONVERT} --layers 5-6 --held-out other.txt --seq-length 512")
    for step, directory in (("original", "stock"), (report["saved"], "out")):
        measured = invoke_json(f"eval {directory} --text other.txt")["perplexity"]
        assert report["steps"][step]["perplexity"] == pytest.approx(measured, rel=1e-4)
    assert json.loads((working_directory / "out/conversion.json").read_text()) == report
    assert read_files(working_directory / "stock") == before
    assert {w.dtype for w in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained("out")
    assert (model.config.shared_layers, model.dtype) == ([5, 6], torch.bfloat16)
    assert model.config.architectures == ["KVPipeLlamaForCausalLM"]
    assert (
        AutoTokenizer.from_pretrained("out")("é!").input_ids
        == build_byte_tokenizer()("é!").input_ids
    )


def test_convert_tied_model_without_head(working_directory):
    save_with_tokenizer(
        build_unshared_model("llama", tie_word_embeddings=True).model, working_directory / "stock"
    )
    assert invoke_json(f"{CONVERT} --layers 6 --no-fit")["shared_layers"] == [6]


def test_shared_model_with_new_plan_or_version_raises(working_directory):
    assert "already chosen" in invoke_kvpipe("plan shared --pp 2 --seq-length 64", 2).output
    (working_directory / "shared/kvpipe.json").write_text('{"version": 2}')
    assert "Upgrade kvpipe-megatron" in invoke_kvpipe("eval shared --text other.txt", 2).output


def test_convert_with_plan_reports_progress_on_stderr(working_directory):
    invoke_kvpipe("plan stock --pp 2 --seq-length 64 --layers 4,6 --out plan.json")
    result = invoke_kvpipe(f"{CONVERT} --plan plan.json --distil-steps 2 --dtype bfloat16")
    assert json.loads((working_directory / "out/config.json").read_text())["shared_layers"] == [
        4,
        6,
    ]
    assert "before: the original" in result.stdout and "after the fits" in result.stdout
    assert "Fitting layers" in result.stderr and "Distilling" in result.stderr


def test_convert_without_fit_preserves_other_weights():
    invoke_json(f"{CONVERT} --layers 6 --no-fit")
    before, after = (load_file(f"{name}/model.safetensors") for name in ("stock", "out"))
    for projection in ("k_proj", "v_proj"):
        assert after.pop(f"model.layers.5.self_attn.{projection}.weight").shape == (0, 32)
    assert len(after) == len(before) - 2
    assert all(torch.equal(weight, before[name]) for name, weight in after.items())


def test_convert_fallback_on_increased_loss(monkeypatch):
    def corrupt_weights(teacher, start, sources, dtype):
        for layer in teacher.decoder.layers[3:]:  # the source and both shared layers
            for weight in (*layer.self_attn.parameters(), layer.mlp.down_proj.weight):
                weight.add_(1)
        losses.append(1e2)

    losses = []
    measure_loss = ActivationBuffer.compute_loss
    monkeypatch.setattr(layerwise_fit, "fit_layers", corrupt_weights)
    monkeypatch.setattr(
        ActivationBuffer, "compute_loss", lambda *args: sum(losses, measure_loss(*args))
    )
    output = " ".join(invoke_kvpipe(f"{CONVERT} --layers 5-6").stdout.split())
    assert "dropped (saved)" in output and "they were undone" in output and "%" not in output
    assert json.loads(Path("out/conversion.json").read_text())["saved"] == "dropped"
    after, before = (load_file(f"{name}/model.safetensors") for name in ("out", "stock"))
    assert all(torch.equal(w, before[name]) for name, w in after.items() if w.numel())


def test_git_lfs_pointer_is_rejected_as_calibration_text():
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 123456\n"
    Path("text.txt").write_text(pointer)
    assert "git lfs pull" in invoke_kvpipe(f"{CONVERT} --layers 6", status=2).stderr


def test_perplexity_matches_model_loss(working_directory):
    model = AutoModelForCausalLM.from_pretrained("shared", dtype="float32")
    tokens = build_byte_tokenizer()(
        (working_directory / "other.txt").read_text(), return_tensors="pt"
    ).input_ids
    rows = tokens.split(100, dim=1)
    total = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    measured = invoke_json("eval shared --text other.txt --seq-length 100")
    assert measured["predicted_tokens"] == tokens.shape[1] - len(rows)
    assert measured["perplexity"] == pytest.approx(
        math.exp(total / measured["predicted_tokens"]), rel=1e-4
    )


def test_passkey_prompt_length_and_depths():
    tokenizer = build_byte_tokenizer()
    trials = metrics.build_passkey_trials(
        WindowTokenizer(tokenizer, build_tiny_config("llama")), 2000, 4
    )
    for trial in trials:
        prompt, key = tokenizer.decode(trial.prompt), tokenizer.decode(trial.answer).strip()
        assert len(trial.prompt + trial.answer) == 2000
        assert len(key) == 5 and prompt.index(key) / 2000 == pytest.approx(trial.depth, abs=0.1)
    assert len({tuple(trial.answer) for trial in trials}) == 4


def test_passkey_retrieval_matches_greedy_decoding():
    model = build_shared_model(build_unshared_model("llama"), [5, 6])
    prompt = list(range(20))
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=4)[0, 20:].tolist()
    assert metrics.is_passkey_retrieved(model, SimpleNamespace(prompt=prompt, answer=answer))
    wrong = [*answer[:3], answer[3] + 1]
    assert not metrics.is_passkey_retrieved(model, SimpleNamespace(prompt=prompt, answer=wrong))
    assert (
        "at 300 tokens: 0% (0 of 2)" in invoke_kvpipe("eval shared --passkey 300 --trials 2").stdout
    )


def test_sampled_window_range_and_bos():
    tokenizer = build_byte_tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "<eos>", True
    windows = WindowTokenizer(tokenizer, build_tiny_config("llama"))
    for size in (10, 1000):  # tokenized completely, and sampled before tokenization
        rows = windows.sample_windows("".join(letter * size for letter in "abcd"), "text", 8, 32, 4)
        assert tokenizer.batch_decode(rows) == [f"<eos>{letter * 7}" for letter in "abcd"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CONVERT, "either --layers"),
        (f"{CONVERT} --layers none", "nothing to convert"),
        (f"{CONVERT} --layers 1", "no attention layer comes before"),
        (f"{CONVERT} --layers 6-7", "1 to 6"),
        (f"{CONVERT} --layers 6 --out stock", "nothing is ever overwritten"),
        (f"{CONVERT} --layers 6 --out text.txt", "nothing is ever overwritten"),
        (f"{CONVERT} --layers 6 --held-out text.txt", "held-out text must be new"),
        (f"{CONVERT} --layers 6 --calibration short.txt", "Give a longer text"),
        (f"{CONVERT} --layers 6 --calibration absent.txt", "cannot read absent.txt"),
        (f"{CONVERT} --layers 6 --seq-length 513", "512 positions"),
        (f"{CONVERT} --layers 6 --device abacus", "--device is 'abacus'"),
        (f"{CONVERT} --layers 5".replace("stock", "shared"), "already shares layers 6"),
        (f"{CONVERT} --layers 5".replace("stock", "absent"), "absent is not a directory"),
        ("eval stock", "nothing to measure"),
        ("eval stock --text short.txt", "Give a longer text"),
        ("eval stock --passkey 20", "the task alone"),
        ("eval stock --passkey 513", "512 positions"),
    ],
)
def test_invalid_input_is_rejected_without_output(working_directory, line, cause):
    before = read_files(working_directory), set(working_directory.iterdir())
    assert cause in invoke_kvpipe(line, status=2).stderr
    assert (read_files(working_directory), set(working_directory.iterdir())) == before


def test_convert_rejects_plan_for_other_model():
    invoke_kvpipe("plan llama2-7b --pp 2 --seq-length 64 --layers 6 --out plan.json")
    assert (
        "The plan is for 32 layers" in invoke_kvpipe(f"{CONVERT} --plan plan.json", status=2).stderr
    )


@pytest.mark.parametrize(
    ("weight", "cause"),
    [(None, "lacks"), (torch.ones(3), "wrong size"), (torch.full([32], torch.nan), "loss is nan")],
)
def test_convert_rejects_corrupt_weights(weight, cause):
    weights = load_file("stock/model.safetensors") | {"model.norm.weight": weight}
    save_file(
        {k: w.clone() for k, w in weights.items() if w is not None}, "stock/model.safetensors"
    )
    assert cause in invoke_kvpipe(f"{CONVERT} --layers 6", status=2).stderr


def test_missing_or_old_transformers_is_reported(monkeypatch):
    def raise_missing_package_error(name):
        raise metadata.PackageNotFoundError(name)

    for version, cause in (
        (raise_missing_package_error, "need transformers"),
        (lambda name: "4.57.1", "5.27 or later"),
    ):
        monkeypatch.setattr(metadata, "version", version)
        with pytest.raises(ImportError, match=rf"{cause}.*kvpipe-megatron\[hf\]"):
            requirements.validate_dependencies("torch")


def test_model_commands_without_dependencies():
    program = """
import sys
from importlib import metadata
from click.testing import CliRunner
from kvpipe_megatron.cli.main import main

def get_version(name):
    raise metadata.PackageNotFoundError(name)

metadata.version = get_version
sys.modules.update(dict.fromkeys(["torch", "transformers", "safetensors", "scipy"]))
for line in sys.argv[1:]:
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == 2 and "kvpipe-megatron[hf]" in result.output, result.output
"""
    lines = [f"{CONVERT} --layers 6", "eval a --text b", "import a --out b", "export a --out b"]
    subprocess.run([sys.executable, "-c", program, *lines], check=True)


def test_help_skips_model_imports():
    program = """
import sys
from kvpipe_megatron.cli.main import main
main(["--help"], standalone_mode=False)
assert not {"torch", "transformers"} & set(sys.modules)
from transformers import AutoConfig
AutoConfig.from_pretrained("shared")
"""
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "model type `kvpipe_llama` but Transformers does not recognize" in error
