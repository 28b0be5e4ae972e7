"""Keeps the shapes that Megatron 0.12 needs to load a distributed optimizer from `torch_dist`.

Megatron sets them as `Metadata.mcore_data`, which is not a field. Some versions of torch copy the
metadata with `dataclasses.replace` before they write it, so the saved checkpoint cannot be loaded.
"""

import dataclasses
from types import ModuleType, SimpleNamespace
from typing import Any

from kvpipe_megatron.hosts.patch_registry import apply_patch


def patch_metadata_copy() -> None:
    apply_patch(
        "checkpoint_metadata",
        _wrap_dataclasses,
        condition=lambda module: hasattr(module, "dataclasses"),
        replace_aliases=False,
    )


def _wrap_dataclasses(module: ModuleType) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | {"replace": _replace_fields})


def _replace_fields(instance: Any, /, **changes: Any) -> Any:
    copied = dataclasses.replace(instance, **changes)
    if hasattr(instance, "mcore_data"):
        copied.mcore_data = instance.mcore_data
    return copied
