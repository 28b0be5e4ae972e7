"""A job as a user starts it: the bare flag, a real tokenizer, real text and whole processes."""

import math
import os
import re
import subprocess
from pydoc_data.topics import topics

from tests.support.launches import get_model_with_tokenizer, parse_logged_steps

DOCUMENTS = list(topics.values())  # Python's language reference
_TIMEOUT_SECONDS = 900
_TOKEN_COUNT = 49152


def run_command(command, cwd=None):
    """Return the standard output and standard error of a command that must succeed on CPU."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout + result.stderr


def assert_resume_matches_training(run_training, checkpoint_directory):
    """`run_training(*flags)` returns a run's log. Return the losses of the uninterrupted run."""
    model = get_model_with_tokenizer().replace("--mock-data", "")
    flags = (model, "--kv-pipe --train-iters 6 --save-interval 3 --lr 0.05")
    log = run_training(*flags, "--save", checkpoint_directory)
    steps = parse_logged_steps(log)
    assert "validation loss" in log
    assert abs(steps[1][0] - math.log(_TOKEN_COUNT)) < 0.1, steps
    assert steps[6][0] < steps[1][0] - 0.3, steps
    # The LM head outweighs all layers, so a launch that changes nothing was not planned.
    assert re.search(r"^Changed +layers ", log, re.MULTILINE), log[-4000:]

    resumed = parse_logged_steps(run_training(*flags, "--ckpt-step 3 --load", checkpoint_directory))
    assert list(resumed) == [4, 5, 6]
    # Before 0.21, the log averages the losses of a run's first two iterations.
    assert (resumed[4], resumed[6]) == (steps[4], steps[6])
    return steps
