"""`kvpipe plan --json` against Megatron's parser, `validate_args` and `resolve_launch`."""

import argparse
import contextlib
import importlib
import io
import json
import lzma
import multiprocessing
import random
import shlex
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from kvpipe_megatron.formats.argument_reader import normalize_argument_name
from kvpipe_megatron.inputs.megatron.settings import read_settings
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, RULES, find_unsupported_features
from tests.support.forked_ranks import CHECKOUT, get_megatron_series, has_training_package

WORLD_SIZE = 8
MODEL = """
    --num-layers 8 --hidden-size 256 --ffn-hidden-size 512 --num-attention-heads 8 --swiglu
    --group-query-attention --num-query-groups 2 --position-embedding-type rope --bf16
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --seq-length 512 --max-position-embeddings 512 --micro-batch-size 1 --global-batch-size 32
    --tokenizer-type NullTokenizer --pipeline-model-parallel-size 2 --train-iters 4
    --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer
    --hidden-dropout 0
"""
MOE = "--num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2"
INTERLEAVING = "--num-virtual-stages-per-pipeline-rank 2"
# Each setting that rules out sharing, and the flags that give it.
SHARING_BLOCKERS = {
    "attention_output_gate": "--attention-output-gate --num-query-groups 1",
    "ckpt_format": "--use-megatron-fsdp --ckpt-format fsdp_dtensor",
    "cuda_graph_impl": "--enable-cuda-graph",
    "distribute_saved_activations": (
        f"--distribute-saved-activations {FULL_RECOMPUTE} --no-sequence-parallel"
    ),
    "fine_grained_activation_offloading": (
        "--fine-grained-activation-offloading --offload-modules core_attn"
    ),
    "flash_decode": "--flash-decode",
    "fp8": "--fp8-format hybrid",
    "gtp_weight_remat_size": "--tensor-parallel-num-weight-shards 4",
    "moe_use_upcycling": f"{MOE} --moe-use-upcycling --save absent",
    "mtp_num_layers": "--mtp-num-layers 1",
    "multi_latent_attention": "--multi-latent-attention --no-group-query-attention",
    "optimizer": "--optimizer muon",
    "overlap_moe_expert_parallel_comm": f"{MOE} {INTERLEAVING} --overlap-moe-expert-parallel-comm",
    "qk_clip": "--qk-clip",
    "test_mode": "--test-mode",
    "tp_comm_overlap": "--tp-comm-overlap",
}
OTHER_FEATURES = (
    *(MOE, f"{MOE} --moe-aux-loss-coeff 0.01", f"{MOE} --moe-layer-freq 2 --mtp-num-layers 1"),
    f"{MOE} --moe-router-load-balancing-type sinkhorn",
    *(FULL_RECOMPUTE, INTERLEAVING, "--recompute-activations", "--context-parallel-size 2"),
    *("--ckpt-format torch", "--sft", "--use-varlen-dataset", "--cuda-graph-impl local"),
    *("--decoder-first-pipeline-num-layers 5", "--pipeline-model-parallel-size 4"),
    *("--window-size 63,0", "--softmax-type off-by-one --transformer-impl local"),
    *("--hidden-dropout 0.1", "--num-query-groups 8", "--eval-global-batch-size 4"),
    *("--no-overlap-p2p-communication", "--context-parallel-size 2 --cp-comm-type a2a"),
    "--experimental-attention-variant gated_delta_net --linear-attention-freq 4",
)
REQUESTS = (
    *("", "", "--kv-pipe-layers 8", "--kv-pipe-layers 7-8 --kv-pipe-repartition halves"),
    *("--kv-pipe-repartition layers", "--kv-pipe-repartition halves", "--kv-pipe-repartition off"),
    *("--kv-pipe-schedule seq1f1b", "--kv-pipe-strategy balanced", "--kv-pipe-max-shared 0"),
    *("--kv-pipe-repartition slices", "--kv-pipe-repartition slices --kv-pipe-layers 8"),
    *("--kv-pipe-interleave auto", "--kv-pipe-interleave auto --kv-pipe-repartition layers"),
)
HALVES_ONLY = "--kv-pipe-max-shared 0 --hidden-dropout 0.1"
RANDOM_CASE_COUNT = 80


def build_argv(*flags, vocab_size=8000):
    """`--no-X` removes the bool flag `--X` from MODEL, as Megatron has no such flags."""
    argv = shlex.split(" ".join([MODEL, *flags, f"--vocab-size {vocab_size} --kv-pipe"]))
    negations = {f"--no-{flag[2:]}": flag for flag in MODEL.split()}
    removed = {name for token in argv if token in negations for name in (token, negations[token])}
    return [token for token in argv if token not in removed]


def build_random_argv(seed):
    generator = random.Random(seed)
    blockers = generator.sample(list(SHARING_BLOCKERS.values()), generator.choice([0, 0, 1, 2]))
    features = generator.sample(OTHER_FEATURES, generator.randint(0, 2))
    vocab_size = generator.choice([1000, 4000, 8000, 16000])
    return build_argv(*blockers, *features, generator.choice(REQUESTS), vocab_size=vocab_size)


def initialize_worker():
    if CHECKOUT:
        sys.path.insert(0, str(CHECKOUT))


@pytest.fixture(scope="module")
def call_in_worker():
    """One fresh process, as the forked ranks' CPU back end rejects fp8 and replaces kernels."""
    if not has_training_package() or get_megatron_series() < (0, 21):
        pytest.skip("the flags are those of megatron.training 0.21")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initialize_worker) as executor:
        yield lambda function, *args: executor.submit(function, *args).result()


