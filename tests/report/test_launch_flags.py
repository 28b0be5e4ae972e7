"""The flags that are written for a plan, read back by Megatron and by the job loader."""

import json
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job
from kvpipe_megatron.inputs.megatron.layout import parse_layout
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import build_sharing
from kvpipe_megatron.report.launch_flags import build_launch_flags
from kvpipe_megatron.report.layout_flags import build_mindspeed_layer_flags, format_pipeline_layout

SIZES = "--hidden-size 64 --num-attention-heads 4 --vocab-size 999 --seq-length 32"
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@st.composite
def draw_partition(draw):
    pp = draw(st.integers(1, 5))
    stage_count = pp * (draw(st.integers(1, 3)) if pp > 1 else 1)
    counts = st.lists(st.integers(0, 13), min_size=stage_count, max_size=stage_count).filter(any)
    return Partition.from_layer_counts(pp, draw(counts))


def build_plan(job, layer_counts, shared_layers=()):
    partition = Partition.from_layer_counts(job.partition.pp, layer_counts)
    return Plan(job=job, partition=partition, sharing=build_sharing(job.model, shared_layers))


@pytest.fixture(scope="module")
def layout_class():
    module = pytest.importorskip("megatron.core.transformer.pipeline_parallel_layer_layout")
    return module.PipelineParallelLayerLayout


@seeded
@given(partition=draw_partition(), mtp_layers=st.integers(0, 2))
def test_layout_round_trips_through_megatron(layout_class, partition, mtp_layers):
    text = format_pipeline_layout(partition, mtp_layers)
    layout = layout_class(text, partition.pp)
    layout.validate_layer_layout(sum(partition.sublayer_counts) // 2, mtp_layers or None)
    assert layout.virtual_pipeline_model_parallel_size == partition.virtual_stages
    for stage in partition.stages:
        kinds = [kind.name for kind in layout.layout[stage.rank][stage.virtual_stage]]
        assert kinds.count("decoder") == len(stage.layers)
    assert parse_layout(text, partition.pp) == partition


@seeded
@given(draw_partition())
def test_mindspeed_flags_round_trip(partition):
    line = f"{SIZES} --num-layers {sum(partition.sublayer_counts) // 2} --global-batch-size 60"
    argv = [*line.split(), f"--pipeline-model-parallel-size={partition.pp}"]
    argv += build_mindspeed_layer_flags(partition)
    assert load_job(launch_line=argv).job.partition == partition


def test_mindspeed_nested_list_order():
    flags = build_mindspeed_layer_flags(Partition.from_layer_counts(2, [1, 2, 3, 4, 5, 6]))
    assert json.loads(flags[1]) == [[1, 3, 5], [2, 4, 6]]
    assert flags[2:] == ["--num-virtual-stages-per-pipeline-rank", "3"]


def test_launch_flags_are_quoted_and_minimal():
    job = load_job("llama2-7b", overrides=JobOverrides(pp=4, seq_length=8192)).job
    sharing = ["--kv-pipe", "--kv-pipe-repartition", "off", "--kv-pipe-layers", "17,31-32"]
    moved = build_launch_flags(build_plan(job, [9, 8, 8, 7], [17, 31, 32]))
    assert shlex.split(moved["Megatron-LM"])[:1] == ["--pipeline-model-parallel-layout"]
    assert "'Et*9|t*8|t*8|t*7L'" in moved["Megatron-LM"]
    assert shlex.split(moved["MindSpeed-LLM"]) == ["--num-layer-list", "9,8,8,7", *sharing]
    unmoved = build_launch_flags(build_plan(job, [8] * 4, [17, 31, 32]))
    assert set(unmoved.values()) == {" ".join(sharing)}
    assert set(build_launch_flags(build_plan(job, [8] * 4)).values()) == {""}


def test_launch_flags_for_custom_cuts():
    job = load_job("llama2-7b", overrides=JobOverrides(pp=2, seq_length=8192)).job
    plan = replace(build_plan(job, [16, 16]), partition=Partition(pp=2, sublayer_counts=(33, 31)))
    assert set(build_launch_flags(plan).values()) == {"--kv-pipe --kv-pipe-plan PLAN_FILE"}
    flags = build_launch_flags(plan, "my plan")
    assert set(flags.values()) == {"--kv-pipe --kv-pipe-plan 'my plan'"}
    with pytest.raises(KVPipeError, match="--repartition layers"):
        format_pipeline_layout(plan.partition)


def test_hybrid_pattern_has_stage_boundaries():
    line = f"{SIZES} --pipeline-model-parallel-size 2"
    job = load_job(launch_line=[f"{line} --hybrid-override-pattern=-M*M-M"]).job
    flags = build_launch_flags(build_plan(job, [4, 2]))
    assert flags == {"Megatron-LM": "'--hybrid-layer-pattern=-M*M|-M'"}
    reloaded = load_job(launch_line=[f"{line} {flags['Megatron-LM']}"]).job
    assert (reloaded.model, reloaded.partition.sublayer_counts) == (job.model, (8, 4))
