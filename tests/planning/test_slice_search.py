"""The search for slices and virtual stages."""

import random
from dataclasses import replace
from itertools import combinations_with_replacement, product
from statistics import mean

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.capabilities import SLICES, Capability, UnsupportedFeature
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.memory import get_usable_bytes
from kvpipe_megatron.planning.estimate import compute_rank_memory, compute_step_time, estimate
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.model import Attention, Layer, Mlp, ModelShape
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition, StageBoundary
from kvpipe_megatron.planning.planner import make_plan, make_stock_plan, make_sweep_plans
from kvpipe_megatron.planning.presets import PRESETS
from kvpipe_megatron.planning.restrictions import (
    find_plan_blockers,
    get_sliceable_sublayers,
    has_experts,
    lacks_layer_spec,
)
from kvpipe_megatron.planning.schedules.simulator import simulate_step
from kvpipe_megatron.planning.search.budget import SearchBudget
from kvpipe_megatron.planning.search.linear_program import PackingProgram
from kvpipe_megatron.planning.search.space import compute_slice_alignments
from tests.support.planning_cases import build_job, build_model_with_depth, build_random_case

SLICED = PlanOptions(repartition="slices", layers=())
INTERLEAVED = replace(SLICED, interleave="auto")


def build_small_model(layer_count, vocab, ffn=1024):
    layer = Layer(mixer=Attention(heads=8, kv_heads=4, head_size=32), mlp=Mlp(ffn=ffn, gated=True))
    return ModelShape(name="small", hidden=256, vocab=vocab, layers=(layer,) * layer_count)


def count_slices(plan):
    return sum(offset > 0 for offset in plan.partition.slice_offsets)


def get_peak_bytes(plan):
    return max(rank.total for rank in compute_rank_memory(plan))


def test_grid_saving_and_idle():
    rows = []
    for model, pp, seq_length in product(PRESETS, (2, 4, 8), (4096, 8192, 16384)):
        job = build_job(model, pp, seq_length)
        plans = [make_plan(job, options) for options in (SLICED, INTERLEAVED)]
        plans += [make_plan(job, replace(INTERLEAVED, layers=None, min_gain=0))]
        rows.append([estimate(plan) for plan in (*plans, make_stock_plan(job, SLICED))])
    savings = [mean(each.step_time_saving for each in column) for column in zip(*rows, strict=True)]
    assert savings[0] >= 0.091 and savings[1] >= 0.127 and savings[2] >= 0.145
    assert savings[3] >= 0.0848  # a weaker stock plan would flatter the comparison
    assert mean(row[1].idle for row in rows) <= 0.016


@pytest.mark.parametrize("hardware", [None, "tflops=1,link=20"])
@pytest.mark.parametrize(("pp", "layer_count"), [(2, 4), (3, 2)])
def test_slice_search_gap_to_brute_force(pp, layer_count, hardware):
    options = replace(SLICED, min_move_gain=0, hardware=hardware and parse_hardware(hardware))
    for vocab, microbatches in product((1024, 3072, 8192), (4, 16)):
        job = build_job(build_small_model(layer_count, vocab), pp, 512, microbatches=microbatches)
        costs, widths = CostModel(job, options), job.model.sublayer_widths
        end = StageBoundary(len(widths))
        positions = [
            StageBoundary(sublayer, offset)
            for sublayer, alignment in enumerate(compute_slice_alignments(job))
            for offset in range(0, widths[sublayer], alignment)
        ]
        partitions = (
            Partition.from_boundaries(pp, (positions[0], *inner, end))
            for inner in combinations_with_replacement([*positions, end], pp - 1)
        )
        times = (costs.get_stage_times(each.cuts, (), each.slice_offsets) for each in partitions)
        expected = min(simulate_step(costs.schedule, each).time for each in times)
        assert expected <= compute_step_time(make_plan(job, options)) <= 1.003 * expected


