"""Attribute replacement and import hooks. The package patches through patch_registry.py."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kvpipe_megatron.errors import KVPipeError

Function = Callable[..., Any]
MakeWrapper = Callable[[Any], Any]
_HOST_PACKAGES = ("megatron", "mindspeed", "mindspeed_llm", "__main__")


def wrap_attribute(
    owner: ModuleType | type, name: str, make_wrapper: MakeWrapper, replace_aliases: bool = True
) -> None:
    """Set `owner.name` to `make_wrapper(original)`.

    With `replace_aliases`, host modules that ran `from owner import name` get the wrapper too.
    """
    if not hasattr(owner, name):
        raise KVPipeError(
            f"{owner.__name__}.{name} does not exist in the installed version, and KV-Pipe must "
            "patch it. Use one of the Megatron versions in docs/compatibility.md."
        )
    descriptor = inspect.getattr_static(owner, name, None)
    if isinstance(descriptor, staticmethod | classmethod):
        setattr(owner, name, type(descriptor)(make_wrapper(descriptor.__func__)))
        return
    original = getattr(owner, name)
    wrapper = make_wrapper(original)
    setattr(owner, name, wrapper)
    if replace_aliases and isinstance(owner, ModuleType):
        for module_name, module in list(sys.modules.items()):
            if module is not None and module_name.partition(".")[0] in _HOST_PACKAGES:
                for alias in [key for key, value in vars(module).items() if value is original]:
                    setattr(module, alias, wrapper)


def replace_attribute(owner: ModuleType | type, name: str, replacement: Any) -> None:
    """Set `owner.name` and its aliases to `replacement`."""
    wrap_attribute(owner, name, lambda original: replacement)


@contextlib.contextmanager
def override_attributes(owner: Any, **overrides: Any) -> Iterator[None]:
    """Set existing attributes of `owner` for the duration of the `with` block."""
    originals = {name: getattr(owner, name) for name in overrides}
    try:
        for name, value in overrides.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


def register_post_import_hook(module_name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook(module)` as soon as `module_name` is loaded, without importing it."""
    if module_name in sys.modules:
        hook(sys.modules[module_name])
        return
    _finder.hooks.setdefault(module_name, []).append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _PostImportFinder(MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.hooks:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(fullname, path, target) for finder in finders)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._exec_module, loader.exec_module)
        return spec

    def _exec_module(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        exec_module(module)
        for hook in self.hooks.pop(module.__name__, []):
            hook(module)


_finder = _PostImportFinder()
