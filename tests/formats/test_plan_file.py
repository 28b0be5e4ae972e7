import copy
import json
from pathlib import Path

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_file import decode_plan, read_plan, write_plan
from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.job import Job, Workload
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
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import Sharing

# Written by the first release. Never regenerate it: every later release must open it as it is.
VERSION_1_PATH = Path(__file__).parent / "data" / "plan-version-1.json"

ATTENTION = Attention(heads=4, kv_heads=2, head_size=8, window=16, rope="local", output_gate=True)
MLA = LatentAttention(
    heads=4, query_rank=None, kv_rank=8, qk_head_size=6, rope_head_size=2, value_head_size=4
)
MAMBA = Mamba(inner=64, state=16, groups=2, heads=8, time_step_rank=1, conv_kernel=3)
DENSE = Layer(mixer=ATTENTION, mlp=Mlp(ffn=48, gated=True))
PLAN = Plan(
    job=Job(
        model=ModelShape(
            name="every kind of layer",
            hidden=32,
            vocab=1000,
            layers=(
                Layer(mixer=MAMBA, mlp=None),
                Layer(mixer=MLA, mlp=Experts(count=4, top_k=2, ffn=8, gated=False, shared_ffn=5)),
                Layer(
                    mixer=None,
                    mlp=None,
                    cross_attention=Attention(heads=2, kv_heads=2, head_size=8, causal=False),
                ),
                *[DENSE] * 5,
            ),
            tied_embeddings=True,
            mtp_layers=1,
        ),
        workload=Workload(
            seq_length=64,
            microbatches=12,
            micro_batch_size=3,
            microbatch_group=4,
            tp=2,
            cp=4,
            ep=2,
            dp=5,
            sequence_parallel=True,
            vocab_multiple=8,
            recompute="block",
            recompute_layers=2,
            value_bytes=4,
            distributed_optimizer=True,
        ),
        partition=Partition.from_layer_counts(2, [2, 2, 2, 2]),
    ),
    partition=Partition.from_layer_counts(2, [3, 0, 4, 1]),
    sharing=Sharing(((5, 4), (7, 6), (8, 6))),
    options=PlanOptions(
        strategy="tail",
        max_shared=3,
        min_depth=0.25,
        min_gain=0.001,
        epsilon=0.02,
        layers=(5, 7, 8),
        repartition="layers",
        min_move_gain=0,
        hardware=parse_hardware("h100,inter-node=50"),
        device_memory=70.5,
    ),
)


def iterate_key_paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from iterate_key_paths(value[key], (*path, key))


def replace_value(path, value, fixture=VERSION_1_PATH):
    document = parent = json.loads(fixture.read_text())
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = copy.deepcopy(value)
    return document


def test_version_1_plan_values():
    assert read_plan(VERSION_1_PATH) == PLAN


def test_plan_file_round_trip(tmp_path):
    write_plan(PLAN, tmp_path / "plan.json", [])
    assert read_plan(tmp_path / "plan.json") == PLAN
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_load_job_from_plan_file_with_overrides():
    loaded = load_job(
        VERSION_1_PATH, overrides=JobOverrides(pp=4, seq_length=128), option_texts={"epsilon": "1"}
    )
    assert loaded.saved_plan == PLAN
    assert loaded.job.partition == Partition.even(8, 4, 2)
    assert (loaded.job.workload.seq_length, loaded.job.workload.cp) == (128, 4)
    assert (loaded.options.epsilon, loaded.options.strategy) == (1, "tail")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["version"], 99, "format version is 99, .* Upgrade"),
        (["format"], "other", "kvpipe plan --out"),
        (["job", "workload", "seq_lenght"], 1, "Did you mean seq_length"),
        (["job", "workload", "tp"], True, "job.workload.tp is True"),
        (["job", "workload", "sequence_parallel"], "false", "must be bool"),
        (["job", "model", "layers", 3, "count"], 10**12, "number of layers"),
        (["partition", "halves", 0], 8, "stages hold 9 layers"),
        (["sharing", 0, "source"], 3, "nearest earlier"),
        (["options", "strategy"], "best", "not a choice"),
    ],
)
def test_invalid_or_newer_plan_raises(path, value, message):
    with pytest.raises(KVPipeError, match=message):
        decode_plan(replace_value(path, value))


@pytest.mark.parametrize(("version", "min_error_count"), [(1, 800), (2, 800), (3, 750)])
def test_invalid_value_at_any_key_raises(version, min_error_count):
    fixture = VERSION_1_PATH.with_name(f"plan-version-{version}.json")
    error_count = 0
    for path in iterate_key_paths(json.loads(fixture.read_text())):
        for value in (None, -1, 1.5, "x", [], [[]], {}, {"x": 1}):
            try:
                decode_plan(replace_value(path, value, fixture))
            except KVPipeError:
                error_count += 1
    assert error_count > min_error_count


def test_write_plan_to_invalid_path_raises(tmp_path):
    config = tmp_path / "config.json"
    config.write_text("mine")
    (tmp_path / "link.json").symlink_to(config)
    with pytest.raises(KVPipeError, match="is an input"):
        write_plan(PLAN, tmp_path / "link.json", [config])
    with pytest.raises(KVPipeError, match="cannot write"):
        write_plan(PLAN, tmp_path / "absent" / "plan.json", [])
    assert config.read_text() == "mine"
