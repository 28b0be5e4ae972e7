"""The stored schema of a model directory, as convert, import and export write it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.documents import read_json
from kvpipe_megatron.formats.schema import INT_TUPLE, Field, Schema
from kvpipe_megatron.formats.versioning import (
    CONVERSION_REPORT,
    MODEL_DIRECTORY,
    MODEL_MANIFEST,
    Document,
    add_version,
    extract_migrated_body,
    migrate_document,
)
from kvpipe_megatron.version import __version__

CONFIG_FILE = "config.json"
MANIFEST_FILE = "kvpipe.json"
CONVERSION_REPORT_FILE = "conversion.json"
HUGGINGFACE_DIRECTORY = "huggingface"  # in an import: the unshared config and the tokenizer


class SharedModelNames(NamedTuple):
    model_type: str
    architecture: str


# A shared model's config.json is its family's, with these names and SHARING_KEYS.
SHARED_MODEL_NAMES = {
    "llama": SharedModelNames("kvpipe_llama", "KVPipeLlamaForCausalLM"),
    "mistral": SharedModelNames("kvpipe_mistral", "KVPipeMistralForCausalLM"),
    "qwen2": SharedModelNames("kvpipe_qwen2", "KVPipeQwen2ForCausalLM"),
    "qwen3": SharedModelNames("kvpipe_qwen3", "KVPipeQwen3ForCausalLM"),
}
SHARING_KEYS = ("shared_layers", MODEL_DIRECTORY.version_key)


def decode_shared_layers(value: object) -> list[int]:
    """Return the `value` of a config's `shared_layers` key as a sorted list."""
    layers = [] if value is None else value
    if not isinstance(layers, list | tuple) or any(type(layer) is not int for layer in layers):
        raise KVPipeError(
            f"shared_layers is {layers!r}, but it must be a list of layer numbers, "
            "such as [29, 30]."
        )
    return sorted(set(layers))


def get_kv_placeholder_names(shared_layers: Iterable[int], prefix: str = "model.") -> list[str]:
    """Return the names of the zero-row tensors stored for `shared_layers`. They are optional."""
    return [
        f"{prefix}layers.{layer - 1}.self_attn.{projection}.weight"
        for layer in shared_layers
        for projection in ("k_proj", "v_proj")
    ]


def write_manifest(directory: Path, kind: str) -> None:
    manifest = {"kind": kind, **add_version(MODEL_MANIFEST, {"kvpipe": __version__})}
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))


def validate_manifest(directory: Path) -> None:
    """Raise if a newer release wrote `directory`. Other tools' directories have no manifest."""
    if (directory / MANIFEST_FILE).exists():
        migrate_document(MODEL_MANIFEST, read_json(directory / MANIFEST_FILE))


@dataclass(frozen=True, kw_only=True)
class StepResult:
    perplexity: float
    log_loss: float
    removed_loss_fraction: float | None  # of the log-loss that plain dropping adds


@dataclass(frozen=True, kw_only=True)
class ConversionSteps:
    original: StepResult
    dropped: StepResult
    fitted: StepResult | None
    distilled: StepResult | None


@dataclass(frozen=True, kw_only=True)
class ConversionReport:
    shared_layers: tuple[int, ...]
    device: str
    calibration_token_count: int
    requested_calibration_token_count: int
    held_out_token_count: int
    seq_length: int
    steps: ConversionSteps
    saved_step: str


_STEP_SCHEMA = Schema(
    StepResult,
    {
        "perplexity": Field("perplexity", float),
        "log_loss": Field("log_loss", float),
        "added_loss_removed": Field("removed_loss_fraction", float | None),
    },
)
_STEPS_SCHEMA = Schema(
    ConversionSteps,
    {
        "original": Field("original", _STEP_SCHEMA),
        "dropped": Field("dropped", _STEP_SCHEMA),
        "fitted": Field("fitted", _STEP_SCHEMA, None),
        "distilled": Field("distilled", _STEP_SCHEMA, None),
    },
)
_REPORT_SCHEMA = Schema(
    ConversionReport,
    {
        "shared_layers": Field("shared_layers", INT_TUPLE),
        "device": Field("device", str),
        "calibration_tokens": Field("calibration_token_count", int),
        "calibration_tokens_wanted": Field("requested_calibration_token_count", int),
        "held_out_tokens": Field("held_out_token_count", int),
        "seq_length": Field("seq_length", int),
        "steps": Field("steps", _STEPS_SCHEMA),
        "saved": Field("saved_step", str),
    },
)


def encode_conversion_report(report: ConversionReport) -> Document:
    return add_version(CONVERSION_REPORT, _REPORT_SCHEMA.encode_value(report))


def decode_conversion_report(document: Document) -> ConversionReport:
    return _REPORT_SCHEMA.decode_value(
        extract_migrated_body(CONVERSION_REPORT, document), CONVERSION_REPORT_FILE
    )
