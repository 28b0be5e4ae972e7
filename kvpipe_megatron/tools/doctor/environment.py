"""Inspects this machine for `kvpipe doctor`. Any library may be missing or broken."""

import importlib
import importlib.util
import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts import bootstrap, cpu
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from kvpipe_megatron.inputs.megatron.settings import read_settings
from kvpipe_megatron.planning.capabilities import UnsupportedFeature
from kvpipe_megatron.tools.doctor.launch import ASCEND_KERNEL_FLAGS, SelfTestModel
from kvpipe_megatron.tools.train.launch import APEX_KERNEL, ENTRY_SCRIPT
from kvpipe_megatron.version import __version__

_SCRIPT = "pretrain_gpt.py"
_LOCAL_SPEC_FLAGS = ("--transformer-impl", "local", "--no-rope-fusion", "--no-persist-layer-norm")


class EnvironmentReport:
    """Loads the host in `checkout` as a launch of `model` with `user_flags`, once per process."""

    def __init__(self, checkout: Path | None, model: SelfTestModel, user_flags: Sequence[str]):
        self.checkout, self.model, self.user_flags = checkout or _find_checkout(), model, user_flags
        self.is_mindspeed = bool(self.checkout and (self.checkout / "mindspeed_llm").is_dir())
        self.script = self.checkout / _SCRIPT if self.checkout else ENTRY_SCRIPT
        self.first_error: str | None = None  # the first finding that rules out a launch
        self.flags: list[str] = []  # for the devices and libraries found
        self.settings: dict[str, Any] = {}  # the self-test's Megatron arguments
        self.unsupported_features: tuple[UnsupportedFeature, ...] = ()
        python = f"{platform.python_version()} ({sys.executable})"
        self.findings = {"KV-Pipe": __version__, "Python": python}
        if self.checkout:
            sys.path.insert(0, str(self.checkout.resolve()))
        self._add_finding("Host", self._describe_host)
        self._add_finding("torch", _get_torch_version)
        self._add_finding("Device", self._select_devices)
        # MindSpeed's adaptor reads the command line as it is imported.
        sys.argv = [str(self.script), *model.build_argv([*self.flags, *user_flags])]
        self._add_finding("megatron-core", self._load_megatron)
        if self.is_mindspeed:  # it stubs Transformer Engine and Apex
            self._add_finding("torch_npu", lambda: importlib.import_module("torch_npu").__version__)
        else:
            self._add_finding("Transformer Engine", self._probe_transformer_engine)
            self._add_finding("Apex", self._probe_apex)
        self._add_finding("Model hooks", _install_model_hooks)
        self._add_finding("Launch hooks", self._install_launch_hooks)
        self._add_finding("Features", self._list_features)

    def _add_finding(self, label: str, probe: Callable[[], str]) -> None:
        """Store `probe()` under `label`, unless an earlier probe, on which it depends, failed."""
        if self.first_error:
            self.findings[label] = "not checked"
            return
        try:
            self.findings[label] = probe()
        except (Exception, SystemExit) as error:
            self.findings[label] = f"FAILED: {format_error(error)}"
            self.first_error = f"{label}: {format_error(error)}"

    def _describe_host(self) -> str:
        if self.checkout is None:
            return "the megatron-core wheel" if _has_package("megatron") else "none found"
        if not (self.checkout / _SCRIPT).is_file():
            raise KVPipeError(f"{self.checkout} has no {_SCRIPT}. Pass the root of a checkout.")
        name = "MindSpeed-LLM" if self.is_mindspeed else "Megatron-LM"
        return f"{name} in {self.checkout.resolve()}"

    def _select_devices(self) -> str:
        import torch

        count = cpu.count_accelerators()
        if self.is_mindspeed:
            self.flags += ASCEND_KERNEL_FLAGS.split()
        if not count:
            self.flags += ["--distributed-backend", "gloo"]
            return "CPU, as torch sees no GPU or NPU"
        devices = getattr(torch, "cuda" if torch.cuda.is_available() else "npu")
        if devices is not torch.cuda and not self.is_mindspeed:
            raise KVPipeError("Ascend NPUs need MindSpeed-LLM. Pass it as --checkout.")
        if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > count:
            raise KVPipeError(
                f"This node has {ranks} ranks and {count} device(s), but each rank needs its own. "
                f"Give torchrun --nproc-per-node {count}."
            )
        device = devices.get_device_properties(int(os.environ.get("LOCAL_RANK", "0")))
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        if {"--bf16", "--fp16"}.isdisjoint(self.user_flags):
            predates_bf16 = devices is torch.cuda and not self.is_mindspeed and device.major < 8
            self.flags.append("--fp16" if predates_bf16 else "--bf16")
        return f"{count} x {device.name}, {device.total_memory / 2**30:.0f} GiB each"

    def _load_megatron(self) -> str:
        if not _has_package("megatron"):
            raise KVPipeError(
                "It is not installed. Pass a --checkout that has the megatron package, or "
                "run `pip install '.[train]'` in KV-Pipe's checkout."
            )
        bootstrap.install_launch_hooks()
        if self.is_mindspeed:
            importlib.import_module("mindspeed_llm")  # which runs its adaptor
        from kvpipe_megatron.hosts.mcore import compat

        compat.validate_megatron_core()
        return f"{compat.package_info.__version__} ({Path(compat.package_info.__file__).parent})"

    def _probe_transformer_engine(self) -> str:
        if reason := _get_import_error("transformer_engine.pytorch"):
            self.flags += _LOCAL_SPEC_FLAGS
            return reason
        return str(sys.modules["transformer_engine"].__version__)

    def _probe_apex(self) -> str:
        if reason := _get_import_error(APEX_KERNEL):
            self.flags.append("--no-gradient-accumulation-fusion")
        return reason or "its gradient accumulation fusion is installed"

    def _install_launch_hooks(self) -> str:
        from kvpipe_megatron.hosts.mcore import compat

        if self.checkout is None and compat.SERIES < (0, 19):
            raise KVPipeError(
                "This wheel has no training loop, so only the Python API works with it. Give "
                "`kvpipe doctor` a Megatron-LM checkout."
            )
        importlib.import_module("megatron.training")  # the hooks follow its import
        if self.checkout is None:
            return "in place, for `kvpipe train`"
        if b"kvpipe_megatron" in self.script.read_bytes():
            return f"in place, and {_SCRIPT} is patched to load them"
        return f"in place, for `torchrun -m kvpipe_megatron {_SCRIPT}`"

    def _list_features(self) -> str:
        """Complete `flags`, and list their features that this host does not support."""
        from kvpipe_megatron.hosts.detection import get_host
        from kvpipe_megatron.hosts.mcore import compat

        if compat.SERIES >= (0, 13):
            self.flags += self.model.get_no_rope_flags()
        self.flags += self.user_flags
        self.settings = read_settings(parse_launch_line(self.model.build_argv(self.flags)))
        features = get_host().find_unsupported_features(SimpleNamespace(**self.settings))
        self.unsupported_features = features
        return "\n".join(map(str, features)) or "no setting rules out a kind of plan"


