"""Gradients and resumes on one GPU, and on Transformer Engine's Python with kernels in torch."""

import pytest

from tests.support.devices import get_device
from tests.support.launches import MODEL, SCRIPT, parse_logged_steps


@pytest.fixture(
    params=[
        pytest.param("local", marks=pytest.mark.gpu),
        pytest.param("transformer_engine", marks=pytest.mark.gpu),
        pytest.param("engine_on_cpu", marks=pytest.mark.checkout),
    ]
)
def device(request):
    return get_device(request.param)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("doctor", "--micro-batch-size 1"),
        ("doctor-with-crossings", "--qk-layernorm"),
        ("doctor-with-crossings", "--kv-pipe-schedule seq1f1b --kv-pipe-seq-chunks 2"),
        (
            "doctor-with-crossings",
            "--kv-pipe-schedule seq1f1b --position-embedding-type learned_absolute "
            "--num-query-groups 8 --attention-output-gate",
        ),
        ("doctor-with-crossings", "--kv-pipe-schedule seq1f1b --num-query-groups 4"),
        (
            "doctor-with-crossings",
            "--recompute-granularity selective --recompute-modules core_attn layernorm mlp",
        ),
        (
            "doctor-with-crossings",
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        ),
    ],
)
def test_loss_and_gradients_match_reference(device, task, flags):
    report = device.run_task(task, flags)
    assert "PASSED" in report
    assert device.kernel in report
    print(report)


@pytest.mark.parametrize(
    ("flags", "sliced_blocks"),
    [
        (
            "--qk-layernorm --num-layers-per-virtual-pipeline-stage 1",
            "layer 2 attention, layer 3 attention, layer 4 attention",
        ),
        (
            "--num-layers-per-virtual-pipeline-stage 1 --recompute-granularity selective "
            "--recompute-modules core_attn layernorm mlp",
            "layer 2 mlp, layer 3 mlp, layer 4 attention",
        ),
        ("--qk-layernorm --kv-pipe-schedule seq1f1b --num-query-groups 4", "layer 3 attention"),
    ],
)
def test_slices_on_two_ranks_match_reference(device, flags, sliced_blocks):
    report = device.run_task("doctor", flags, world_size=2)
    assert "PASSED" in report
    assert sliced_blocks in report
    print(report)


def test_slices_with_fp32_residual_match_reference(device):
    if device.kernel == "FusedAttention":
        pytest.skip("Megatron's local spec fails with an fp32 residual")
    flags = "--bf16 --fp32-residual-connection --num-layers-per-virtual-pipeline-stage 1"
    assert "PASSED" in device.run_task("doctor", flags, world_size=2)


def test_resume_after_dropping_kv_weights(device, tmp_path):
    def run_training(*flags):
        one_stage = "--pipeline-model-parallel-size 1 --kv-channels 16 --qk-layernorm"
        return parse_logged_steps(device.run_task("train", SCRIPT, MODEL, one_stage, *flags))

    unshared, shared = tmp_path / "stock", tmp_path / "shared"
    run_training("--exit-interval 2 --save", unshared)
    sharing = "--kv-pipe --kv-pipe-layers 5,7-8"
    drop = "--kv-pipe-drop-kv-weights --pretrained-checkpoint"
    uninterrupted = run_training(sharing, drop, unshared, "--save", shared)
    resumed = run_training("--kv-pipe --ckpt-step 2 --load", shared)
    assert list(resumed) == [3, 4]
    # GPU kernels need not be deterministic. The last norm depends on the optimizer's state.
    assert resumed[3] == pytest.approx(uninterrupted[3], rel=1e-3)
    assert resumed[4][1] == pytest.approx(uninterrupted[4][1], rel=2e-3)
