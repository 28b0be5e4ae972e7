"""Locate and create model directories, and read and write their config.json."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.documents import read_json
from kvpipe_megatron.formats.model_directory import CONFIG_FILE, MANIFEST_FILE, write_manifest
from kvpipe_megatron.formats.output_directory import create_output_directory_atomically
from kvpipe_megatron.hf_config import parse_family


def resolve_model_directory(model: str, file_patterns: Iterable[str]) -> Path:
    """`model` is a directory, or a Hugging Face Hub name whose `file_patterns` are downloaded."""
    from huggingface_hub import snapshot_download

    path = Path(model)
    if path.is_dir():
        return path
    if model.count("/") != 1 or model.startswith(("/", ".", "~")) or path.parent.exists():
        raise KVPipeError(
            f"{model} is not a directory. Pass a model's directory, or its OWNER/NAME on the Hub."
        )
    try:
        patterns = [CONFIG_FILE, MANIFEST_FILE, *file_patterns]
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        raise KVPipeError(
            f"{model} is not a directory, and its download from the Hub failed "
            f"({format_error_summary(error)}). Check the name."
        ) from error


@contextlib.contextmanager
def create_model_directory(output_directory: Path, kind: str) -> Iterator[Path]:
    """Yield a directory with a manifest, whose files appear in `output_directory` on success."""
    with create_output_directory_atomically(output_directory) as directory:
        write_manifest(directory, kind)
        try:
            yield directory
        except SafetensorError as error:
            raise OSError(str(error)) from error
        for path in directory.glob("*.safetensors"):  # the library creates them with mode 0600
            path.chmod(directory.stat().st_mode & 0o666)


def read_config(directory: Path) -> PreTrainedConfig:
    path = directory / CONFIG_FILE
    parse_family(read_json(path).get("model_type"))
    try:
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except KVPipeError:
        raise
    except Exception as error:  # its validators' errors share no narrower class
        cause = " ".join(str(error).split())
        raise KVPipeError(f"transformers rejects {path}: {cause} Repair it.") from error


def write_config(directory: Path, config: PreTrainedConfig) -> None:
    """Also write the RoPE keys of transformers 4, which ignores `rope_parameters`."""
    config.save_pretrained(directory)
    document = read_json(directory / CONFIG_FILE)
    scaling = dict(config.rope_parameters)
    document["rope_theta"] = scaling.pop("rope_theta")
    document["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    write_json(directory / CONFIG_FILE, document)


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")


def format_error_summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
