"""The scripts in scripts/jobs/: their commands, their input validation, and a run on two nodes."""

import os
import runpy
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvpipe_megatron.tools.doctor.launch import ASCEND_KERNEL_FLAGS
from tests.support.forked_ranks import run_on_ranks
from tests.support.job_scripts import (
    copy_project,
    get_dry_run_commands,
    get_flag_value,
    get_launcher_arguments,
    run_script,
)
from tests.support.launches import (
    MODEL,
    PLANNED_LAYERS,
    build_argv,
    parse_logged_steps,
    record_launches,
)
from tests.support.paths import REPOSITORY_ROOT

CONFIG = "configs/llama2-7b.yaml"
CONFIGS = sorted(
    str(path.relative_to(REPOSITORY_ROOT)) for path in (REPOSITORY_ROOT / "configs").rglob("*.yaml")
)
NODES = {"NNODES": 2, "NODE_RANK": 1, "MASTER_ADDR": "127.0.0.1"}
SPECIAL_ARGUMENTS = ["two words", "it's", '"$HOME" `id` \\ * & ;', "", "données"]
# Replaces Python. Called as torchrun, it logs 8 steps, of which the first two are slow.
FAKE_PYTHON = """#!/bin/bash
[ "$2" = torch.distributed.run ] || exec "$REAL_PYTHON" "$@"
[ -z "$CRASH" ] || exit 7
if [ "${!#}" = --kv-pipe ]; then time=900.0 rate=494.5; else time=1000.0 rate=450.0; fi
for step in 1 2 3 4 5 6 7 8; do
  echo " iteration $step/ 8 | elapsed time per iteration (ms): $((step < 3 ? 9 : 0))$time |" \\
    "throughput per GPU (TFLOP/s/GPU): $rate | lm loss: 1.0 |"
done
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return copy_project(tmp_path_factory.mktemp("jobs"))


def write_executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def fake_training(tmp_path):
    fake = write_executable(tmp_path / "my python", FAKE_PYTHON)
    return {"PYTHON": fake, "REAL_PYTHON": sys.executable, "LOG_DIR": tmp_path / "my logs"}


@pytest.mark.parametrize("platform", ["cuda", "ascend", "cpu"])
@pytest.mark.parametrize("script", ["single_node.sh", "multi_node.sh", "compare.sh", "slurm.sh"])
def test_dry_run_with_special_characters(project, script, platform):
    checkout = project / "a checkout"
    hosts = {"MEGATRON_LM_DIR": checkout, "MINDSPEED_LLM_DIR": checkout}
    before = set(project.iterdir())
    *_, command = get_dry_run_commands(
        project, script, platform, CONFIG, "--data-path", *SPECIAL_ARGUMENTS, **NODES, **hosts
    )
    host_script, *flags = get_launcher_arguments(command)
    assert host_script == str(checkout / "pretrain_gpt.py")
    assert get_flag_value(flags, "--kv-pipe-config") == CONFIG
    assert flags[flags.index("--data-path") + 1 :][: len(SPECIAL_ARGUMENTS)] == SPECIAL_ARGUMENTS
    assert set(project.iterdir()) == before


def test_ascend_job_kernels_match_doctor(project):
    (command,) = get_dry_run_commands(
        project, "single_node.sh", "ascend", CONFIG, MINDSPEED_LLM_DIR="a checkout"
    )
    assert set(ASCEND_KERNEL_FLAGS.split()) <= set(command)


def test_compare_run_flag_differences(project):
    baseline, shared = get_dry_run_commands(project, "compare.sh", "cuda", CONFIG)
    differences = [pair for pair in zip(baseline, shared, strict=True) if pair[0] != pair[1]]
    assert differences == [("29500", "29501"), ("--no-kv-pipe", "--kv-pipe")]
    assert get_flag_value(baseline, "--kv-pipe-attention") == "fused"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("single_node.sh", {}, "a platform and a config are needed"),
        (f"single_node.sh rocm {CONFIG}", {}, "the platform is 'rocm'"),
        ("single_node.sh cuda missing.yaml", {}, "'missing.yaml' is not a file"),
        (f"single_node.sh ascend {CONFIG}", {}, "MINDSPEED_LLM_DIR is ''"),
        (f"single_node.sh cuda {CONFIG}", {"MEGATRON_LM_DIR": "configs"}, "holds pretrain_gpt.py"),
        (f"single_node.sh cpu {CONFIG}", {"PYTHON": "false"}, "cannot import KV-Pipe"),
        (f"multi_node.sh cpu {CONFIG}", {}, "NNODES is ''"),
        (f"multi_node.sh cpu {CONFIG}", NODES | {"NODE_RANK": 2}, "from 0 to 1"),
        (f"multi_node.sh cpu {CONFIG}", NODES | {"NNODES": "1+1"}, "NNODES is '1+1'"),
        (f"multi_node.sh cpu {CONFIG}", NODES | {"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        (f"slurm.sh cpu {CONFIG}", {}, "not a Slurm job"),
        (f"compare.sh cpu {CONFIG} --save=run", {}, "--save is set"),
        (f"compare.sh cpu {CONFIG}", {"HARDWARE": "b200"}, "not a known device"),
    ],
)
def test_invalid_input_is_rejected_before_launch(project, arguments, variables, message):
    status, output = run_script(project, *arguments.split(), **variables)
    assert (status, output.count("\n")) == (2, 1), output
    assert message in output


def test_compare_report_with_hardware(project, fake_training):
    status, output = run_script(
        project, "compare.sh", "cuda", CONFIG, HARDWARE="h100", **fake_training
    )
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    assert status == 0
    assert rows["stock"] == ["1000.0", "1000.0", "1000.0", "450.0", "45.5%"]
    assert rows["KV-Pipe"] == ["900.0", "900.0", "900.0", "494.5", "50.0%"]
    assert "Step time with KV-Pipe: -10.00%" in output
    status, output = run_script(project, "compare.sh", "cuda", CONFIG, **fake_training)
    assert (status, "exists already" in output) == (2, True)


def test_compare_omits_mfu_without_hardware(project, fake_training):
    _, output = run_script(project, "compare.sh", "cuda", CONFIG, **fake_training)
    assert output.count("%") == 1
    assert "MFU needs the device's peak" in output


def test_compare_stops_after_failed_run(project, fake_training):
    status, output = run_script(project, "compare.sh", "cuda", CONFIG, CRASH=1, **fake_training)
    assert (status, "Step time" in output) == (7, False)


def test_slurm_from_spool_directory_sets_node_ranks(project, tmp_path):
    write_executable(tmp_path / "scontrol", "#!/bin/sh\necho first; echo second")
    write_executable(
        tmp_path / "srun", '#!/bin/sh\nshift 2; for n in 0 1; do SLURM_NODEID=$n "$@"; done'
    )
    _, output = run_script(
        project,
        shutil.copy(REPOSITORY_ROOT / "scripts" / "jobs" / "slurm.sh", tmp_path / "slurm_script"),
        *("cuda", CONFIG),
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        PYTHON="echo",
        NODE_RANK=5,
        SLURM_JOB_ID=12,
        SLURM_JOB_NUM_NODES=2,
        SLURM_JOB_NODELIST="first,second",
    )
    flags = ("--nnodes", "--node-rank", "--master-addr", "--master-port")
    assert [
        [get_flag_value(line.split(), flag) for flag in flags] for line in output.splitlines()
    ] == [
        ["2", "0", "first", "20024"],
        ["2", "1", "first", "20024"],
    ]


def resolve_shared_layers(commands):
    """Return the shared layers of each of `commands`, using Megatron's parser and validation."""
    import kvpipe_megatron

    os.environ["WORLD_SIZE"] = "8"
    kvpipe_megatron.install()
    from megatron.training import arguments

    launches = record_launches()
    for sys.argv in commands:
        arguments.validate_args(arguments.parse_args())
        assert not isinstance(launches[-1], Exception)
    assert len(launches) == len(commands)
    return [launch.plan.sharing.layers if launch else () for launch in launches]


