"""The selection for every supported series. It reaches each threshold in compat.py."""

import re

import pytest

from tests.support.forked_ranks import get_megatron_series, has_training_package
from tests.support.launches import get_model_with_tokenizer, run_launch
from tests.support.parity import find_mismatches
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.each_series

TENSOR_PARALLEL = {"tp": 2, "sequence_parallel": True, "qk_norm": True}
RECOMPUTE = (
    ("recompute_granularity", "full"),
    ("recompute_method", "uniform"),
    ("recompute_num_layers", 1),
)
PARITY_CASES = {
    "tensor parallel": ParityCase(**TENSOR_PARALLEL),
    "tensor parallel, cut": ParityCase(num_layers=5, stage_halves=(5, 5), **TENSOR_PARALLEL),
    "interleaved, recompute": ParityCase(
        virtual_stages=2, config_overrides=(*RECOMPUTE, ("batch_p2p_comm", False))
    ),
    "interleaved, cut": ParityCase(
        virtual_stages=2, stage_halves=(3, 2, 2, 1), config_overrides=(("batch_p2p_comm", False),)
    ),
    "uneven": ParityCase(
        num_layers=5,
        shared_layers=(4, 5),
        config_overrides=(("num_layers_in_last_pipeline_stage", 2),),
    ),
    "seq1f1b": ParityCase(chunk_lengths=(7, 5, 4)),
    "tied, distributed optimizer": ParityCase(
        hidden_size=128, tied_embeddings=True, dp=2, distributed_optimizer=True
    ),
}


@pytest.mark.parametrize("name", PARITY_CASES)
def test_gradients_match_reference(name):
    assert find_mismatches(PARITY_CASES[name]) == {}


def test_control_without_kv_gradient_mismatches():
    assert find_mismatches(ParityCase(), cut_kv_gradient=True)["2.q"] > 0.1


@pytest.fixture
def training_package():
    if not has_training_package():
        pytest.skip("this wheel has no megatron.training; set MEGATRON_LM_DIR")


@pytest.mark.usefixtures("training_package")
@pytest.mark.parametrize("schedule", ["1f1b", "seq1f1b"])
def test_torch_dist_resume_matches_uninterrupted_run(tmp_path, schedule):
    can_cut = get_megatron_series() >= (0, 13)
    flags = (
        f"--kv-pipe --kv-pipe-layers 4-5,8 --kv-pipe-repartition {'halves' if can_cut else 'off'}",
        f"--kv-pipe-schedule {schedule} --qk-layernorm --add-qkv-bias --ckpt-format torch_dist",
        "--use-distributed-optimizer" if schedule == "1f1b" else "",
        # Before 0.21, the log averages the losses of a run's first two iterations.
        "--train-iters 5",
    )
    uninterrupted = run_launch(*flags, "--save", tmp_path)
    resumed = run_launch(*flags, "--ckpt-step 2 --load", tmp_path)
    assert list(resumed.losses) == [3, 4, 5]
    for iteration in (3, 5):
        assert resumed.losses[iteration] == pytest.approx(uninterrupted.losses[iteration], rel=1e-6)
    assert bool(re.search(r"\b\da\b", resumed.logs[0])) == can_cut  # a stage ends in an attention


def print_planned_and_built_vocab_size():
    import copy
    import sys

    from megatron.core.models.gpt import GPTModel

    from kvpipe_megatron.hosts.mcore import compat
    from kvpipe_megatron.hosts.patching import wrap_attribute

    def wrap_validate_args(validate_args):
        def print_planned_row_count(args, *rest):
            result = validate_args(args, *rest)
            args_copy = copy.copy(args)
            compat.build_tokenizer(args_copy)
            print(f"planned rows: {args_copy.padded_vocab_size}")
            return result

        return print_planned_row_count

    def wrap_model_init(init):
        def print_built_row_count(model, *args, **kwargs):
            init(model, *args, **kwargs)
            print(f"built rows: {model.output_layer.output_size}")
            sys.exit()

        return print_built_row_count

    wrap_attribute(sys.modules["megatron.training.arguments"], "validate_args", wrap_validate_args)
    wrap_attribute(GPTModel, "__init__", wrap_model_init)


@pytest.mark.usefixtures("training_package")
@pytest.mark.parametrize(
    ("flags", "first_series", "expected_row_count"),
    [
        ("--tokenizer-type NullTokenizer --vocab-size 300", (0, 12), 512),
        ("", (0, 12), 49152),
        ("--vocab-size 300 --make-vocab-size-divisible-by 100", (0, 12), 49200),
        ("--padded-vocab-size 50002", (0, 15), 50002),
        ("--no-pad-vocab-size --vocab-size 50001", (0, 19), 50176),
    ],
)
def test_planned_vocab_size_matches_built_head(flags, first_series, expected_row_count):
    if get_megatron_series() < first_series:
        pytest.skip("this megatron-core lacks the flag")
    result = run_launch(
        "--pipeline-model-parallel-size 1 --tensor-model-parallel-size 2",
        flags,
        model=get_model_with_tokenizer(),
        prepare=print_planned_and_built_vocab_size,
    )
    row_counts = dict(re.findall(r"(planned|built) rows: (\d+)", result.logs[0]))
    assert row_counts == dict.fromkeys(("planned", "built"), str(expected_row_count)), (
        result.log_tail
    )
