"""Decide how many ranks `kvpipe train` starts and on which devices, then start them."""

import importlib.util
import math
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.cpu import get_loopback_interface
from kvpipe_megatron.inputs.megatron.known_flags import parse_known_flags
from kvpipe_megatron.inputs.megatron.yaml_config import read_config
from kvpipe_megatron.tools.train.ranks import run_ranks

MAX_RANKS = 64
APEX_KERNEL = "fused_weight_gradient_mlp_cuda"  # NVIDIA's; PyPI's `apex` is something else

ENTRY_SCRIPT = Path(__file__).with_name("script.py")
_DEMO = Path(__file__).with_name("demo.yaml")  # a link that puts the demo in the wheel
_PARALLEL_SIZES = (
    "pipeline_model_parallel_size",
    "tensor_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


def launch_training(config: str, flags: Sequence[str], rank_count: int | None = None) -> int:
    """Train from the YAML `config` and `flags` on `rank_count` ranks. Return the exit status."""
    if config == "demo" and not Path(config).is_file():
        config = str(_DEMO)
    stored = read_config(config)  # the ranks validate all other arguments
    defaults = {name: stored.get(name) for name in (*_PARALLEL_SIZES, "distributed_backend")}
    settings = parse_known_flags(flags, defaults, program="kvpipe train")
    world_size = choose_world_size(settings, rank_count)
    validate_training_wheel("train")

    import torch

    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    on_gpus = gpu_count >= world_size and settings["distributed_backend"] != "gloo"
    device = "GPU" if on_gpus else "CPU"
    print(f"kvpipe train: {world_size} rank(s) on {device} ({gpu_count} GPU(s) found)", flush=True)

    command = [sys.executable, "-m", "kvpipe_megatron", str(ENTRY_SCRIPT)]
    command += ["--kv-pipe-config", config, *flags]
    if not on_gpus:
        command += ["--distributed-backend", "gloo"]
    return run_ranks(command, world_size, build_rank_environment(world_size, on_gpus))


def choose_world_size(settings: Mapping[str, Any], requested: int | None) -> int:
    """Return `requested`, or else the ranks of one model replica under `settings`."""
    pp, tp, cp, ep = (_get_parallel_size(settings, name) or 1 for name in _PARALLEL_SIZES[:-1])
    expert_tp = _get_parallel_size(settings, _PARALLEL_SIZES[-1]) or tp
    replica_size = pp * math.lcm(tp * cp, ep * expert_tp)
    world_size = requested or replica_size
    if world_size % replica_size:
        raise KVPipeError(
            f"--nproc-per-node is {requested}, but one model replica takes {replica_size} ranks. "
            f"Give a multiple of {replica_size}."
        )
    if world_size > MAX_RANKS:
        raise KVPipeError(
            f"This job takes {world_size} ranks, and `kvpipe train` starts at most {MAX_RANKS}, "
            "all on this machine. Lower the parallel sizes, or use `torchrun -m kvpipe_megatron`."
        )
    return world_size


def build_rank_environment(world_size: int, on_gpus: bool) -> dict[str, str]:
    """Return `os.environ` for `world_size` local ranks, with no devices unless `on_gpus`."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(1 if on_gpus else max(1, cores // world_size)),
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "GLOO_SOCKET_IFNAME": get_loopback_interface(),
        "PYTHONUNBUFFERED": "1",
    }
    no_devices = {} if on_gpus else {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
    return {**defaults, **os.environ, **no_devices}


def _get_parallel_size(settings: Mapping[str, Any], name: str) -> int | None:
    value = settings.get(name)
    if value is None:
        return None
    if not str(value).isdecimal() or int(value) < 1:
        raise KVPipeError(f"{name} is {value!r}. Give an integer of 1 or more.")
    return int(value)


def validate_training_wheel(command: str) -> None:
    """Check that `kvpipe command` can run, without importing Megatron, which takes seconds."""
    has_packages = all(map(importlib.util.find_spec, ("torch", "psutil", "triton", "megatron")))
    training = importlib.util.find_spec("megatron.training") if has_packages else None
    if training is None or not Path(training.origin or "").with_name("models").is_dir():
        raise KVPipeError(
            f"`kvpipe {command}` needs torch, triton, psutil and megatron-core 0.19 or later, on "
            f"Linux with Python 3.12 or later (this is {platform.python_version()}). In KV-Pipe's "
            "checkout, run scripts/setup.sh or `pip install '.[train]'`. With an older "
            "Megatron-LM, start its own script: `torchrun -m kvpipe_megatron pretrain_gpt.py`."
        )
    datasets = Path(training.origin or "").parents[1] / "core/datasets"
    if not (any(datasets.glob("helpers_cpp*")) or (datasets / "Makefile").exists()):
        raise KVPipeError(
            f"`kvpipe {command}` needs Megatron's C++ dataset helpers, and {datasets} has none: "
            "pip leaves them out when it builds megatron-core with no compiler. Install g++ and "
            "Python's headers, then run `pip install --force-reinstall --no-deps --no-cache-dir "
            "megatron-core==VERSION`."
        )
