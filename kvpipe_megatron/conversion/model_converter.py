"""Convert an unshared model to one with shared layers, and measure the change in loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvpipe_megatron.conversion import distillation, layerwise_fit
from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.evaluation.progress import track_progress
from kvpipe_megatron.hf_config import shared_config


@dataclass(frozen=True)
class ConversionLosses:
    """Held-out log-loss in nats per token after each step. None marks a step that did not run."""

    original: float
    dropped: float
    fitted: float | None
    distilled: float | None
    saved_step: str  # the step whose weights the model has

    def compute_removed_fraction(self, loss: float) -> float | None:
        """Return the fraction of `dropped - original` that `loss` recovers, if that is positive."""
        added_loss = self.dropped - self.original
        return (self.dropped - loss) / added_loss if added_loss > 0 else None


@torch.no_grad()
def convert_model(
    model: Any,
    layers: Sequence[int],
    calibration: Tensor,
    held_out: Tensor,
    *,
    dtype: torch.dtype,
    fit: bool = True,
    distil_steps: int = 0,
) -> ConversionLosses:
    """Share `layers` (1-based) in place, in a frozen SharingForCausalLM that shares none yet.

    `calibration` and `held_out` are [window, token]. `fit` enables the closed-form fits, and
    `distil_steps` distillation. New weights are rounded to `dtype`.
    """
    sources = shared_config(model.config, layers).kv_source_layers
    unshared = list(range(len(sources)))
    start = sources[min(layers) - 1]

    def compute_activations(tokens: Tensor, label: str) -> ActivationBuffer:
        buffer = ActivationBuffer(model, tokens)
        for index in track_progress(range(start), f"Reading the {label} text, layer by layer"):
            buffer.apply_layer(index)
        return buffer

    def compute_loss(kv_sources: list[int]) -> float:
        loss = validation.compute_loss(start, kv_sources)
        if not math.isfinite(loss):
            raise KVPipeError(
                f"The held-out loss is {loss}: the model overflows in {model.dtype}, or its "
                "weights are corrupt. Pass --dtype float32."
            )
        return loss

    validation = compute_activations(held_out, "held-out")
    original, dropped = compute_loss(unshared), compute_loss(sources)
    fitted = distilled = None
    saved_step, saved_loss = "dropped", dropped
    if fit or distil_steps:
        student = compute_activations(calibration, "calibration")
        teacher = student.copy_buffer()
        if fit:
            restore_weights = _snapshot_weights(layerwise_fit.get_fitted_weights(model, sources))
            layerwise_fit.fit_layers(teacher, start, sources, dtype)
            fitted = compute_loss(sources)
            if fitted < dropped:
                saved_step, saved_loss = "fitted", fitted
            else:
                restore_weights()
        else:
            for index in unshared[start:]:
                teacher.apply_layer(index)
    model.model.share_layers(list(layers))
    if distil_steps:
        restore_weights = _snapshot_weights(distillation.get_trainable_weights(student, sources))
        distillation.distill_logits(student, start, teacher, sources, distil_steps)
        layerwise_fit.round_weights(model, dtype)
        distilled = validation.compute_loss(start, sources)
        if distilled < saved_loss:
            saved_step = "distilled"
        else:
            restore_weights()
    return ConversionLosses(original, dropped, fitted, distilled, saved_step)


def _snapshot_weights(weights: list[Tensor]) -> Callable[[], None]:
    """Copy `weights` to host memory, and return a function that restores them."""
    copies = [weight.to("cpu", copy=True) for weight in weights]

    def restore_weights() -> None:
        for weight, original in zip(weights, copies, strict=True):
            weight.copy_(original)

    return restore_weights
