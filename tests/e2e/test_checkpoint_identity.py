"""A reader of a checkpoint gets the model that was saved, or fails before a step."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from tests.hosts.test_stored_checkpoints import FLAGS, STEP_4_LOSS
from tests.support.checkpoint_runs import launch_without_plugin
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import run_launch

SHARED = "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers 7-8"
MOVED = "--kv-pipe --kv-pipe-repartition layers --kv-pipe-layers none"
LARGE_HEAD = "--vocab-size 2000"  # so that the best partition is uneven
VIRTUAL_STAGES = "--num-layers-per-virtual-pipeline-stage 2"


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    @functools.cache
    def create_checkpoint(*flags):
        directory = tmp_path_factory.mktemp("checkpoint")
        return directory, run_launch(*flags, "--save", directory).losses

    return create_checkpoint


def read_record_file(directory):
    return json.loads((directory / "iter_0000002" / "kv_pipe.json").read_text())


def skip_without_layouts():
    if get_megatron_series() < (0, 13):
        pytest.skip("this megatron-core has no layout strings")


@pytest.mark.parametrize(
    "flags", ["--finetune", f"--dist-ckpt-strictness log_all --no-load-optim {VIRTUAL_STAGES}"]
)
def test_shared_torch_dist_checkpoint_fails_without_plugin(get_checkpoint, flags):
    if "log_all" in flags and get_megatron_series() < (0, 21):
        pytest.skip("older versions cannot list the tensors that torch 2.16 saved")
    directory, _ = get_checkpoint(SHARED)
    assert "successfully loaded" in run_launch(flags, "--load", directory).log  # the control
    with pytest.raises(AssertionError, match="no K/V weights for layers 7-8"):
        launch_without_plugin(flags, "--load", directory)


def test_shared_legacy_checkpoint_fails_without_plugin(get_checkpoint):
    directory, _ = get_checkpoint(SHARED, "--ckpt-format torch")
    with pytest.raises(AssertionError, match="size mismatch"):
        launch_without_plugin("--ckpt-format torch --finetune --load", directory)


def test_unshared_torch_dist_checkpoint_loads_without_plugin(get_checkpoint):
    skip_without_layouts()
    directory, expected = get_checkpoint(MOVED.replace("layers ", "halves ", 1), LARGE_HEAD)
    assert read_record_file(directory)["stage_halves"] != [8, 8]
    resumed = launch_without_plugin(LARGE_HEAD, "--ckpt-step 2 --load", directory).losses
    assert resumed[3] == pytest.approx(expected[3], rel=1e-5)


@pytest.mark.parametrize("schedule", ["", VIRTUAL_STAGES])
def test_moved_legacy_checkpoint_requires_layout(get_checkpoint, schedule):
    skip_without_layouts()
    flags = f"{LARGE_HEAD} --ckpt-format torch {schedule}"
    directory, expected = get_checkpoint(MOVED, flags)
    counts = [sublayer_count // 2 for sublayer_count in read_record_file(directory)["stage_halves"]]
    assert len(set(counts)) > 1
    with pytest.raises(AssertionError, match="'str' object"):
        launch_without_plugin(flags, "--finetune --load", directory)

    layout = "E" + "|".join("t" * count for count in counts) + "L"
    flags = f"{LARGE_HEAD} --ckpt-format torch --pipeline-model-parallel-layout '{layout}'"
    resumed = launch_without_plugin(flags, "--ckpt-step 2 --load", directory).losses
    assert resumed[3] == pytest.approx(expected[3], rel=1e-6)


def test_record_file_contents(get_checkpoint):
    for flags in [(), ("--ckpt-format torch",)]:
        record = read_record_file(get_checkpoint(SHARED, *flags)[0])
        assert (record["version"], record["shared_layers"]) == (3, [7, 8])
        assert record["arguments"]["rotary_base"] == 10000
        assert record["arguments"]["num_query_groups"] == 2


def test_load_with_changed_model_arguments(get_checkpoint):
    directory, expected = get_checkpoint(SHARED)
    changes = "--rotary-base 500 --norm-epsilon 0.01"
    error = run_launch(changes, "--pretrained-checkpoint", directory).error_message
    assert "norm_epsilon=0.01 (checkpoint: 1e-05), rotary_base=500 (checkpoint: 10000)" in error
    assert "embedding rows" in run_launch("--vocab-size 100 --load", directory).error_message

    allowed = "--kv-pipe-allow-model-change norm_epsilon rotary-base --ckpt-step 2"
    assert run_launch(changes, allowed, "--load", directory).losses[3] != expected[3]


def test_resume_after_save_without_plugin(tmp_path):
    if get_megatron_series() < (0, 21):
        pytest.skip("megatron-core 0.21 wrote the fixture")
    source = Path(__file__).parents[1] / "hosts" / "data" / "torch_dist-record-1"
    directory = shutil.copytree(source, tmp_path / "run")
    command = (FLAGS, "--load", directory, "--save", directory)
    unchecked = "--no-check-for-nan-in-loss-and-grad --no-load-optim --exit-interval 3"
    launch_without_plugin(*command, unchecked)
    assert (directory / "iter_0000003").exists()

    error = run_launch(*command, "--kv-pipe").error_message
    assert "The last good iteration is 2. To resume from it, add --ckpt-step 2" in error
    resumed = run_launch(*command, "--ckpt-step 2").losses
    assert resumed[4][0] == pytest.approx(STEP_4_LOSS, rel=1e-5)
