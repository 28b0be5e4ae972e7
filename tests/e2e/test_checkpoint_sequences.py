"""Seeded random sequences of launches never lose an iteration or silently change the model."""

import os
import random

import pytest
import torch
from safetensors.torch import load_file

from kvpipe_megatron.model_io.exporter import export_model
from tests.support.checkpoint_runs import hash_files, kill_during_save, launch_without_plugin
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import run_launch

SCHEDULE = "--train-iters 14 --save-interval 1 --eval-iters 0"
ONE_STEP = f"{SCHEDULE} --exit-interval 1"
# For a longer search: KVPIPE_TEST_SEEDS=20 pytest tests/e2e/test_checkpoint_sequences.py
SEEDS = range(int(os.environ.get("KVPIPE_TEST_SEEDS", "2")))


def get_options():
    # Initial weights depend on the partition, so it must be one that both formats can hold.
    repartition = "layers" if get_megatron_series() >= (0, 13) else "off"
    return {
        "kv_pipe": f"--kv-pipe --kv-pipe-layers 7-8 --kv-pipe-repartition {repartition}",
        "rotary_base": "--rotary-base 500",
    }


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return the directory and the logged steps of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("reference")
    return directory, run_launch(SCHEDULE, *get_options().values(), "--save", directory).losses


class Job:
    """One training run, and what its checkpoint directories are expected to hold."""

    def __init__(self, base_directory, reference, seed):
        self.base_directory, self.random = base_directory, random.Random(seed)
        self.reference_directory, self.reference_steps = reference
        self.options = {
            **get_options(),
            "format": f"--ckpt-format {('torch_dist', 'torch')[seed % 2]}",
        }
        self.load_directory = self.save_directory = base_directory / "run-0"
        self.iteration = 0
        self.saved_iterations = []  # the file hashes of each

    def get_flags(self, *omitted):
        options = {**self.options, "load": f"--load '{self.load_directory}'"}
        kept = [flags for name, flags in options.items() if name not in omitted]
        return (ONE_STEP, *kept, "--save", self.save_directory)

    def assert_trains_one_step(self, *flags):
        self.iteration += 1
        steps = run_launch(*flags).losses
        assert list(steps) == [self.iteration]
        # The gradient norm: some versions log a run's second loss as the mean of the first two.
        expected_norm = self.reference_steps[self.iteration][1]
        assert steps[self.iteration][1] == pytest.approx(expected_norm, abs=1.5e-3)
        self.saved_iterations.append(hash_files(self.get_latest_iteration(self.save_directory)))

    def assert_launch_rejected(self, message, *flags):
        before = hash_files(self.base_directory)
        assert message in run_launch(*flags).error_message
        assert hash_files(self.base_directory) == before

    def assert_iterations_preserved(self):
        existing = [hash_files(path) for path in self.base_directory.rglob("iter_*")]
        assert all(saved in existing for saved in self.saved_iterations)
        tracker = self.save_directory / "latest_checkpointed_iteration.txt"
        assert int(tracker.read_text()) == self.iteration

    def get_latest_iteration(self, directory):
        return directory / f"iter_{self.iteration:07d}"

    def rerun_command(self):
        self.assert_trains_one_step(*self.get_flags())

    def rerun_with_omitted_flags(self):
        names = self.random.sample(["load", "kv_pipe", "format"], self.random.randint(1, 2))
        self.assert_trains_one_step(*self.get_flags(*names))

    def rerun_with_omitted_model_flag(self):
        other = self.random.choice(["load", "kv_pipe", None])
        self.assert_launch_rejected("rotary_base=10000", *self.get_flags("rotary_base", other))

    def rerun_without_plugin(self):
        flags = self.get_flags("kv_pipe", "load")
        with pytest.raises(AssertionError, match=r"no K/V weights|size mismatch|'str' object"):
            launch_without_plugin(*flags, "--finetune --load", self.save_directory)

    def kill_during_save(self):
        if get_megatron_series() >= (0, 19):  # earlier versions write from spawned processes
            kill_during_save(self.iteration + 1, *self.get_flags())

    def resume_in_new_directory(self):
        self.load_directory = self.save_directory
        self.save_directory = self.base_directory / f"run-{len(self.saved_iterations)}"
        self.rerun_command()

    def load_other_run(self):
        flags = (*self.get_flags("load"), "--load", self.reference_directory)
        self.assert_launch_rejected("did not start from", *flags)

    def restart_from_earlier_iteration(self):
        self.rerun_command()
        self.iteration -= 1
        flags = (f"--ckpt-step {self.iteration} --load", self.save_directory)
        self.assert_trains_one_step(*self.get_flags("load"), *flags)

    def compare_export(self):
        weights = []
        for source in (self.save_directory, self.get_latest_iteration(self.reference_directory)):
            output_directory = self.base_directory / f"export-{len(weights)}"
            assert (
                export_model(source, output_directory).config.rope_parameters["rope_theta"] == 500
            )
            weights.append(load_file(output_directory / "model.safetensors"))
        torch.testing.assert_close(*weights)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_sequence_keeps_iterations_and_model(reference, tmp_path, seed):
    job = Job(tmp_path, reference, seed)
    actions = [
        *(job.rerun_command, job.kill_during_save, job.resume_in_new_directory, job.compare_export),
        *(job.rerun_with_omitted_flags, job.rerun_with_omitted_flags),
        *(job.rerun_with_omitted_model_flag, job.rerun_without_plugin),
        *(job.load_other_run, job.restart_from_earlier_iteration),
    ]
    job.random.shuffle(actions)
    for action in [job.rerun_command, *actions]:
        print(f"At iteration {job.iteration}: {action.__name__}")
        action()
        job.assert_iterations_preserved()
