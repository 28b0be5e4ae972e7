import argparse
from dataclasses import fields

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_options import add_launch_arguments, parse_plan_options
from kvpipe_megatron.inputs.megatron.yaml_config import apply_config, read_config
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.options import PlanOptions


@pytest.fixture(scope="module")
def parser():
    arguments = pytest.importorskip("megatron.training.arguments")
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    return add_launch_arguments(parser)


@pytest.fixture
def parse_config(parser, tmp_path):
    def parse_config_text(text, *argv):
        (tmp_path / "run.yaml").write_text(text)
        return parser.parse_args(apply_config(read_config(tmp_path / "run.yaml"), parser, argv))

    return parse_config_text


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("lr: 1e-6", "lr", 1e-6),
        ("train_iters: 1e5", "train_iters", 100_000),
        ("num-layers: '32'", "num_layers", 32),
        ("swiglu: yes", "swiglu", True),
        ("swiglu: no", "swiglu", False),
        ("save:", "save", None),
        ("disable_bias_linear: true", "add_bias_linear", False),
        ("disable_bias_linear: false", "add_bias_linear", True),
        ("add_bias_linear: false", "add_bias_linear", False),
        ("add_bias_linear: true", "add_bias_linear", True),
        ("onnx_safe: false", "onnx_safe", False),
        ("kv_pipe: off", "kv_pipe", False),
        ("no_kv_pipe: true", "kv_pipe", False),
        ("split: [90, 10, 0]", "split", "90,10,0"),
        ("window_size: [127, 0]", "window_size", (127, 0)),
        ("moe_layer_freq: [0, 1]", "moe_layer_freq", [0, 1]),
        ("hybrid_override_pattern: -M*", "hybrid_override_pattern", "-M*"),
        ("data_path: my data/$x", "data_path", ["my data/$x"]),
        ("data_path: [0.5, a, 0.5, b]", "data_path", ["0.5", "a", "0.5", "b"]),
        ("save: ${KVPIPE_TEST_HOME}/run", "save", "/my home/run"),
        ("seed: ${KVPIPE_TEST_UNSET:-7}", "seed", 7),
        ("MODEL_ARGS: {--data-path: 1 a 2 b}", "data_path", ["1", "a", "2", "b"]),
        ("MODEL_ARGS: {--recompute-modules: '[mlp, moe]'}", "recompute_modules", ["mlp", "moe"]),
    ],
)
def test_config_key_sets_megatron_argument(parse_config, monkeypatch, text, name, value):
    monkeypatch.setenv("KVPIPE_TEST_HOME", "/my home")
    assert getattr(parse_config(text), name) == value


def test_flags_override_config_and_exclusive_arguments(parse_config):
    args = parse_config(
        "kv_pipe: true\nlr: 0.1\nseed: 3\nbf16: true\nmock_data: true\n"
        "decoder_last_pipeline_num_layers: 1",
        *("--no-kv-pipe", "--lr=0.2", "--fp16", "--data-path", "x"),
        *("--pipeline-model-parallel-layout", "Et|tL"),
    )
    assert (args.kv_pipe, args.lr, args.seed) == (False, 0.2, 3)
    assert (args.bf16, args.mock_data, args.decoder_last_pipeline_num_layers) == (
        False,
        False,
        None,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden_size: 8", "Did you mean hidden_size"),
        ("kv_pipe_stratgy: tail", "Did you mean kv_pipe_strategy"),
        ("num_layers: 8.5", "num_layers is 8.5, but must be an integer"),
        ("num_layers: true", "takes a value"),
        ("swiglu: maybe", "true or false"),
        ("normalization: rms", "one of LayerNorm, RMSNorm"),
        ("num_layers: 8\nnum-layers: 4", "given twice"),
        ("add_bias_linear: true\ndisable_bias_linear: true", "both set add_bias_linear"),
        ("save: ${KVPIPE_TEST_UNSET}/run", "KVPIPE_TEST_UNSET is not set"),
        ("kv_pipe: {strategy: tail}", "such as kv_pipe_strategy"),
        ("kv_pipe_config: other.yaml", "do not nest"),
        ("language_model: {num_layers: 8}", "top-level keys"),
        ("help: true", "not an argument"),
    ],
)
def test_invalid_key_error_names_key(parse_config, text, message):
    with pytest.raises(KVPipeError, match=message):
        parse_config(text)


def test_plan_options_from_yaml_and_flags(parse_config):
    text = (
        "kv_pipe_layers: [17, 29-32]\nkv_pipe_repartition: false\nkv_pipe_min_gain: 1e-3\n"
        "kv_pipe_hardware: {name: h100, inter_node: 50}\nkv_pipe_max_shared: 2.0"
    )
    assert parse_plan_options(
        vars(parse_config(text, "--kv-pipe-strategy", "tail"))
    ) == PlanOptions(
        strategy="tail",
        layers=(17, 29, 30, 31, 32),
        min_gain=0.001,
        max_shared=2,
        hardware=parse_hardware("h100,inter-node=50"),
    )


def test_option_flags_default_to_none():
    args = vars(add_launch_arguments(argparse.ArgumentParser()).parse_args([]))
    assert {args[f"kv_pipe_{option.name}"] for option in fields(PlanOptions)} == {None}
    base = PlanOptions(epsilon=0.1)
    assert parse_plan_options(args, base) == base
