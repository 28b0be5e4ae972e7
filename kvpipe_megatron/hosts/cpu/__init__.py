"""The CPU back end: Megatron over gloo on a machine that has no accelerator."""

import ctypes
import importlib.util
import logging
import os
import platform
import socket
import sys
import warnings

from kvpipe_megatron.hosts.patch_registry import record_patch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_EXPECTED_WARNINGS = (
    r".*(Transformer Engine|Apex|absl\.logging).* not installed",
    r"Only transformer-engine.* supports MoE experts",
    r"'pin_memory' argument is set",
    r"Failed to create unified memory mempool",
    r"MimoModelConfig is experimental",
)


def count_accelerators() -> int:
    """Return the number of CUDA or Ascend devices that this process can use."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if importlib.util.find_spec("torch_npu") is None:
        return 0
    npu = importlib.import_module("torch_npu").npu
    return npu.device_count() if npu.is_available() else 0


def install() -> None:
    """Let Megatron run on CPU, whether or not it is imported yet. A no-op on an accelerator."""
    if count_accelerators():
        return
    _set_environment_defaults()
    _configure_malloc()
    _hide_gpu_libraries()

    from kvpipe_megatron.hosts.cpu.cuda_emulation import emulate_cuda
    from kvpipe_megatron.hosts.cpu.megatron_patches import patch_megatron
    from kvpipe_megatron.hosts.workarounds.dataset_helpers import patch_dataset_helpers
    from kvpipe_megatron.hosts.workarounds.library_versions import patch_library_calls
    from kvpipe_megatron.hosts.workarounds.tensor_pickles import patch_tensor_pickling
    from kvpipe_megatron.hosts.workarounds.torch_fallbacks import patch_torch_fallbacks

    emulate_cuda()
    patch_megatron()
    patch_library_calls()
    patch_torch_fallbacks()
    patch_dataset_helpers()
    patch_tensor_pickling()


def get_loopback_interface() -> str:
    """Return the value of GLOO_SOCKET_IFNAME for the loopback interface."""
    return "lo0" if "lo0" in (name for _, name in socket.if_nameindex()) else "lo"


def _set_environment_defaults() -> None:
    # Compiling Megatron's fused functions for CPU takes minutes and a C++ compiler.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # `validate_args` requires this for tensor parallelism on any device.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    is_master_local = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    if is_master_local or os.environ.get("GROUP_WORLD_SIZE") == "1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", get_loopback_interface())


def _configure_malloc() -> None:
    """Cache freed memory as a device allocator does, to avoid page faults in every pass."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the maximum
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _hide_gpu_libraries() -> None:
    for name in ("transformer_engine", "apex"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    record_patch("cpu_hidden_libraries")
    for message in _EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
