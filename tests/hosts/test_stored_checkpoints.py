"""Checkpoints of earlier releases. Every release must open them: never regenerate them."""

from pathlib import Path

import pytest

from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import run_launch

DATA = Path(__file__).with_name("data")
# They are step 2 of a launch with these flags and `--kv-pipe --kv-pipe-layers 3-4`.
FLAGS = """
    --num-layers 4 --hidden-size 8 --ffn-hidden-size 8 --kv-channels 4 --vocab-size 100
    --qk-layernorm --use-distributed-optimizer
"""
STEP_4_LOSS = 4.679987


@pytest.mark.parametrize("checkpoint_format", ["torch_dist", "torch"])
def test_version_1_checkpoint_resumes(checkpoint_format):
    if get_megatron_series() < (0, 21):
        pytest.skip("megatron-core 0.21 wrote them")
    directory = DATA / f"{checkpoint_format}-record-1"
    resumed = run_launch(FLAGS, f"--ckpt-format {checkpoint_format} --load", directory)
    assert "Shared layers  3-4 " in resumed.log
    assert resumed.losses[4][0] == pytest.approx(STEP_4_LOSS, rel=1e-5)


def test_version_2_checkpoint_resumes_with_same_flags():
    """The bare flag chose a cut between sublayers, to which the optimizer's state is tied."""
    if get_megatron_series() < (0, 21):
        pytest.skip("megatron-core 0.21 wrote it")
    resumed = run_launch(FLAGS, "--kv-pipe --load", DATA / "torch_dist-record-2")
    assert "to [2.5, 1.5]" in resumed.log
    assert resumed.losses[4] == pytest.approx((4.663844, 0.429), rel=1e-5)