def get_verdicts(argv):
    """Return the launch's verdict, and `kvpipe plan`'s if it differs."""
    verdicts = importlib.import_module("launch_verdicts")
    launch = verdicts.get_launch_verdict(argv, WORLD_SIZE)
    plan = verdicts.get_plan_verdict(["--", "--world-size", str(WORLD_SIZE), *argv])
    agrees = launch.status == "invalid" or plan.is_consistent_with(launch)
    return argparse.Namespace(
        kind=launch.kind,
        causes=launch.causes,
        message=launch.message,
        is_interleaving_changed=len(launch.stage_sublayers) != len(launch.baseline_sublayers),
        disagreement=None if agrees else f"{shlex.join(argv)}\nplan {plan}\nlaunch {launch}",
    )


@pytest.mark.parametrize("name", SHARING_BLOCKERS)
def test_blocker_with_bare_flag_and_request(call_in_worker, name):
    bare = call_in_worker(get_verdicts, build_argv(SHARING_BLOCKERS[name]))
    assert bare.kind in ("unchanged", "moves"), bare.message
    request = call_in_worker(get_verdicts, build_argv(SHARING_BLOCKERS[name], "--kv-pipe-layers 8"))
    assert request.kind == "rejected"
    assert name in bare.causes & request.causes
    assert (bare.disagreement, request.disagreement) == (None, None)


def test_random_combinations_agree(call_in_worker):
    cases = [build_random_argv(seed) for seed in range(RANDOM_CASE_COUNT)]
    cases.append(build_argv(HALVES_ONLY, vocab_size=2000))  # few random plans only cut
    verdicts = [call_in_worker(get_verdicts, argv) for argv in cases]
    disagreements = [verdict.disagreement for verdict in verdicts if verdict.disagreement]
    assert not disagreements, "\n\n".join(disagreements)
    for argv, verdict in zip(cases, verdicts, strict=True):
        is_bare = not any(token.startswith("--kv-pipe-") for token in argv)
        assert not (is_bare and verdict.kind == "rejected"), argv
    counts = Counter(verdict.kind for verdict in verdicts)
    assert counts.keys() >= {"unchanged", "moves", "cuts", "slices", "shares", "rejected"}
    assert any(verdict.is_interleaving_changed for verdict in verdicts)
    assert counts["invalid"] < RANDOM_CASE_COUNT / 3


def describe_parser():
    """Return each flag's name, dest, constant and default, and every default by dest."""
    arguments = importlib.import_module("launch_verdicts")._import_megatron_arguments()
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    names = {name for rule in RULES if rule.host != MINDSPEED_LLM for name in rule.names}
    actions = [action for action in parser._actions if action.dest in names]
    flags = [
        (normalize_argument_name(flag), action.dest, action.const if action.nargs == 0 else "value")
        for action in actions
        for flag in action.option_strings
    ]
    return flags, {action.dest: action.default for action in actions}


def test_settings_use_parser_dests_and_defaults(call_in_worker):
    flags, defaults = call_in_worker(describe_parser)
    assert ("fp8_format", "fp8", "value") in flags
    for name, dest, stored in flags:
        if dest not in ("enable_cuda_graph", "external_cuda_graph"):  # validation replaces them
            assert read_settings({name: "value" if stored == "value" else True})[dest] == stored
    # `read_settings` omits an absent flag, so it must supply each default that matches a rule.
    features = find_unsupported_features(defaults.get)
    assert [(feature.name, feature.value) for feature in features] == [("hidden_dropout", "0.1")]


def run_report(path):
    sys.argv = ["report_launches.py", str(path), "--compare"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_status = importlib.import_module("report_launches").main()
    return exit_status, output.getvalue()


def test_report_lists_each_launch_and_totals(call_in_worker, tmp_path):
    transformer = {"num_layers": 8, "hidden_size": 256, "num_attention_heads": 8}
    transformer |= {"pipeline_model_parallel_size": 2, "hidden_dropout": 0.0}
    model = {"transformer": transformer, "seq_length": 512, "vocab_size": 8000}
    launches = [
        {"name": "fp8", "arguments": build_argv("--fp8-format hybrid"), "vocab_size": 8000},
        {"name": "bridge", "run_config": {"model": model, "optimizer": {"optimizer": "muon"}}},
        {"name": "latent", "run_config": {"model": model | {"moe_latent_size": 8}}},
    ]
    path = tmp_path / "launches.jsonl.xz"
    lines = (json.dumps(launch | {"world_size": WORLD_SIZE}) for launch in launches)
    path.write_bytes(lzma.compress("\n".join(lines).encode()))
    exit_status, output = call_in_worker(run_report, path)
    cells = [line[2:-2].split(" | ") for line in output.splitlines()]
    rows = {name: rest for name, *rest in cells}
    assert exit_status == 0
    assert [rows["fp8"][index] for index in (0, 1, 4, 5)] == ["trainable", "moves", "fp8", "agree"]
    assert [rows["bridge"][index] for index in (1, 4)] == ["moves", "optimizer"]
    assert rows["latent"][1] == "not priced"
    assert "moe_latent_size" in rows["latent"][4]
    assert (rows["moves"][0], rows["not priced"][0], rows["all"][0]) == ("2", "1", "3")
