"""Runs steps of the model that a launch has built, and compares them with the reference."""

import math
import re
from argparse import Namespace
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core import distributed, parallel_state, pipeline_parallel
from megatron.core.utils import get_model_config
from numpy.linalg import norm

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.mcore.schedules import unwrap_model
from kvpipe_megatron.runtime.schedules.chunk_attention import get_attention_layers
from kvpipe_megatron.tools.doctor.reference import Batch, ReferenceModel, WeightKey
from kvpipe_megatron.tools.doctor.validation import validate_self_test

_STEP_COUNT = 2  # a kernel's first call differs, and must leave no state behind
_LOSS_SCALE = 128  # keeps fp16 gradients from underflowing
# Transformer Engine keeps a norm's weight inside the linear layer that follows it.
_ROLES = {
    "embedding.word_embeddings.weight": "embedding",
    "embedding.position_embeddings.weight": "positions",
    "decoder.final_layernorm.weight": "final norm",
    "output_layer.weight": "head",
    "input_layernorm.weight": "attention norm",
    "self_attention.linear_qkv.layer_norm_weight": "attention norm",
    "self_attention.linear_qkv.weight": "qkv",
    "self_attention.q_layernorm.weight": "query norm",
    "self_attention.k_layernorm.weight": "key norm",
    "self_attention.linear_proj.weight": "output",
    "pre_mlp_layernorm.weight": "MLP norm",
    "mlp.linear_fc1.layer_norm_weight": "MLP norm",
    "mlp.linear_fc1.weight": "up",
    "mlp.linear_fc2.weight": "down",
}
_BLOCKS = {
    "qkv": "attention",
    "output": "attention",
    "up": "mlp",
    "down": "mlp",
}  # of sliced weights


class _Shard(NamedTuple):
    """Shards of one weight sort in the order of the whole model's KV groups or FFN columns."""

    key: WeightKey
    tp_rank: int
    slice_start: int


class Deviation(NamedTuple):
    error: float  # the difference's norm over the reference's
    parameter_name: str


@dataclass(frozen=True, kw_only=True)
class ParityResult:
    """The largest relative errors over all ranks and steps."""

    loss: float
    gradient: Deviation
    control: Deviation  # against a reference in which K/V carry no gradient to their source
    tolerance: float  # for a gradient
    precision: str
    kernel: str
    sliced_blocks: list[str]

    @property
    def loss_tolerance(self) -> float:
        return self.tolerance / 20  # a mean over many tokens, in which rounding cancels

    @property
    def passed(self) -> bool:
        gradients_pass = self.gradient.error <= self.tolerance < self.control.error
        return gradients_pass and self.loss <= self.loss_tolerance


def measure_parity(
    models: list[Any], args: Namespace, shared_layers: Collection[int]
) -> ParityResult:
    """Compare this rank's `models`, built from `args` with `shared_layers`, on all ranks."""
    validate_self_test(vars(args), (), args.world_size)  # a config file may add to the flags
    parameters = dict(_iterate_parameters(models))
    shards = _gather_shards({name: value.detach().cpu() for name, value in parameters.items()})
    weights: dict[WeightKey, list[Any]] = {}
    for shard, value in shards.items():
        weights.setdefault(shard.key, []).append(value)
    batches = _create_batches(args)
    reference = ReferenceModel(
        num_layers=args.num_layers,
        shared_layers=shared_layers,
        num_query_groups=args.num_query_groups,
        head_size=args.kv_channels,
        epsilon=get_model_config(models[0]).layernorm_epsilon,
        rotary_base=args.rotary_base,
        rotary_layers=_get_rotary_layers(args, get_model_config(models[0])),
        has_output_gate=getattr(args, "attention_output_gate", False),
    )
    losses: list[float] = []
    gradients: list[tuple[_Shard, Any]] = []
    for _ in range(_STEP_COUNT):
        losses += _run_step(models, batches)
        gradients += [(name, p.main_grad.to("cpu", copy=True)) for name, p in parameters.items()]
    expected_loss, expected = reference.compute_loss_and_gradients(weights, batches)
    control_model = replace(reference, detaches_shared_kv=True)
    _, control_gradients = control_model.compute_loss_and_gradients(weights, batches)

    loss_errors = [_compute_error(loss, expected_loss) for loss in losses]
    deviations = (
        _find_max_deviation(gradients, dict(zip(shards, chain(*each.values()), strict=True)))
        for each in (expected, control_gradients)
    )
    local = (max(loss_errors, default=0.0), *deviations)
    loss, gradient, control = map(max, zip(*_gather_objects(local), strict=True))
    layers = [layer for model in models for layer in get_attention_layers(unwrap_model(model))]
    kernels = {type(layer.self_attention.core_attention).__name__ for layer in layers}
    sliced = {(key[0], _BLOCKS[key[1]]) for key, _, slice_start in shards if slice_start}
    return ParityResult(
        loss=loss,
        gradient=gradient,
        control=control,
        tolerance=_get_tolerance(args),
        precision=str(args.params_dtype).removeprefix("torch."),
        kernel=", ".join(sorted(kernels)),
        sliced_blocks=[f"layer {layer} {block}" for layer, block in sorted(sliced)],
    )


