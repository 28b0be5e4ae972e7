"""Compares the planner's inputs with the model that the host built."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.mcore.schedules import unwrap_model
from kvpipe_megatron.planning.cost import flops
from kvpipe_megatron.planning.model import Experts, LatentAttention
from kvpipe_megatron.planning.plan import Plan

_MAX_REPORTED_MISMATCHES = 3
_RELATIVE_TOLERANCE = 0.01  # of a sublayer's matrices; the planner counts no bias or norm


def validate_built_model(model_chunks: Iterable[Any], plan: Plan) -> list[str]:
    """Return a note if `model_chunks` differ from `plan` on any rank.

    Raise only if the planner chose shared layers: otherwise only the prediction is wrong.
    """
    local = list(islice(_find_model_mismatches(model_chunks, plan), _MAX_REPORTED_MISMATCHES))
    gathered: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, local)
    mismatches = list(dict.fromkeys(chain.from_iterable(gathered)))[:_MAX_REPORTED_MISMATCHES]
    if not mismatches:
        return []
    message = f"The built model is not the one that was planned for: {'; '.join(mismatches)}."
    if plan.sharing.layers and plan.options.layers is None:
        raise KVPipeError(
            f"{message} The shared layers were chosen from wrong costs. Give "
            "--kv-pipe-max-shared 0, or name the layers with --kv-pipe-layers."
        )
    return [f"{message} The predicted gain may be wrong."]


def _find_model_mismatches(model_chunks: Iterable[Any], plan: Plan) -> Iterator[str]:
    """Yield each difference in the vocabulary, a layer's kind or a layer's parameter count."""
    vocab_size = plan.job.padded_vocab_size
    for model in map(unwrap_model, model_chunks):
        layers = getattr(getattr(model, "decoder", None), "layers", None)
        if layers is None or not hasattr(model, "vocab_size"):
            yield f"the model is a {type(model).__name__}, but a GPTModel was planned for"
            continue
        if model.vocab_size != vocab_size:
            yield f"the vocabulary has {model.vocab_size} rows, but {vocab_size} were planned for"
        for layer in layers:
            yield from _find_layer_mismatches(layer, plan)


def _find_layer_mismatches(layer: Any, plan: Plan) -> Iterator[str]:
    model, number = plan.job.model, getattr(layer, "layer_number", None)
    if number is None or not hasattr(layer, "self_attention"):  # a no-op or a Mamba layer
        return
    if not 1 <= number <= len(model.layers):
        yield f"layer {number} is built, but {len(model.layers)} layers were planned for"
        return
    expected = model.layers[number - 1]
    attention, mlp = flops.compute_sublayer_costs(expected, model.hidden, 1)
    if number in plan.sharing.layers:
        attention += flops.compute_kv_projection_cost(expected, model.hidden, 1) * -1
    sublayers = (
        ("attention", layer.self_attention, attention, "MLA", "linear_kv_up_proj"),
        ("MLP", layer.mlp, mlp, "MoE", "router"),
    )
    kinds = (isinstance(expected.mixer, LatentAttention), isinstance(expected.mlp, Experts))
    for (name, module, block, kind, marker), is_expected in zip(sublayers, kinds, strict=True):
        built_count = _count_matrix_parameters(module, layer.config)
        expected_count = block.weights + block.expert_weights
        if part := getattr(layer, "slices", {}).get(name.lower()):
            expected_count = expected_count * (part.stop - part.start) // part.width
        if not built_count:  # the other sublayer of a layer that is cut
            continue
        if hasattr(module, marker) != is_expected:
            yield f"the {name} of layer {number} is {'not ' * is_expected}{kind}, unlike the plan's"
        elif not math.isclose(built_count, expected_count, rel_tol=_RELATIVE_TOLERANCE):
            yield (
                f"the {name} of layer {number} has {built_count} parameters, but "
                f"{expected_count} were planned for"
            )


def _count_matrix_parameters(module: Any, config: Any) -> int:
    """Return the count over all tensor-parallel and expert-parallel ranks."""
    tp = config.tensor_model_parallel_size
    expert_shards = config.expert_model_parallel_size * (config.expert_tensor_parallel_size or tp)
    total = 0
    for name, parameter in module.named_parameters():
        if name.startswith("experts."):
            shard_count = expert_shards
        else:
            shard_count = tp if getattr(parameter, "tensor_model_parallel", False) else 1
        # The shared experts' gate is one row, which the planner leaves out like a bias.
        is_matrix = parameter.dim() > 1 and not name.endswith("gate_weight")
        total += is_matrix * parameter.numel() * shard_count
    return total
