"""Distributed checkpoints of shared models, through megatron-core's own save and load."""

import math
from dataclasses import replace

import pytest

from tests.support.forked_ranks import run_on_ranks
from tests.support.parity import skip_if_unsupported
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.core

MODEL = ParityCase(num_layers=8, shared_layers=(4, 5, 6, 8), qk_norm=True, qkv_bias=True)
UNEVEN = replace(MODEL, config_overrides=(("num_layers_in_last_pipeline_stage", 3),))


def get_sharded_state(case, models):
    from megatron.core import parallel_state

    from tests.support import megatron_model

    state = {}
    for vp_stage, model in enumerate(models):
        if case.virtual_stages > 1 and not megatron_model.HAS_VP_STAGE:
            parallel_state.set_virtual_pipeline_model_parallel_rank(vp_stage)
        state[f"model{vp_stage}"] = model.sharded_state_dict()
    return state


def save_weights(case, directory):
    from megatron.core import dist_checkpointing

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    dist_checkpointing.save(
        get_sharded_state(case, megatron_model.build_models(case)), str(directory)
    )


def load_weights(case, directory, options):
    """Return the names of the weights that differ from the saved ones, or the error message."""
    from megatron.core import dist_checkpointing

    from kvpipe_megatron import KVPipeError
    from tests.support import megatron_model, reference_model

    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case, **options)
    for parameter in (parameter for model in models for parameter in model.parameters()):
        parameter.data.zero_()
    try:
        loaded = dist_checkpointing.load(get_sharded_state(case, models), str(directory))
    except KVPipeError as error:
        return str(error)
    for vp_stage, model in enumerate(models):
        model.load_state_dict(loaded[f"model{vp_stage}"], strict=True)
    pairs = megatron_model.pair_parameters(case, models, reference_model.make_weights(case))
    return [name for name, parameter, value in pairs if not parameter.double().equal(value)]


def reshard_weights(saved, loading, directory, **options):
    for case in (saved, loading):
        skip_if_unsupported(case)
    run_on_ranks(saved.world_size, save_weights, saved, directory)
    return run_on_ranks(loading.world_size, load_weights, loading, directory, options)


MULTI_QUERY = replace(MODEL, num_query_groups=1, pp=1)
RESHARDINGS = {
    "uneven to pp 1": (UNEVEN, replace(MODEL, pp=1)),
    "uneven to pp 4": (UNEVEN, replace(MODEL, pp=4)),
    "to tp 2 and virtual stages": (
        MODEL,
        replace(MODEL, tp=2, virtual_stages=2, config_overrides=(("batch_p2p_comm", False),)),
    ),
    "gated, from tp 2": (
        replace(MODEL, output_gate=True, tp=2, pp=1),
        replace(MODEL, output_gate=True),
    ),
    "from a cut layer": (replace(MODEL, stage_halves=(9, 7)), replace(MODEL, pp=1, tp=2)),
    "to cut layers": (MODEL, replace(MODEL, pp=3, stage_halves=(3, 8, 5))),
    "layer norms": (replace(MODEL, gpt2=True), replace(MODEL, gpt2=True, tp=2, pp=1)),
    "from fewer groups than ranks": (replace(MULTI_QUERY, tp=2), MULTI_QUERY),
    "to fewer groups than ranks": (replace(MODEL, pp=1), replace(MODEL, pp=1, tp=4)),
}


@pytest.mark.parametrize("name", RESHARDINGS)
def test_resharding_preserves_weights(name, tmp_path):
    assert not any(reshard_weights(*RESHARDINGS[name], tmp_path))


def test_full_attention_load_by_drop_kv_weights(tmp_path):
    shared = replace(MODEL, tp=2, pp=1)
    errors = reshard_weights(replace(MODEL, shared_layers=()), shared, tmp_path)
    assert all("drop_kv_weights=True" in error for error in errors)
    assert run_on_ranks(2, load_weights, shared, tmp_path, {"drop_kv_weights": True}) == [
        [],
        [],
    ]


def is_integer_state_preserved(case):
    """The precision-aware optimizer passes it to a factory, whole or as a flat range."""
    import torch

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    state = megatron_model.build_models(case)[0].sharded_state_dict()
    factory = state["decoder.layers.7.self_attention.linear_qkv.weight"]
    bits = torch.arange(factory.data.numel(), dtype=torch.int16)
    shards = [(bits.view_as(factory.data), None)]
    if not megatron_model.HAS_VP_STAGE:
        shards.append((bits[700:900], slice(700, 900)))
    for data, flat in shards:
        built = replace(factory, data=data, flattened_range=flat).build()
        if not factory.merge_fn({key: each.data for key, each in built.items()}).equal(data):
            return False
    return True


def test_integer_optimizer_state_round_trips():
    assert run_on_ranks(1, is_integer_state_preserved, replace(MODEL, pp=1)) == [True]


def load_into_unshared_model(case, directory):
    """Return the loss of a reader whose state dict keys evade the load guard."""
    from megatron.core import dist_checkpointing

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    (model,) = megatron_model.build_models(case)
    loaded = dist_checkpointing.load({"weights": model.sharded_state_dict()}, directory)
    model.load_state_dict(loaded["weights"])
    return megatron_model.run_step(case, megatron_model.wrap_with_ddp(case, [model]))


def test_padding_in_unshared_model_gives_nan_loss(tmp_path):
    run_on_ranks(2, save_weights, replace(MODEL, qk_norm=False), tmp_path)
    unshared = replace(MODEL, shared_layers=(), pp=1, qk_norm=False, forward_only=True)
    assert math.isnan(run_on_ranks(1, load_into_unshared_model, unshared, str(tmp_path))[0])


def run_checkpointed_training(case, directory, saves):
    """Run two steps and save if `saves`, or else load. Return the losses of two more steps."""
    from megatron.core import dist_checkpointing
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case)
    ddp_models = megatron_model.wrap_with_ddp(case, models)
    optimizer_config = OptimizerConfig(
        lr=0.01, use_distributed_optimizer=case.distributed_optimizer
    )
    optimizer = get_megatron_optimizer(optimizer_config, ddp_models)

    def run_two_steps():
        for _ in range(2):
            optimizer.zero_grad()
            yield megatron_model.run_step(case, ddp_models)
            optimizer.step()

    def get_checkpoint_state():
        state, layout = get_sharded_state(case, models), {}
        if megatron_model.HAS_VP_STAGE:  # 0.12 is reshardable by default, through flat slices
            layout["metadata"] = {"distrib_optim_sharding_type": "fully_reshardable"}
        return {**state, "optimizer": optimizer.sharded_state_dict(state, not saves, **layout)}

    if saves:
        list(run_two_steps())
        dist_checkpointing.save(get_checkpoint_state(), directory)
    else:
        loaded = dist_checkpointing.load(get_checkpoint_state(), directory)
        models[0].load_state_dict(loaded["model0"])
        optimizer.load_state_dict(loaded["optimizer"])
    return list(run_two_steps())


@pytest.mark.parametrize("distributed_optimizer", [False, True])
def test_resharding_preserves_optimizer_state(distributed_optimizer, tmp_path):
    model = replace(MODEL, distributed_optimizer=distributed_optimizer)
    before = replace(model, pp=1, dp=3, microbatches=2)  # three ranks cut the rows unevenly
    after = replace(model, tp=2, microbatches=6)
    expected = run_on_ranks(
        before.world_size, run_checkpointed_training, before, str(tmp_path), True
    )[0]
    assert run_on_ranks(after.world_size, run_checkpointed_training, after, str(tmp_path), False)[
        0
    ] == pytest.approx(expected, rel=1e-5)
