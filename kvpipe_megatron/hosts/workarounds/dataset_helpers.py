"""Skips the build of Megatron's C++ dataset helpers: a wheel has them, but has no Makefile."""

import importlib.metadata
import importlib.util
import sys
from importlib.machinery import PathFinder

from kvpipe_megatron.hosts.patch_registry import apply_patch

_EXTENSION = "megatron.core.datasets.helpers_cpp"


def patch_dataset_helpers() -> None:
    apply_patch(
        "dataset_helpers",
        lambda original: lambda: None,
        lazy=True,
        condition=lambda module: importlib.util.find_spec(_EXTENSION) or _load_wheel_extension(),
    )


def _load_wheel_extension() -> bool:
    """For an unbuilt checkout. The extension's functions are the same in all supported versions."""
    wheels = importlib.metadata.distributions(name="megatron-core")
    directories = [str(wheel.locate_file("megatron/core/datasets")) for wheel in wheels]
    spec = PathFinder.find_spec(_EXTENSION, directories)
    if spec is None or spec.loader is None:
        return False
    sys.modules[_EXTENSION] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_EXTENSION])
    return True