def test_configs_and_script_flags_pass_megatron_parser(project):
    commands = {
        (config, script, index): get_launcher_arguments(command)
        for config in CONFIGS
        for script in ("single_node.sh", "compare.sh")
        for index, command in enumerate(
            get_dry_run_commands(project, script, "cuda", config, "--mock-data")
        )
    }
    (shared,) = run_on_ranks(1, resolve_shared_layers, list(commands.values()))
    shared = dict(zip(commands, shared, strict=True))
    assert len(CONFIGS) >= 8
    for config in CONFIGS:
        assert shared[config, "compare.sh", 0] == ()
        assert shared[config, "compare.sh", 1] == shared[config, "single_node.sh", 0]
    assert shared["configs/ascend/llama2-7b-pp8-8k.yaml", "single_node.sh", 0] == (29, 30, 31, 32)


def test_multi_node_script_trains_on_two_loopback_nodes(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    config = project / "my config.yaml"
    config.write_text("kv_pipe: true\nkv_pipe_repartition: 'off'\nlog_throughput: true\n")
    arguments = (project, "multi_node.sh", "cpu", config, *build_argv(MODEL))
    variables = NODES | {"MASTER_PORT": port, "NPROC_PER_NODE": 1, "OMP_NUM_THREADS": 1}
    with ThreadPoolExecutor() as pool:  # each node's output has to be read while the other runs
        first, last = pool.map(
            lambda rank: run_script(*arguments, **variables | {"NODE_RANK": rank}), range(2)
        )
    assert (first[0], last[0]) == (0, 0), first[1][-3000:] + last[1][-3000:]
    assert f"Shared layers  {PLANNED_LAYERS}" in first[1]
    steps = parse_logged_steps(last[1])
    assert steps[4][0] < steps[1][0]

    log = project / "last node.log"
    log.write_text(last[1])
    read_timing = runpy.run_path(str(REPOSITORY_ROOT / "scripts/jobs/step_times.py"))["read_timing"]
    assert read_timing(log).steps == [2, 3, 4]