def format_error(error: BaseException) -> str:
    """Return the message of `error`, with its type unless it is a KVPipeError."""
    if isinstance(error, SystemExit) and isinstance(error.__context__, KVPipeError):
        error = error.__context__
    return str(error) if isinstance(error, KVPipeError) else f"{type(error).__name__}: {error}"


def _find_checkout() -> Path | None:
    """Return the checkout that the job scripts would use, or else the one on the import path."""
    mindspeed, megatron = os.environ.get("MINDSPEED_LLM_DIR"), os.environ.get("MEGATRON_LM_DIR")
    preferred = mindspeed if _has_package("torch_npu") else megatron
    if configured := preferred or megatron or mindspeed:
        return Path(configured)
    for package in filter(_has_package, ("mindspeed_llm", "megatron")):
        spec = importlib.util.find_spec(package)
        for directory in getattr(spec, "submodule_search_locations", ()):
            if (Path(directory).parent / _SCRIPT).is_file():
                return Path(directory).parent
    return None


def _has_package(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _get_torch_version() -> str:
    if not _has_package("torch"):
        raise KVPipeError(
            "It is not installed. Planning works without it. To train, use the environment of "
            "your Megatron, or run `pip install '.[train]'` in KV-Pipe's checkout."
        )
    return str(importlib.import_module("torch").__version__)


def _get_import_error(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and module.startswith(error.name or module):
            return "not installed" if cpu.count_accelerators() else "not used on CPU"
        return f"cannot be imported ({format_error(error)})"
    return None


def _install_model_hooks() -> str:
    from kvpipe_megatron.hosts.detection import get_host

    get_host().install_model_hooks()
    return "in place"
