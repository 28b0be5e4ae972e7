"""Starts the ranks of a device test, each in a process of its own."""

import functools
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

from kvpipe_megatron.tools.train.ranks import start_rendezvous_store
from tests.support.launches import build_argv
from tests.support.paths import REPOSITORY_ROOT

RANK_MODULE = "tests.support.device_rank"
LOCAL_SPEC = (
    "--transformer-impl local --no-rope-fusion --no-persist-layer-norm "
    "--no-masked-softmax-fusion --no-gradient-accumulation-fusion"
)
HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"
TIMEOUT_SECONDS = 300


@functools.cache
def can_run_code(code):
    """Run `code` in a subprocess, which keeps CUDA out of the test process."""
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def skip_without_gpu():
    # Checking for the driver first avoids importing torch on a machine without one.
    if not (any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))) and can_run_code(HAS_GPU)):
        pytest.skip("no GPU")


class Device:
    def __init__(self, flags, kernel, **environment):
        self.flags, self.kernel, self.environment = flags, kernel, environment

    def run_task(self, task, *flags, world_size=1):
        """Run device_rank's `task` with `flags` on `world_size` ranks, and return their output."""
        with ExitStack() as exit_stack:
            environment = {
                **os.environ,
                **exit_stack.enter_context(start_rendezvous_store()),
                **self.environment,
            }
            log = exit_stack.enter_context(tempfile.TemporaryFile("a+"))
            ranks = []
            for rank in range(world_size):
                process = subprocess.Popen(
                    [sys.executable, "-m", RANK_MODULE, task, *build_argv(*flags, self.flags)],
                    env=environment | _build_node_environment(rank, world_size),
                    cwd=REPOSITORY_ROOT,
                    stdout=log,
                    stderr=log,
                )
                ranks.append(exit_stack.enter_context(process))
                exit_stack.callback(process.kill)
            succeeded = all(process.wait(TIMEOUT_SECONDS) == 0 for process in ranks)
            log.seek(0)
            output = log.read()
        assert succeeded, output[-6000:]
        return output


def _build_node_environment(rank, world_size):
    """NCCL rejects two ranks on one GPU unless they have different host IDs and use sockets."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(world_size),
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "NCCL_HOSTID": f"node-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def get_device(name):
    if name == "engine_on_cpu":
        source = os.environ.get("TRANSFORMER_ENGINE_DIR") or pytest.skip(
            "no TRANSFORMER_ENGINE_DIR"
        )
        flags = "--distributed-backend gloo --attention-backend unfused"
        return Device(flags, "TEDotProductAttention", ENGINE_ON_CPU=source, CUDA_VISIBLE_DEVICES="")
    skip_without_gpu()
    flags = "--distributed-backend nccl"
    if name == "local":
        return Device(f"{flags} {LOCAL_SPEC}", "FusedAttention")
    if not can_run_code("import transformer_engine.pytorch"):
        pytest.skip("no Transformer Engine")
    if not can_run_code("import torch, fused_weight_gradient_mlp_cuda"):
        flags += " --no-gradient-accumulation-fusion"
    return Device(flags, "TEDotProductAttention")
