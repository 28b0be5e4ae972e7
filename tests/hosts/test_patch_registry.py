"""patches.yaml declares exactly the patches that the package applies, and the manual lists them."""

import re
import sys
from types import ModuleType

import pytest
from generate_patch_table import PAGE, update_patch_table

from kvpipe_megatron import KVPipeError
from kvpipe_megatron.hosts import patch_registry
from tests.support.paths import REPOSITORY_ROOT

SOURCES = {path: path.read_text() for path in (REPOSITORY_ROOT / "kvpipe_megatron").rglob("*.py")}


def test_manual_has_current_table():
    text = PAGE.read_text(encoding="utf-8")
    assert update_patch_table(text) == text, "Run scripts/generate_patch_table.py."


def test_declared_patches_match_applied_names():
    functions = "apply_patch|apply_lazily|apply_scoped_patch|define_missing_target|record_patch"
    names = re.findall(rf'(?:{functions})\(\s*"(\w+)"', "".join(SOURCES.values()))
    assert sorted(names) == sorted(patch.name for patch in patch_registry.list_patches())


def test_attribute_replacement_outside_registry():
    pattern = re.compile(r"\b(wrap|replace)_attribute\b")
    users = {path.name for path, text in SOURCES.items() if pattern.search(text)}
    assert users == {"patching.py", "patch_registry.py"}


@pytest.fixture
def module(monkeypatch):
    """An importable module, and a registry that declares patches on it alone."""
    module = ModuleType("patched_module")
    module.count = lambda: 0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    patches = {
        name: patch_registry.Patch(
            name=name, targets=(f"patched_module:{name}",), reason="", versions="all", series=()
        )
        for name in ("count", "missing")
    }
    monkeypatch.setattr(patch_registry, "_load_patches", lambda: patches)
    monkeypatch.setattr(patch_registry, "_applied", set())
    return module


def wrap_with_increment(original):
    return lambda: original() + 1


def test_apply_patch_with_condition_and_repetition(module):
    patch_registry.apply_patch("count", wrap_with_increment, condition=lambda module: False)
    assert (module.count(), patch_registry.is_patch_applied("count")) == (0, False)
    for lazy in (False, True):
        patch_registry.apply_patch("count", wrap_with_increment, lazy=lazy)
    assert (module.count(), patch_registry.is_patch_applied("count")) == (1, True)


def test_missing_target_raises(module):
    with pytest.raises(KVPipeError, match=r"patched_module\.missing does not exist"):
        patch_registry.apply_patch("missing", wrap_with_increment)
