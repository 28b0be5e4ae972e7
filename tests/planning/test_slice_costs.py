"""The time, bytes and memory of stages that end inside a block."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.profile_file import read_profile
from kvpipe_megatron.planning.boundary_payload import get_boundary_payload
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.estimate import compute_rank_memory, compute_stage_times, estimate
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.model import Attention, Layer, Mlp, ModelShape
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition, StageBoundary
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.profile import PartProfile
from kvpipe_megatron.planning.sharing import Sharing, build_sharing
from tests.support.planning_cases import build_job

HIDDEN_BYTES = 8192 * 4096 * 2
PROFILE = read_profile(Path(__file__).parents[1] / "formats" / "data" / "profile-version-1.json")


def build_plan(job, inner, shared=(), **options):
    end = StageBoundary(2 * len(job.model.layers))
    boundaries = [StageBoundary(0), *(StageBoundary(*each) for each in inner), end]
    return Plan(
        job=job,
        partition=Partition.from_boundaries(job.partition.pp, boundaries),
        sharing=build_sharing(job.model, shared),
        options=PlanOptions(**options),
    )


def sum_times(plan):
    return sum(time.forward + time.backward for time in compute_stage_times(plan))


@pytest.mark.parametrize("schedule", ["1f1b", "seq1f1b"])
@pytest.mark.parametrize("recompute", ["none", "selective", "uniform"])
def test_random_slices_conserve_work_and_state(recompute, schedule):
    rng, job = random.Random(0), build_job("llama3-8b", 4, recompute=recompute)
    widths = job.model.sublayer_widths
    for _ in range(20):
        shared = rng.sample(range(29, 33), 2)
        sublayers = rng.choices(range(56, 64), k=3)
        inner = sorted((each, rng.randrange(8) * widths[each] // 8) for each in sublayers)
        plan = build_plan(job, inner, shared, schedule=schedule)
        unsliced = replace(plan, partition=job.partition)
        assert sum(estimate(plan).stage_flops) == sum(estimate(unsliced).stage_flops)
        assert sum_times(plan) == pytest.approx(sum_times(unsliced), rel=1e-12)
        states = [sum(rank.state for rank in compute_rank_memory(p)) for p in (plan, unsliced)]
        assert states[0] == states[1]


def test_slice_cost_by_block_fraction():
    job = build_job("llama2-7b", 2)
    before, after = (estimate(build_plan(job, [(33, at)])).stage_flops[0] for at in (0, 1280))
    assert after - before == 6 * 8192 * 4096 * 1280


@pytest.mark.parametrize(
    ("boundary", "shared", "expected_groups"),
    [
        ((32, 0), (), range(0)),
        ((32, 0), (17,), range(8)),
        ((32, 3), (), range(0)),
        ((32, 3), (18,), range(3)),
        ((32, 3), (17,), range(3, 8)),
        ((32, 3), (17, 18), range(8)),
        ((33, 0), (18,), range(8)),
        ((33, 128), (17,), range(0)),
        ((33, 128), (18,), range(8)),
    ],
)
def test_boundary_bytes_match_payload(boundary, shared, expected_groups):
    payload = get_boundary_payload(StageBoundary(*boundary), Sharing.from_layers(shared), 8)
    assert (payload.kv_groups, payload.has_norm_output) == (expected_groups, boundary[1] > 0)
    result = estimate(build_plan(build_job("llama3-8b", 2), [boundary], shared))
    kv_bytes = 8192 * 2 * 2 * 128 * len(expected_groups)
    assert result.crossing_bytes[1] == kv_bytes
    assert result.boundary_bytes[1] == (1 + payload.has_norm_output) * HIDDEN_BYTES + kv_bytes


def test_slice_link_and_reduction_time_on_hardware():
    def get_overhead_seconds(tp, text):
        job, hardware = build_job("llama2-7b", 2, tp=tp), parse_hardware(text)
        whole, sliced = (build_plan(job, [(33, at)], hardware=hardware) for at in (0, 1024))
        links = [compute_stage_times(plan)[1].link for plan in (whole, sliced)]
        assert links[1] == pytest.approx(2 * links[0], abs=1)
        assert estimate(sliced).idle > estimate(sliced).bubble
        unit = CostModel(job, whole.options).time_unit_seconds
        return (sum_times(sliced) - sum_times(whole)) * unit

    fixed = get_overhead_seconds(1, "h100")
    assert fixed == pytest.approx(2 * (10 * HIDDEN_BYTES * 200 / (989e12 * 0.65) + 40e-6))
    assert get_overhead_seconds(2, "h100") - fixed == pytest.approx(2 * HIDDEN_BYTES / 450e9)


def test_profile_adds_slice_and_chunk_overheads():
    attention = Attention(heads=8, kv_heads=2, head_size=48)
    layers = (Layer(mixer=attention, mlp=Mlp(ffn=1344, gated=True)),) * 4
    model = ModelShape(name="profiled", hidden=384, vocab=11648, layers=layers)
    job = build_job(model, 2, 128, value_bytes=4)

    def build_part(time):
        return PartProfile(forward_ns=time, backward_ns=2 * time, kept_bytes=0, transient_bytes=0)

    def get_total(boundary, profile, **options):
        return sum_times(build_plan(job, [boundary], profile=profile, **options))

    profile = replace(PROFILE, attention_slice=build_part(1000), mlp_slice=build_part(5000))
    whole = get_total((4, 0), profile)
    assert get_total((4, 1), profile) - whole == pytest.approx(3000, abs=2)
    assert get_total((5, 64), profile) - whole == pytest.approx(15000, abs=2)
    packing = PROFILE.packing.forward_ns + PROFILE.packing.backward_ns
    assert get_total((5, 64), PROFILE) - whole == pytest.approx(packing, abs=4)
    chunked = replace(profile, sequence_chunk=build_part(1000))
    assert get_total((4, 0), chunked) == whole
    totals = [get_total((4, 0), each, schedule="seq1f1b") for each in (profile, chunked)]
    assert totals[1] - totals[0] == 4 * 3 * 3000


def test_activation_memory_at_sliced_boundary():
    job = build_job("llama2-7b", 2)
    whole, sliced = (compute_rank_memory(build_plan(job, [(33, at)])) for at in (0, 1280))
    inner_bytes = 8192 * 2 * 3 * 1280
    # Rank 0 holds two micro-batches. Its slice saves an input and a norm output, and sends one.
    assert sliced[0].activations - whole[0].activations == 2 * (inner_bytes + 3 * HIDDEN_BYTES)
    assert sliced[1].activations - whole[1].activations == HIDDEN_BYTES - inner_bytes
    assert sliced[0].state - whole[0].state == 18 * 3 * 4096 * 1280


@pytest.mark.parametrize("boundary", [(32, 8), (32, 3), (33, 14336), (33, 129)])
def test_offset_outside_block_or_not_multiple_of_tp_raises(boundary):
    with pytest.raises(KVPipeError, match=f"layer 17 is cut at {boundary[1]} of"):
        build_plan(build_job("llama3-8b", 2, tp=2), [boundary])


def test_job_with_slices_or_unrequested_virtual_stages_raises():
    job = build_job("llama3-8b", 2)
    with pytest.raises(KVPipeError, match="never cuts inside a block"):
        replace(job, partition=build_plan(job, [(33, 128)]).partition)
    inner = [(16, 0), (32, 0), (48, 0)]
    with pytest.raises(KVPipeError, match="2 stages a rank"):
        build_plan(job, inner)
    with pytest.raises(KVPipeError, match="cannot interleave 3"):
        build_plan(build_job("llama3-8b", 2, microbatches=3), inner, interleave="auto")
