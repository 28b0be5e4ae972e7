"""The bare --kv-pipe flag: what it changes, what it logs, and the check of the built model."""

import functools
import re
import sys

import pytest

from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import run_launch

LARGE_HEAD = "--vocab-size 1400 --train-iters 2"
UNSHARED = "--kv-pipe --kv-pipe-max-shared 0"
TIED_OPTIMIZER = "--use-distributed-optimizer"


@pytest.fixture(autouse=True)
def require_layouts():
    if get_megatron_series() < (0, 13):
        pytest.skip("this megatron-core has no pipeline layouts")


def get_summary(result):
    """Return the start-up summary on one line, after checking that the launch trained."""
    assert result.losses
    (summary,) = re.findall(r"=+ KV-Pipe =+\n(.*?)\n={80}", result.log, re.DOTALL)
    return " ".join(summary.split())


def test_startup_summary_with_shared_layers():
    result = run_launch("--kv-pipe --train-iters 1")
    summary = get_summary(result)
    assert "Architecture CHANGED: 2 of 8 layers have no K/V weights" in summary
    assert re.search(r"Predicted gain \d+\.\d\d% .*--kv-pipe-max-shared 0 would save", summary)
    assert "Note" not in summary
    before, _, after = result.logs[0].partition("= KV-Pipe =")
    assert "datasets" in before and "before the start of training step" in after


def test_summary_reports_repartition_gain():
    summary = get_summary(run_launch("--kv-pipe --kv-pipe-repartition off", LARGE_HEAD))
    assert "--kv-pipe-repartition auto would save" in summary


def test_pp_1_is_bit_identical_to_megatron():
    flags = "--pipeline-model-parallel-size 1 --train-iters 2"
    result = run_launch("--kv-pipe", flags, world_size=1)
    assert "Changed nothing Architecture unchanged" in get_summary(result)
    assert result.losses == run_launch(flags, world_size=1).losses


@pytest.mark.parametrize("is_tied", [False, True])
def test_baseline_resume_keeps_model(tmp_path, is_tied):
    flags = ("--vocab-size 1400", TIED_OPTIMIZER * is_tied)
    expected = run_launch(*flags, "--save", tmp_path).losses
    result = run_launch("--kv-pipe --ckpt-step 2", *flags, "--load", tmp_path)
    summary = get_summary(result)
    assert "Architecture unchanged" in summary and "trained K/V weights" in summary
    assert ("Changed nothing" in summary) == is_tied
    assert ("--dist-ckpt-optim-fully-reshardable" in summary) == is_tied
    assert result.losses[4] == pytest.approx(expected[4], rel=1e-4)


def test_tied_resume_with_other_assignment(tmp_path):
    flags = (UNSHARED, "--vocab-size 1400", TIED_OPTIMIZER)
    first = run_launch(*flags, "--save", tmp_path)
    stages = re.search(r"to \[.*?\]", get_summary(first))[0]
    other_assignment = "--decoder-last-pipeline-num-layers 1 --ckpt-step 2"
    resumed = run_launch(*flags, other_assignment, "--load", tmp_path)
    assert stages in get_summary(resumed)
    assert resumed.losses[4] == pytest.approx(first.losses[4], rel=1e-5)


def test_pretrained_load_replans_partition(tmp_path):
    first = run_launch(UNSHARED, LARGE_HEAD, "--kv-pipe-repartition layers --save", tmp_path)
    assert "to [7, 1]" in get_summary(first)
    # With one micro-batch, every partition takes the same time.
    flags = (LARGE_HEAD, "--kv-pipe --global-batch-size 2 --pretrained-checkpoint", tmp_path)
    assert "Changed nothing" in get_summary(run_launch(*flags))


def test_move_under_uniform_recompute():
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2"
    assert "to [6, 2]" in get_summary(run_launch(UNSHARED, LARGE_HEAD, recompute))


def reject_layouts():
    from megatron.core.transformer import TransformerConfig

    validate = TransformerConfig.__post_init__

    def reject_config_with_layout(config):
        assert config.pipeline_model_parallel_layout is None, "no layouts in this fork"
        validate(config)

    TransformerConfig.__post_init__ = reject_config_with_layout


def test_rejected_layout_fallback():
    summary = get_summary(run_launch(UNSHARED, LARGE_HEAD, prepare=reject_layouts))
    assert "Changed nothing" in summary and "no layouts in this fork" in summary
    requested = run_launch(
        UNSHARED, LARGE_HEAD, "--kv-pipe-repartition layers", prepare=reject_layouts
    )
    assert "no layouts in this fork" in requested.error_message


def override_planner_argument(name, value):
    """Make the planner read `value`, as if the host built its model from something else."""
    import kvpipe_megatron

    kvpipe_megatron.install()
    job_reader = sys.modules["kvpipe_megatron.hosts.job_reader"]
    read_job = job_reader.read_job
    job_reader.read_job = lambda arguments, partition: read_job(
        arguments | {name: value}, partition
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("padded_vocab_size", 384, "the vocabulary has 256 rows, but 384 were planned for"),
        ("ffn_hidden_size", 40, "MLP of layer 1 has 4608 parameters, but 3840 were planned for"),
        ("num_experts", 2, "MLP of layer 1 is not MoE"),
    ],
)
def test_model_check_with_wrong_planner_input(name, value, message):
    prepare = functools.partial(override_planner_argument, name, value)
    sharing = run_launch("--kv-pipe --kv-pipe-min-gain 0", prepare=prepare)
    assert sharing.exit_statuses == [2, 2]
    assert all(message in log and "lm loss" not in log for log in sharing.logs)
    assert message in get_summary(run_launch(UNSHARED, "--train-iters 1", prepare=prepare))


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-model-parallel-size 2 --add-qkv-bias --qk-layernorm",
        "--num-experts 4 --expert-model-parallel-size 2 --moe-layer-freq 2 "
        "--moe-shared-expert-intermediate-size 32",
    ],
)
def test_sharded_model_matches_planner_inputs(flags):
    assert "Note" not in get_summary(run_launch("--kv-pipe --train-iters 1", flags, world_size=4))


def test_launch_above_planner_limit():
    result = run_launch("--kv-pipe --train-iters 1", prepare=lower_stage_limit)
    assert "Changed nothing" in get_summary(result) and "cannot be planned" in result.log
    requested = run_launch("--kv-pipe --kv-pipe-layers 8", prepare=lower_stage_limit)
    assert "past the planner's limit" in requested.error_message


def lower_stage_limit():
    from kvpipe_megatron.planning import job

    job.MAX_STAGE_MICROBATCHES = 1
