"""Lets older Megatron versions run with the latest Python, torch and NumPy of a CPU environment."""

import argparse
import functools
import inspect
from typing import Any

import numpy

from kvpipe_megatron.hosts.patch_registry import apply_patch, define_missing_target
from kvpipe_megatron.hosts.patching import Function


def patch_library_calls() -> None:
    define_missing_target("jit_script", lambda function: function)
    define_missing_target("numpy_product", numpy.prod)
    apply_patch("write_item", _wrap_write_item, lazy=True)
    if "type" not in inspect.signature(argparse.BooleanOptionalAction).parameters:
        apply_patch("boolean_action", _wrap_action_init)


def _wrap_action_init(original: Function) -> Function:
    def init_action_without_type(*args: Any, type: Any = None, **kwargs: Any) -> None:
        original(*args, **kwargs)

    return init_action_without_type


def _wrap_write_item(original: Function) -> Function:
    if "serialization_format" not in inspect.signature(original).parameters:
        return original
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    return functools.partial(original, serialization_format=SerializationFormat.TORCH_SAVE)
