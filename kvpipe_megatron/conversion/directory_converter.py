"""`kvpipe convert`: read a model directory and texts, and write the converted model directory."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from kvpipe_megatron.conversion.model_converter import ConversionLosses, convert_model
from kvpipe_megatron.conversion.ridge import VALIDATION_INTERVAL
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.evaluation.metrics import compute_perplexity
from kvpipe_megatron.evaluation.windows import WindowTokenizer, open_text
from kvpipe_megatron.formats.model_directory import (
    CONVERSION_REPORT_FILE,
    ConversionReport,
    ConversionSteps,
    StepResult,
    encode_conversion_report,
)
from kvpipe_megatron.hf.modeling import create_kv_placeholders
from kvpipe_megatron.hf_config import get_shared_layers, shared_config
from kvpipe_megatron.inputs.plain_text import Text
from kvpipe_megatron.model_io import loading
from kvpipe_megatron.model_io.model_directory import create_model_directory
from kvpipe_megatron.model_io.model_metadata import write_model_metadata
from kvpipe_megatron.model_io.safetensors_files import HEAD, StoredWeights, write_weights
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.options import format_layers

_REFERENCE_WEIGHT = "model.layers.0.mlp.down_proj.weight"  # config.json may name another dtype
DEFAULT_SEQ_LENGTH = 512
HELD_OUT_TOKENS = 4096
TOKENS_PER_MLP_UNIT = 10  # the widest regression has `intermediate_size` inputs


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    calibration: Path
    held_out: Path | None = None
    calibration_tokens: int | None = None
    seq_length: int | None = None
    fit: bool = True
    distil_steps: int = 0
    device: str | None = None
    dtype: str | None = None


def convert_directory(
    name: str,
    layers: Sequence[int],
    output_directory: Path,
    options: ConversionOptions,
    planned: ModelShape | None = None,
) -> ConversionReport:
    """Share `layers` (1-based) of the model `name`, and write it and the returned report.

    If the layers come from a plan, `planned` is that plan's model, which must match.
    """
    texts = _open_texts(options)
    device = loading.select_device(options.device)
    with (
        create_model_directory(output_directory, "conversion") as directory,
        loading.report_out_of_memory(device),
    ):
        source, config = loading.find_model(name)
        _validate_source_model(name, config, layers, planned)
        tokenizer = loading.load_tokenizer(source)
        windows = WindowTokenizer(tokenizer, config)
        seq_length = windows.resolve_length("--seq-length", options.seq_length, DEFAULT_SEQ_LENGTH)
        requested_count = options.calibration_tokens or _get_default_token_count(config)
        held_out_count = max(HELD_OUT_TOKENS, seq_length)
        calibration = windows.sample_windows(
            *texts[0], seq_length, requested_count, VALIDATION_INTERVAL
        )
        held_out = windows.sample_windows(*texts[1], seq_length, held_out_count, 1)

        shareable = shared_config(config, [])
        if weight_file := getattr(config, "transformers_weights", None):
            shareable.transformers_weights = weight_file
        model = loading.load_model(source, shareable, device, options.dtype)
        stored_dtype = model.dtype
        if stored_dtype == torch.float32:
            stored_dtype = StoredWeights(source, config).read_tensor(_REFERENCE_WEIGHT).dtype
        losses = convert_model(
            model,
            layers,
            calibration,
            held_out,
            fit=options.fit,
            distil_steps=options.distil_steps,
            dtype=stored_dtype,
        )
        report = ConversionReport(
            shared_layers=tuple(sorted(layers)),
            device=str(device),
            calibration_token_count=calibration.numel(),
            requested_calibration_token_count=requested_count // seq_length * seq_length,
            held_out_token_count=held_out.numel(),
            seq_length=held_out.shape[1],
            steps=_summarize_steps(losses),
            saved_step=losses.saved_step,
        )
        write_model_metadata(
            directory, _write_model(directory, model, stored_dtype), source, tokenizer
        )
        document = encode_conversion_report(report)
        (directory / CONVERSION_REPORT_FILE).write_text(json.dumps(document, indent=2))
    return report


def _write_model(directory: Path, model: Any, dtype: torch.dtype) -> PreTrainedConfig:
    """Write the weights as `dtype`, and return the config that describes them."""
    config = shared_config(model.config, get_shared_layers(model.config))
    parameters = dict(model.named_parameters())
    config.update({"dtype": dtype, "tie_word_embeddings": HEAD not in parameters})
    tensors = ((name, weight.to("cpu", dtype).contiguous()) for name, weight in parameters.items())
    placeholders = create_kv_placeholders(config, dtype).items()
    write_weights(directory, itertools.chain(tensors, placeholders))
    return config


def _open_texts(options: ConversionOptions) -> list[tuple[Text, str]]:
    """Return the calibration text and the held-out text, each with its name for error messages."""
    text, name = open_text(options.calibration), str(options.calibration)
    if options.held_out is None:
        split_index = len(text) * 4 // 5
        return [
            (text[:split_index], f"The first four fifths of {name}, for calibration,"),
            (text[split_index:], f"The last fifth of {name}, which is held out,"),
        ]
    held_out = open_text(options.held_out)
    if held_out and text and (held_out in text or text in held_out):
        raise KVPipeError(
            f"{options.held_out} and {name} overlap, but held-out text must be new. Pass another "
            "file as --held-out, or omit that option."
        )
    return [(text, name), (held_out, str(options.held_out))]


def _validate_source_model(
    name: str, config: PreTrainedConfig, layers: Sequence[int], planned: ModelShape | None
) -> None:
    if shared := get_shared_layers(config):
        raise KVPipeError(
            f"{name} already shares layers {format_layers(shared)}, but the fits need every "
            "layer's own K/V. Convert the original model, with all the layers at once."
        )
    if getattr(config, "quantization_config", None):
        raise KVPipeError(f"{name} is quantized. Convert the original model, then quantize it.")
    shape = (config.num_hidden_layers, config.hidden_size)
    if planned and (len(planned.layers), planned.hidden) != shape:
        raise KVPipeError(
            f"The plan is for {len(planned.layers)} layers with hidden_size={planned.hidden}, "
            f"but {name} has {shape[0]} with hidden_size={shape[1]}. Plan again for this model."
        )
    shared_config(config, layers)  # raises for a layer that cannot be shared


def _get_default_token_count(config: PreTrainedConfig) -> int:
    return max(4096, 1 << (TOKENS_PER_MLP_UNIT * config.intermediate_size - 1).bit_length())


def _summarize_steps(losses: ConversionLosses) -> ConversionSteps:
    def summarize_step(loss: float, is_converted: bool = True) -> StepResult:
        fraction = losses.compute_removed_fraction(loss) if is_converted else None
        return StepResult(
            perplexity=compute_perplexity(loss), log_loss=loss, removed_loss_fraction=fraction
        )

    return ConversionSteps(
        original=summarize_step(losses.original, is_converted=False),
        dropped=summarize_step(losses.dropped),
        fitted=None if losses.fitted is None else summarize_step(losses.fitted),
        distilled=None if losses.distilled is None else summarize_step(losses.distilled),
    )
