"""Read the pickles in Megatron's checkpoints as data, without importing or calling anything."""

import pickle
from pathlib import Path
from typing import IO, Any

import torch


class StubObject:
    """Replaces any pickled class or function, and only stores its arguments and state."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"args": state})


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else StubObject


def load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _StubUnpickler(file).load()


def load_torch_file(source: Path | IO[bytes]) -> Any:
    """Load `source` with stubs. A path is memory-mapped, so unused tensors are never read."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
    if not isinstance(source, Path):
        source.seek(0)
    with torch.serialization.safe_globals([(StubObject, name) for name in names]):
        return torch.load(
            source, map_location="cpu", weights_only=True, mmap=isinstance(source, Path)
        )
