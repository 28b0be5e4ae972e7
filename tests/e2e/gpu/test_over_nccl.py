"""K/V and their gradients cross real NCCL transfers, between ranks that share one GPU."""

import pytest

from tests.support.devices import get_device
from tests.support.launches import MODEL, SCRIPT, parse_logged_steps

pytestmark = pytest.mark.gpu
SEQ1F1B = "--kv-pipe-schedule seq1f1b --kv-pipe-seq-chunks 2"


@pytest.fixture(params=["local", "transformer_engine"])
def device(request):
    return get_device(request.param)


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (2, "--bf16"),
        (2, "--bf16 --kv-pipe-repartition off"),
        (2, "--fp16 --num-layers-per-virtual-pipeline-stage 1"),
        (2, f"--fp16 {SEQ1F1B}"),
        (2, "--recompute-granularity full --recompute-method block --recompute-num-layers 1"),
        (4, "--fp16 --tensor-model-parallel-size 2 --sequence-parallel"),
    ],
)
def test_loss_and_gradients_match_reference(device, world_size, flags):
    report = device.run_task("doctor", flags, world_size=world_size)
    assert "PASSED" in report
    assert "K/V cross every stage boundary" in report
    print(report)


def test_resume_with_cut_layer_matches_loss(device, tmp_path):
    def run_training(*flags):
        optimizer = "--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable"
        sharing = "--bf16 --kv-channels 16 --kv-pipe"
        return device.run_task("train", SCRIPT, MODEL, optimizer, sharing, *flags, world_size=2)

    uninterrupted = parse_logged_steps(
        run_training("--kv-pipe-repartition off --kv-pipe-layers 5,8 --save", tmp_path)
    )
    cut = "--kv-pipe-repartition halves --kv-pipe-min-gain 0 --kv-pipe-min-move-gain 0"
    log = run_training(cut, "--ckpt-step 2 --load", tmp_path)
    assert "5a" in log
    resumed = parse_logged_steps(log)
    assert list(resumed) == [3, 4]
    for step, logged in resumed.items():
        assert logged == pytest.approx(uninterrupted[step], rel=5e-3)
