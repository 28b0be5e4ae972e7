"""Launches that choose their virtual stages or end a stage inside a block, and their resumes."""

import json
import re
import sys

import pytest

from kvpipe_megatron.formats.plan_file import write_plan
from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import build_sharing
from tests.e2e.test_default_plan import get_summary
from tests.e2e.test_launch import compare_gradients_and_get_layers
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import MODEL, build_argv, run_launch
from tests.support.parity_case import ParityCase
from tests.support.slice_cases import skip_without_slices

UNSHARED = "--kv-pipe --kv-pipe-max-shared 0"
INTERLEAVE = "--kv-pipe-interleave auto"
TIED_OPTIMIZER = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
SLICED_MODEL = "--hidden-size 64 --ffn-hidden-size 256 --num-layers 4 --vocab-size 500"
FIRST_TIED_SERIES = (0, 15)  # whose default optimizer format depends on the partition
FROM_STEP_2 = "--ckpt-step 2 --exit-interval 3 --load"


@pytest.fixture(autouse=True)
def require_layouts():
    if get_megatron_series() < (0, 13):
        pytest.skip("this megatron-core has no pipeline layouts")


def read_record(directory, iteration=2):
    return json.loads((directory / f"iter_{iteration:07}" / "kv_pipe.json").read_text())


def print_arguments_before_training():
    training = sys.modules["megatron.training.training"]
    train = training.train

    def print_arguments_and_train(*args, **kwargs):
        for name, value in vars(sys.modules["megatron.training"].get_args()).items():
            if isinstance(value, bool | int | None) and "kv_pipe" not in name:
                print(f"argument {name}={value}")
        return train(*args, **kwargs)

    training.train = print_arguments_and_train


def get_arguments(result):
    return dict(re.findall(r"^argument (\w+)=(.*)", result.logs[0], re.MULTILINE))


