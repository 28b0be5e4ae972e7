"""What Megatron needs on CPU besides cuda_emulation.py. patches.yaml has the reasons."""

import logging
import multiprocessing
from argparse import Namespace
from types import ModuleType
from typing import Any

import torch

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.hosts.workarounds import torch_fallbacks


class _ModuleProxy:
    """A view of `module` with some `attributes` replaced, for one importer."""

    def __init__(self, module: ModuleType, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def patch_megatron() -> None:
    patch_gloo_communication()
    patch_argument_validation()
    apply_patch("cpu_rng_state", lambda original: _set_rng_state, lazy=True)
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(_is_relevant_log_record)
    apply_patch("cpu_checkpoint_writers", _wrap_multiprocessing, lazy=True, replace_aliases=False)
    apply_patch("cpu_cuda_extensions", _wrap_load_inline, lazy=True)
    apply_patch("cpu_fused_kernels", lambda original: lambda args: None, lazy=True)
    apply_patch("cpu_data_iterators", _wrap_build_iterators, lazy=True)


def patch_gloo_communication() -> None:
    apply_patch("cpu_send", _wrap_p2p_ops, lazy=True)
    apply_patch("cpu_expert_splits", lambda original: _convert_expert_splits, lazy=True)
    apply_patch("cpu_device_count", _wrap_torch, lazy=True, replace_aliases=False)


def patch_argument_validation() -> None:
    apply_patch("cpu_arguments", _wrap_validate_args, lazy=True)


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


def _is_relevant_log_record(record: logging.LogRecord) -> bool:
    return "CPU RNG state changed" not in record.getMessage()


def _convert_expert_splits(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _wrap_multiprocessing(module: ModuleType) -> _ModuleProxy:
    return _ModuleProxy(module, get_context=lambda method=None: multiprocessing.get_context("fork"))


def _wrap_torch(module: ModuleType) -> _ModuleProxy:
    cuda = _ModuleProxy(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
    return _ModuleProxy(module, cuda=cuda)


def _wrap_p2p_ops(original: Function) -> Function:
    def send_detached_tensor(*, tensor_send_next: Any, **kwargs: Any) -> Any:
        if tensor_send_next is not None:
            tensor_send_next = tensor_send_next.detach()  # a second reference to the storage
        return original(tensor_send_next=tensor_send_next, **kwargs)

    return send_detached_tensor


def _wrap_load_inline(original: Function) -> Function:
    def load_cpu_extension(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("with_cuda"):
            raise RuntimeError("with_cuda=True needs a GPU, and this run is on CPU.")
        return original(*args, **kwargs)

    return load_cpu_extension


def _wrap_validate_args(original: Function) -> Function:
    def validate_cpu_args(args: Namespace, *other_args: Any, **kwargs: Any) -> Any:
        for precision in ("fp8", "fp4"):
            if value := getattr(args, precision, None):
                raise KVPipeError(
                    f"--{precision}-format {value} needs a GPU, and this run is on CPU. Remove it."
                )
        vars(args).update(torch_fallbacks.WITHOUT_TRANSFORMER_ENGINE)
        vars(args).update(torch_fallbacks.WITHOUT_APEX, num_workers=0)
        return original(args, *other_args, **kwargs)

    return validate_cpu_args


def _wrap_build_iterators(original: Function) -> Function:
    def build_iterators_with_forked_rng(*args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            return original(*args, **kwargs)

    return build_iterators_with_forked_rng
