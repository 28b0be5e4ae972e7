"""CPU implementations of the parts of `torch.cuda` that Megatron calls.

`torch.cuda.is_available()` stays False, so torch itself uses its CPU paths.
"""

import contextlib
import functools
import os
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # It indexes torch's functions on import, and must find the originals.
import torch.utils._device

from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function


def _ignore_call(*args: Any, **kwargs: Any) -> None:
    pass


class _Event:
    """CPU operations are synchronous, so every event is complete."""

    __init__ = record = wait = synchronize = _ignore_call

    def query(self) -> bool:
        return True


class _Stream:
    __init__ = wait_event = wait_stream = synchronize = _ignore_call

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


_STREAM = _Stream()
_PROPERTIES = SimpleNamespace(name="CPU", major=0, minor=0, total_memory=0)
CUDA_API: dict[str, Any] = {
    **dict.fromkeys(("set_device", "synchronize", "set_stream"), _ignore_call),
    **dict.fromkeys(("range_push", "range_pop"), _ignore_call),
    "current_device": lambda: 0,
    "Event": _Event,
    "Stream": _Stream,
    "current_stream": lambda device=None: _STREAM,
    "default_stream": lambda device=None: _STREAM,
    "stream": lambda stream: contextlib.nullcontext(),
    "is_current_stream_capturing": lambda: False,
    "get_device_properties": lambda device=None: _PROPERTIES,
    "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
    "memory_stats": lambda device=None: defaultdict(int),
    "device_memory_used": lambda device=None: 0,
    "manual_seed": torch.default_generator.manual_seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
}


def emulate_cuda() -> None:
    # TORCHDYNAMO_DISABLE has no effect on functions that are already decorated.
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        torch.compiler.set_stance("force_eager")
    for name in CUDA_API:
        _replace_cuda_function(name)
    # `with torch.device(...)` caches the factory functions, and must cache the originals.
    torch.utils._device._device_constructors()
    apply_patch("cpu_factories", _wrap_factory)
    apply_patch("cpu_to", _wrap_device_move)
    apply_patch("cpu_tensor_type", _wrap_tensor_type)
    apply_patch("cpu_tensor_transfers", lambda original: lambda tensor, *args, **kwargs: tensor)


def _replace_cuda_function(name: str) -> None:
    apply_patch(
        "cpu_cuda_api",
        lambda original: CUDA_API[name],
        attribute=name,
        condition=lambda module: hasattr(module, name),
    )


def is_cuda_device(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _wrap_factory(original: Function) -> Function:
    @functools.wraps(original)
    def create_cpu_tensor(*args: Any, **kwargs: Any) -> Any:
        if is_cuda_device(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    return create_cpu_tensor


def _wrap_device_move(original: Function) -> Function:
    def move_to_cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and is_cuda_device(args[0]):
            args = ("cpu", *args[1:])
        elif is_cuda_device(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return original(self, *args, **kwargs)

    return move_to_cpu


def _wrap_tensor_type(original: Function) -> Function:
    def translate_type_name(self: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return original(self).replace("torch.", "torch.cuda.")
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.")
        return original(self, dtype, *args, **kwargs)

    return translate_type_name
