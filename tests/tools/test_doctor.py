"""`kvpipe doctor`: its report when libraries are missing, and its self-test on real ranks."""

import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvpipe_megatron.cli.main import main
from kvpipe_megatron.hosts.patch_registry import list_patches
from kvpipe_megatron.tools.doctor.launch import SelfTestModel
from tests.support.forked_ranks import run_on_ranks

RANK_ENVIRONMENT = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
SEQ1F1B = "--kv-pipe-schedule seq1f1b --kv-pipe-seq-chunks 2 --micro-batch-size 1"
SEQUENCE_PARALLEL = "--tensor-model-parallel-size 2 --sequence-parallel"
HOST_VARIABLES = ("MEGATRON_LM_DIR", "MINDSPEED_LLM_DIR")


def invoke_doctor(flags, prepare):
    if prepare:
        prepare()
    result = CliRunner().invoke(main, ["doctor", *flags.split()], catch_exceptions=False)
    return result.exit_code, result.output


def run_doctor(world_size, flags="", prepare=None):
    """Return the exit status that all ranks share, and rank 0's output."""
    statuses, outputs = zip(*run_on_ranks(world_size, invoke_doctor, flags, prepare), strict=True)
    assert len(set(statuses)) == 1, outputs
    assert "Traceback" not in "".join(outputs)
    return statuses[0], outputs[0]


def get_row(report, label):
    return re.search(f"^ *{label}  +(.*)", report, re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("world_size", "flags", "setting"),
    [
        (1, "--qk-layernorm", "PP 1, float32"),
        (1, "--position-embedding-type learned_absolute --attention-output-gate", "PP 1"),
        (1, SEQ1F1B, "PP 1"),
        (2, "--bf16 --micro-batch-size 1", "PP 2, bfloat16"),
        (2, "--num-layers-per-virtual-pipeline-stage 1 --micro-batch-size 1", "PP 2, float32"),
        (
            4,
            f"{SEQUENCE_PARALLEL} --qk-layernorm --micro-batch-size 1",
            "PP 2",
        ),
    ],
)
def test_self_test_passes_and_control_fails(world_size, flags, setting):
    status, report = run_doctor(world_size, flags)
    assert (status, get_row(report, "Result")) == (0, "PASSED"), report
    assert setting in get_row(report, "Self-test")
    assert "fails, as it must" in get_row(report, "control")
    assert ("every stage boundary" in report) == (world_size > 1)
    assert (get_row(report, "slices") != "none") == (world_size > 1)


def detach_norm_output_at_boundary():
    from kvpipe_megatron.runtime.slices.modules import ReceivedNormOutput

    ReceivedNormOutput.forward = lambda norm, _: norm.received.detach()


def test_detached_norm_output_of_slice_fails():
    status, report = run_doctor(2, "--micro-batch-size 1", detach_norm_output_at_boundary)
    assert (status, get_row(report, "slices")) == (1, "layer 3 mlp")


def detach_kv_at_boundary():
    from kvpipe_megatron.runtime.boundary import BoundaryLayout

    unpack = BoundaryLayout.unpack_tensor

    def unpack_with_detached_kv(*args):
        tensors = unpack(*args)
        return tensors._replace(kv=tensors.kv.detach())

    BoundaryLayout.unpack_tensor = unpack_with_detached_kv


def inject_nan_at_boundary():
    from kvpipe_megatron.runtime.boundary import BoundaryLayout

    unpack = BoundaryLayout.unpack_tensor
    BoundaryLayout.unpack_tensor = lambda layout, packed: unpack(layout, packed * float("nan"))


def test_self_test_with_detached_kv_fails():
    status, report = run_doctor(2, "--micro-batch-size 1", detach_kv_at_boundary)
    assert status == 1
    assert get_row(report, "Result").startswith("FAILED")
    assert float(get_row(report, "loss").split()[2]) < 1e-6


def read_strided_query_as_contiguous():
    """Remove the copy of Q, and read it as cuDNN does after Transformer Engine's layout label."""
    from kvpipe_megatron.runtime import fused_attention
    from kvpipe_megatron.runtime.schedules import chunk_attention

    compute_attention = fused_attention.compute_causal_attention

    def misread_query(query, key, *args, **kwargs):
        if key.is_contiguous():
            query = query.as_strided(query.shape, query.new_empty(query.shape).stride())
        return compute_attention(query, key, *args, **kwargs)

    chunk_attention.make_query_contiguous = lambda _, inputs: inputs
    fused_attention.compute_causal_attention = misread_query


