"""Parallelism, recompute, hardware and memory in the estimate."""

from dataclasses import replace

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.flops import BlockCost, compute_head_flops
from kvpipe_megatron.planning.estimate import build_timeline, compute_savings_by_schedule, estimate
from kvpipe_megatron.planning.hardware import DEVICES, GIB, parse_hardware
from kvpipe_megatron.planning.model import (
    Attention,
    Experts,
    LatentAttention,
    Layer,
    Mamba,
    Mlp,
    ModelShape,
)
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.planner import fits_in_memory, make_plan
from kvpipe_megatron.planning.presets import PRESETS
from tests.support.planning_cases import build_job, build_model_with_depth

LLAMA = PRESETS["llama2-7b"]
LAST_FOUR = (29, 30, 31, 32)
MIB = 2**20


def estimate_plan(job, layers=(), hardware=None, **options):
    hardware = hardware and parse_hardware(hardware)
    options = PlanOptions(layers=layers, hardware=hardware, repartition="off", **options)
    return estimate(make_plan(job, options))


def estimate_memory(job, layers=()):
    return estimate_plan(job, layers, device_memory=1e6).memory


def test_vocab_padding_matches_megatron():
    gpt2 = replace(LLAMA, vocab=50257)
    assert [build_job(gpt2, 2, tp=tp).padded_vocab_size for tp in (1, 8)] == [50304, 51200]


def test_recompute_adds_forward_time():
    def get_stage_time(shared=(), **workload):
        return CostModel(build_job(LLAMA, 8, **workload)).get_compute_time(1, 8, 16, shared)

    forward, backward = get_stage_time()
    assert backward == 2 * forward
    assert get_stage_time(recompute="uniform") == (forward, 3 * forward)
    assert get_stage_time(recompute="block", recompute_layers=1) == (
        forward,
        backward + forward // 4,
    )
    assert get_stage_time(recompute="selective") == (forward, backward + 4 * 2 * 8192**2 * 4096)
    kv = 4 * 8192 * 4096**2
    for layer, passes in ((5, 4), (8, 3)):  # only the first layer is recomputed
        assert (
            sum(get_stage_time(recompute="block")) - sum(get_stage_time([layer], recompute="block"))
            == passes * kv
        )


def test_mtp_layer_adds_flops_to_last_stage():
    job = build_job(LLAMA, 8)
    plain = estimate_plan(job).stage_flops
    with_mtp = estimate_plan(build_job(replace(LLAMA, mtp_layers=1), 8)).stage_flops
    assert with_mtp[:-1] == plain[:-1]
    assert with_mtp[-1] - plain[-1] == 4 * 8192 * 4096**2 + plain[0] // 4 + compute_head_flops(job)


def count_weights(layers, hidden, vocab, tables=2):
    model = ModelShape(name="test", hidden=hidden, vocab=vocab, layers=tuple(layers))
    total = sum(CostModel(build_job(model, 1)).sublayers, BlockCost())
    return total.weights + total.expert_weights + tables * hidden * vocab


def test_parameter_counts_match_published_sizes():
    latent = LatentAttention(
        heads=128,
        query_rank=1536,
        kv_rank=512,
        qk_head_size=128,
        rope_head_size=64,
        value_head_size=128,
    )
    experts = Experts(count=256, top_k=8, ffn=2048, gated=True, shared_ffn=2048)
    deepseek_v3 = [Layer(mixer=latent, mlp=Mlp(ffn=18432, gated=True))] * 3
    deepseek_v3 += [Layer(mixer=latent, mlp=experts)] * 58
    assert count_weights(deepseek_v3, 7168, 129280) == pytest.approx(671e9, rel=0.002)

    mamba2 = [Layer(mixer=Mamba(inner=5120, state=128, heads=80), mlp=None)] * 64
    assert count_weights(mamba2, 2560, 50288, tables=1) == pytest.approx(2.7e9, rel=0.01)
    mamba1 = [Layer(mixer=Mamba(inner=5120, state=16, time_step_rank=160), mlp=None)] * 64
    assert count_weights(mamba1, 2560, 50280, tables=1) == pytest.approx(2.77e9, rel=0.01)

    attention, mlp = Attention(heads=16, kv_heads=16, head_size=64), Mlp(ffn=4096, gated=False)
    t5_large = [Layer(mixer=replace(attention, causal=False), mlp=mlp)] * 24
    t5_large += [Layer(mixer=attention, mlp=mlp, cross_attention=attention)] * 24
    assert count_weights(t5_large, 1024, 32128, tables=1) == pytest.approx(738e6, rel=0.002)


def test_kv_crossing_triples_boundary_bytes():
    job = build_job(LLAMA, 8)
    assert estimate_plan(job, LAST_FOUR).boundary_bytes == (0, *[64 * MIB] * 6, 192 * MIB)
    assert not any(estimate_plan(job, LAST_FOUR[1:]).crossing_bytes)
    assert estimate_plan(job, tuple(range(25, 30))).crossing_bytes[5:] == (0, 128 * MIB, 128 * MIB)
    split = build_job(LLAMA, 8, tp=4, cp=2, sequence_parallel=True)
    assert estimate_plan(split, LAST_FOUR).boundary_bytes[-2:] == (8 * MIB, 24 * MIB)