@pytest.mark.parametrize("seed", range(50))
def test_random_plan_against_narrower_plans(seed):
    rng = random.Random(f"slices {seed}")
    job, options = build_random_case(rng, rng.choice(["off", "layers"]))
    options = replace(options, repartition="slices", layers=None, min_gain=0, min_move_gain=0)
    if job.partition.virtual_stages == 1 and rng.random() < 0.25:
        options = replace(options, schedule="seq1f1b")
    if rng.random() < 0.5:
        baseline_bytes = get_peak_bytes(
            make_plan(job, replace(options, repartition="off", layers=()))
        )
        options = replace(options, device_memory=1.02 * baseline_bytes / get_usable_bytes(1))
    plan = make_plan(job, replace(options, interleave="auto"))
    alignments, sliceable = compute_slice_alignments(job), get_sliceable_sublayers(job)
    for stage in plan.partition.stages:
        sublayer, offset = stage.start
        assert not offset or (sliceable[sublayer] and offset % alignments[sublayer] == 0)
        assert not offset or stage.start < stage.stop
        assert not (has_experts(job) and lacks_layer_spec(stage.start, stage.stop))
    if options.device_memory:
        assert get_peak_bytes(plan) <= get_usable_bytes(options.device_memory)
    for narrower in (options, replace(options, repartition="halves")):
        assert compute_step_time(plan) <= 1.003 * compute_step_time(make_plan(job, narrower))


@pytest.mark.parametrize(("model", "tp"), [("llama2-7b", 1), ("llama2-7b", 8), ("llama3-8b", 4)])
def test_slice_alignment_of_large_model(model, tp):
    plan = make_plan(build_job(model, 8, tp=tp), SLICED)
    assert count_slices(plan) > 0
    for boundary in plan.partition.boundaries:
        assert boundary.offset % (tp * 128 if boundary.block == "mlp" else tp) == 0


def test_slice_alignment_of_small_models():
    assert compute_slice_alignments(build_job(build_small_model(2, 1024), 2))[:2] == [1, 64]
    assert compute_slice_alignments(build_job(build_small_model(2, 1024), 2, tp=4))[:2] == [0, 64]
    assert compute_slice_alignments(build_job(build_small_model(2, 1024, ffn=8), 2))[1] == 0


def test_equal_plans_have_no_slices():
    job = build_job("llama2-7b", 8, microbatches=1)  # every partition takes the same time
    assert make_plan(job, replace(SLICED, min_move_gain=0)).partition == job.partition


def test_auto_slices_by_min_move_gain():
    job, auto = build_job("llama3-8b", 8), PlanOptions(layers=())
    halves, sliced = (
        make_plan(job, replace(auto, repartition=each)) for each in ("halves", "slices")
    )
    gain = estimate(sliced).step_time_saving - estimate(halves).step_time_saving
    assert make_plan(job, replace(auto, min_move_gain=0.9 * gain)).partition.has_slices
    assert not make_plan(job, replace(auto, min_move_gain=1.1 * gain)).partition.has_slices
    assert make_plan(job, replace(SLICED, min_move_gain=1.1 * gain)).partition.has_slices


def test_slow_links_and_overhead_reduce_slices():
    job = build_job("llama2-7b", 8, virtual_stages=4)
    free, fast, slow = (
        count_slices(make_plan(job, replace(SLICED, hardware=text and parse_hardware(text))))
        for text in (None, "tflops=989,link=900", "tflops=989,link=2")
    )
    assert free > fast > slow == 0


def test_interleaving_preconditions():
    job = build_job("llama2-7b", 8)
    blocked = UnsupportedFeature("x", "1", "a test", Capability.INTERLEAVE)
    for other_job, options, expected in [
        (job, INTERLEAVED, 4),
        (job, replace(INTERLEAVED, repartition="off"), 4),
        (job, SLICED, 1),
        (job, replace(INTERLEAVED, schedule="seq1f1b"), 1),
        (job, replace(INTERLEAVED, min_move_gain=0.2), 1),
        (build_job("llama2-7b", 8, microbatches=60), INTERLEAVED, 1),
        (build_job("llama2-7b", 1), INTERLEAVED, 1),
        (replace(job, unsupported_features=(blocked,)), INTERLEAVED, 1),
        (build_job("llama3-8b", 8, virtual_stages=4), INTERLEAVED, 2),
    ]:
        plan = make_plan(other_job, options)
        assert (plan.job, plan.partition.virtual_stages) == (other_job, expected)


