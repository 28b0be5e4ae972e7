"""Real profiles of a small model. Bytes are checked closely, and times only for being positive."""

import functools
import importlib

import pytest
from click.testing import CliRunner

from kvpipe_megatron.cli.main import main
from kvpipe_megatron.formats.profile_file import read_profile
from kvpipe_megatron.inputs.job_loader import load_job
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.profile import get_profiled_sizes
from kvpipe_megatron.tools.profiling.launch import build_profile_arguments
from kvpipe_megatron.tools.profiling.profiler import measure_profile
from tests.support.forked_ranks import get_megatron_series, run_on_ranks

FLAGS = """--num-layers 4 --hidden-size 64 --ffn-hidden-size 176 --num-attention-heads 4 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --num-workers 0
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 --lr 0.001
    --tokenizer-type NullTokenizer --vocab-size 512 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 2 --global-batch-size 8 --pipeline-model-parallel-size 2"""
HIDDEN_BYTES = 2 * 64 * 64 * 4


@pytest.fixture(autouse=True)
def _training_wheel():
    if get_megatron_series() < (0, 19):
        pytest.skip("profiling needs megatron-core 0.19")


def run_on_rank(function, *arguments):
    return run_on_ranks(1, function, *arguments)[0]


def run_command(argv):
    main(argv, standalone_mode=False)


def measure_activation_bytes(flags):
    jobs = importlib.import_module("paused_jobs")
    jobs.load_megatron()
    with jobs.start_paused_job(flags) as job:
        job.measure_step_seconds()
        return job.measure_activation_bytes(), job.read_log()


@functools.cache
def create_profile(directory):
    path = directory / "profile.json"
    absent = ["--load", "absent", "--data-path", "absent", "--kv-pipe-profile", str(path)]
    run_on_rank(
        run_command, ["profile", "--steps", "1", "--out", str(path), "--", *FLAGS.split(), *absent]
    )
    return path


def test_profile_measures_every_part_with_fused_attention(tmp_path_factory):
    profile = read_profile(create_profile(tmp_path_factory.getbasetemp()))
    assert profile.software.endswith("FusedAttention")
    assert profile.embedding.kept_bytes == HIDDEN_BYTES
    assert profile.packing.kept_bytes == 3 * HIDDEN_BYTES
    assert profile.attention.kept_bytes - profile.shared_attention.kept_bytes >= 2 * HIDDEN_BYTES
    assert profile.head.kept_bytes >= 2 * 64 * 512 * 4
    assert min(profile.packing.backward_ns, profile.overhead.forward_ns, profile.update.ns) > 0


def test_profile_measures_slice_costs(tmp_path_factory):
    profile = read_profile(create_profile(tmp_path_factory.getbasetemp()))
    # A cut keeps one more tensor: the hidden states packed with the norm's output.
    for cost in (profile.attention_slice, profile.mlp_slice):
        assert 2 * HIDDEN_BYTES <= cost.kept_bytes <= 3 * HIDDEN_BYTES
    assert profile.sequence_chunk is not None


def measure_single_group_profile():
    flags = "--group-query-attention --num-query-groups 1 --bf16 --hidden-dropout 0.1"
    loaded = load_job(None, f"{FLAGS} {flags}".split())
    return measure_profile(loaded.job, loaded.arguments, 1)


def test_single_kv_group_has_no_attention_slice_cost():
    profile = run_on_rank(measure_single_group_profile)
    assert profile.attention_slice is None
    assert profile.mlp_slice.kept_bytes > 0


@pytest.mark.parametrize(
    "plan",
    [
        "repartition halves",
        "repartition slices --kv-pipe-min-move-gain 0",
        "layers 3-4 --kv-pipe-schedule seq1f1b",
    ],
)
def test_launch_with_profile_matches_predicted_memory(plan, tmp_path_factory):
    path = create_profile(tmp_path_factory.getbasetemp())
    flags = [*f"{FLAGS} --kv-pipe --kv-pipe-{plan}".split(), "--kv-pipe-profile", str(path)]
    loaded = load_job(None, flags)
    predicted = estimate(make_plan(loaded.job, loaded.options)).memory
    measured, log = run_on_rank(measure_activation_bytes, [*flags, "--kv-pipe-attention", "fused"])
    assert "from a profile measured on" in log
    assert [rank.activations for rank in predicted] == pytest.approx(measured, rel=0.15)


def compute_drifting_medians():
    from kvpipe_megatron.tools.profiling.markers import compute_medians

    rounds = [{"mlp": 1000 * speed, "head": 3000 * speed} for speed in (8, 9, 10, 11, 12)]
    rounds[0]["mlp"] += 4000  # one delay moves the plain median of "mlp" by 10%
    return compute_medians(rounds)


def test_median_ratios_under_speed_drift():
    medians = run_on_rank(compute_drifting_medians)
    assert medians["head"] / medians["mlp"] == pytest.approx(3, rel=1e-3)


def test_missing_output_directory_is_rejected(tmp_path):
    argv = ["profile", "llama2-7b", "--seq-length", "8192", "--out", f"{tmp_path}/absent/p.json"]
    assert "is not a directory" in CliRunner().invoke(main, argv).output


def test_profile_arguments_describe_one_tp_shard():
    loaded = load_job("llama3-8b", ["--seq-length", "8192", "--pipeline-model-parallel-size", "8"])
    argv = ["--seq-length", "8192", "--tensor-model-parallel-size", "8", "--fp16"]
    sliced = load_job("llama3-8b", [*argv, "--pipeline-model-parallel-size", "8"])
    full, shard = (
        build_profile_arguments(get_profiled_sizes(x.job), x.arguments, 3, [3])
        for x in (loaded, sliced)
    )
    for name in ("num_attention_heads", "num_query_groups", "ffn_hidden_size"):
        assert full[name] == 8 * shard[name]
    assert (shard["hidden_size"], shard["kv_channels"], shard["vocab_size"]) == (4096, 128, 16128)
    assert full["bf16"] and shard["fp16"] and "bf16" not in shard
