"""Checkpoints of launches: stored layers take precedence, and nothing is silently lost."""

import functools
import shutil
import sys
from unittest import mock

import pytest

from tests.support.checkpoint_runs import hash_files, kill_during_save
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import run_launch

SHARED = "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers 4-5,8"
QK_NORM = "--qk-layernorm --add-qkv-bias"
FROM_STEP_2 = "--ckpt-step 2 --load"


def assert_losses_continue(resumed, uninterrupted, tolerance):
    # Some versions log a run's second loss as the mean of its first two; the norm is its own.
    assert resumed.losses[3] == pytest.approx(uninterrupted.losses[3], rel=tolerance)
    assert resumed.losses[4][1] == pytest.approx(
        uninterrupted.losses[4][1], rel=max(tolerance, 2e-3)
    )
    mean = (uninterrupted.losses[3][0] + uninterrupted.losses[4][0]) / 2
    candidates = [uninterrupted.losses[4][0], *([mean] if get_megatron_series() < (0, 21) else [])]
    assert any(
        resumed.losses[4][0] == pytest.approx(candidate, rel=tolerance) for candidate in candidates
    )


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    @functools.cache
    def create_checkpoint(*flags, world_size=2):
        directory = tmp_path_factory.mktemp("checkpoint")
        result = run_launch(*flags, "--save", directory, world_size=world_size)
        assert result.losses
        return directory, result

    return create_checkpoint


def get_reshardable_optimizer_flags():
    newer = get_megatron_series() >= (0, 16)
    return "--use-distributed-optimizer" + newer * " --dist-ckpt-optim-fully-reshardable"


@pytest.mark.parametrize(
    ("flags", "world_size"),
    [
        (QK_NORM, 2),
        (f"{QK_NORM} --ckpt-format torch", 2),
        ("--use-distributed-optimizer --bf16 --hidden-dropout 0.1", 4),
    ],
)
def test_resume_without_flag_keeps_model(get_checkpoint, flags, world_size):
    directory, uninterrupted = get_checkpoint(SHARED, flags, world_size=world_size)
    resumed = run_launch(flags, FROM_STEP_2, directory, world_size=world_size)
    assert_losses_continue(resumed, uninterrupted, 1e-6)
    assert "took the shared layers from the checkpoint" in resumed.log


@pytest.mark.parametrize(
    ("sizes", "world_size"),
    [
        ("--pipeline-model-parallel-size 4", 4),
        ("--pipeline-model-parallel-size 1 --tensor-model-parallel-size 2", 2),
        ("--num-layers-per-virtual-pipeline-stage 2", 2),
    ],
)
def test_resume_at_other_parallel_sizes_keeps_shared_layers(get_checkpoint, sizes, world_size):
    flags = f"{QK_NORM} {get_reshardable_optimizer_flags()}"
    directory, uninterrupted = get_checkpoint(SHARED, flags)
    if get_megatron_series() < (0, 16):  # it asks for this at other sizes
        flags += " --no-load-rng"
    resumed = run_launch("--kv-pipe", flags, sizes, FROM_STEP_2, directory, world_size=world_size)
    assert_losses_continue(resumed, uninterrupted, 1e-5)
    assert "Drift: a new plan would share" in resumed.log


def test_tied_partition_on_full_and_weight_only_load(get_checkpoint):
    if get_megatron_series() < (0, 13):
        pytest.skip("this megatron-core has no layout strings")
    flags = "--vocab-size 1020 --use-distributed-optimizer"
    directory, uninterrupted = get_checkpoint(SHARED, "--kv-pipe-repartition layers", flags)
    assert_losses_continue(run_launch(flags, FROM_STEP_2, directory), uninterrupted, 1e-6)
    moved = run_launch(flags, "--kv-pipe --kv-pipe-repartition off", FROM_STEP_2, directory)
    assert "--dist-ckpt-optim-fully-reshardable" in moved.error_message
    one_stage = "--pipeline-model-parallel-size 1 --no-load-optim"
    weights_only = run_launch(flags, one_stage, FROM_STEP_2, directory, world_size=1)
    assert weights_only.losses[3] == pytest.approx(uninterrupted.losses[3], rel=1e-5)


