"""Profile files, and plans whose costs come from one."""

import json
import shlex
import shutil
from dataclasses import replace
from itertools import combinations, combinations_with_replacement
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvpipe_megatron.cli.main import main
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_file import read_plan
from kvpipe_megatron.formats.profile_file import read_profile, write_profile
from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job
from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.schedules.simulator import simulate_step

VERSION_1 = Path(__file__).parents[1] / "formats" / "data" / "profile-version-1.json"
PROFILE = read_profile(VERSION_1)
FLAGS = """--num-layers 8 --hidden-size 384 --ffn-hidden-size 1344 --swiglu --num-attention-heads 8
    --group-query-attention --num-query-groups 2 --vocab-size 11648 --seq-length 128
    --untie-embeddings-and-output-weights --pipeline-model-parallel-size 2"""


@pytest.fixture(autouse=True)
def profile_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(VERSION_1, "profile.json")


def load_test_job(flags="", **overrides):
    return load_job(None, f"{FLAGS} {flags}".split(), JobOverrides(**overrides)).job


def run_kvpipe(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_version_1_profile_round_trips():
    assert (PROFILE.sizes.kv_heads, PROFILE.embedding.kept_bytes) == (2, 128 * 384 * 4)
    write_profile(PROFILE, "copy.json", [])
    assert read_profile("copy.json") == PROFILE


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda d: d.update(version=99), "version is 99"),
        (lambda d: d.update(format="kvpipe-plan"), "kvpipe profile --out"),
        (lambda d: d.pop("head"), "lacks 'head'"),
        (lambda d: d.update(mpl=d["mlp"]), "unknown key 'mpl'"),
        (lambda d: d.update(device=7), "device is 7"),
        (lambda d: d["mlp"].update(forward_ns=1.5), "mlp.forward_ns is 1.5"),
        (lambda d: d["mlp"].update(forward_ns=0), "mlp.forward_ns is 0"),
        (lambda d: d["head"].update(kept_bytes=-1), "kept_bytes is -1"),
        (lambda d: d["update"].update(parameters=0), "parameters is 0"),
    ],
)
def test_invalid_profile_error_names_file_and_key(corrupt, message):
    document = json.loads(VERSION_1.read_text())
    corrupt(document)
    Path("bad.json").write_text(json.dumps(document))
    with pytest.raises(KVPipeError, match=f"bad.json.*{message}"):
        read_profile("bad.json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-length 256", "seq-length 128, but this job has 256"),
        ("--bf16", "value-bytes 4"),
        ("--micro-batch-size 2", "micro-batch-size 1"),
        ("--tensor-model-parallel-size 2", "padded-vocab 11648"),
        ("--recompute-activations", "selective-recompute False"),
        ("--num-experts 4", "one dense MLP"),
        ("--context-parallel-size 2", "context parallelism"),
    ],
)
def test_profile_of_other_sizes_raises(flags, message):
    assert message in run_kvpipe(f"plan --profile profile.json -- {FLAGS} {flags}", status=2)


@pytest.mark.parametrize("chunks", [1, 4])
def test_single_stage_time_is_sum_of_parts(chunks):
    options = PlanOptions(profile=PROFILE, layers=(8,), schedule="seq1f1b", seq_chunks=chunks)
    plan = make_plan(load_test_job(pp=1, microbatches=3), options)
    counts = {"embedding": 1, "attention": 7, "shared_attention": 1, "mlp": 8, "head": 1}
    parts = [(getattr(PROFILE, name), n) for name, n in (counts | {"overhead": chunks}).items()]
    passes = sum(n * (part.forward_ns + part.backward_ns) for part, n in parts)
    weights = 384 * (8 * (2 * 384 + 3 * 1344) + 7 * 2 * 96 + 2 * 11648)
    update = PROFILE.update.ns * weights / PROFILE.update.parameters
    assert estimate(plan).step_seconds == pytest.approx((3 * passes + update) / 1e9)


def test_plan_follows_profiled_time():
    job = load_test_job(microbatches=16)
    light_head = replace(PROFILE, head=replace(PROFILE.head, forward_ns=1, backward_ns=1))
    moved, kept, shared, unshared = (
        make_plan(job, PlanOptions(profile=profile, **options))
        for options in ({"repartition": "layers", "layers": ()}, {"strategy": "balanced"})
        for profile in (PROFILE, light_head)
    )
    assert (moved.partition.sublayer_counts, kept.partition.sublayer_counts) == ((10, 6), (8, 8))
    assert (shared.sharing.layers, unshared.sharing.layers) == ((7, 8), ())


@pytest.mark.parametrize("schedule", ["1f1b", "seq1f1b"])
@pytest.mark.parametrize("microbatches", [1, 4])
def test_profiled_search_matches_brute_force(schedule, microbatches):
    job = load_test_job("--num-layers 6", pp=3, microbatches=microbatches)
    options = PlanOptions(
        profile=PROFILE, min_gain=0, min_move_gain=0, max_shared=2, schedule=schedule
    )
    costs = CostModel(job, options)
    best = min(
        simulate_step(costs.schedule, costs.get_stage_times((0, *cuts, 12), shared)).time
        for cuts in combinations_with_replacement(range(13), 2)
        for count in range(3)
        for shared in combinations((4, 5, 6), count)
    )
    assert estimate(make_plan(job, options)).step_time == best


def test_profile_option_flag_and_key_agree_and_persist():
    by_option = run_kvpipe(f"plan --json --profile profile.json --out plan.json -- {FLAGS}")
    assert run_kvpipe(f"plan --json -- {FLAGS} --kv-pipe-profile profile.json") == by_option
    Path("model.yaml").write_text("kv_pipe_profile: profile.json\n")
    assert run_kvpipe(f"plan --json model.yaml -- {FLAGS}") == by_option
    assert "is an input" in run_kvpipe(f"plan model.yaml --out profile.json -- {FLAGS}", status=2)

    Path("profile.json").unlink()
    assert read_plan("plan.json").options.profile == PROFILE
    assert "from a profile measured on one" in run_kvpipe("plan --plan plan.json")
    assert "`none`" in run_kvpipe("check plan.json --seq-length 256", status=2)
    assert "from FLOPs" in run_kvpipe("check plan.json --seq-length 256 --profile none")
