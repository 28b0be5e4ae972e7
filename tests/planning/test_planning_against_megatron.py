"""Costs against torch's FLOP counter, and schedules against what Megatron executes."""

import importlib
import random

import pytest

from kvpipe_megatron.planning.cost.cost_model import CostModel, compute_removed_flops_per_token
from kvpipe_megatron.planning.cost.flops import BlockCost
from kvpipe_megatron.planning.model import Attention, Experts, Layer, Mlp, ModelShape
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.schedules.schedule import build_job_schedule
from kvpipe_megatron.report.layout_flags import format_pipeline_layout
from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.planning_cases import build_job, build_random_case, get_layer_counts

SEQUENCE, HIDDEN, VOCAB = 24, 32, 128
PLAIN, GATED = Mlp(ffn=48, gated=False), Mlp(ffn=48, gated=True)
EXPERTS = Experts(count=4, top_k=2, ffn=20, gated=True, shared_ffn=12)


def build_layer(mlp=GATED, kv_heads=4, head_size=8, **attention):
    return Layer(
        mixer=Attention(heads=4, kv_heads=kv_heads, head_size=head_size, **attention), mlp=mlp
    )


# Megatron's settings, the shared layers, and the same model in the planner's terms.
MODELS = {
    "plain MLP": ({"gated_linear_unit": False}, (), [build_layer(PLAIN)] * 2),
    "multi-head": ({}, (), [build_layer()] * 2),
    "grouped, wide heads": (
        {"num_query_groups": 2, "kv_channels": 12},
        (),
        [build_layer(kv_heads=2, head_size=12)] * 2,
    ),
    "unshared": ({"num_query_groups": 2}, (), [build_layer(kv_heads=2)] * 3),
    "shared": ({"num_query_groups": 2}, (2, 3), [build_layer(kv_heads=2)] * 3),
    "output gate": ({"attention_output_gate": True}, (), [build_layer(output_gate=True)] * 2),
    "windows": (
        {"window_size": (5, 0), "window_attn_skip_freq": 3},
        (),
        [build_layer(window=6), build_layer(window=6), build_layer()],
    ),
    "experts": (
        {
            "num_moe_experts": 4,
            "moe_router_topk": 2,
            "moe_ffn_hidden_size": 20,
            "moe_shared_expert_intermediate_size": 12,
            "moe_layer_freq": [0, 1, 1],
        },
        (),
        [build_layer(), build_layer(EXPERTS), build_layer(EXPERTS)],
    ),
}


def build_cost_model(name):
    model = ModelShape(name=name, hidden=HIDDEN, vocab=VOCAB, layers=tuple(MODELS[name][2]))
    return CostModel(build_job(model, 1, SEQUENCE))


def call_in_rank(name, *args):
    return getattr(importlib.import_module("tests.support.planning_on_megatron"), name)(*args)


@pytest.fixture(scope="module", autouse=True)
def recent_megatron():
    pytest.importorskip("torch")
    if get_megatron_series() < (0, 16):
        pytest.skip("windows, gates and layouts need megatron-core 0.16")


@pytest.fixture(scope="module")
def measured():
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 4, "ffn_hidden_size": 48}
    cases = {
        name: ({"num_layers": len(layers), "gated_linear_unit": True} | sizes | settings, shared)
        for name, (settings, shared, layers) in MODELS.items()
    }
    return run_on_ranks(1, call_in_rank, "count_flops", cases, SEQUENCE, VOCAB)[0]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "shared"])
def test_flops_and_weights_match_megatron_model(name, measured):
    layers, costs, real = MODELS[name][2], build_cost_model(name), measured[name]
    per_score = real["squares"] // (len(layers) * SEQUENCE**2)
    # The convention takes a mask's area, which is its cells less half a cell for each of the
    # keys that the last query sees.
    area = sum(cells - last_row / 2 for cells, last_row in real["kept"])
    expected = real["forward"] - real["squares"] + per_score * area
    assert costs.get_stage_flops(0, 0, 2 * len(layers), ()) == expected
    assert real["backward"] == 2 * real["forward"]
    total = sum(costs.sublayers, BlockCost())
    weights = total.weights + total.expert_weights + 2 * HIDDEN * VOCAB
    assert weights == real["weights"]


def test_sharing_saving_matches_megatron_model(measured):
    costs, unshared, shared = build_cost_model("shared"), measured["unshared"], measured["shared"]
    removed = (unshared["forward"] - unshared["squares"]) - (shared["forward"] - shared["squares"])
    assert (
        removed == costs.get_stage_flops(0, 0, 6, ()) - costs.get_stage_flops(0, 0, 6, (2, 3)) > 0
    )
    assert removed == SEQUENCE * compute_removed_flops_per_token(costs.job.model, (2, 3))
    assert (
        unshared["weights"] - shared["weights"]
        == costs.kv_projections[2].weights + costs.kv_projections[3].weights
    )


@pytest.mark.parametrize(
    ("pp", "virtual_stages", "steps"),
    [
        (4, 1, [(1, None), (3, None), (4, None), (9, None)]),
        (4, 2, [(4, None), (12, None), (10, 5), (10, 6)]),
        (2, 3, [(2, None), (8, None), (8, 3), (4, 4)]),
    ],
)
def test_schedule_matches_megatron_execution_order(pp, virtual_stages, steps):
    executed = run_on_ranks(pp, call_in_rank, "record_action_orders", pp, virtual_stages, steps)
    for index, (microbatches, group) in enumerate(steps):
        job = build_job(
            "llama2-7b", pp, 8, virtual_stages, microbatches=microbatches, microbatch_group=group
        )
        assert [tuple(rank[index]) for rank in executed] == list(
            build_job_schedule(job).rank_actions
        )


def test_repartitioned_layouts_parse_in_megatron():
    plans = [make_plan(*build_random_case(random.Random(seed), "layers")) for seed in range(100)]
    layouts = [
        (format_pipeline_layout(plan.partition), plan.partition.pp, len(plan.job.model.layers))
        for plan in plans
    ]
    counts = [get_layer_counts(plan) for plan in plans]
    assert run_on_ranks(1, call_in_rank, "read_layouts", layouts)[0] == counts
    assert any(0 in stages for stages in counts)