@pytest.mark.parametrize("blocks", [Capability(0), SLICES])
def test_interleaving_respects_memory_limit(blocks):
    job = build_job("llama2-7b", 8, microbatches=32)
    job = replace(job, unsupported_features=(UnsupportedFeature("x", "1", "a test", blocks),))
    options = PlanOptions(layers=(), interleave="auto")
    unlimited = make_plan(job, options)
    limit = (get_peak_bytes(unlimited) + 3 * get_peak_bytes(unlimited.baseline)) / 4
    plan = make_plan(job, replace(options, device_memory=limit / get_usable_bytes(1)))
    kept = make_plan(job, replace(plan.options, interleave="keep"))
    assert get_peak_bytes(plan) <= limit < get_peak_bytes(unlimited)
    assert compute_step_time(unlimited) < compute_step_time(plan) <= compute_step_time(kept)
    with pytest.raises(KVPipeError, match="No plan fits"):
        make_plan(job, replace(options, device_memory=10))


def test_interleaving_under_uniform_recompute():
    job = build_job("llama2-13b", 4, recompute="uniform", recompute_layers=2, microbatches=8)
    plan = make_plan(job, PlanOptions(interleave="auto", layers=()))
    assert plan.partition.virtual_stages > 1
    assert all(count % 4 == 0 for count in plan.partition.sublayer_counts)
    assert find_plan_blockers(plan) == ()


def test_stock_plan_has_whole_layers_and_no_sharing():
    job = build_job("llama3-8b", 8)
    plan = make_stock_plan(job, PlanOptions(schedule="seq1f1b", layers=(32,)))
    assert plan.partition.has_whole_layers and plan.partition.virtual_stages > 1
    assert (plan.sharing.layers, plan.options.schedule) == ((), "1f1b")
    assert estimate(plan).step_time_saving > 0.219


def test_stock_plan_of_70b_model_matches_annealed_reference():
    attention = Attention(heads=64, kv_heads=8, head_size=128)
    layers = (Layer(mixer=attention, mlp=Mlp(ffn=28672, gated=True)),) * 80
    job = build_job(ModelShape(name="70B", hidden=8192, vocab=128256, layers=layers), 8, tp=4)
    assert estimate(make_stock_plan(job, SLICED)).idle <= 0.085


def test_long_sweep_against_single_plans():
    job, options = build_job(build_model_with_depth("llama2-7b", 64), 4), PlanOptions(min_gain=0)
    times = list(map(compute_step_time, make_sweep_plans(job, options, range(17)).values()))
    assert len(times) == 17 and times == sorted(times, reverse=True)
    assert times[7] <= 1.003 * compute_step_time(make_plan(job, replace(options, max_shared=7)))


def test_plan_independence_from_cache():
    job = build_job(replace(PRESETS["llama2-13b"], name="first"), 4, microbatches=16)
    other_job = replace(job, model=replace(job.model, name="second"))  # no cache is shared
    options = PlanOptions(interleave="auto", hardware=parse_hardware("h200"))
    make_stock_plan(job, options)
    make_plan(job, replace(options, min_gain=0))
    assert make_plan(job, options).partition == make_plan(other_job, options).partition


def test_packing_program_solves_matrix_game():
    program = PackingProgram(3, SearchBudget())
    for row in ([1, 2, 3], [3, 1, 2], [1, 1, 1]):
        program.add_constraint(row, 1)
    assert program.solve_program() == pytest.approx([0.2, 0.4, 0])
    program.add_constraint([2, 3, 1], 1)
    assert program.solve_program() == pytest.approx([1 / 6] * 3)