def test_resume_with_other_schedule_and_cuts_matches_loss(get_checkpoint):
    if get_megatron_series() < (0, 13):
        pytest.skip("this megatron-core has no layout strings")
    changed = "--kv-pipe --kv-pipe-repartition halves --kv-pipe-schedule seq1f1b"
    directory, uninterrupted = get_checkpoint(SHARED, QK_NORM)
    resumed = run_launch(changed, QK_NORM, FROM_STEP_2, directory)
    assert "5a" in resumed.log
    assert_losses_continue(resumed, uninterrupted, 1e-5)
    directory, uninterrupted = get_checkpoint(SHARED, changed, QK_NORM)
    plain = "--kv-pipe --kv-pipe-repartition off"
    assert_losses_continue(run_launch(plain, QK_NORM, FROM_STEP_2, directory), uninterrupted, 1e-5)
    assert "ckpt_format is 'torch'" in run_launch(changed, "--ckpt-format torch").error_message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-pipe --kv-pipe-layers 4-5", "no K/V weights for 8"),
        ("--kv-pipe --kv-pipe-layers 4-8", "discards trained K/V weights"),
        ("--kv-pipe --kv-pipe-max-shared 0", "no K/V weights for 4-5,8"),
        ("--no-kv-pipe", "no K/V weights for 4-5,8"),
    ],
)
def test_resume_with_other_shared_layers_is_rejected(get_checkpoint, flags, message):
    directory, _ = get_checkpoint(SHARED, QK_NORM)
    assert message in run_launch(flags, QK_NORM, "--load", directory).error_message


def mock_resiliency_extension():
    """Megatron imports it to validate the flag, and KV-Pipe's error precedes any use."""
    manager = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager"
    sys.modules[manager] = mock.Mock()


def test_local_checkpoints_are_rejected_without_flag(get_checkpoint, tmp_path):
    local = ("--non-persistent-ckpt-type local --non-persistent-local-ckpt-dir", tmp_path)
    flags = (QK_NORM, *local, "--load", get_checkpoint(SHARED, QK_NORM)[0])
    error_message = run_launch(*flags, prepare=mock_resiliency_extension).error_message
    assert "non_persistent_ckpt_type is 'local'" in error_message


def test_legacy_checkpoint_on_other_partition_is_rejected(get_checkpoint, tmp_path):
    flags = f"{QK_NORM} --ckpt-format torch"
    directory, _ = get_checkpoint(SHARED, flags)
    moved = run_launch(flags, "--decoder-last-pipeline-num-layers 3 --load", directory)
    assert "legacy torch format" in moved.error_message
    assert "resume it with --ckpt-format torch_dist" in moved.error_message
    converted = run_launch(QK_NORM, FROM_STEP_2, directory, "--save", tmp_path)
    assert converted.losses and (tmp_path / "iter_0000004" / ".metadata").exists()


@pytest.mark.parametrize("checkpoint_format", ["torch_dist", "torch"])
def test_kv_weight_drop_requires_flag(get_checkpoint, tmp_path, checkpoint_format):
    flags = f"{QK_NORM} --ckpt-format {checkpoint_format}"
    source, baseline = get_checkpoint(flags)
    before = hash_files(source)
    drop = (SHARED, flags, "--kv-pipe-drop-kv-weights")
    (tmp_path / "link").symlink_to(source)

    assert "--pretrained-checkpoint" in run_launch(SHARED, flags, "--load", source).error_message
    assert "--pretrained-checkpoint" in run_launch(*drop, "--load", source).error_message
    over_source = run_launch(*drop, "--no-load-optim --load", source, "--save", tmp_path / "link")
    assert "Save to a new directory" in over_source.error_message

    if checkpoint_format == "torch_dist":
        non_persistent = (
            "--non-persistent-ckpt-type global --non-persistent-global-ckpt-dir",
            source,
        )
        assert (
            "Give a new directory"
            in run_launch(*drop, *non_persistent, "--finetune --load", source).error_message
        )

    new = tmp_path / "new"
    restartable = (*drop, "--pretrained-checkpoint", source, "--load", new, "--save", new)
    first = run_launch(*restartable, "--exit-interval 2")
    assert first.losses[1][0] < baseline.losses[1][0] - 0.05  # it kept the other trained weights
    assert "drops the checkpoint's K/V weights" in first.log
    restarted = run_launch(*restartable)
    assert list(restarted.losses) == [3, 4]
    assert "drops the checkpoint's" not in restarted.log
    assert hash_files(source) == before


def test_corrupt_checkpoint_is_rejected(get_checkpoint, tmp_path):
    directory = shutil.copytree(get_checkpoint(SHARED, QK_NORM)[0], tmp_path / "copy")
    shutil.rmtree(directory / "iter_0000004")
    error = run_launch("--kv-pipe", QK_NORM, "--load", directory).error_message
    assert "cannot be read" in error
    assert f"write 2 to {directory / 'latest_checkpointed_iteration.txt'}" in error


@pytest.mark.parametrize("checkpoint_format", ["torch_dist", "torch"])
def test_kill_during_save_preserves_last_checkpoint(get_checkpoint, tmp_path, checkpoint_format):
    if checkpoint_format == "torch_dist" and get_megatron_series() < (0, 19):
        pytest.skip("these versions write from spawned processes, which the kill cannot follow")
    flags = f"{QK_NORM} --ckpt-format {checkpoint_format}"
    directory = tmp_path / "checkpoint"
    kill_during_save(4, SHARED, flags, "--save", directory)
    assert (directory / "iter_0000004").exists()
    assert_losses_continue(
        run_launch(flags, "--load", directory), get_checkpoint(SHARED, flags)[1], 1e-6
    )
