"""Edits Megatron's ModuleSpecs. A model repeats one spec object, so every change is a copy."""

import functools
from dataclasses import replace
from typing import Any

from megatron.core.transformer.spec_utils import ModuleSpec, build_module


def get_submodules(spec: Any) -> Any:
    """`spec` is a ModuleSpec, or a partial, as the MLP's is in recent versions."""
    return spec.keywords["submodules"] if isinstance(spec, functools.partial) else spec.submodules


def replace_submodules(spec: Any, **changes: Any) -> Any:
    """Return a copy of `spec` with `changes` to its submodules."""
    submodules = replace(get_submodules(spec), **changes)
    if isinstance(spec, functools.partial):
        return functools.partial(spec, submodules=submodules)
    return replace(spec, submodules=submodules)


def add_mixin(spec: Any, mixin: type, **params: Any) -> Any:
    """Return a copy of `spec` whose class also derives from `mixin`, which receives `params`."""
    return replace(spec, module=_derive_class(mixin, spec.module), params=spec.params | params)


def build_submodule(builder: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `builder` even if it is a function, which `build_module` would return uncalled."""
    if isinstance(builder, ModuleSpec):
        return build_module(builder, *args, **kwargs)
    return builder(*args, **kwargs)


@functools.cache
def _derive_class(mixin: type, spec_class: type) -> type:
    """Derive from the class in the spec, which a host such as MindSpeed-LLM may have replaced."""
    return type(mixin.__name__, (mixin, spec_class), {})
