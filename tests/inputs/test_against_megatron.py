"""Compare the jobs read from flags with what Megatron parses, validates and builds."""

import importlib.util
import json
import os
import random
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import normalize_argument_name
from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job
from kvpipe_megatron.inputs.megatron.argument_names import MEGATRON_NAMES
from kvpipe_megatron.planning.cost.flops import compute_sublayer_costs
from kvpipe_megatron.planning.presets import PRESETS

CONFIGS = Path(__file__).parents[2] / "configs"
BASE = (
    "--num-layers 6 --hidden-size 96 --num-attention-heads 4 --seq-length 32 --vocab-size 1000 "
    "--max-position-embeddings 32 --micro-batch-size 2 --position-embedding-type rope "
    "--disable-bias-linear"
)
MOE = "--num-experts 4 --moe-router-topk 2"
MODELS = [
    "",
    "--swiglu",
    "--quick-geglu",
    "--squared-relu --ffn-hidden-size 200 --untie-embeddings-and-output-weights",
    "--num-query-groups 2",
    "--group-query-attention",
    "--group-query-attention --num-query-groups 2 --kv-channels 40",
    "--attention-output-gate",
    "--window-size 7,0",
    "--window-size (7,0) --window-attn-skip-freq 3",
    "--window-size 7,0 --window-attn-skip-freq [1,0]*2+[0,1]",
    "--no-rope-freq 3",
    "--no-rope-freq [0]*4+[1,0]",
    MOE,
    f"{MOE} --swiglu --moe-layer-freq 4 --moe-ffn-hidden-size 24",
    f"{MOE} --moe-layer-freq ([0]*2+[1]*4) --moe-shared-expert-intermediate-size 48",
    "--multi-latent-attention",
    "--multi-latent-attention --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 8 --v-head-dim 12",
]
JOBS = [
    "--global-batch-size 96",
    "--global-batch-size 96 --rampup-batch-size 16 16 1000 --train-samples 9999",
    "--step-batch-size-schedule '0:16 1K:48'",
    "--global-batch-size 100 --decrease-batch-size-if-needed --eval-global-batch-size 16",
    "--global-batch-size 96 --tensor-model-parallel-size 2 --context-parallel-size 2 --bf16",
    "--global-batch-size 96 --sequence-parallel --use-distributed-optimizer --fp16",
    f"--global-batch-size 96 {MOE} --expert-model-parallel-size 2 --bf16",
    "--global-batch-size 96 --recompute-activations",
    "--global-batch-size 96 --recompute-granularity selective --recompute-modules mlp",
    "--global-batch-size 96 --recompute-granularity full --recompute-method block "
    "--recompute-num-layers 2",
    "--global-batch-size 96 --mtp-num-layers 1",
    "--global-batch-size 96 --mtp-num-layers 2 --pipeline-model-parallel-layout Et*4|ttmmL",
    "--global-batch-size 96 --num-virtual-stages-per-pipeline-rank 3 "
    "--microbatch-group-size-per-virtual-pipeline-stage 4",
    "--global-batch-size 96 --make-vocab-size-divisible-by 8",
    "--global-batch-size 96 --no-pad-vocab-size",
]
LAYOUTS = ["Et*2|(tt|)*1t|tL", "E|(t|)*6L", "Et,t||t*4L", "Ettt|tttL"]


def generate_assignments():
    generator = random.Random(0)
    flags = [
        ("--num-layers-per-virtual-pipeline-stage", 3),
        ("--num-virtual-stages-per-pipeline-rank", 3),
        ("--decoder-first-pipeline-num-layers", 4),
        ("--decoder-last-pipeline-num-layers", 4),
        ("--account-for-embedding-in-pipeline-split", 0),
        ("--account-for-loss-in-pipeline-split", 0),
    ]
    for _ in range(300):
        selected_flags = [
            f"{flag} {generator.randint(1, maximum)}" if maximum else flag
            for flag, maximum in flags
            if generator.random() < 0.27
        ]
        layers = generator.choice([4, 6, 7, 8, 10, 11, 12, 14, 16])
        yield generator.randint(2, 4), f"--num-layers {layers} {' '.join(selected_flags)}"
    for layout in LAYOUTS:
        for pp in (2, 3, 4):
            yield pp, f"--pipeline-model-parallel-layout {layout}"


def make_case(flags, pp=1, world_size=None, **request_options):
    argv = shlex.split(f"{BASE} --pipeline-model-parallel-size {pp} {flags}")
    return {"argv": argv, "world_size": world_size or pp, **request_options}


