"""Settings under which slices could train wrongly without an error, and invalid inputs."""

from dataclasses import replace

import numpy as np
import pytest

import kvpipe_megatron
from kvpipe_megatron import KVPipeError
from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.parity import find_mismatches_by_case
from tests.support.slice_cases import make_case, skip_without_slices


@pytest.fixture(autouse=True)
def _slice_support():
    skip_without_slices()


def detach_received_norm_inputs():
    """A duplicated norm has this effect: its first copy misses the later slice's gradient."""
    from kvpipe_megatron.runtime.slices import modules

    modules._get_received_tensor = lambda module: module.received.detach()


def test_control_with_detached_norms_mismatches_only_gradients():
    cases = {"attention": make_case([(2, 1)], qk_norm=True), "mlp": make_case([(3, 16)])}
    mismatches = find_mismatches_by_case(cases, detach_received_norm_inputs)
    assert all("loss" not in errors for errors in mismatches.values())
    assert min(mismatches["attention"][f"2.{name}_norm"] for name in ("attention", "q", "k")) > 0.1
    assert mismatches["mlp"]["2.mlp_norm"] > 0.1


def get_initial_weights(cases):
    """Return each case's initial weights of layer 2, with one seed on every rank."""
    import torch

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(cases[0])
    results = []
    for case in cases:
        torch.manual_seed(0)
        config, spec = megatron_model.make_config(case), megatron_model.make_spec(case)
        config.init_method = config.output_layer_init_method = torch.nn.init.xavier_uniform_
        offsets = {"stage_halves": case.stage_halves, "slice_offsets": case.slice_offsets}
        kvpipe_megatron.apply(config, (), **offsets)
        layers = megatron_model.build_model(case, config, spec).decoder.layers
        (layer,) = (each for each in layers if each.layer_number == 2)
        results.append({name: each.tolist() for name, each in layer.named_parameters()})
    return results


def test_xavier_init_with_equal_seeds():
    cases = [make_case([(2, 1), (2, 2), (2, 3)]), make_case([(3, 6), (3, 12), (3, 18)])]
    _, first, second, _ = run_on_ranks(4, get_initial_weights, cases)
    whole_shapes = [
        {"self_attention.linear_qkv": (96, 32), "self_attention.linear_proj": (32, 48)},
        {"mlp.linear_fc1": (96, 32), "mlp.linear_fc2": (32, 48)},
    ]
    for index, shapes in enumerate(whole_shapes):
        assert set(first[index]) == {f"{name}.weight" for name in shapes}
        for name, shape in shapes.items():
            weights = np.array([rank[index][f"{name}.weight"] for rank in (first, second)])
            assert np.not_equal(*weights).all()
            xavier_bound = (6 / sum(shape)) ** 0.5
            assert 0.95 * xavier_bound < np.abs(weights).max() <= xavier_bound


def train_whole_and_sliced_models(case):
    """Return the losses and gradient norms of four clipped steps, without and with slices."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    overlap = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    runs = []
    for each in (replace(case, slice_offsets=()), case):
        (model,) = megatron_model.build_models(each)
        ddp_config = DistributedDataParallelConfig(
            overlap_grad_reduce=True, bucket_size=500, **overlap
        )
        ddp_model = DistributedDataParallel(model.config, ddp_config, model)
        model.config.no_sync_func = ddp_model.no_sync
        config = OptimizerConfig(lr=0.02, weight_decay=0.5, clip_grad=0.1, adam_eps=1e-4, **overlap)
        optimizer = get_megatron_optimizer(config, [ddp_model])
        runs.append([])
        for _ in range(4):
            optimizer.zero_grad()
            runs[-1] += [megatron_model.run_step(each, [ddp_model]), float(optimizer.step()[1])]
    return runs


def test_optimizer_steps_match_unsliced_model():
    case = make_case([(2, 1)], dp=2, qk_norm=True, qkv_bias=True)
    expected, actual = run_on_ranks(4, train_whole_and_sliced_models, case)[0]
    assert actual == pytest.approx(expected, rel=1e-4)
    assert actual[-2] < actual[0] - 0.05


def compute_gradients_with_and_without_slices(cases):
    """For settings that the reference lacks. Return each case's largest relative difference."""
    import torch

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(next(iter(cases.values())))
    differences = {}
    for name, case in cases.items():
        runs = []
        for each in (replace(case, slice_offsets=()), case):
            models = megatron_model.build_models(each)
            loss = megatron_model.run_step(each, megatron_model.wrap_with_ddp(each, models))
            squares = torch.tensor(sum(p.main_grad.square().sum() for p in models[0].parameters()))
            torch.distributed.all_reduce(squares)
            runs.append(torch.tensor([loss, squares.sqrt()]))
        differences[name] = (runs[1] / runs[0] - 1).abs().max().nan_to_num(1).item()
    return differences


