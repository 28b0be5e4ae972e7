"""Runs the job scripts from a copy whose path has spaces in it."""

import os
import shlex
import shutil
import subprocess
import sys

from tests.support.paths import REPOSITORY_ROOT

_JOB_VARIABLES = (
    *("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT", "JOB", "KVPIPE_DIR"),
    *("HARDWARE", "STEPS", "LOG_DIR", "MINDSPEED_LLM_DIR", "SLURM_"),
)


def copy_project(directory):
    project = directory / "Ann's kv pipe"
    for part in ("scripts/jobs", "configs"):
        shutil.copytree(REPOSITORY_ROOT / part, project / part)
    (project / "kvpipe_megatron").symlink_to(REPOSITORY_ROOT / "kvpipe_megatron")
    (project / "a checkout").mkdir()
    (project / "a checkout" / "pretrain_gpt.py").touch()
    return project


def run_script(project, script, *arguments, **variables):
    """Return the exit status and the output of `script`, run with the environment `variables`."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(_JOB_VARIABLES)
    }
    process = subprocess.Popen(
        ["bash", project / "scripts" / "jobs" / script, *arguments],
        cwd=project,
        env=inherited | {"PYTHON": sys.executable} | {k: str(v) for k, v in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.terminate()  # on SIGTERM, unlike SIGKILL, torchrun stops its ranks
    return process.returncode, output


def get_dry_run_commands(project, script, *arguments, **variables):
    """Return the argv of each command that `script --dry-run` prints."""
    status, output = run_script(project, script, "--dry-run", *arguments, **variables)
    assert status == 0, output
    return [shlex.split(line) for line in output.splitlines()]


def get_flag_value(argv, flag):
    return argv[argv.index(flag) + 1]


def get_launcher_arguments(argv):
    """Return the host's script and its flags from the torchrun command `argv`."""
    return argv[argv.index("kvpipe_megatron") + 1 :]
