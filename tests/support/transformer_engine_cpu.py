"""Runs Transformer Engine's own Python on CPU, with plain torch instead of its compiled kernels.

Its modules, autograd functions, layout detector and checkpoint state are the real ones. This does
not test the kernels themselves, and attention takes the unfused path.
"""

import enum
import functools
import importlib
import os
import re
import sys
import typing
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import torch

from kvpipe_megatron.hosts import cpu
from kvpipe_megatron.hosts.patching import (
    register_post_import_hook,
    replace_attribute,
    wrap_attribute,
)
from kvpipe_megatron.hosts.workarounds import torch_fallbacks


def create_enums(checkout):
    """Return the extension's enums, with the members that the Python code in `checkout` uses."""
    source = Path(checkout, "transformer_engine", "pytorch")
    constants = (source / "constants.py").read_text()
    header = source.parent / "common" / "include" / "transformer_engine" / "fused_attn.h"
    backends = header.read_text().partition("enum NVTE_Fused_Attn_Backend")[2].partition("}")[0]
    members = {
        "DType": list(dict.fromkeys(re.findall(r"tex\.DType\.(k\w{2,})", constants))),
        "NVTE_Fused_Attn_Backend": {
            name: int(value) for name, value in re.findall(r"(\w+) = (-?\d+)", backends)
        },
    }
    return {name: enum.IntEnum(name, values) for name, values in members.items()}


# The kernels have the names and positional arguments of the compiled extension.
def generic_gemm(a, transposes_a, b, transposes_b, out, _, __, bias, *rest, **___):
    """With cuBLAS's operand order. A weight gradient's call also gives the bias's."""
    _, _, _, is_gradient, _, _, accumulates, _ = rest
    bias_gradient = None
    if transposes_b:
        result = b.flatten(0, -2).T.float() @ a.flatten(0, -2).float()
        bias_gradient = None if bias is None else b.flatten(0, -2).sum(0)
    else:
        result = b @ (a.T if transposes_a else a)
        result = result if bias is None or is_gradient else result + bias
    if out is not None:
        result = out.add_(result) if accumulates else out.copy_(result)
    return result.to(b.dtype) if out is None else out, bias_gradient, None, None


def rmsnorm_fwd(x, weight, epsilon, *_):
    scale = (x.float().square().mean(-1) + epsilon).rsqrt()
    return (x * scale[..., None] * weight).to(x.dtype), None, scale.flatten()


def rmsnorm_bwd(gradient, x, scale, weight, *_):
    normed = x.flatten(0, -2) * scale[:, None]
    gradient = gradient.reshape(normed.shape).float()
    inner = gradient * weight
    input_gradient = (inner - normed * (inner * normed).mean(-1, keepdim=True)) * scale[:, None]
    return input_gradient.to(x.dtype).view(x.shape), (gradient * normed).sum(0).to(weight.dtype)


def fused_rope_forward(x, angles, *_):
    first, second = x.chunk(2, -1)
    angles = angles[: len(x)]
    rotated = x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return rotated.to(x.dtype).contiguous()


def fused_rope_backward(gradient, angles, *_):
    return fused_rope_forward(gradient, -angles)


def multi_tensor_l2norm(_, __, tensors, *___):
    return torch.stack([tensor.norm() for tensor in tensors[0]]).norm()[None], None


def multi_tensor_scale(_, __, tensors, scale):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source * scale)


@torch.no_grad()
def multi_tensor_adam(_, __, tensors, rate, beta1, beta2, epsilon, step, ___, ____, decay):
    for gradient, weight, mean, square in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + epsilon)
        weight -= rate * (update + decay * weight)


def wgrad_gemm_accum_fp32(inputs, gradient, main_grad):
    """Replaces Apex's kernel of this name."""
    main_grad += gradient.flatten(0, -2).T.float() @ inputs.flatten(0, -2).float()


_KERNELS = (
    *(generic_gemm, rmsnorm_fwd, rmsnorm_bwd, fused_rope_forward, fused_rope_backward),
    *(multi_tensor_l2norm, multi_tensor_scale, multi_tensor_adam, wgrad_gemm_accum_fp32),
)


def install_cpu_kernels(checkout):
    cpu.install()
    del sys.modules["transformer_engine"]  # the CPU back end hides it, and asks for the local spec
    torch_fallbacks.WITHOUT_TRANSFORMER_ENGINE.clear()
    del torch_fallbacks.WITHOUT_APEX["gradient_accumulation_fusion"]
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_MASKED_SOFTMAX_FUSION="0")
    sys.path.insert(0, checkout)

    kernels = mock.MagicMock(__name__="kernels", __spec__=ModuleSpec("kernels", None))
    kernels.configure_mock(**{kernel.__name__: kernel for kernel in _KERNELS})
    kernels.configure_mock(**create_enums(checkout))
    kernels.__all__ = ["layernorm_fwd", "layernorm_bwd", "get_cudnn_version", *dir(kernels)]
    kernels.get_cudnn_version.return_value = kernels.get_cublasLt_version.return_value = 91000
    for name in ("transformer_engine_torch", "fused_weight_gradient_mlp_cuda"):
        sys.modules[name] = kernels
    for name in ("onnx", "onnx.defs", "onnxscript"):
        sys.modules.setdefault(name, mock.MagicMock(__spec__=None))
    register_post_import_hook("transformer_engine.common", _disable_extension_loading)
    register_post_import_hook("transformer_engine.pytorch.quantized_tensor", _patch_type_hints)
    register_post_import_hook("transformer_engine.pytorch.utils", _patch_device_lookup)
    register_post_import_hook(
        "transformer_engine.pytorch.attention.dot_product_attention.utils", _patch_layout_check
    )
    torch.Tensor.is_cuda = property(_is_caller_transformer_engine)
    torch.cuda.is_available = _is_caller_transformer_engine

    version = Path(checkout, "build_tools", "VERSION.txt").read_text().strip()
    wrap_attribute(
        metadata,
        "version",
        lambda original: lambda name: version if "engine" in name else original(name),
    )
    importlib.import_module("transformer_engine.pytorch")
    sys.modules["transformer_engine"].TE_DEVICE_TYPE = "cpu"  # its setting for other accelerators


def _disable_extension_loading(common):
    replace_attribute(common, "load_framework_extension", lambda framework: None)


def _patch_type_hints(quantized_tensor):
    """On Python 3.15, `get_type_hints` resolves a name in `torch.Tensor`'s hints to a method."""
    if hasattr(quantized_tensor, "get_type_hints"):
        quantized_tensor.get_type_hints = functools.partial(typing.get_type_hints, localns={})


def _patch_device_lookup(utils):
    replace_attribute(utils, "canonicalize_device", lambda device: torch.device("cpu"))


def _is_caller_transformer_engine(*_):
    return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")


def _patch_layout_check(utils):
    """Assert the layout's label: cuDNN derives strides from it, unlike the unfused attention."""

    def wrap_get_layout(get_layout):
        def get_checked_layout(*args, **kwargs):
            name, *tensors = result = get_layout(*args, **kwargs)
            is_separate = name.count("_") == 2
            assert not is_separate or all(tensor.is_contiguous() for tensor in tensors[:3]), name
            return result

        return get_checked_layout

    wrap_attribute(utils, "get_qkv_layout", wrap_get_layout)
