"""Runs MindSpeed-LLM's own `pretrain_gpt.py` on forked CPU ranks.

MindSpeed-LLM chooses its patches from the flags as it is imported, which takes seconds. So one
process imports it for a set of flags, and the ranks of many runs are forked from that one.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import shutil
import struct
import sys
import sysconfig
import tempfile
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import forked_ranks, launches

CHECKOUT = Path(os.environ.get("MINDSPEED_LLM_DIR", "unset")).resolve()
SCRIPT = CHECKOUT / "pretrain_gpt.py"
ASCEND_DOUBLE_DIRECTORY = Path(__file__).parent / "ascend_double"
NEEDS_CHECKOUT = [
    pytest.mark.checkout,
    pytest.mark.skipif("MINDSPEED_LLM_DIR" not in os.environ, reason="MINDSPEED_LLM_DIR is unset"),
]
# The flags that MindSpeed-LLM's example scripts use, around the model of the Megatron tests.
MODEL = f"""{launches.MODEL.replace("--mock-data", "")}
    --transformer-impl local --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu
    --use-fused-rotary-pos-emb --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --ckpt-format torch --num-workers 0
"""
END_OF_DOCUMENT = 250
ENVIRONMENT = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # The first run builds Megatron's dataset helpers in the checkout, for this Python.
    "MAKEFLAGS": f"LIBEXT={sysconfig.get_config_var('EXT_SUFFIX')}",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_FORK = multiprocessing.get_context("fork")


class HostProcess:
    def __init__(self, flags, *, plugin=True):
        _preload_libraries()
        self._pipe, child_pipe = _FORK.Pipe()
        self._process = _FORK.Process(target=_serve_requests, args=(child_pipe, flags, plugin))
        self._process.start()
        child_pipe.close()
        atexit.register(self.close)

    def close(self):
        self._process.kill()

    def run_on_ranks(self, world_size, function, *args):
        self._pipe.send((world_size, function, args))
        failure, results = self._pipe.recv()
        assert not failure, failure
        return results

    def run_launch(self, *late_flags, world_size=2, prepare=None):
        """`late_flags` come after the import, so they must be ones that choose no patch."""
        with tempfile.TemporaryDirectory() as directory:
            exit_statuses = self.run_on_ranks(
                world_size, _run_rank_launcher, launches.build_argv(*late_flags), directory, prepare
            )
            logs = [Path(directory, f"{rank}.log").read_text() for rank in range(world_size)]
        return launches.LaunchResult(exit_statuses, logs)


@functools.cache
def get_host_process(*flags, model=MODEL, plugin=True):
    return HostProcess(
        launches.build_argv(model, "--data-path", create_dataset(), *flags), plugin=plugin
    )


@functools.cache
def create_dataset():
    """Write a corpus in Megatron's indexed format. Mock data would exceed the vocabulary."""
    import numpy

    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    lengths = numpy.random.default_rng(0).integers(4, 20, 400, dtype="<i4")
    texts = [[*range(length, 2 * length - 1), END_OF_DOCUMENT] for length in lengths]
    starts = 4 * (lengths.cumsum(dtype="<i8") - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(texts), len(texts) + 1)
    tables = (lengths, starts, numpy.arange(len(texts) + 1, dtype="<i8"))
    Path(directory, "text.idx").write_bytes(header + b"".join(map(bytes, tables)))
    numpy.concatenate(texts).astype("<i4").tofile(Path(directory, "text.bin"))
    return Path(directory, "text")


def use_forked_writer():
    """On master, each distributed save would start a process that imports everything again."""
    spawning = sys.modules["mindspeed_llm.training.utils"]
    spawning.mp = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))


def has_flag(flag):
    return get_host_process().run_on_ranks(1, _has_flag, flag)[0]


def _has_flag(flag):
    from mindspeed_llm.tasks.megatron_adaptor_v2 import FeatureAdaptor

    return hasattr(FeatureAdaptor.get_mindspeed_llm_args(), flag[2:].replace("-", "_"))


@functools.cache
def _preload_libraries():
    assert "megatron" not in sys.modules, "run tests/hosts/mindspeed in a pytest session of its own"
    os.environ.update(ENVIRONMENT)
    for name in (
        *("torch.utils.cpp_extension", "torch.distributed.checkpoint", "torch._dynamo"),
        *("transformers.modeling_utils", "peft", "datasets", "einops"),
    ):
        importlib.import_module(name)
    gc.freeze()


def _serve_requests(pipe, flags, plugin):
    forked_ranks.CONTEXT, forked_ranks._start_server = _FORK, lambda: None
    launches.SCRIPT = SCRIPT
    failure = None
    try:
        _import_host(flags, plugin)
    except BaseException:
        failure = traceback.format_exc(limit=-6)
    while True:
        world_size, function, args = pipe.recv()
        try:
            pipe.send((failure, failure or forked_ranks.run_on_ranks(world_size, function, *args)))
        except AssertionError as error:
            pipe.send((str(error), None))


def _import_host(flags, plugin):
    warnings.simplefilter("ignore")
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # pytest's do not follow a dup2
    sys.path[:0] = [str(CHECKOUT), str(ASCEND_DOUBLE_DIRECTORY)]
    sys.argv = [str(SCRIPT), *flags]
    if plugin:
        importlib.import_module("kvpipe_megatron").install()
    importlib.import_module("mindspeed_llm")
    gc.freeze()


def _run_rank_launcher(late_flags, directory, prepare):
    try:
        return launches.run_launcher([*sys.argv[1:], *late_flags], directory, prepare)
    finally:
        for writer in multiprocessing.active_children():  # they would outlive a rank that is killed
            writer.kill()
