"""The cost model and the published strategies against the method's figures."""

from statistics import mean

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.flops import compute_head_flops
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.options import PlanOptions, format_layers, parse_layers
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.presets import PRESETS
from tests.support.planning_cases import build_job


def format_shared_layers(pp=8, **options):
    plan = make_plan(build_job("llama2-7b", pp), PlanOptions(**options))
    return format_layers(plan.sharing.layers)


@pytest.mark.parametrize(
    ("seq_length", "pp", "layers", "fir"),
    [
        (8192, 8, "none", 1.1195),
        (8192, 8, "17,22,27,32", 1.1038),
        (8192, 8, "17,18,31,32", 1.0682),
        (8192, 8, "29-32", 1.0004),
        (8192, 4, "none", 1.0512),
        (8192, 4, "27-32", 1.0094),
        (8192, 4, "25-32", 1.0185),
        (4096, 2, "none", 1.0183),
        (4096, 2, "27-32", 1.0101),
        (4096, 2, "25-32", 1.0200),
    ],
)
def test_fir_matches_cost_model_table(seq_length, pp, layers, fir):
    options = PlanOptions(layers=parse_layers(layers), repartition="off")
    plan = make_plan(build_job("llama2-7b", pp, seq_length), options)
    assert round(estimate(plan).fir, 4) == fir


def test_stage_flops_match_paper():
    flops = estimate(make_plan(build_job("llama2-7b", 8))).baseline.stage_flops
    assert [f"{stage:.3e}" for stage in flops] == ["1.546e+13"] * 7 + ["1.761e+13"]


@pytest.mark.parametrize(
    ("model", "saved_percent", "head_in_layers"),
    [
        ("llama2-7b", 14.2, 0.56),
        ("llama2-13b", 14.6, 0.46),
        ("llama3-8b", 3.3, 2.09),
        ("qwen2.5-14b", 3.3, 2.45),
    ],
)
def test_sharing_saving_and_head_size_per_layer(model, saved_percent, head_in_layers):
    job = build_job(model, 8)
    costs = CostModel(job)
    layer = costs.get_stage_flops(0, 0, 2, ())
    assert round(100 * costs.kv_projections[2].flops / layer, 1) == saved_percent
    assert round(compute_head_flops(job) / layer, 2) == head_in_layers


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({}, "25-32"),
        ({"repartition": "halves"}, "29-32"),
        ({"strategy": "uniform", "max_shared": 4}, "17,22,27,32"),
        ({"strategy": "bipolar", "max_shared": 4}, "17-18,31-32"),
        ({"strategy": "tail"}, "25-32"),
        ({"strategy": "balanced", "epsilon": 0.02}, "29-32"),
        ({"strategy": "balanced"}, "30-32"),
        ({"strategy": "balanced", "epsilon": 0.10}, "32"),
        ({"strategy": "balanced", "max_shared": 2}, "31-32"),
        ({"strategy": "balanced", "min_depth": 31 / 32}, "32"),
        ({"strategy": "tail", "layers": (3, 2), "max_shared": 0}, "2-3"),
    ],
)
def test_strategy_layers_on_llama2_7b(options, layers):
    assert format_shared_layers(**options) == layers


@pytest.mark.parametrize("strategy", ["uniform", "bipolar", "tail"])
def test_pattern_shares_exactly_max_shared(strategy):
    for count in range(17):
        layers = parse_layers(format_shared_layers(strategy=strategy, max_shared=count))
        assert len(layers) == count
        assert all(layer > 16 for layer in layers)
    with pytest.raises(KVPipeError, match="only 16 layers can be shared"):
        format_shared_layers(strategy=strategy, max_shared=17)


def compute_grid_means(**options):
    plans = [
        make_plan(build_job(model, pp, seq_length), PlanOptions(**options))
        for model in PRESETS
        for pp in (2, 4, 8)
        for seq_length in (4096, 8192, 16384)
    ]
    assert len(plans) == 36
    saving = mean(estimate(plan).step_time_saving for plan in plans)
    return 100 * saving, mean(len(plan.sharing.layers) for plan in plans)


def test_joint_search_and_algorithm_1_grid_means():
    saving, shared = compute_grid_means(repartition="layers")
    assert saving >= 7.9
    assert shared <= 2.1
    saving, shared = compute_grid_means(strategy="balanced", max_shared=48, min_depth=0)
    assert (round(saving, 2), round(shared, 1)) == (2.10, 4.0)
