"""Unmodified Megatron on the CPU back end. Dropout is on unless a test turns it off.

With MEGATRON_LM_DIR set, these run that checkout's pretrain_gpt.py in place of the wheel.
"""

import os
import subprocess
import sys

import pytest

from tests.support.baseline_runs import run_baseline
from tests.support.forked_ranks import CHECKOUT, get_megatron_series

pytestmark = [pytest.mark.checkout] if CHECKOUT else []

PP = " --pipeline-model-parallel-size 2"
TP = " --tensor-model-parallel-size 2"
SHARDED_ADAM = " --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
MOE = " --num-experts 4 --moe-router-topk 2 --disable-bias-linear"
NO_DROPOUT = " --attention-dropout 0 --hidden-dropout 0"
SETUPS = {
    "pipeline": PP,
    "interleaved-fp16-legacy": PP
    + " --num-layers-per-virtual-pipeline-stage 1 --fp16 --loss-scale 1024 --ckpt-format torch",
    "sequence-parallel": TP + " --sequence-parallel",
    "sharded-adam-bf16": SHARDED_ADAM + " --bf16",
    "sharded-adam-legacy": SHARDED_ADAM + " --ckpt-format torch",
    "experts": MOE + " --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall",
}


def get_losses(world_size, *flags):
    # The wheel's script has a sample text, which is quicker to index than mock data.
    return run_baseline(world_size, "--mock-data" if CHECKOUT else "", *flags).losses


@pytest.mark.parametrize("setup", SETUPS)
def test_resume_matches_uninterrupted_losses(setup, tmp_path):
    expected = get_losses(2, SETUPS[setup], "--save", tmp_path)
    # 0.21 needs the flag to go back; before it, the legacy optimizer file follows the tracker.
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    resumed = get_losses(2, SETUPS[setup], "--ckpt-step 3 --load", tmp_path)
    assert list(resumed) == [4, 5, 6]
    # Some versions log a run's second loss as the mean of its first two.
    assert (resumed[4], resumed[6]) == (expected[4], expected[6])


@pytest.fixture(scope="module")
def single_rank_run(tmp_path_factory):
    """Flags that start from the same weights at any parallel size, and one rank's steps."""
    directory = tmp_path_factory.mktemp("weights")
    get_losses(1, "--train-iters 1 --save", directory)
    flags = (NO_DROPOUT, "--finetune --load", directory)
    return flags, get_losses(1, *flags)


@pytest.mark.parametrize("parallel", [PP, TP + " --sequence-parallel", SHARDED_ADAM])
def test_two_ranks_match_single_rank(single_rank_run, parallel):
    flags, expected = single_rank_run
    steps = get_losses(2, parallel, *flags)
    assert list(steps) == [1, 2, 3, 4, 5, 6]
    for step, (loss, gradient_norm) in expected.items():
        assert steps[step][0] == pytest.approx(loss, abs=2e-5)
        assert steps[step][1] == pytest.approx(gradient_norm, abs=1.1e-3)  # logged to 3 places


def test_recompute_preserves_dropout():
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    assert get_losses(1, recompute) == get_losses(1) != get_losses(1, NO_DROPOUT)


def test_install_after_megatron_import():
    if get_megatron_series() < (0, 21):
        pytest.skip("it cannot be imported by itself with the newest torch")
    script = """
import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_gelu import bias_gelu
from kvpipe_megatron.hosts import cpu
cpu.install()
bias_gelu(torch.zeros(2, device="cuda"), torch.ones(2).cuda())
assert not torch._dynamo.utils.counters["stats"], "it was compiled"
tracker = tensor_parallel.get_cuda_rng_tracker()
tracker.add("dropout", 7)
with tracker.fork("dropout"):
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))
"""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TORCHDYNAMO_DISABLE", None)
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_install_on_accelerator_is_no_op():
    script = """
import os, sys, torch
from kvpipe_megatron.hosts import cpu
torch.cuda.is_available, torch.cuda.device_count = (lambda: True), (lambda: 1)
def get_state():
    tables = (vars(torch), vars(torch.cuda), vars(torch.Tensor), os.environ, sys.modules)
    return [*map(dict, tables), list(sys.meta_path)]
before = get_state()
cpu.install()
assert get_state() == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
