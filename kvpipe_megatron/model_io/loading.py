"""Load a model and its tokenizer for a command, with specific errors for invalid files."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.utils import logging

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.model_directory import validate_manifest
from kvpipe_megatron.model_io import model_directory, safetensors_files, tokenizer_files
from kvpipe_megatron.model_io.safetensors_files import StoredWeights


def find_model(model: str) -> tuple[Path, PreTrainedConfig]:
    """Return the directory and the config of `model`, a local directory or a Hub name."""
    directory = model_directory.resolve_model_directory(
        model, (*safetensors_files.DEFAULT_FILE_PATTERNS, *tokenizer_files.TOKENIZER_FILES)
    )
    validate_manifest(directory)
    config = model_directory.read_config(directory)
    # config.json may name the weight file or index, and an index may name any shard.
    for get_names in (safetensors_files.get_entry_file_names, safetensors_files.get_shard_names):
        names = get_names(directory, config)
        if not all((directory / name).exists() for name in names):
            directory = model_directory.resolve_model_directory(model, names)
    return directory, config


def select_device(name: str | None) -> torch.device:
    """Return the device `name`. If that is None, return an available accelerator, or the CPU."""
    if name is None:
        has_npu = hasattr(torch, "npu") and torch.npu.is_available()
        name = "cuda" if torch.cuda.is_available() else "npu" if has_npu else "cpu"
    try:
        return torch.ones(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise KVPipeError(
            f"--device is {name!r}, which torch cannot use here. Pass one such as cpu or cuda:0."
        ) from error


def load_tokenizer(directory: Path) -> Any:
    if not tokenizer_files.has_tokenizer(directory):
        raise KVPipeError(
            f"{directory} has no tokenizer, so text cannot be read. Copy the model's "
            "tokenizer.json and tokenizer_config.json there."
        )
    return tokenizer_files.read_tokenizer(directory)


def load_model(
    directory: Path, config: PreTrainedConfig, device: torch.device, dtype: str | None
) -> Any:
    """Load a frozen model. `dtype` defaults to the stored one, but on a CPU to the faster fp32."""
    weights = StoredWeights(directory, config)  # raises for pickled or truncated files
    with _suppress_transformers_logging():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            directory,
            config=config,
            dtype=dtype or ("float32" if device.type == "cpu" else "auto"),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    model, loading_info = loaded  # the annotation of from_pretrained omits `output_loading_info`
    errors = {
        "lacks": loading_info["missing_keys"],
        "has the wrong size for": [name for name, *_ in loading_info["mismatched_keys"]],
    }
    for description, names in errors.items():
        if names:
            raise KVPipeError(
                f"The model in {directory} {description} {min(names)} ({len(names)} such weights). "
                "The weights must match its config.json. Restore the original files."
            )
    for note in weights.validate_names(dict(model.named_parameters())):
        print(note, file=sys.stderr)
    return model.requires_grad_(False).to(device)


@contextlib.contextmanager
def _suppress_transformers_logging() -> Iterator[None]:
    """The commands report their own progress, and raise errors for the load report's entries."""
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def report_out_of_memory(device: torch.device) -> Iterator[None]:
    """Convert an out-of-memory error on `device` to a KVPipeError."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise KVPipeError(
            f"{device} ran out of memory. Pass a shorter length, --dtype bfloat16 or --device cpu."
        ) from error
