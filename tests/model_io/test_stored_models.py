"""Model directories of format version 1 load completely. The fixtures are never regenerated.

Release 0.1.0 converted a tiny Llama, imported the result, trained it for two steps and exported it.
"""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from kvpipe_megatron.formats.model_directory import (
    SHARED_MODEL_NAMES,
    decode_conversion_report,
    encode_conversion_report,
)
from kvpipe_megatron.hf.modeling import SharingForCausalLM
from tests.support.model_io_commands import read_json, run_kvpipe
from tests.support.model_io_models import TOLERANCE, load_model, run_training

FIXTURES = Path(__file__).parent / "data/models-version-1"
EXPECTED = load_file(FIXTURES / "expected-logits.safetensors")


@torch.no_grad()
def assert_stored_logits(directory, name):
    torch.testing.assert_close(load_model(directory)(EXPECTED["tokens"]).logits, EXPECTED[name])


def assert_training_export_matches(config_path, tmp_path, name):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    run = run_training(config_path, data=("--data-path", tmp_path / "text.txt"))
    assert run.first.compute_error(load_model(FIXTURES / name)) < TOLERANCE
    run_kvpipe("export", tmp_path / "imported-trained", "--out", tmp_path / "trained")
    trained = load_model(tmp_path / "trained")
    assert (
        run.last.compute_error(trained)
        < TOLERANCE
        < run.last.compute_error(load_model(FIXTURES / name))
    )
    assert (trained.config.shared_layers, trained.generation_config.eos_token_id) == ([3], 2)


@pytest.mark.parametrize("name", ["converted", "exported"])
def test_version_1_model_round_trip(tmp_path, name):
    assert_stored_logits(FIXTURES / name, name)
    run_kvpipe("import", FIXTURES / name, "--out", tmp_path / "imported")
    run_kvpipe("export", tmp_path / "imported", "--out", tmp_path / "exported")
    assert_stored_logits(tmp_path / "exported", name)
    assert_training_export_matches(tmp_path / "imported/train.yaml", tmp_path, name)


def test_version_1_import_round_trip(tmp_path):
    checkpoint = shutil.copytree(FIXTURES / "imported", tmp_path / "imported")
    run_kvpipe("export", checkpoint, "--out", tmp_path / "exported")
    assert_stored_logits(tmp_path / "exported", "converted")
    text = (checkpoint / "train.yaml").read_text()  # its paths are absolute
    original_path = yaml.safe_load(text)["pretrained_checkpoint"]
    (checkpoint / "train.yaml").write_text(text.replace(original_path, str(checkpoint)))
    assert_training_export_matches(checkpoint / "train.yaml", tmp_path, "converted")


def test_stored_conversion_report_round_trips():
    document = read_json(FIXTURES / "converted/conversion.json")
    report = decode_conversion_report(document)
    assert (report.shared_layers, report.saved_step) == ((3,), "fitted")
    assert encode_conversion_report(report) == document


def test_class_names_match_stored_architectures():
    """`save_pretrained` stores the class name, so renaming a class would change the format."""
    classes = SharingForCausalLM.__subclasses__()
    names = {(model.config_class.model_type, model.__name__) for model in classes}
    assert names == set(SHARED_MODEL_NAMES.values())
