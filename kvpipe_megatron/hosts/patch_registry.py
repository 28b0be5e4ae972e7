"""Applies the patches that patches.yaml declares, and records which ones this process has."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from kvpipe_megatron.hosts.patching import (
    MakeWrapper,
    override_attributes,
    register_post_import_hook,
    wrap_attribute,
)

_applied: set[tuple[str, Any, str]] = set()  # patch name, owner, attribute


@dataclass(frozen=True, kw_only=True)
class Patch:
    name: str
    targets: tuple[str, ...]  # `module:attribute` or `module:Class.attribute`
    reason: str
    versions: str  # that need the patch. Bare numbers are series of megatron-core
    series: tuple[str, ...]  # the first and last that it is applied to. Empty: all

    def matches_installed_series(self) -> bool:
        if not self.series:
            return True
        installed = importlib.import_module("megatron.core.package_info")
        first, last = (tuple(map(int, bound.split("."))) for bound in self.series)
        return first <= (installed.MAJOR, installed.MINOR) <= last


@functools.cache
def _load_patches() -> dict[str, Patch]:
    entries = yaml.safe_load(Path(__file__).with_name("patches.yaml").read_bytes())
    patches = {}
    for name, entry in entries.items():
        series, targets = tuple(entry.pop("series", ())), tuple(entry.pop("targets").split())
        entry.setdefault("versions", " to ".join(dict.fromkeys(series)) or "all")
        if name.startswith("cpu_"):
            entry["versions"] += ", on CPU"
        patches[name] = Patch(name=name, targets=targets, series=series, **entry)
    return patches


def list_patches() -> list[Patch]:
    return list(_load_patches().values())


def is_patch_applied(name: str) -> bool:
    return any(applied_name == name for applied_name, _, _ in _applied)


def apply_patch(
    name: str,
    make_wrapper: MakeWrapper,
    *,
    owner: ModuleType | type | None = None,
    attribute: str | None = None,
    lazy: bool = False,
    condition: Callable[[Any], object] = bool,
    replace_aliases: bool = True,
) -> None:
    """Replace each target of the patch `name` with `make_wrapper(original)`, once per process.

    Args:
        owner: Patch this module or class instead, where it depends on the version, host or model.
        attribute: The attribute to patch, for targets that are declared as `*`.
        lazy: Wait until the target's module is imported, instead of importing it.
        condition: Patch only if `condition(module)` is true for the target's module.
        replace_aliases: Also patch the host modules that imported the target by name.
    """
    patch = _load_patches()[name]

    def wrap_target(target: str, module: Any) -> None:
        if not (patch.matches_installed_series() and condition(module)):
            return
        target_owner, attributes = _resolve_target(target, module, owner)
        for attribute_name in [attribute] if attribute else attributes:
            if (name, target_owner, attribute_name) not in _applied:
                wrap_attribute(target_owner, attribute_name, make_wrapper, replace_aliases)
                _applied.add((name, target_owner, attribute_name))

    for target in patch.targets:
        module_name = target.partition(":")[0]
        if lazy:
            register_post_import_hook(module_name, functools.partial(wrap_target, target))
        elif patch.matches_installed_series():
            wrap_target(target, owner or importlib.import_module(module_name))


def define_missing_target(name: str, value: Any) -> None:
    """Set the target of the patch `name` to `value` once its module is imported, if undefined."""
    (target,) = _load_patches()[name].targets

    def define_attribute(module: ModuleType) -> None:
        owner, (attribute,) = _resolve_target(target, module)
        if attribute not in vars(owner):
            setattr(owner, attribute, value)
            _applied.add((name, owner, attribute))

    register_post_import_hook(target.partition(":")[0], define_attribute)


@contextlib.contextmanager
def apply_scoped_patch(name: str, make_wrapper: MakeWrapper) -> Iterator[None]:
    """Replace the target of the patch `name` with `make_wrapper(original)` inside the block."""
    (target,) = _load_patches()[name].targets
    owner, (attribute,) = _resolve_target(target, importlib.import_module(target.partition(":")[0]))
    with override_attributes(owner, **{attribute: make_wrapper(getattr(owner, attribute))}):
        yield


def record_patch(name: str) -> None:
    """Mark the patch `name` as applied, for one that replaces no attribute."""
    _applied.add((_load_patches()[name].name, None, ""))


def _resolve_target(target: str, module: Any, owner: Any = None) -> tuple[Any, list[str]]:
    class_name, _, attributes = target.partition(":")[2].rpartition(".")
    return owner or (getattr(module, class_name) if class_name else module), attributes.split(",")