def test_interleave_auto_matches_explicit_layout(tmp_path):
    options = {"prepare": print_arguments_before_training}
    flags = (UNSHARED, INTERLEAVE, "--kv-pipe-repartition layers", TIED_OPTIMIZER)
    chosen = run_launch(*flags, "--save", tmp_path / "run", **options)
    counts = read_record(tmp_path / "run")["stage_halves"]
    assert len(counts) > 2
    layout = "E" + "|".join("t" * (count // 2) for count in counts) + "L"
    layout_flags = f"--pipeline-model-parallel-layout '{layout}' --save"
    explicit = run_launch(TIED_OPTIMIZER, layout_flags, tmp_path / "explicit", **options)
    assert chosen.losses == explicit.losses
    assert get_arguments(chosen) == get_arguments(explicit)
    assert get_arguments(chosen)["overlap_p2p_comm"] == "True"

    resume = (TIED_OPTIMIZER, FROM_STEP_2, tmp_path / "run")
    assert run_launch(*resume).losses[3] == chosen.losses[3]
    kept = run_launch("--kv-pipe --kv-pipe-interleave keep", *resume)
    if get_megatron_series() < FIRST_TIED_SERIES:
        assert kept.losses[3] == pytest.approx(chosen.losses[3], rel=1e-5)
    else:
        assert "layers cannot move" in kept.error_message


def test_tied_resume_with_interleave_auto(tmp_path):
    if get_megatron_series() < FIRST_TIED_SERIES:
        pytest.skip("the default optimizer format of this series loads under any partition")
    expected = run_launch(TIED_OPTIMIZER, "--exit-interval 3 --save", tmp_path).losses
    flags = ("--kv-pipe --kv-pipe-repartition off", INTERLEAVE, TIED_OPTIMIZER)
    resumed = run_launch(*flags, FROM_STEP_2, tmp_path)
    assert "--kv-pipe-repartition auto would save" not in get_summary(resumed)
    assert "Changed nothing" in get_summary(resumed)
    assert resumed.losses[3] == expected[3]


def reject_virtual_stages():
    arguments = sys.modules["megatron.training.arguments"]
    validate_args = arguments.validate_args

    def reject_interleaved_args(args, *other_args):
        result = validate_args(args, *other_args)
        assert args.virtual_pipeline_model_parallel_size is None, "no interleaving in this fork"
        return result

    arguments.validate_args = reject_interleaved_args


def test_rejected_interleaving_fallback():
    flags = (UNSHARED, INTERLEAVE, "--vocab-size 1400 --train-iters 1")
    summary = get_summary(run_launch(*flags, prepare=reject_virtual_stages))
    assert "no interleaving in this fork" in summary and "Changed nothing" not in summary


def test_sliced_interleaved_plan_matches_reference(tmp_path):
    skip_without_slices()
    job = read_job(parse_launch_line(build_argv(MODEL)))
    partition = Partition(pp=2, sublayer_counts=(4, 5, 3, 4), slice_offsets=(1, 16, 1))
    options = PlanOptions(repartition="slices", interleave="auto")
    sharing = build_sharing(job.model, (4, 7))
    plan = Plan(job=job, partition=partition, sharing=sharing, options=options)
    write_plan(plan, tmp_path / "plan.json", [])
    flags = ("--kv-pipe --kv-pipe-plan", tmp_path / "plan.json")
    case = ParityCase(num_layers=8, vocab_size=256, shared_layers=(4, 7), virtual_stages=2)
    assert compare_gradients_and_get_layers(case, *flags) == [
        [1, 2, 3],
        [3, 4, 5],
        [5, 6, 7],
        [7, 8],
    ]
    assert "KV groups" in run_launch(*flags, "--ffn-hidden-size 64").error_message


def test_tied_resume_of_sliced_default_plan(tmp_path):
    skip_without_slices()
    first = run_launch(UNSHARED, SLICED_MODEL, TIED_OPTIMIZER, "--exit-interval 3 --save", tmp_path)
    assert any(read_record(tmp_path)["slice_offsets"])
    assert "Note" not in get_summary(first)  # the built slices have the planned sizes
    resume = (SLICED_MODEL, TIED_OPTIMIZER, FROM_STEP_2, tmp_path)
    # With one micro-batch, a new plan would change nothing.
    assert run_launch(UNSHARED, "--micro-batch-size 8", *resume).losses[3] == pytest.approx(
        first.losses[3], rel=1e-5
    )
    coarser = run_launch(UNSHARED, "--kv-pipe-repartition halves", *resume)
    assert "with slice_offsets=" in coarser.error_message

    error = run_launch(UNSHARED, "--hidden-dropout 0.1", *resume).error_message
    assert (
        f"checkpoint in {tmp_path}" in error and "resume it with --dist-ckpt-optim-fully" in error
    )
    directory = tmp_path / "reshardable"
    flags = (UNSHARED, SLICED_MODEL, TIED_OPTIMIZER, "--dist-ckpt-optim-fully-reshardable")
    assert run_launch(*flags, FROM_STEP_2, tmp_path, "--save", directory).losses
    assert list(run_launch(*flags, "--hidden-dropout 0.1 --load", directory).losses) == [4]


def test_resume_of_unsliced_partition(tmp_path):
    skip_without_slices()
    directories = [tmp_path / name for name in ("first", "kept", "sliced")]
    flags = (UNSHARED, SLICED_MODEL, "--exit-interval 2")
    assert run_launch(*flags, "--kv-pipe-repartition halves --save", directories[0]).losses
    resume = (*flags, "--load", directories[0], "--save")
    kept = run_launch(*resume, directories[1]).losses
    sliced = run_launch("--kv-pipe-repartition auto", *resume, directories[2]).losses
    assert read_record(directories[1], 4) == read_record(directories[0])
    assert any(read_record(directories[2], 4)["slice_offsets"])
    assert sliced[4] == pytest.approx(kept[4], rel=1e-5)
