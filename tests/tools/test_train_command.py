import os
import shutil
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.tools.train.launch import build_rank_environment, choose_world_size
from tests.support.launches import parse_logged_steps
from tests.support.paths import REPOSITORY_ROOT


def train_demo(directory, *flags, environment=None):
    kvpipe = [sys.executable, "-c", "from kvpipe_megatron.cli.main import main; main()"]
    return subprocess.run(
        [*kvpipe, "train", REPOSITORY_ROOT / "configs/demo.yaml", *flags],
        cwd=directory,
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_demo_training_without_output(tmp_path):
    # As on a machine with too few GPUs: Transformer Engine is there, but must not be used.
    (tmp_path / "transformer_engine.py").write_text("raise SystemExit('needs a GPU')")
    environment = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    result = train_demo(tmp_path, "--train-iters", "3", environment=environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("reusing the K/V") == 1
    steps = parse_logged_steps(result.stdout)
    assert steps[3][0] < steps[1][0] - 1
    assert "validation loss" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["transformer_engine.py"]


def test_rank_error_is_one_line(tmp_path):
    result = train_demo(tmp_path, "--num-layers", "7")
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert "divisible" in message


def test_missing_training_wheel_prints_install_hint(tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/__init__.py").touch()
    result = train_demo(tmp_path, environment={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 2
    assert "pip install '.[train]'" in result.stderr


def test_megatron_without_dataset_helpers_is_rejected(tmp_path):
    for directory in ("training/models", "core/datasets"):
        (tmp_path / "megatron" / directory).mkdir(parents=True)
    for package in ("megatron", "megatron/training"):
        (tmp_path / package / "__init__.py").touch()
    result = train_demo(tmp_path, environment={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 2
    assert "g++" in result.stderr


@pytest.mark.parametrize(
    ("sizes", "requested", "ranks"),
    [
        ({}, None, 1),
        ({"pipeline_model": "4", "tensor_model": 2}, None, 8),
        ({"pipeline_model": 2}, 6, 6),
        ({"tensor_model": 2, "expert_model": 2}, None, 4),
        ({"tensor_model": 2, "expert_model": 2, "expert_tensor": 1}, None, 2),
        ({"context": 2, "expert_model": 2}, None, 2),
    ],
)
def test_world_size_defaults_to_one_replica(sizes, requested, ranks):
    settings = {f"{name}_parallel_size": size for name, size in sizes.items()}
    assert choose_world_size(settings, requested) == ranks


@pytest.mark.parametrize(
    ("pipeline", "requested", "cause"),
    [(2, 3, "multiple of 2"), (0, None, "1 or more"), ("two", None, "'two'"), (999, None, "most")],
)
def test_invalid_world_size_is_rejected(pipeline, requested, cause):
    with pytest.raises(KVPipeError, match=cause):
        choose_world_size({"pipeline_model_parallel_size": pipeline}, requested)


def test_visible_gpus_by_run_device(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert build_rank_environment(1, on_gpus=True)["CUDA_VISIBLE_DEVICES"] == "3"
    assert build_rank_environment(2, on_gpus=False)["CUDA_VISIBLE_DEVICES"] == ""


def test_base_install_without_torch_and_megatron():
    requirements = map(Requirement, requires("kvpipe-megatron"))
    assert {r.name for r in requirements if r.marker is None} == {"PyYAML", "click", "rich"}


def test_setup_without_python_prints_install_hint(tmp_path):
    checkout = tmp_path / "a directory with spaces"
    shutil.copytree(REPOSITORY_ROOT / "scripts", checkout / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY_ROOT / name, checkout)
    result = subprocess.run(
        ["bash", checkout / "scripts/demo.sh"],
        env={**os.environ, "PYTHON": "false"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "uv python install 3.15" in result.stderr
    assert not (checkout / ".venv").exists()
