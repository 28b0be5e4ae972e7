"""Compares one step of a real launch with the plain-torch reference.

The step uses the script's own `forward_step`, and the schedule that training would have used.
"""

import functools
import sys
from dataclasses import replace
from types import SimpleNamespace

from tests.support.parity import TOLERANCES
from tests.support.parity_case import ParityCase

# The documents in each sequence in turn. MindSpeed-LLM takes one of a single token for padding.
PACKINGS = ((5, 11), (16,), (3, 6, 7), (9, 2, 5), (12, 4))
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def create_case(shared_layers, **overrides):
    """Return the case of mindspeed_runs.MODEL. `shared_layers` does not count no-op layers."""
    return ParityCase(
        **{"num_layers": 8, "vocab_size": 256, "shared_layers": shared_layers, **overrides}
    )


def compare_with_reference(host, case, *late_flags, prepare=None):
    """Return the errors above tolerance, and the reference's layer numbers on each stage."""
    prepare = functools.partial(_replace_training_with_comparison, case, prepare)
    result = host.run_launch(*late_flags, world_size=case.world_size, prepare=prepare)
    assert all(isinstance(status, tuple) for status in result.exit_statuses), result.log_tail
    errors = [item for errors, _, _ in result.exit_statuses for item in errors.items()]
    _, names, stages = result.exit_statuses[0]
    assert set(dict(errors)) == {"loss", *names}
    return {name: error for name, error in errors if not error <= TOLERANCES[case.dtype]}, stages


def _replace_training_with_comparison(case, prepare):
    def run_test_step(forward_step, chunks, *_, **__):
        sys.exit(_compare_step(case, forward_step, chunks))

    sys.modules["mindspeed_llm.training.training"].train = run_test_step
    if prepare:
        prepare()


def run_step_instead_of_training(case, inspect_step):
    """Call `inspect_step(run_step, chunks)`. `run_step()` returns the number of micro-batches."""

    def run_test_step(forward_step, chunks, *_, **__):
        def run_step():
            _run_step(case, forward_step, chunks, _create_batches(case))
            return case.microbatches

        inspect_step(run_step, chunks)

    sys.modules["mindspeed_llm.training.training"].train = run_test_step


def _create_batches(case):
    from tests.support import reference_model

    return [
        (
            tokens,
            labels,
            [
                _get_document_lengths(case, index * case.micro_batch_size + row)
                for row in range(case.micro_batch_size)
            ],
        )
        for index, (tokens, labels) in enumerate(
            reference_model.make_batches(replace(case, documents=None))
        )
    ]


def _compare_step(case, forward_step, chunks):
    import torch
    from megatron.training.utils import unwrap_model

    from tests.support import megatron_model, reference_model

    models, stages = _adapt_to_reference(case, unwrap_model(chunks))
    megatron_model.set_weights(case, models)
    batches = _create_batches(case)
    _run_step(case, forward_step, chunks, batches)  # no state may leak into the next step
    loss = _run_step(case, forward_step, chunks, batches)

    weights = reference_model.make_weights(case)
    expected_loss = torch.stack(
        [
            reference_model.compute_loss(
                replace(case, documents=sizes), weights, tokens[[row]], labels[[row]]
            )
            for tokens, labels, packings in batches
            for row, sizes in enumerate(packings)
        ]
    ).mean()
    gradients = torch.autograd.grad(expected_loss, list(weights.values()), materialize_grads=True)
    expected = dict(zip(weights, gradients, strict=True))

    errors = {} if loss is None else {"loss": abs(loss / expected_loss.item() - 1)}
    megatron_model.gather_gradients(case, chunks)
    for name, parameter, gradient in megatron_model.pair_parameters(case, models, expected):
        scale = gradient.abs().max().clamp(min=1e-4)
        errors[name] = ((parameter.main_grad - gradient).abs().max() / scale).item()
    fused = {"k", "v", "swish"}  # compared as rows of q and of up
    return errors, [name for name in expected if fused.isdisjoint(name.split("."))], stages


def _get_document_lengths(case, sequence_index):
    return PACKINGS[sequence_index % len(PACKINGS)] if case.documents else (case.seq_length,)


def _adapt_to_reference(case, models):
    """Layers are numbered by counting what every rank built, not by the numbers they were given."""
    import torch
    from megatron.core import mpu

    local = [[_count_started_layers(layer) for layer in model.decoder.layers] for model in models]
    by_rank = [None] * case.pp
    torch.distributed.all_gather_object(by_rank, local, mpu.get_pipeline_model_parallel_group())
    stages, number = [], 0
    for stage in (stage for chunk in zip(*by_rank, strict=True) for stage in chunk):
        stages.append([None if step is None else (number := number + step) for step in stage])
    local_stages = stages[mpu.get_pipeline_model_parallel_rank() :: case.pp]
    return [_adapt_model(*pair) for pair in zip(models, local_stages, strict=True)], stages


def _count_started_layers(layer):
    """Return None for a no-op layer, and 0 for the MLP of a layer that the previous stage began."""
    return int(hasattr(layer.self_attention, "linear_qkv")) if hasattr(layer, "mlp") else None


def _adapt_model(model, numbers):
    def named_parameters():
        for name, parameter in model.named_parameters():
            for fused, unfused in _FUSED_NORMS.items():
                name = name.replace(fused, unfused)
            yield name, parameter

    layers = [SimpleNamespace(layer_number=number) for number in numbers]
    return SimpleNamespace(
        named_parameters=named_parameters, decoder=SimpleNamespace(layers=layers)
    )


def _run_step(case, forward_step, chunks, batches):
    from megatron.core import mpu
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.utils import get_model_config

    config = get_model_config(chunks[0])
    config.finalize_model_grads_func = finalize_model_grads
    if case.distributed_optimizer:
        config.no_sync_func = chunks[0].no_sync
    for chunk in chunks:
        chunk.zero_grad_buffer()
        chunk.train()
    local = batches[mpu.get_data_parallel_rank() :: case.dp]
    forward_data_store = sys.modules["megatron.training.training"].get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[(_collate_batch(*batch) for batch in local) for _ in chunks],
        model=chunks,
        num_microbatches=case.microbatches,
        seq_length=case.seq_length,
        micro_batch_size=case.micro_batch_size,
        forward_only=False,
    )
    if not forward_data_store:
        return None
    total, tokens = map(
        sum, zip(*(report["lm loss"] for report in forward_data_store), strict=True)
    )
    return (total / tokens).item()


def _collate_batch(tokens, labels, packings):
    """Collate a micro-batch as MindSpeed-LLM's data loader does."""
    import torch

    sizes = [size for packing in packings for size in packing]
    return {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": torch.ones(tokens.shape),
        "position_ids": torch.cat([torch.arange(size) for size in sizes]).view_as(tokens),
        "actual_seq_len": torch.tensor(sizes).cumsum(0),
    }
