"""A test double for torch_npu: one Ascend 910B that is really the CPU.

It lets MindSpeed-LLM's patches, flags and data flow run. It says nothing of kernels or HCCL.
"""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import npu_operators
import torch
from npu_operators import npu_fusion_attention, npu_fusion_attention_grad, npu_rms_norm, npu_swiglu

from kvpipe_megatron.hosts.cpu import cuda_emulation, megatron_patches
from kvpipe_megatron.hosts.patching import register_post_import_hook, replace_attribute
from kvpipe_megatron.hosts.workarounds import library_versions

__all__ = ["npu", "npu_fusion_attention", "npu_fusion_attention_grad", "npu_rms_norm", "npu_swiglu"]
__version__ = "2.7.1"
unsupported_dtype = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]
DEVICE_NAME = "Ascend910B2"


def _create_module(name, **attributes):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


class _TorchairFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """torchair, which MindSpeed imports and eager training never calls."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "torchair":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def get_mock_attribute(name):
            # MindSpeed searches every module for the names that it patches.
            if sys._getframe(1).f_globals["__name__"].endswith(("patch_utils", "inspect")):
                raise AttributeError(name)
            return mock.MagicMock(name=name)

        module.__getattr__ = get_mock_attribute


def _is_device(device, is_cuda=cuda_emulation.is_cuda_device):
    return is_cuda(device) or (isinstance(device, str) and device.startswith("npu"))


def _patch_operator_builder(builder):
    replace_attribute(builder.MindSpeedOpBuilder, "load", lambda self, verbose=True: npu_operators)


cuda_emulation.is_cuda_device = _is_device
cuda_emulation.emulate_cuda()
library_versions.patch_library_calls()
torch.Tensor.npu = torch.Tensor.cuda

npu = torch.npu = _create_module(
    "torch_npu.npu",
    **{
        name: getattr(torch.cuda, name)
        for name in cuda_emulation.CUDA_API
        if hasattr(torch.cuda, name)
    },
    is_available=lambda: True,
    device_count=lambda: 1,
    get_device_name=lambda device=None: DEVICE_NAME,
    default_generators=[torch.default_generator],
    device=contextlib.nullcontext,
    _lazy_call=lambda call: call(),
)
_C = mock.NonCallableMock()
_C._distributed_c10d.ProcessGroupHCCL.Options = object  # none, as the groups are gloo's
__path__ = []
_create_module("torch_npu.contrib", transfer_to_npu=None)
_create_module("torch_npu.utils")
_create_module("torch_npu.utils.collect_env", get_cann_version=lambda: "8.5.0")
_create_module("acl", get_soc_name=lambda: DEVICE_NAME)
sys.meta_path.append(_TorchairFinder())

register_post_import_hook("mindspeed.op_builder.builder", _patch_operator_builder)
megatron_patches.patch_gloo_communication()
