"""Export accepts only classified arguments, and writes the RoPE scaling that training used."""

import argparse
import dataclasses
import json

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.megatron.argument_classes import (
    load_argument_classes,
    record_unclassified_defaults,
)
from kvpipe_megatron.model_io.export_allowlist import validate_exportable_arguments
from tests.support.forked_ranks import has_training_package, run_on_ranks
from tests.support.launches import run_launch
from tests.support.model_io_commands import edit_arguments, get_error, read_json, run_kvpipe

MINDSPEED = {"checkpoint_version": 3.0, "rope_scaling_type": None}
MINDSPEED_LLAMA3 = {
    "low_freq_factor": 2.0,
    "high_freq_factor": 8.0,
    "original_max_position_embeddings": 64,
}
MEGATRON_LLAMA3 = {"use_rope_scaling": True, "rope_scaling_factor": 32.0}
LINEAR = {"rotary_seq_len_interpolation_factor": 4}
ORDINARY_RUN = """
    --pipeline-model-parallel-size 1 --train-iters 2 --bf16 --use-distributed-optimizer --seed 7
    --weight-decay 0.1 --adam-beta2 0.95 --clip-grad 0.5 --min-lr 0.001 --lr-decay-style cosine
    --lr-warmup-iters 1 --init-method-std 0.01 --log-throughput --log-params-norm --log-progress
    --eod-mask-loss --num-workers 0 --recompute-granularity full --recompute-method uniform
    --recompute-num-layers 1 --attention-softmax-in-fp32 --transformer-impl local --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion
"""


def get_unclassified_names_and_defaults():
    from megatron.core.transformer import TransformerConfig
    from megatron.training.arguments import add_megatron_arguments

    defaults = vars(add_megatron_arguments(argparse.ArgumentParser()).parse_args([]))
    classes = load_argument_classes()
    names = {*defaults, *(field.name for field in dataclasses.fields(TransformerConfig))}
    unsupported_defaults = {name: defaults.get(name) for name in classes.unsupported}
    return sorted(name for name in names if not classes.is_classified(name)), unsupported_defaults


def test_installed_megatron_has_no_unclassified_argument():
    if not has_training_package():
        pytest.skip("this megatron-core has no argument parser")
    ((names, defaults),) = run_on_ranks(1, get_unclassified_names_and_defaults)
    assert not names, "classify these in kvpipe_megatron/inputs/megatron/argument_classes.yaml"
    validate_exportable_arguments(defaults)


def test_default_arguments_are_exportable(tmp_path):
    if not has_training_package():
        pytest.skip("this megatron-core has no training loop")
    from kvpipe_megatron.model_io.megatron_checkpoint.reader import open_checkpoint

    assert run_launch(ORDINARY_RUN, "--save", tmp_path, world_size=1).losses
    arguments = open_checkpoint(tmp_path).arguments
    classes = load_argument_classes()
    assert not [name for name in arguments if not classes.is_classified(name)]
    validate_exportable_arguments(arguments)


def test_argument_classes_are_disjoint():
    classes = load_argument_classes()
    names = [*classes.mapped, *classes.unsupported, *classes.ignored]
    assert len(names) == len(set(names))


def test_export_rejects_each_unsupported_argument():
    for name in load_argument_classes().unsupported:
        with pytest.raises(KVPipeError, match=f"{name}=7"):
            validate_exportable_arguments({name: 7})


def test_export_error_lists_all_unsupported_arguments(checkpoint):
    edit_arguments(checkpoint, swiglu_limit=7.0, dynamic_factor=2.0, pre_tockens=8)
    message = get_error("export", checkpoint)
    assert all(s in message for s in ("swiglu_limit=7.0", "dynamic_factor=2.0", "pre_tockens=8"))
    assert "changes the model" in get_error(
        "export", checkpoint, "--ignore-argument", "swiglu-limit"
    )


def test_export_with_unclassified_argument(checkpoint, tmp_path):
    edit_arguments(checkpoint, new_flag=False, new_path=None, new_limit=0.0, new_list=[])
    run_kvpipe("export", checkpoint, "--out", tmp_path / "off")
    edit_arguments(checkpoint, new_flag=True, new_path="logs")
    message = get_error("export", checkpoint, "--ignore-argument", "new_path")
    assert "new_flag=True" in message and "new_path" not in message
    options = "--ignore-argument new_flag --ignore-argument new_path"
    assert options in get_error("export", checkpoint)
    run_kvpipe("export", checkpoint, "--out", tmp_path / "ignored", *options.split())


@pytest.mark.parametrize("argv", [[], ["--new-scale", "0"], ["--no-new-norm"]], ids=str)
def test_unclassified_argument_compared_with_recorded_default(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", default=0.1)
    parser.add_argument("--new-scale", type=float, default=1.0)
    parser.add_argument("--no-new-norm", action="store_false", dest="new_norm")
    record_unclassified_defaults(parser)
    arguments = vars(parser.parse_args(argv))
    assert set(json.loads(arguments["kv_pipe_unclassified_defaults"])) == {"new_scale", "new_norm"}
    if argv:
        with pytest.raises(KVPipeError, match=r"new_(scale=0|norm=False)"):
            validate_exportable_arguments(arguments)
    else:
        validate_exportable_arguments(arguments)


@pytest.mark.parametrize(
    ("arguments", "expected", "ignored_flag"),
    [
        (MEGATRON_LLAMA3, {"rope_type": "llama3", "factor": 32}, None),
        (MEGATRON_LLAMA3 | {"checkpoint_version": 3.0}, {"factor": 8}, "--rope-scaling-factor"),
        (MEGATRON_LLAMA3 | MINDSPEED, {"rope_type": "default"}, "--use-rope-scaling"),
        (
            MINDSPEED
            | MINDSPEED_LLAMA3
            | {"rope_scaling_type": "llama3", "rope_scaling_factor": 32},
            {"rope_type": "llama3", "factor": 32, **MINDSPEED_LLAMA3},
            None,
        ),
        (LINEAR, {"rope_type": "linear", "factor": 4}, None),
        (LINEAR | {"checkpoint_version": 3.0, "yarn_beta_fast": None}, {"factor": 4}, None),
        (LINEAR | {"checkpoint_version": 3.0}, {"rope_type": "default"}, "--rotary-seq-len"),
    ],
)
def test_exported_rope_matches_training(checkpoint, tmp_path, arguments, expected, ignored_flag):
    edit_arguments(checkpoint, **arguments)
    output = run_kvpipe("export", checkpoint, "--out", tmp_path / "out")
    assert expected.items() <= read_json(tmp_path / "out/config.json")["rope_parameters"].items()
    assert (ignored_flag in output) if ignored_flag else ("ignores it" not in output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (LINEAR | MEGATRON_LLAMA3, "one RoPE scaling"),
        ({"rope_scaling_type": "longrope"}, "longrope"),
    ],
)
def test_export_rejects_unsupported_rope(checkpoint, arguments, cause):
    edit_arguments(checkpoint, **arguments)
    assert cause in get_error("export", checkpoint)
