"""The flags that this project ships or prints pass MindSpeed-LLM's real parser and validation."""

import contextlib
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvpipe_megatron.cli.main import main
from tests.support.launches import build_argv, record_launches
from tests.support.mindspeed_runs import MODEL, NEEDS_CHECKOUT, SCRIPT, HostProcess

pytestmark = NEEDS_CHECKOUT

ROOT = Path(__file__).parents[3]
ASCEND_CONFIGS = sorted(ROOT.glob("configs/ascend/*.yaml"))
MODEL_CONFIGS = [path for path in sorted(ROOT.glob("configs/*.yaml")) if path.stem != "demo"]
SCRIPTS = [path.name for path in sorted(ROOT.glob("scripts/jobs/*.sh")) if path.stem != "common"]


@functools.cache
def get_validated_plan(flags, world_size):
    """Return the layers of each stage and the shared layers, after validating `flags`."""
    with contextlib.closing(HostProcess(list(flags))) as host:
        return host.run_on_ranks(1, _validate_arguments, world_size)[0]


def _validate_arguments(world_size):
    from megatron.training import arguments, global_vars

    from kvpipe_megatron.hosts.mcore import compat
    from kvpipe_megatron.hosts.mcore.config_attachment import get_kv_pipe_config

    os.environ["WORLD_SIZE"] = str(world_size)
    launches = record_launches()
    args = arguments.parse_args()
    arguments.validate_args(args)
    global_vars.set_args(args)
    assert not isinstance(launches[-1], Exception), launches[-1]  # which a launch would defer
    config = arguments.core_transformer_config_from_args(args)
    stages = [list(stage.layers) for stage in compat.get_layer_assignment(config).stages]
    kv_pipe_config = get_kv_pipe_config(config)
    return stages, list(kv_pipe_config.shared_layers if kv_pipe_config else ())


def get_script_flags(script, config):
    """Return the flags after `pretrain_gpt.py`, of each launch that the script would start."""
    nodes = {"NNODES": "1", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "PYTHON": sys.executable}
    command = ["bash", ROOT / "scripts/jobs" / script, "--dry-run", "ascend", config, "--mock-data"]
    printed = subprocess.check_output(command, env={**os.environ, **nodes}, text=True)
    lines = [shlex.split(line) for line in printed.splitlines()]
    scripts = [
        (line, index) for line in lines for index, token in enumerate(line) if _is_script(token)
    ]
    assert scripts, printed
    return [tuple(line[index + 1 :]) for line, index in scripts]


def _is_script(token):
    return token.endswith(SCRIPT.name)


@pytest.mark.parametrize("config", ASCEND_CONFIGS + MODEL_CONFIGS, ids=lambda path: path.stem)
def test_config_passes_validation(config):
    (flags,) = get_script_flags("single_node.sh", config)
    stages, shared = get_validated_plan(flags, 8 if config in ASCEND_CONFIGS else 32)
    assert len(stages) > 1
    assert shared or len(set(map(len, stages))) > 1


@pytest.mark.parametrize("script", SCRIPTS)
def test_job_script_passes_validation(script):
    for flags in get_script_flags(script, ASCEND_CONFIGS[0]):
        _, shared = get_validated_plan(flags, 8)
        assert bool(shared) != ("--no-kv-pipe" in flags)


PP4 = "--pipeline-model-parallel-size 4 --num-layers 16 --vocab-size 1020 --global-batch-size 32"


@pytest.mark.parametrize(
    ("options", "launch"),
    [
        ("", PP4),
        ("--repartition layers --layers 15-16", PP4),
        ("--repartition layers --layers none", f"{PP4} --num-layers 15 --num-layer-list 3,4,4,4"),
        ("--repartition layers --layers 15-16", f"{PP4} --num-layers-per-virtual-pipeline-stage 2"),
        (
            "--repartition layers --layers 8",
            "--vocab-size 1020 --num-virtual-stages-per-pipeline-rank 2",
        ),
        ("--repartition off --layers 9", "--num-layers 10 --noop-layers 0,9"),
    ],
)
def test_pasted_flags_reproduce_plan(options, launch):
    def run_plan(*extra_options):
        result = CliRunner().invoke(
            main, build_argv("plan", options, *extra_options, "--", MODEL, launch)
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    planned = json.loads(run_plan("--json"))
    pasted = re.search(r"Add to (?:the|a MindSpeed-LLM) launch:\n(.*)", run_plan())[1]
    if "-list" in pasted or "-transformer-layers" in pasted:  # they replace the launch's own
        launch = re.sub(r"--num-(layer-list|[\w-]*virtual[\w-]*) \S+", "", launch)
    stages, shared = get_validated_plan(tuple(build_argv(MODEL, "--mock-data", launch, pasted)), 4)
    assert stages == [stage["layers"] for stage in planned["stages"]]
    assert shared == planned["shared_layers"]
