"""A launch with --kv-pipe, from its flags to the model that trains."""

import functools
import os
import re
import sys

import pytest

from kvpipe_megatron.formats.plan_file import write_plan
from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.planner import make_plan
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import MODEL, PLANNED_LAYERS, SCRIPT, build_argv, run_launch
from tests.support.parity import compare_with_reference, select_mismatches
from tests.support.parity_case import ParityCase

LARGE_HEAD = "--vocab-size 1020"


@pytest.fixture
def layouts():
    if get_megatron_series() < (0, 13):
        pytest.skip("this megatron-core has no layout strings")


@functools.cache
def run_planned_launch():
    return run_launch("--kv-pipe --kv-pipe-repartition off")


def run_without_launcher():
    import runpy

    del sys.argv[0]
    sys.path.insert(0, str(SCRIPT.parent))
    runpy.run_path(str(SCRIPT), run_name="__main__")
    sys.exit()


def test_bare_flag_launch_logs_one_plan():
    result = run_planned_launch()
    assert result.losses[4][0] < result.losses[1][0]
    assert result.log.count("Shared layers") == 1
    assert re.search(f"Shared layers.* {PLANNED_LAYERS}\\b", result.logs[0])
    assert "validation loss" in result.log


def test_empty_plan_matches_baseline():
    baseline = run_launch(prepare=run_without_launcher).losses
    assert baseline != run_planned_launch().losses
    assert run_launch().losses == baseline
    assert (
        run_launch("--kv-pipe --kv-pipe-max-shared 0 --kv-pipe-repartition off").losses == baseline
    )


def test_yaml_config_with_flag_overrides(tmp_path):
    config = tmp_path / "my config.yaml"
    config.write_text(
        f"kv_pipe: true\nkv_pipe_layers: {PLANNED_LAYERS}\nkv_pipe_repartition: "
        f"off\nnum_layers: 2\n"
    )
    assert run_launch("--kv-pipe-config", config).losses == run_planned_launch().losses
    turned_off = run_launch("--no-kv-pipe --kv-pipe-config", config)
    assert turned_off.losses != run_planned_launch().losses
    assert "Shared layers" not in turned_off.log


def print_logged_flops():
    import kvpipe_megatron

    kvpipe_megatron.install()
    training = sys.modules["megatron.training.training"]
    count = training.num_floating_point_operations

    def print_flop_count(*args, **kwargs):
        flop_count = count(*args, **kwargs)
        print(f"counted {flop_count:.0f} FLOPs")
        return flop_count

    training.num_floating_point_operations = print_flop_count


def test_logged_flops_exclude_shared_projections():
    def get_logged_flops(flags):
        log = run_launch(flags, "--train-iters 1 --log-throughput", prepare=print_logged_flops).log
        (count,) = set(re.findall(r"counted (\d+) FLOPs", log))
        return int(count)

    tokens, hidden, kv_rows, passes = 8 * 16, 32, 2 * 2 * 12, 3
    removed = 3 * passes * 2 * tokens * hidden * kv_rows
    assert get_logged_flops("") - get_logged_flops("--kv-pipe --kv-pipe-layers 4,7-8") == removed


def replace_training_with_comparison(case):
    """Exit with the comparison of the model that the launch built, and each chunk's layers."""
    import kvpipe_megatron
    from tests.support import megatron_model

    kvpipe_megatron.install()
    training = sys.modules["megatron.training.training"]
    setup = training.setup_model_and_optimizer

    def compare_built_model(*args, **kwargs):
        chunks = setup(*args, **kwargs)[0]
        models = [chunk.module for chunk in chunks]
        models[0].config.finalize_model_grads_func = megatron_model.finalize_model_grads
        megatron_model.set_weights(case, models)
        layers = [[layer.layer_number for layer in model.decoder.layers] for model in models]
        sys.exit((compare_with_reference(case, models, chunks), layers))

    training.setup_model_and_optimizer = compare_built_model


def compare_gradients_and_get_layers(case, *flags):
    prepare = functools.partial(replace_training_with_comparison, case)
    result = run_launch(*flags, "--no-check-for-nan-in-loss-and-grad", prepare=prepare)
    assert all(isinstance(status, tuple) for status in result.exit_statuses), result.log_tail
    comparisons, layers = zip(*result.exit_statuses, strict=True)
    assert select_mismatches(case, comparisons) == {}
    return [stage for chunk in zip(*layers, strict=True) for stage in chunk]


@pytest.mark.parametrize(
    ("flags", "chunks", "stages"),
    [
        ("--decoder-last-pipeline-num-layers 2", 1, [[1, 2, 3, 4, 5, 6], [7, 8]]),
        ("--num-layers-per-virtual-pipeline-stage 2", 2, [[1, 2], [3, 4], [5, 6], [7, 8]]),
        (
            "--num-virtual-stages-per-pipeline-rank 5 --account-for-embedding-in-pipeline-split "
            "--account-for-loss-in-pipeline-split",
            5,
            [[], *([layer] for layer in range(1, 9)), []],
        ),
    ],
)
def test_host_assignment_matches_reference_gradients(flags, chunks, stages):
    case = ParityCase(num_layers=8, vocab_size=256, shared_layers=(5, 7, 8), virtual_stages=chunks)
    sharing = "--kv-pipe --kv-pipe-layers 5,7-8 --kv-pipe-repartition off"
    assert compare_gradients_and_get_layers(case, sharing, flags) == stages