def test_other_settings_match_halves():
    settings = {
        "layer scaling": {"apply_query_key_layer_scaling": True},
        "activation offset": {"glu_linear_offset": 1.0},
        "softmax offset": {"softmax_type": "off-by-one"},
        "chunked mlp": {"mlp_chunks_for_training": 2},
    }
    if get_megatron_series() < (0, 21):
        pytest.skip("this megatron-core lacks some of the settings")
    cases = {
        name: make_case([(2, 3), (5, 20)], config_overrides=tuple(overrides.items()))
        for name, overrides in settings.items()
    }
    differences = run_on_ranks(3, compute_gradients_with_and_without_slices, cases)[0]
    assert {name: each for name, each in differences.items() if each > 1e-5} == {}


def test_norm_recompute_skips_sliced_norms():
    # Both norms are sliced, so none is recomputed, for which Megatron would compile a C++ helper.
    recompute = (("recompute_granularity", "selective"), ("recompute_modules", ["layernorm"]))
    one_layer = make_case([(0, 1), (1, 20)], num_layers=1, shared_layers=())
    recomputed = {"norm recompute": replace(one_layer, config_overrides=recompute)}
    assert find_mismatches_by_case(recomputed) == {}


def compare_received_qk_norm():
    """Return the largest error of a zero-centered LayerNorm, which only Transformer Engine has."""
    from types import SimpleNamespace

    import torch

    from kvpipe_megatron.runtime.slices.modules import ReceivedQKNorm

    config = SimpleNamespace(layernorm_zero_centered_gamma=True, normalization="LayerNorm")
    norm, heads = ReceivedQKNorm(config, eps=1e-5), torch.randn(3, 2, 4, 8)
    weight, bias = (weights := torch.randn(2, 8)).unbind()
    norm.received = weights.flatten()
    centered = heads - heads.mean(-1, keepdim=True)
    normalized = centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return (norm(heads) - (normalized * (1 + weight) + bias)).abs().max().item()


def test_received_qk_norm_with_zero_centered_gamma():
    assert run_on_ranks(1, compare_received_qk_norm)[0] < 1e-5


def use_mixed_block_specs():
    """Give each stage a spec per layer, as Megatron does for a model with experts."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    from tests.support import megatron_model

    megatron_model.make_spec = lambda case: get_gpt_decoder_block_spec(
        megatron_model.make_config(case), use_transformer_engine=False, normalization="RMSNorm"
    )


def test_slices_with_mixed_mlps_match_reference():
    """The stage's last layer is built from its predecessor's spec, which has the other MLP."""
    cases = {
        sublayer: make_case([(sublayer, 1)], num_experts=4, dense_layers=(1, 3))
        for sublayer in (2, 4)
    }
    assert find_mismatches_by_case(cases, use_mixed_block_specs) == {}


def replace_query_norm(spec):
    import torch

    class GemmaNorm(torch.nn.RMSNorm):
        def __init__(self, hidden_size, **_):
            super().__init__(hidden_size)

    spec.submodules.self_attention.submodules.q_layernorm = GemmaNorm


def get_build_errors(cases):
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(cases[0][0])
    make_spec, messages = megatron_model.make_spec, []
    for case, change_spec in cases:
        spec = make_spec(case)
        if change_spec:
            change_spec(spec)
        megatron_model.make_spec = lambda _, spec=spec: spec
        with pytest.raises(KVPipeError) as raised:
            megatron_model.build_models(case)
        messages.append(str(raised.value))
    return messages


def test_invalid_slices_are_rejected_on_every_rank():
    dropout = (("hidden_dropout", 0.1),)
    cases = {
        "below num_query_groups=4": (make_case([(2, 4)], tp=2), None),
        "tensor_model_parallel_size=2 below ffn": (make_case([(3, 7)], tp=2), None),
        "one offset for each": (replace(make_case([(2, 2)], tp=2), slice_offsets=(2, 2)), None),
        "hidden_dropout is 0.1": (make_case([(3, 8)], tp=2, config_overrides=dropout), None),
        "num_moe_experts is 4": (make_case([(3, 8)], tp=2, num_experts=4), None),
        "q_layernorm is a GemmaNorm": (make_case([(2, 2)], tp=2, qk_norm=True), replace_query_norm),
    }
    for messages in run_on_ranks(4, get_build_errors, list(cases.values())):
        for fragment, message in zip(cases, messages, strict=True):
            assert fragment in message


def get_adapter_errors(case):
    """Return the errors of the start-up check and of the first call, after adding an adapter."""
    import torch

    from kvpipe_megatron.hosts.mcore.gpt_model import validate_converted_models
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case)
    validate_converted_models(models)
    (layer,) = (each for each in models[0].decoder.layers if each.layer_number == 2)
    layer.mlp.linear_fc1.adapter = torch.nn.Linear(4, 4)
    with pytest.raises(KVPipeError) as at_startup:
        validate_converted_models(models)
    with pytest.raises(KVPipeError) as at_first_call:
        layer(torch.zeros(1))
    return str(at_startup.value), str(at_first_call.value)


def test_adapter_on_sliced_layer_is_rejected():
    for messages in run_on_ranks(2, get_adapter_errors, make_case([(3, 16)])):
        assert all("Layer 2 is sliced" in each and "LoRA" in each for each in messages)
