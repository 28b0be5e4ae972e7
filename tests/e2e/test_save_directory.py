"""Stored progress is never replaced by a launch that did not start from it."""

import functools
import shutil

import pytest

from tests.support.checkpoint_runs import hash_files, launch_without_plugin
from tests.support.launches import run_launch

TRACKER = "latest_checkpointed_iteration.txt"
SHARED = "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers 7-8"
HALFWAY = "--exit-interval 2"


@pytest.fixture(scope="module")
def get_finished_run(tmp_path_factory):
    """Return the directory and the losses of a run that saved iterations 2 and 4."""

    @functools.cache
    def create_checkpoint(*flags):
        directory = tmp_path_factory.mktemp("finished")
        return directory, run_launch(SHARED, *flags, "--save", directory).losses

    return create_checkpoint


@pytest.mark.parametrize("checkpoint_format", ["torch_dist", "torch"])
def test_rerun_without_load_or_kv_pipe_resumes(get_finished_run, tmp_path, checkpoint_format):
    flags = f"--ckpt-format {checkpoint_format}"
    run_launch(SHARED, flags, HALFWAY, "--save", tmp_path)
    before = hash_files(tmp_path / "iter_0000002")
    rerun = run_launch(flags, "--save", tmp_path)
    assert list(rerun.losses) == [3, 4]
    assert rerun.losses[3] == pytest.approx(get_finished_run()[1][3], rel=1e-6)
    assert f"KV-Pipe resumes from {tmp_path / 'iter_0000002'}" in rerun.log
    assert hash_files(tmp_path / "iter_0000002") == before


@pytest.mark.parametrize(
    "start", ["--finetune --no-load-optim --no-load-rng --load", "--pretrained-checkpoint"]
)
def test_rerun_of_finetuning_resumes_with_optimizer_state(get_finished_run, tmp_path, start):
    command = (SHARED, start, get_finished_run()[0], "--save")
    expected = run_launch(*command, tmp_path / "reference").losses
    run_launch(*command, tmp_path / "run", HALFWAY)
    run_launch(*command, tmp_path / "run", "--exit-interval 3")
    last = run_launch(*command, tmp_path / "run").losses
    assert list(last) == [4]
    assert last[4] == pytest.approx(expected[4], rel=1e-6)


def test_conflicting_save_directory_is_rejected(get_finished_run, tmp_path):
    other = get_finished_run()[0]
    directory = shutil.copytree(other, tmp_path / "run")
    before = hash_files(directory)
    for flags, message in [
        (("--load", other), "did not start from"),
        (("--load", tmp_path / "empty", "--pretrained-checkpoint", other), "did not start from"),
        (("--finetune --load", directory), "remove --finetune"),
        (("--hidden-size 64",), "hidden_size=64 (checkpoint: 32)"),
    ]:
        assert message in run_launch(SHARED, *flags, "--save", directory).error_message
    assert hash_files(directory) == before


def test_save_directory_without_tracker_is_rejected(get_finished_run, tmp_path):
    shutil.copytree(get_finished_run()[0] / "iter_0000004", tmp_path / "iter_0000004")
    error = run_launch(SHARED, "--load", tmp_path, "--save", tmp_path).error_message
    assert f"write 4 to {tmp_path / TRACKER}" in error


def test_restart_archives_replaced_iteration(get_finished_run, tmp_path):
    source, expected = get_finished_run()
    directory = shutil.copytree(source, tmp_path / "run")
    restarted = run_launch("--ckpt-step 2 --load", directory, "--save", directory).losses
    assert restarted[3] == pytest.approx(expected[3], rel=1e-6)
    archive = directory / "replaced" / "4.1"
    assert hash_files(archive / "iter_0000004") == hash_files(source / "iter_0000004")
    assert list(run_launch("--finetune --exit-interval 1 --load", archive).losses) == [1]


def test_rerun_from_non_persistent_checkpoint(get_finished_run, tmp_path):
    flags = "--non-persistent-ckpt-type global --non-persistent-save-interval 1 --save-interval 100"
    command = (SHARED, flags, "--pretrained-checkpoint", get_finished_run()[0], "--load", tmp_path)
    expected = run_launch(*command, "--train-iters 5 --exit-interval 4 --save", tmp_path).losses
    for path in tmp_path.iterdir():  # as if the job had been killed before its persistent save
        if path.name != "non_persistent":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    latest = int((tmp_path / "non_persistent" / TRACKER).read_text())
    assert latest == max(expected)
    assert list(run_launch(*command, "--train-iters 5 --save", tmp_path).losses) == [5]


def test_baseline_rerun_is_not_redirected(tmp_path):
    launch_without_plugin(HALFWAY, "--save", tmp_path)
    assert list(run_launch(HALFWAY, "--save", tmp_path).losses) == [1, 2]
    assert not (tmp_path / "replaced").exists()
