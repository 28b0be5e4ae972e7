"""Launches from the output of `kvpipe import`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kvpipe_megatron.hf import shared_config
from kvpipe_megatron.model_io.importer import import_model
from kvpipe_megatron.model_io.megatron_checkpoint.unpickling import load_pickle
from tests.support.checkpoint_runs import hash_files, launch_without_plugin
from tests.support.launches import run_launch

# The sizes of launches.MODEL, with other values for two arguments that no tensor shape shows.
CONFIG = LlamaConfig(
    num_hidden_layers=8,
    hidden_size=32,
    intermediate_size=48,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=12,
    vocab_size=256,
    max_position_embeddings=16,
    rms_norm_eps=1e-6,
    rope_parameters={"rope_type": "default", "rope_theta": 500.0},
)
YAML_RUN = """
    --mock-data --distributed-backend gloo --pipeline-model-parallel-size 2 --train-iters 4
    --save-interval 2 --eval-iters 0 --lr 0.01 --kv-pipe-config
"""


def create_import(directory, config):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory / "model")
    import_model(directory / "model", directory / "import")
    return directory / "import"


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    return create_import(tmp_path_factory.mktemp("import"), CONFIG)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--pretrained-checkpoint", ["norm_epsilon", "rotary_base"]),
        ("--kv-pipe --use-checkpoint-args --load", ["norm_epsilon"]),  # it restores rotary_base
    ],
)
def test_mismatched_model_arguments_are_reported(imported, flags, expected):
    error = run_launch(flags, imported).error_message
    assert error.endswith(f"--kv-pipe-allow-model-change {' '.join(expected)}.\n")


def test_resume_after_import_in_legacy_format(imported, tmp_path):
    command = (imported / "train.yaml", "--ckpt-format torch --save", tmp_path)
    expected = run_launch(
        imported / "train.yaml", "--save", tmp_path / "dist", model=YAML_RUN
    ).losses
    first = run_launch(*command, "--exit-interval 2", model=YAML_RUN).losses
    assert first[1] == pytest.approx(expected[1], rel=1e-6)
    assert (tmp_path / "iter_0000002" / "mp_rank_00_000").is_dir()

    before = hash_files(tmp_path / "iter_0000002")
    second = run_launch(*command, model=YAML_RUN).losses
    assert list(second) == [3, 4]
    assert second[3] == pytest.approx(expected[3], rel=1e-6)
    assert hash_files(tmp_path / "iter_0000002") == before


def test_shared_import_fails_without_plugin(tmp_path):
    directory = create_import(tmp_path, shared_config(CONFIG, [7, 8]))
    with pytest.raises(AssertionError, match="no K/V weights for layers 7-8"):
        launch_without_plugin("--pretrained-checkpoint", directory)


def test_save_into_import_is_rejected(imported):
    assert "Give another --save" in run_launch("--save", imported).error_message


def test_import_tensor_properties_match_older_torch(imported):
    """torch 2.10, which MindSpeed-LLM uses, unpacks exactly five values."""
    entries = load_pickle(imported / "release" / ".metadata").state_dict_metadata
    assert len(entries["output_layer.weight"].properties.args) == 5
