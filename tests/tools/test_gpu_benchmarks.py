"""The parts of scripts/benchmark_gpu.sh, at a tiny size on CPU."""

import contextlib
import importlib
import io
import os
import subprocess

import pytest

from kvpipe_megatron.inputs.job_loader import load_job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.tools.profiling.profiler import measure_job
from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.paths import REPOSITORY_ROOT

FLAGS = """--num-layers 4 --hidden-size 64 --ffn-hidden-size 176 --num-attention-heads 4 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --num-workers 0
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --vocab-size 512 --seq-length 64 --global-batch-size 4 --pipeline-model-parallel-size 2"""


@pytest.fixture
def training_wheel():
    if get_megatron_series() < (0, 19):
        pytest.skip("profiling needs megatron-core 0.19")


def capture_table(script_name, function_name, *arguments):
    """Return the rows of the last table that a function of a script prints, by column name."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        getattr(importlib.import_module(script_name), function_name)(*arguments)
    lines = [line for line in output.getvalue().splitlines() if line.startswith("| ")]
    header, _, *rows = (line[2:-2].split(" | ") for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.usefixtures("training_wheel")
def test_stage_replay_table_on_cpu():
    plans = importlib.import_module("benchmark_stages").PLANS | {
        "crossing": PlanOptions(layers=(3,))
    }
    arguments = ("benchmark_stages", "print_replays", load_job(None, FLAGS.split()), plans, 1)
    (rows,) = run_on_ranks(1, capture_table, *arguments)
    assert [row["plan"] for row in rows] == list(plans)
    assert rows[-1]["shared"] == "3"
    for row in rows:
        rank_seconds = [float(ms) / 1000 for ms in row["ranks, ms per micro-batch"].split(", ")]
        assert len(rank_seconds) == 2
        assert float(row["replayed step, s"]) >= 4 * max(rank_seconds) - 0.001 > 0


def count_stage_parameters(partitions, shared_layers):
    """Run the stages of each partition in sequence, and count the parameters with a gradient."""
    loaded, counts = load_job(None, FLAGS.split()), []
    builder = measure_job(loaded.job, loaded.arguments, 1).stage_builder
    importlib.import_module("kvpipe_megatron.tools.profiling.stages").reinitialize_parallel_state()
    for partition in partitions:
        stages, tensor, parameters = partition.stages, None, []
        for stage in stages:
            ends = {"pre_process": stage is stages[0], "post_process": stage is stages[-1]}
            model = builder.build_stage(stage, shared_layers, **ends)
            tensor = builder.run_forward(model, tensor)
            parameters += model.parameters()
        tensor.sum().backward()
        counts.append(sum(weight.numel() for weight in parameters if weight.main_grad.any()))
    return counts


@pytest.mark.usefixtures("training_wheel")
def test_sliced_stage_parameters_match_model():
    partitions = [
        Partition.even(4, 2),
        Partition(pp=2, sublayer_counts=(1, 3, 2, 2), slice_offsets=(48, 1, 3)),
    ]
    layer = 4 * 64 * 64 + 3 * 64 * 176 + 2 * 64
    expected = 4 * layer - 2 * 64 * 64 + 64 + 2 * 512 * 64  # layer 4 has no K/V projections
    assert run_on_ranks(1, count_stage_parameters, partitions, [4]) == [[expected, expected]]


def test_attention_comparison_errors_by_backend():
    (rows,) = run_on_ranks(1, capture_table, "benchmark_attention", "print_comparison", 16, 1)
    assert len(rows) == 30
    for row in rows:
        if row["backend"] == "cuDNN" and not row["total, ms"]:
            assert row["relative error"].startswith("No ")
        else:
            assert float(row["relative error"]) < 1e-2


def test_gpu_script_with_failed_parts(tmp_path):
    interpreter = tmp_path / "python"
    interpreter.write_text(
        '#!/bin/sh\necho "ran $*"\ncase "$*" in *pytest* | *first*) exit 3; esac\n'
    )
    interpreter.chmod(0o755)
    result = subprocess.run(
        ["bash", REPOSITORY_ROOT / "scripts" / "benchmark_gpu.sh"],
        env={**os.environ, "PYTHON": str(interpreter), "MODELS": "first second"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert result.stderr == "Failed: GPU tests\nFailed: Stages of first\n"
    assert "ran scripts/benchmark_stages.py second --pp 8 --seq-length 8192" in result.stdout
    assert "ran scripts/benchmark_attention.py" in result.stdout
