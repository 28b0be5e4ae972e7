"""Lets ranks send each other tensors inside objects, as saving a `torch_dist` checkpoint does."""

import copyreg
import io
import pickle
from types import ModuleType
from typing import Any

import torch

from kvpipe_megatron.hosts.patch_registry import record_patch
from kvpipe_megatron.hosts.patching import register_post_import_hook


def patch_tensor_pickling() -> None:
    register_post_import_hook("megatron.core", _register_zip_pickler)


def _register_zip_pickler(core: ModuleType) -> None:
    def reduce_storage(storage: Any) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        torch.save(storage, buffer)
        return core.safe_load_from_bytes, (buffer.getvalue(),)

    try:
        pickle.loads(pickle.dumps(torch.zeros(1, device="cpu")))
    except pickle.UnpicklingError:
        # Patching the writer keeps Megatron's loader weights-only.
        copyreg.pickle(torch.TypedStorage, reduce_storage)
        record_patch("tensor_pickling")
