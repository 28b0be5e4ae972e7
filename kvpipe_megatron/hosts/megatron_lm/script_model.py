"""Detects, before any model is built, a training script for another model than GPTModel."""

import inspect
import sys

_OTHER_MODEL_PACKAGES = (
    *(
        f"megatron.core.models.{name}."
        for name in ("bert", "T5", "retro", "vision", "multimodal", "mimo", "mamba", "hybrid")
    ),
    *(f"megatron.legacy.model.{name}" for name in ("vision.", "biencoder_model")),
)


def find_script_model() -> str | None:
    """Return the name of another model that `__main__` imports, unless it also imports GPTModel."""
    imported = vars(sys.modules["__main__"])
    if "GPTModel" in imported:
        return None
    for name, value in imported.items():
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        is_model = is_definition and "model" in name.lower()
        if is_model and str(value.__module__).startswith(_OTHER_MODEL_PACKAGES):
            return name
    return None
