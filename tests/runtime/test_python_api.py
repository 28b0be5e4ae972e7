"""`kvpipe_megatron.apply`: a shared layer's weights and FLOPs, and rejected inputs."""

from dataclasses import replace

import pytest

import kvpipe_megatron
from kvpipe_megatron import KVPipeError
from tests.support.forked_ranks import run_on_ranks
from tests.support.parity import skip_if_unsupported
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.core

CASE = ParityCase(pp=1, qk_norm=True, qkv_bias=True, attention="stock")


def compute_loss(model, tokens, **kwargs):
    return model(tokens, None, None, labels=tokens, **kwargs).mean()


def measure_model(case):
    """Return layer classes, parameter count, forward FLOPs, RoPE calls and saved bytes."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from tests.support import megatron_model, reference_model

    megatron_model.initialize_parallel_state(case)
    (model,) = megatron_model.build_models(case)
    tokens, _ = reference_model.make_batches(case)[0]
    storages = {}

    def record_storage(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        loss = compute_loss(model, tokens)
    with torch.no_grad(), FlopCounterMode(display=False) as flops, torch.profiler.profile() as ops:
        compute_loss(model, tokens)
    loss.backward()
    return {
        "classes": [type(layer).__name__ for layer in model.decoder.layers],
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "without gradient": [name for name, each in model.named_parameters() if each.grad is None],
        "flops": flops.get_total_flops(),
        "rotations": sum(event.name == "aten::sin" for event in ops.events()),
        "saved bytes": sum(storages.values()),
    }


def measure_unshared_and_shared(case):
    return [
        run_on_ranks(1, measure_model, each)[0] for each in (replace(case, shared_layers=()), case)
    ]


def test_shared_layer_has_no_kv_weights_or_flops():
    unshared, actual = measure_unshared_and_shared(CASE)
    kv_rows, tokens = (
        2 * CASE.num_query_groups * CASE.head_size,
        CASE.micro_batch_size * CASE.seq_length,
    )
    removed = kv_rows * (CASE.hidden_size + 1) + CASE.head_size
    assert actual["classes"] == ["TransformerLayer", *["ConvertedLayer"] * 3]
    assert unshared["parameters"] - actual["parameters"] == 2 * removed
    assert unshared["flops"] - actual["flops"] == 2 * (2 * tokens * kv_rows * CASE.hidden_size)
    assert actual["rotations"] / unshared["rotations"] == 6 / 8
    assert actual["without gradient"] == []
    assert actual["saved bytes"] < unshared["saved bytes"]


def test_full_recompute_saves_one_kv_per_source():
    full = {"recompute_granularity": "full", "recompute_method": "uniform"}
    case = replace(CASE, config_overrides=(*full.items(), ("recompute_num_layers", 1)))
    unshared, actual = measure_unshared_and_shared(case)
    one_kv = (
        4 * 2 * CASE.num_query_groups * CASE.head_size * CASE.micro_batch_size * CASE.seq_length
    )
    assert actual["saved bytes"] == unshared["saved bytes"] + one_kv


def test_fused_attention_memory_is_linear_in_seq_length():
    def measure_saved_bytes(attention, seq_length):
        case = replace(CASE, attention=attention, seq_length=seq_length)
        return run_on_ranks(1, measure_model, case)[0]["saved bytes"]

    assert measure_saved_bytes("fused", 256) <= 2 * measure_saved_bytes("fused", 128)
    assert measure_saved_bytes("stock", 256) > 2.5 * measure_saved_bytes("stock", 128)


def compare_delayed_gradients(case):
    from tests.support import megatron_model, reference_model

    megatron_model.initialize_parallel_state(case)
    (model,) = megatron_model.build_models(case)
    batches = reference_model.make_batches(case)
    losses = [model(tokens, None, None, labels=labels).mean() for tokens, labels in batches]
    for loss in losses:
        (loss / len(losses)).backward()
    pairs = megatron_model.pair_parameters(
        case, [model], reference_model.compute_loss_and_gradients(case)[1]
    )
    return [
        ((actual.grad - expected).abs().max() / expected.abs().max()).item()
        for _, actual, expected in pairs
    ]


def test_recompute_after_second_forward_matches_reference():
    full = {"recompute_granularity": "full", "recompute_method": "uniform"}
    case = ParityCase(
        pp=1, microbatches=2, config_overrides=(*full.items(), ("recompute_num_layers", 1))
    )
    assert max(run_on_ranks(1, compare_delayed_gradients, case)[0]) < 1e-5


def get_error_message(case, misuse):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    with pytest.raises(KVPipeError) as raised:
        misuse(case, megatron_model)
    return str(raised.value)


def build_models(case, megatron_model):
    megatron_model.build_models(case)


def build_custom_attention_on_rank_0(case, megatron_model):
    config, spec = megatron_model.make_config(case), megatron_model.make_spec(case)
    attention = spec.submodules.self_attention
    if megatron_model.mpu.get_pipeline_model_parallel_rank() == 0:
        attention.module = type("OwnAttention", (attention.module,), {})
    kvpipe_megatron.apply(config, case.shared_layers)
    megatron_model.build_model(case, config, spec)


def build_different_plans_per_rank(case, megatron_model):
    rank = megatron_model.mpu.get_pipeline_model_parallel_rank()
    megatron_model.build_models(replace(case, shared_layers=(3 + rank,)))


def change_config_after_apply(case, megatron_model):
    config = megatron_model.make_config(case)
    kvpipe_megatron.apply(config, case.shared_layers)
    config.distribute_saved_activations = True
    megatron_model.build_model(case, config, megatron_model.make_spec(case))


def run_with_inference_context(case, megatron_model):
    import torch
    from megatron.core.inference.contexts import StaticInferenceContext

    model = megatron_model.build_models(case)[0].eval()
    tokens, cache = torch.ones(1, 4).long(), StaticInferenceContext(1, 8)
    model(tokens, None, None, inference_context=cache, runtime_gather_output=True)


def call_attention_directly(case, megatron_model):
    import torch

    layer = megatron_model.build_models(case)[0].decoder.layers[-1]
    layer._forward_attention(torch.ones(4, 1, case.hidden_size))


def unpack_tensor_without_kv(case, megatron_model):
    import torch

    from kvpipe_megatron.runtime import boundary

    boundary.BoundaryLayout(case.hidden_size, kv_width=48).unpack_tensor(
        torch.ones(4, 1, case.hidden_size)
    )


def remove_patch_target(case, megatron_model):
    from kvpipe_megatron.hosts.mcore import compat

    del compat.get_communicator_owner()._communicate_shapes
    megatron_model.build_models(case)


@pytest.mark.parametrize(
    ("case", "misuse", "message"),
    [
        (ParityCase(shared_layers=(1,)), build_models, "no attention layer comes before it"),
        (ParityCase(shared_layers=(5,)), build_models, "layers are 1 to 4"),
        (ParityCase(window=4, full_attention_every=2), build_models, "differs in window"),
        (ParityCase(no_rope_layers=(4,)), build_models, "differs in rotary embedding"),
        (
            ParityCase(pp=1, tp=2, num_query_groups=1, output_gate=True),
            build_models,
            "attention_output_gate",
        ),
        (ParityCase(), build_custom_attention_on_rank_0, "OwnAttention"),
        (ParityCase(), build_different_plans_per_rank, "but rank 1 has shared layers 4"),
        (ParityCase(), change_config_after_apply, "distribute_saved_activations"),
        (ParityCase(pp=1), run_with_inference_context, "inference"),
        (ParityCase(pp=1), call_attention_directly, "shared_kv is None"),
        (ParityCase(pp=1), unpack_tensor_without_kv, "got 32."),
        (ParityCase(pp=1), remove_patch_target, "_communicate_shapes does not exist"),
    ],
)
def test_invalid_use_is_rejected_on_every_rank(case, misuse, message):
    skip_if_unsupported(case)
    assert all(
        message in text for text in run_on_ranks(case.world_size, get_error_message, case, misuse)
    )