def _get_rotary_layers(args: Namespace, config: Any) -> list[int]:
    if args.position_embedding_type != "rope":
        return []
    skips_rope = getattr(config, "no_rope_freq", None) or [0] * args.num_layers
    return [layer for layer, skips in enumerate(skips_rope, 1) if not skips]


def _get_tolerance(args: Namespace) -> float:
    if args.bf16 or args.fp16:
        return 0.1 if args.bf16 else 0.02
    # Accelerators may multiply fp32 matrices with a 10-bit mantissa.
    return 1e-4 if args.distributed_backend == "gloo" else 0.02


def _iterate_parameters(models: Sequence[Any]) -> Iterator[tuple[_Shard, Any]]:
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    for model in models:
        for name, parameter in model.named_parameters():
            index, path = re.findall(r"^(?:module\.)*(?:decoder\.layers\.(\d+)\.)?(.*)", name)[0]
            if path not in _ROLES:
                raise KVPipeError(
                    f"The model has the weight {path}, which the self-test's reference lacks. "
                    "Remove the flags that change the model."
                )
            role, number, slice_start = _ROLES[path], 0, 0
            if index:
                layer = unwrap_model(model).decoder.layers[int(index)]
                block_slice = getattr(layer, "slices", {}).get(_BLOCKS.get(role))
                number, slice_start = layer.layer_number, block_slice.start if block_slice else 0
            yield _Shard((number, role), tp_rank, slice_start), parameter


def _gather_objects(local: Any) -> list[Any]:
    gathered: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, local)
    return gathered


def _gather_shards(local: dict[_Shard, Any]) -> dict[_Shard, Any]:
    """Data-parallel replicas are initialised identically, so only the first contributes."""
    is_first_replica = parallel_state.get_data_parallel_rank() == 0
    shards = ChainMap(*_gather_objects(local if is_first_replica else {}))
    return {shard: shards[shard].float() for shard in sorted(shards)}


def _create_batches(args: Namespace) -> list[Batch]:
    """Return the same batches on every rank, enough to fill the pipeline."""
    count = max(4, args.pipeline_model_parallel_size)
    count += -count % args.pipeline_model_parallel_size
    shape = (count, 2, args.micro_batch_size, args.seq_length)
    samples = torch.randint(args.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return [(tokens, labels) for tokens, labels in samples]


def _run_step(models: Sequence[Any], batches: Sequence[Batch]) -> list[float]:
    """Run the host's schedule on `batches`. Only the last stage returns a mean loss."""
    batch_size, seq_length = batches[0][0].shape

    def compute_mean_loss(token_losses: Any) -> tuple[Any, dict[str, Any]]:
        mean = token_losses.float().mean()
        return mean * _LOSS_SCALE, {"loss": mean.detach()}

    def forward_step(data_iterator: Iterator[Batch], model: Any) -> tuple[Any, Any]:
        tokens, labels = next(data_iterator)
        positions = torch.arange(seq_length).repeat(batch_size, 1)
        return model(tokens.cuda(), positions.cuda(), None, labels=labels.cuda()), compute_mean_loss

    for model in models:
        get_model_config(model).finalize_model_grads_func = distributed.finalize_model_grads
        model.zero_grad_buffer()
        model.train()
    forward_data_store = pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(batches) for _ in models],
        model=list(models),
        num_microbatches=len(batches),
        seq_length=seq_length,
        micro_batch_size=batch_size,
        forward_only=False,
    )
    losses = [entry["loss"].item() for entry in forward_data_store]
    return [sum(losses) / len(batches)] if losses else []


def _find_max_deviation(
    gradients: list[tuple[_Shard, Any]], expected: dict[_Shard, Any]
) -> Deviation:
    deviations = [Deviation(0.0, "")]  # a stage can be empty
    for shard, gradient in gradients:
        layer, role = shard.key
        error = _compute_error(gradient.double() / _LOSS_SCALE, expected[shard])
        deviations.append(Deviation(error, f"layer {layer} {role}" if layer else role))
    return max(deviations)


def _compute_error(actual: Any, expected: Any) -> float:
    """Return the relative error, with NaN as infinity, because `max` would ignore NaN."""
    error = float(norm(actual - expected) / norm(expected))
    return math.inf if math.isnan(error) else error