def test_slow_link_avoids_kv_crossing():
    def has_kv_crossing(link):
        return any(
            estimate_plan(build_job(LLAMA, 8), None, f"tflops=312,link={link}").crossing_bytes
        )

    assert has_kv_crossing(600)
    assert not has_kv_crossing(2)


def test_link_bandwidth_by_node_boundary():
    costs = CostModel(
        build_job(LLAMA, 4, tp=4), PlanOptions(hardware=parse_hardware("h100,inter-node=50"))
    )
    seconds = [
        costs.get_link_time(stage, 16, False) * costs.time_unit_seconds for stage in (1, 2, 3)
    ]
    assert seconds == pytest.approx([64 * MIB / 450e9, 64 * MIB / 25e9, 64 * MIB / 450e9])


def test_step_time_and_mfu_match_definitions():
    job = build_job(LLAMA, 8, tp=2, cp=2, micro_batch_size=3, recompute="uniform")
    result = estimate_plan(job, LAST_FOUR, "tflops=100,efficiency=0.5")
    flops = 3 * 3 * 64 * sum(result.stage_flops)
    assert result.mfu == pytest.approx(flops / result.step_seconds / (8 * 2 * 2 * 100e12))
    assert result.mfu == pytest.approx(0.5 * 3 / 4 * (1 - result.bubble), rel=0.01)


def test_mfu_is_none_without_hardware():
    result = estimate_plan(build_job(LLAMA, 8), device_memory=80)
    assert (result.mfu, result.step_seconds) == (None, None)
    assert result.memory
    with pytest.raises(KVPipeError, match="not a known device"):
        parse_hardware("b300")
    with pytest.raises(KVPipeError, match="has no peak"):
        parse_hardware("memory=80")


def test_hardware_text_round_trips():
    for text in [*DEVICES, "Ascend-910B", "h100,inter_node=50", "tflops=200,devices-per-node=4"]:
        assert parse_hardware(str(parse_hardware(text))) == parse_hardware(text)


def test_state_bytes_per_weight_with_and_without_sharding():
    weights = 6_738_415_616 - 65 * 4096  # LLaMA2-7B without its norms
    assert sum(rank.state for rank in estimate_memory(build_job(LLAMA, 4))) == 18 * weights
    sharded = estimate_memory(build_job(LLAMA, 4, tp=2, dp=4, distributed_optimizer=True))
    assert sum(rank.state for rank in sharded) == (6 + 12 / 4) * weights / 2


def test_tied_embedding_memory_by_pp():
    def get_saved_bytes(pp):
        tied = estimate_memory(build_job(replace(LLAMA, tied_embeddings=True), pp))
        return estimate_memory(build_job(LLAMA, pp))[-1].state - tied[-1].state

    assert (get_saved_bytes(1), get_saved_bytes(2)) == (18 * 4096 * 32000, 0)


def test_activations_scale_with_in_flight_count_and_recompute():
    ranks = estimate_memory(build_job(LLAMA, 4))
    assert ranks[0].activations / 4 == ranks[1].activations / 3 == ranks[2].activations / 2
    assert (
        estimate_memory(build_job(LLAMA, 4, recompute="uniform"))[0].activations
        < ranks[0].activations / 8
    )


def test_kv_crossing_memory_on_sender_and_receiver():
    job = build_job(LLAMA, 8)
    baseline, shared = estimate_memory(job), estimate_memory(job, LAST_FOUR)
    assert shared[6].total - baseline[6].total == 2 * 128 * MIB
    assert shared[7].total < baseline[7].total


def test_memory_limit_reduces_first_stage():
    job, options = build_job("llama3-8b", 8), PlanOptions(repartition="layers")
    assert make_plan(job, options).partition.sublayer_counts[0] == 10
    plan = make_plan(job, replace(options, device_memory=70))
    assert plan.partition.sublayer_counts[0] < 10
    assert max(rank.total for rank in estimate(plan).memory) < 70 * GIB


@pytest.mark.parametrize("repartition", ["off", "layers"])
@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_launch_above_memory_estimate(repartition, virtual_stages):
    job = build_job(build_model_with_depth("llama2-7b", 8), 2, 8192, virtual_stages, microbatches=4)
    options = PlanOptions(repartition=repartition, device_memory=1)
    with pytest.raises(KVPipeError, match=r"No plan fits in memory.*on rank"):
        make_plan(job, options)
    plan = make_plan(job, options, at_launch=True)
    result = estimate(plan)
    assert not fits_in_memory(plan)
    assert max(r.total for r in result.memory) <= max(r.total for r in result.baseline.memory)
    given = make_plan(job, replace(options, layers=(5, 6, 7, 8)), at_launch=True)
    assert given.sharing.layers == (5, 6, 7, 8)


def test_timeline_and_schedule_savings_match_estimate():
    plan = make_plan(build_job(LLAMA, 8), PlanOptions(repartition="off"))
    result = estimate(plan)
    assert result.kv_cache_saving == 4 / 32
    assert build_timeline(plan).step_time == pytest.approx(1 - result.step_time_saving)
    assert len(build_timeline(plan).spans) == 2 * 8 * 64
    savings = compute_savings_by_schedule(plan)
    assert savings["1f1b"] == result.step_time_saving
    heaviest = max(result.stage_flops) / max(result.baseline.stage_flops)
    assert savings["asynchronous"] == pytest.approx(1 - heaviest)