def test_misread_query_layout_fails_with_default_model():
    status, report = run_doctor(1, SEQ1F1B, read_strided_query_as_contiguous)
    assert status == 1, report
    assert get_row(report, "Result").startswith("FAILED")


def test_unsupported_settings_are_reported_together():
    flags = "--qk-clip --distribute-saved-activations --overlap-grad-reduce"
    status, report = run_doctor(1, f"{flags} --context-parallel-size 2 {SEQ1F1B}")
    error = report.partition("Error: ")[2]
    assert status == 2
    assert set(re.findall(r"^(\w+) is", error, re.MULTILINE)) == {
        *("qk_clip", "distribute_saved_activations", "overlap_grad_reduce", "context_parallel_size")
    }
    assert "context_parallel_size is 2, which rules out Seq1F1B" in error


def test_report_lists_feature_table_entries():
    status, report = run_doctor(1, "--ckpt-format torch --qk-clip", unset_rank)
    assert status == 0
    assert "ckpt_format is 'torch', which rules out cutting inside a layer" in report
    assert "qk_clip is True, which rules out" in report


def test_nan_loss_fails():
    status, report = run_doctor(2, "--micro-batch-size 1", inject_nan_at_boundary)
    assert (status, get_row(report, "loss").split()[2]) == (1, "inf")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--add-qkv-bias", "linear_qkv.bias, which the self-test's reference lacks"),
        ("--qk-clip", "qk_clip"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
    ],
)
def test_unverifiable_flags_are_rejected(flags, reason):
    status, report = run_doctor(1, flags)
    assert status == 2
    assert reason in report
    assert "PASSED" not in report


def unset_rank():
    del os.environ["RANK"]


def test_report_without_torchrun_prints_command():
    status, report = run_doctor(1, "--bf16", unset_rank)
    assert status == 0
    assert get_row(report, "Device").startswith("CPU")
    assert re.match(r"0\.\d+\.\d+", get_row(report, "megatron-core"))
    assert get_row(report, "Model hooks") == "in place"
    assert get_row(report, "Launch hooks").startswith("in place")
    assert report.endswith("torchrun --nproc-per-node 2 --no-python kvpipe doctor --bf16\n")


def test_report_lists_patch_registry():
    _, report = run_doctor(1, prepare=unset_rank)
    for patch in list_patches():
        assert all(text in report for text in (*patch.targets, patch.reason, patch.versions))
    assert re.search(r"\._communicate\b.*; applied\)", report)


def remove_patch_target():
    from megatron.training import training

    unset_rank()
    del training.num_floating_point_operations


def test_missing_patch_target_is_reported():
    _, report = run_doctor(1, prepare=remove_patch_target)
    assert re.search("FAILED: .*num_floating_point_operations does not exist", report)
    assert get_row(report, "Self-test") == "cannot run"


@pytest.mark.parametrize(("variables", "status"), [({}, 0), (RANK_ENVIRONMENT, 2)])
@pytest.mark.parametrize(
    ("setup_code", "finding"),
    [
        ("sys.modules.update(torch=None, megatron=None)", "FAILED: It is not installed"),
        ("sys.path.insert(0, '.')", "FAILED: OSError: libcudnn.so.9 is missing"),
    ],
)
def test_missing_or_broken_torch_is_reported(tmp_path, setup_code, finding, variables, status):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    code = f"import sys; {setup_code}; from kvpipe_megatron.cli.main import main; main(['doctor'])"
    environment = {name: value for name, value in os.environ.items() if name not in HOST_VARIABLES}
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status
    assert get_row(result.stdout, "torch").startswith(finding)
    assert get_row(result.stdout, "Launch hooks") == "not checked"
    assert "Traceback" not in result.stderr


def test_directory_without_checkout_is_reported(tmp_path):
    status, report = run_doctor(1, f"--checkout {tmp_path}")
    assert status == 2
    assert f"{tmp_path} has no pretrain_gpt.py" in get_row(report, "Host")


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (3, 3), (8, 8), (11, 11), (12, 6), (64, 8)])
def test_later_stages_start_with_shared_layer(ranks, stages):
    model = SelfTestModel.from_world_size(ranks, [])
    assert model.pp == stages
    first_layers = range(1, model.num_layers + 1, model.num_layers // stages)
    assert set(first_layers[1:]) <= set(model.shared_layers)
