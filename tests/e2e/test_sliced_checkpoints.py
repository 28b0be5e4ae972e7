"""Checkpoints of launches with slices: to and from stock Megatron, and import and export."""

import json

import pytest

from kvpipe_megatron.formats.plan_file import write_plan
from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from kvpipe_megatron.inputs.megatron.yaml_config import read_config
from kvpipe_megatron.model_io.exporter import export_model
from kvpipe_megatron.model_io.importer import import_model
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import build_sharing
from tests.support.checkpoint_runs import launch_without_plugin
from tests.support.devices import get_device
from tests.support.forked_ranks import get_megatron_series
from tests.support.launches import MODEL, SCRIPT, build_argv, parse_logged_steps, run_launch
from tests.support.model_io_models import TOLERANCE, load_model, run_training, save_model

RESHARDABLE = "--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable"
STEP_3 = "--ckpt-step 2 --exit-interval 3 --load"
# For MODEL: cuts in the attention of layer 3, the MLP of layer 5 and the attention of layer 7.
PARTITION = Partition(pp=2, sublayer_counts=(4, 5, 3, 4), slice_offsets=(1, 16, 1))


@pytest.fixture(autouse=True)
def skip_before_irregular_shards():
    if get_megatron_series() < (0, 16):
        pytest.skip("this megatron-core cannot store slices")


def write_sliced_plan(directory, arguments, partition, shared_layers=()):
    """Return the flags that launch the job of `arguments` on `partition`."""
    job, options = read_job(arguments), PlanOptions(repartition="slices", interleave="auto")
    sharing = build_sharing(job.model, shared_layers)
    plan = Plan(job=job, partition=partition, sharing=sharing, options=options)
    write_plan(plan, directory / "plan.json", [])
    return "--kv-pipe --kv-pipe-plan", directory / "plan.json"


def read_slice_offsets(iteration_directory):
    return tuple(json.loads((iteration_directory / "kv_pipe.json").read_text())["slice_offsets"])


@pytest.mark.each_series
def test_resume_from_stock_into_slices_and_back_matches_loss(tmp_path):
    stock, sliced = tmp_path / "stock", tmp_path / "sliced"
    expected = launch_without_plugin(RESHARDABLE, "--save", stock).losses
    flags = write_sliced_plan(tmp_path, parse_launch_line(build_argv(MODEL)), PARTITION)
    flags += (RESHARDABLE, "--ckpt-fully-parallel-load")
    if get_megatron_series() == (0, 16):  # later series save through nvidia-resiliency-ext
        flags += ("--async-save",)
    resumed = run_launch(*flags, STEP_3, stock, "--save", sliced, world_size=4).losses
    assert read_slice_offsets(sliced / "iter_0000003") == PARTITION.slice_offsets
    assert resumed == {3: pytest.approx(expected[3], rel=1e-3)}
    other_sizes = "--pipeline-model-parallel-size 1 --tensor-model-parallel-size 2"
    resumed = launch_without_plugin(RESHARDABLE, other_sizes, "--load", sliced).losses
    assert resumed == {4: pytest.approx(expected[4], rel=1e-3)}


def test_import_train_export_with_slices_matches_logits(tmp_path):
    """The cuts are in a source's attention, an MLP and a shared layer's attention."""
    source = save_model(tmp_path / "hf", "qwen3", shared=[3, 4])
    imported = import_model(source, tmp_path / "import")
    arguments = read_config(imported.config_path) | {"pipeline_model_parallel_size": 2}
    partition = Partition(pp=2, sublayer_counts=(2, 3, 1, 2), slice_offsets=(1, 20, 1))
    flags = write_sliced_plan(tmp_path, arguments, partition, (3, 4))
    run = run_training(imported.config_path, *flags, pp=2)
    exported = export_model(imported.save_directory, tmp_path / "out")
    assert read_slice_offsets(exported.iteration) == partition.slice_offsets
    assert run.first.compute_error(load_model(source)) < TOLERANCE
    assert run.last.compute_error(load_model(tmp_path / "out")) < TOLERANCE


@pytest.mark.parametrize(
    "device_name",
    [
        pytest.param("engine_on_cpu", marks=pytest.mark.checkout),
        pytest.param("transformer_engine", marks=pytest.mark.gpu),
    ],
)
def test_resume_with_transformer_engine_matches_loss(device_name, tmp_path):
    """A slice has a separate norm module, whereas a whole block's linear contains the norm."""
    device, whole, sliced = get_device(device_name), tmp_path / "whole", tmp_path / "sliced"
    argv = build_argv(MODEL, RESHARDABLE, "--qk-layernorm --kv-channels 16")

    def train_model(*flags):
        return parse_logged_steps(device.run_task("train", SCRIPT, *argv, *flags, world_size=2))

    expected = train_model("--save", whole)
    flags = write_sliced_plan(tmp_path, parse_launch_line(argv), PARTITION)
    resumed = train_model(*flags, STEP_3, whole, "--save", sliced)
    assert read_slice_offsets(sliced / "iter_0000003") == PARTITION.slice_offsets
    resumed |= train_model("--dist-ckpt-strictness raise_all --load", sliced)
    assert resumed == {step: pytest.approx(expected[step], rel=2e-3) for step in (3, 4)}
