"""Closed-form conversion: each layer is fitted on the outputs of the already converted layers.

Two buffers of calibration activations go through one model. The teacher buffer goes through each
layer before its weights change, and the student buffer afterwards.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.conversion.head_maps import HeadMaps, HeadMatcher
from kvpipe_megatron.conversion.ridge import RidgeRegression
from kvpipe_megatron.conversion.source_fit import SourceFit
from kvpipe_megatron.evaluation.progress import track_progress
from kvpipe_megatron.hf.layers import KV, SharingAttention


@torch.no_grad()
def round_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """Round the parameters of `module`, in place, to values that `dtype` can represent."""
    for weight in module.parameters():
        weight.copy_(weight.to(dtype))


def get_fitted_weights(model: Any, sources: list[int]) -> list[Tensor]:
    """Return every parameter of `model` that `fit_layers` changes."""
    layers = (model.model.layers[i] for i, s in enumerate(sources) if sources.count(s) > 1)
    modules = (module for layer in layers for module in (layer.self_attn, layer.mlp.down_proj))
    return [weight for module in modules for weight in module.parameters()]


@torch.no_grad()
def fit_layers(
    teacher: ActivationBuffer, start: int, sources: list[int], dtype: torch.dtype
) -> None:
    """Refit the shared layers and their `sources`, rounding the new weights to `dtype`.

    `teacher` holds the inputs of layer `start` on entry, and the last layer's outputs on return.
    """
    student = teacher.copy_buffer()
    source_kv: list[KV] = []
    for index in track_progress(range(start, len(sources)), "Fitting layers"):
        if sources.count(sources[index]) == 1:
            teacher.apply_layer(index)
            student.apply_layer(index)
            continue
        layer = teacher.decoder.layers[index]
        original = copy.deepcopy(layer.self_attn)
        if sources[index] == index:
            _refit_source(teacher.copy_buffer(), range(index, index + sources.count(index)))
            round_weights(layer, dtype)
            source_kv = _compute_source_kv(layer, student)
        _refit_layer(layer, original, teacher, student, source_kv, dtype)


def _move_kv(kv: KV, device: torch.device | str) -> KV:
    return kv[0].to(device), kv[1].to(device)


def _match_heads(
    layer: Any,
    original: SharingAttention,
    teacher: ActivationBuffer,
    source_kv: list[KV],
    source_fit: SourceFit | None = None,
) -> HeadMaps:
    """Apply the `original` attention to `teacher`, and match its K/V heads to `source_kv`."""
    matcher = HeadMatcher(original, teacher)
    for window, hidden in enumerate(teacher):
        normed = layer.input_layernorm(hidden)
        queries, own_kv = original.project_heads("q", normed), original.project_kv(normed)
        attn_output = teacher.compute_attention(original, queries, own_kv)
        matcher.add_window(queries, own_kv, attn_output, _move_kv(source_kv[window], hidden.device))
        teacher[window] = hidden + original.o_proj(attn_output)
        if source_fit:
            source_fit.add_window(window, own_kv)
    return matcher.solve_assignment()


def _apply_mlp(layer: Any, buffer: ActivationBuffer) -> None:
    for window, hidden in enumerate(buffer):
        buffer[window] = hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def _refit_source(buffer: ActivationBuffer, group: range) -> None:
    """Refit the K/V of layer `group[0]`. `buffer` goes through the still unchanged consumers."""
    layers = buffer.decoder.layers
    source_fit = SourceFit(buffer, group[0])
    source_kv = _compute_source_kv(layers[group[0]], buffer)
    buffer.apply_layer(group[0])
    for index in group[1:]:
        layer, inputs = layers[index], buffer.copy_buffer()
        maps = _match_heads(layer, layer.self_attn, buffer, source_kv, source_fit)
        source_fit.finish_consumer(inputs, index, maps.own_heads)
        if index != group[-1]:
            _apply_mlp(layer, buffer)
    source_fit.update_weights()


def _compute_source_kv(layer: Any, buffer: ActivationBuffer) -> list[KV]:
    return [_move_kv(layer.self_attn.project_kv(layer.input_layernorm(h)), "cpu") for h in buffer]


def _refit_layer(
    layer: Any,
    original: SharingAttention,
    teacher: ActivationBuffer,
    student: ActivationBuffer,
    source_kv: list[KV],
    dtype: torch.dtype,
) -> None:
    """Adapt `layer` to `source_kv`. A source layer needs this too, because its K/V changed."""
    attention, mlp = layer.self_attn, layer.mlp
    _match_heads(layer, original, teacher, source_kv).fold_into_attention(attention)
    round_weights(attention, dtype)

    def compute_attention(window: int, hidden: Tensor) -> Tensor:
        queries = attention.project_heads("q", layer.input_layernorm(hidden))
        kv = _move_kv(source_kv[window], hidden.device)
        return student.compute_attention(attention, queries, kv)

    def compute_activations(window: int, hidden: Tensor) -> Tensor:
        normed = layer.post_attention_layernorm(hidden)
        return mlp.act_fn(mlp.gate_proj(normed)) * mlp.up_proj(normed)

    _refit_projection(attention.o_proj, compute_attention, teacher, student, dtype)
    _apply_mlp(layer, teacher)
    _refit_projection(mlp.down_proj, compute_activations, teacher, student, dtype)


def _refit_projection(
    projection: nn.Linear,
    compute_inputs: Callable[[int, Tensor], Tensor],
    teacher: ActivationBuffer,
    student: ActivationBuffer,
    dtype: torch.dtype,
) -> None:
    """Fit `projection` so that `student` plus its output approximates `teacher`, and apply it."""
    regression = RidgeRegression(projection.weight)
    for window, (hidden, target) in enumerate(zip(student, teacher, strict=True)):
        inputs = compute_inputs(window, hidden)
        errors = target.float() - (hidden + projection(inputs)).float()
        # Later layers normalize the residual stream, so errors are weighted by its inverse RMS.
        weights = target.float().square().mean(-1, keepdim=True).clamp_min(1e-20).rsqrt()
        regression.add_window(window, (inputs * weights)[:, 1:], (errors * weights)[:, 1:])
    projection.weight.copy_((projection.weight + regression.solve_update()).to(dtype))
    for window, hidden in enumerate(student):
        student[window] = hidden + projection(compute_inputs(window, hidden))