ASSIGNMENTS = {
    f"{pp} {flags}": make_case(f"--global-batch-size 24 {flags}", pp)
    for pp, flags in generate_assignments()
}
CASES = {
    **{
        flags: make_case(f"--global-batch-size 8 {flags}", report_job=1, build=1)
        for flags in MODELS
    },
    **{flags: make_case(flags, pp=2, world_size=8, report_job=1) for flags in JOBS},
    **ASSIGNMENTS,
    **{
        name: {
            "config": str(CONFIGS / f"{name}.yaml"),
            "argv": [],
            "world_size": 8,
            "report_job": 1,
        }
        for name in PRESETS
    },
}


@pytest.fixture(scope="module", params=["wheel", pytest.param("tree", marks=pytest.mark.checkout)])
def probe_results(request, tmp_path_factory):
    paths = [os.environ.get("PYTHONPATH")]
    if request.param == "tree":
        paths.insert(0, os.environ.get("MEGATRON_LM_DIR") or pytest.skip("no MEGATRON_LM_DIR"))
    else:
        package = importlib.util.find_spec("megatron")
        directories = package.submodule_search_locations if package else []
        if not any(Path(directory, "training").is_dir() for directory in directories):
            pytest.skip("this megatron-core has no megatron.training")
    results_path = tmp_path_factory.mktemp("probe") / "results.json"
    result = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support" / "megatron_probe.py", results_path],
        input=json.dumps(CASES),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(results_path.read_text())


def get_probe_result(probe_results, name):
    if "unsupported" in probe_results[name]:
        pytest.skip(f"this Megatron lacks {probe_results[name]['unsupported'][0]}")
    assert "error" not in probe_results[name], probe_results[name]
    return probe_results[name]


def load_case_job(case):
    launcher = ["torchrun", f"--nproc-per-node={case['world_size']}", "pretrain_gpt.py"]
    return load_job(launch_line=launcher + case["argv"]).job


@pytest.mark.parametrize("flags", MODELS)
def test_layers_match_megatron(probe_results, flags):
    model = load_case_job(CASES[flags]).model
    actual = [
        {
            "weights": sum(
                sublayer.weights + sublayer.expert_weights
                for sublayer in compute_sublayer_costs(layer, model.hidden, 1)
            ),
            "has_window": getattr(layer.mixer, "window", None) == 8,
            "has_rope": getattr(layer.mixer, "rope", None) != "none",
        }
        for layer in model.layers
    ]
    assert actual == get_probe_result(probe_results, flags)["layers"]


@pytest.mark.parametrize("flags", MODELS + JOBS)
def test_launch_line_job_matches_parsed_arguments(probe_results, flags):
    job, expected = load_case_job(CASES[flags]), get_probe_result(probe_results, flags)
    # tests/e2e/test_plan_matches_launch.py compares the unsupported features.
    assert repr(replace(job, unsupported_features=())) == expected["job"]
    assert job.workload.microbatches == expected["microbatches"]
    assert list(job.partition.sublayer_counts) == expected["sublayer_counts"]


def test_layer_assignment_and_errors_match_megatron(probe_results):
    accepted_count = 0
    for name, case in ASSIGNMENTS.items():
        # Only newer versions reject empty middle ranks.
        if "unsupported" not in probe_results[name] and "0 middle layers" not in str(
            probe_results[name]
        ):
            try:
                actual = list(load_case_job(case).partition.sublayer_counts)
            except KVPipeError:
                actual = None
            assert actual == probe_results[name].get("sublayer_counts"), (name, probe_results[name])
            accepted_count += actual is not None
    assert accepted_count > 25


@pytest.mark.parametrize("name", PRESETS)
def test_shipped_config_validates_and_matches_preset(probe_results, name):
    expected = get_probe_result(probe_results, name)
    preset = load_job(name, overrides=JobOverrides(pp=8, seq_length=8192)).job
    assert load_job(CONFIGS / f"{name}.yaml").job == preset
    assert expected["job"] == repr(preset).replace(repr(name), "'model'")
    assert expected["arguments"]["kv_pipe"] == "True"
    assert expected["arguments"]["add_bias_linear"] == "False"
    assert expected["arguments"]["lr"] == "0.0003"


def test_argument_names_cover_megatron_parser(probe_results):
    names = {
        normalize_argument_name(flag) for flag in probe_results["flags"] if "kv-pipe" not in flag
    }
    assert sorted(names - {"h", "help", *MEGATRON_NAMES}) == []