def test_repartition_matches_reference_gradients(layouts):
    flags = (
        LARGE_HEAD,
        "--kv-pipe --kv-pipe-repartition layers --decoder-last-pipeline-num-layers 5",
    )
    result = run_launch(*flags)
    assert result.losses[4][0] < result.losses[1][0]
    case = ParityCase(num_layers=8, vocab_size=1024, shared_layers=(6, 7))
    stages = compare_gradients_and_get_layers(case, *flags, "--kv-pipe-layers 6-7")
    assert stages == [[1, 2, 3, 4, 5, 6], [7, 8]]


@pytest.mark.parametrize(
    "flags",
    [
        "--eod-mask-loss",
        "--use-distributed-optimizer --overlap-grad-reduce --calculate-per-token-loss",
        "--reset-attention-mask --reset-position-ids --recompute-activations",
    ],
)
def test_seq1f1b_matches_1f1b_losses(flags):
    world_size = 4 if "distributed" in flags else 2
    common_flags = (
        f"--kv-pipe --kv-pipe-layers 4-5,8 --kv-pipe-repartition off --train-iters 2 {flags}"
    )
    unchunked = run_launch(common_flags, world_size=world_size)
    chunked = run_launch(
        common_flags, "--kv-pipe-schedule seq1f1b --kv-pipe-seq-chunks 3", world_size=world_size
    )
    for step, expected in unchunked.losses.items():
        assert chunked.losses[step] == pytest.approx(expected, rel=1e-5)
    validation = [re.search(r"loss value: (\S+)", run.log)[1] for run in (unchunked, chunked)]
    assert float(validation[0]) == pytest.approx(float(validation[1]), rel=1e-5)


def write_plan_file(path, flags="", **options):
    job = read_job(parse_launch_line(build_argv(MODEL, flags)))
    write_plan(make_plan(job, PlanOptions(**options)), path, [])
    return path


def test_plan_file_sets_layers_and_partition(tmp_path, layouts):
    plan = write_plan_file(tmp_path / "plan.json", LARGE_HEAD, layers=(6, 7), repartition="layers")
    case = ParityCase(num_layers=8, vocab_size=256, shared_layers=(6, 7))
    stages = compare_gradients_and_get_layers(case, "--kv-pipe --kv-pipe-plan", plan)
    assert stages == [[1, 2, 3, 4, 5, 6], [7, 8]]


def test_plan_file_keeps_chunks_with_schedule_flag(tmp_path):
    plan = write_plan_file(tmp_path / "plan.json", schedule="seq1f1b", seq_chunks=3)
    result = run_launch("--kv-pipe --train-iters 1 --kv-pipe-schedule seq1f1b --kv-pipe-plan", plan)
    assert result.losses
    assert re.search(r"in chunks of \d+, \d+, \d+ tokens", result.log)


def test_mismatched_plan_file_is_rejected(tmp_path):
    flags = ("--kv-pipe --kv-pipe-plan", write_plan_file(tmp_path / "plan.json", layers=(8,)))
    assert "layers 8, but this launch has 12" in run_launch(*flags, "--num-layers 12").error_message
    assert "flags request 7" in run_launch(*flags, "--kv-pipe-layers 7").error_message


def add_flags_on_rank_1(*flags):
    if os.environ["RANK"] == "1":
        sys.argv += flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-pipe-layers", "8"], "but rank 1 has shared layers 8"),
        (["--no-kv-pipe"], "but rank 1 has no plan"),
        (["--kv-pipe-plan", "absent.json"], "absent.json"),
        (["--kv-pipe-profile", "absent.json"], "absent.json"),
    ],
)
def test_rank_mismatch_fails_on_all_ranks(flags, message):
    assert (
        message
        in run_launch(
            "--kv-pipe", prepare=functools.partial(add_flags_on_rank_1, *flags)
        ).error_message
    )


def enable_modelopt_after_validation():
    import kvpipe_megatron

    kvpipe_megatron.install()
    training = sys.modules["megatron.training.training"]
    setup = training.setup_model_and_optimizer

    def build_model_with_modelopt(*args, **kwargs):
        training.get_args().export_kd_teacher_load = "teacher"
        return setup(*args, **kwargs)

    training.setup_model_and_optimizer = build_model_with_modelopt


def test_feature_enabled_after_validation_is_rejected():
    result = run_launch("--kv-pipe", prepare=enable_modelopt_after_validation)
    assert result.exit_statuses == [2, 2]
    assert "export_kd_teacher_load is 'teacher'" in result.log


def disable_config_attachment():
    import kvpipe_megatron
    from kvpipe_megatron.hosts.mcore import gpt_model

    kvpipe_megatron.install()
    gpt_model.attach_kv_pipe_config = lambda *args, **kwargs: None


def test_unconverted_model_is_rejected():
    result = run_launch("--kv-pipe", prepare=disable_config_attachment)
    assert result.exit_statuses == [2, 2]
    assert "does not follow the plan" in result.log
    assert "lm loss" not in result.log
