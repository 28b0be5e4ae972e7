"""MindSpeed-LLM's unmodified script, from its flags to its checkpoints."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoint_runs import disable_plugin
from tests.support.launches import PLANNED_LAYERS, build_argv, parse_logged_steps, record_launches
from tests.support.mindspeed_runs import (
    ASCEND_DOUBLE_DIRECTORY,
    CHECKOUT,
    ENVIRONMENT,
    MODEL,
    NEEDS_CHECKOUT,
    SCRIPT,
    create_dataset,
    get_host_process,
    use_forked_writer,
)

pytestmark = NEEDS_CHECKOUT

PATCH = Path(__file__).parents[3] / "patches" / "mindspeed-llm.patch"
CROSSING = "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers 4-5,7-8"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
LIST = "--num-layer-list 3,5"
NO_OPS = "--num-layers 12 --noop-layers 0,5,6,9"
PACKED = "--reset-attention-mask --reset-position-ids"


@functools.cache
def get_baseline_losses():
    return get_host_process(plugin=False).run_launch(prepare=disable_plugin).losses


def test_script_trains_without_plugin():
    assert get_baseline_losses()[4][0] < get_baseline_losses()[1][0]


def test_empty_plan_matches_baseline():
    assert get_host_process().run_launch().losses == get_baseline_losses()
    assert (
        get_host_process()
        .run_launch("--kv-pipe --kv-pipe-repartition off --kv-pipe-max-shared 0")
        .losses
        == get_baseline_losses()
    )


def test_sharing_launch_logs_one_plan():
    result = get_host_process().run_launch("--kv-pipe --kv-pipe-repartition off")
    assert get_baseline_losses() != result.losses and result.losses[4][0] < result.losses[1][0]
    assert result.log.count("Shared layers") == 1
    assert re.search(f"Shared layers.* {PLANNED_LAYERS}\\b", result.logs[0])
    assert "validation loss" in result.log


def exit_with_plan():
    launches = record_launches()
    training = sys.modules["mindspeed_llm.training.training"]
    training.train = lambda *_, **__: sys.exit(launches[-1].plan)


LATENT_EXPERTS = """
    --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec --multi-latent-attention
    --qk-layernorm --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 4
    --v-head-dim 12 --kv-channels 4
    --num-experts 4 --moe-router-topk 2 --moe-layer-freq 1
    --first-k-dense-replace 1 --moe-token-dispatcher-type alltoall --mtp-num-layers 1
"""


@pytest.mark.parametrize("early_flags", [(), (LATENT_EXPERTS,)], ids=["dense", "MLA, MoE and MTP"])
def test_bare_flag_repartition_and_resume(early_flags, tmp_path):
    model = MODEL.replace("--group-query-attention", "") if early_flags else MODEL
    launch = functools.partial(
        get_host_process(*early_flags, model=model).run_launch, "--kv-pipe --vocab-size 1020"
    )
    plan = launch(prepare=exit_with_plan).exit_statuses[0]
    assert len(plan.partition.stages[0].layers) > 4
    losses = launch("--save", tmp_path).losses
    assert losses[4][0] < losses[1][0]
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    assert launch("--load", tmp_path).losses == {step: losses[step] for step in (3, 4)}


def test_planner_reads_host_assignment():
    listed = (
        get_host_process(LIST)
        .run_launch("--kv-pipe --kv-pipe-repartition off", prepare=exit_with_plan)
        .exit_statuses[0]
    )
    assert [len(stage.layers) for stage in listed.job.partition.stages] == [3, 5]
    padded = (
        get_host_process(NO_OPS)
        .run_launch("--kv-pipe --kv-pipe-repartition off", prepare=exit_with_plan)
        .exit_statuses[0]
    )
    no_op_indices = [
        index for index, layer in enumerate(padded.job.model.layers) if layer.mixer is None
    ]
    assert no_op_indices == [0, 5, 6, 9]
    assert listed.sharing.layers and padded.sharing.layers


@pytest.mark.parametrize(
    ("early_flags", "late_flags"),
    [
        ((), ""),
        ((), "--use-distributed-optimizer --bf16"),
        ((), "--kv-pipe-schedule seq1f1b"),
        ((), "--kv-pipe-repartition layers --vocab-size 1020"),
        ((LIST,), RECOMPUTE),
        ((LIST,), "--ckpt-format torch_dist"),  # 26.0.0 saves in the torch format regardless
        ((PACKED,), ""),
    ],
)
def test_resume_matches_uninterrupted_losses(early_flags, late_flags, tmp_path):
    launch = functools.partial(
        get_host_process(*early_flags).run_launch, "--save", tmp_path, prepare=use_forked_writer
    )
    expected = launch(CROSSING, late_flags).losses
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    resumed = launch(
        late_flags, "--kv-pipe --load", tmp_path
    )  # the layers come from the checkpoint
    assert resumed.losses == {step: expected[step] for step in (3, 4)}
    assert "took the shared layers from the checkpoint" in resumed.log


def test_load_into_other_model_is_rejected(tmp_path):
    shared, full = tmp_path / "shared", tmp_path / "full"
    expected = get_host_process().run_launch(CROSSING, "--save", shared).losses
    (shared / "latest_checkpointed_iteration.txt").write_text("2")
    assert get_host_process().run_launch("--load", shared).losses[4] == expected[4]
    other = get_host_process().run_launch("--kv-pipe --kv-pipe-layers 8 --load", shared)
    assert "shares layers 4-5,7-8" in other.error_message.replace(", ", ",")
    assert "layers cannot move" in get_host_process(LIST).run_launch("--load", shared).error_message

    assert get_host_process().run_launch("--train-iters 1 --save", full).losses
    assert (
        "discards trained K/V"
        in get_host_process().run_launch(CROSSING, "--load", full).error_message
    )
    dropped = get_host_process().run_launch(
        CROSSING, "--kv-pipe-drop-kv-weights --pretrained-checkpoint", full
    )
    assert dropped.losses[1] != expected[1]


def exit_with_logged_flops():
    training = sys.modules["mindspeed_llm.training.training"]
    count = training.num_floating_point_operations
    training.train = lambda *_, **__: sys.exit(count(training.get_args(), 8))


def test_logged_flops_exclude_shared_projections():
    def get_logged_flops(flags):
        return get_host_process().run_launch(flags, prepare=exit_with_logged_flops).exit_statuses[0]

    tokens, hidden, kv_rows, passes = 8 * 16, 32, 2 * 2 * 12, 3
    assert (
        get_logged_flops("") - get_logged_flops(CROSSING)
        == 4 * passes * 2 * tokens * hidden * kv_rows
    )


# Each of these makes MindSpeed-LLM choose other patches as it is imported.
AS_FLAGS = f"{LIST} {PACKED} --optimizer-selection fused_torch_adamw"
AS_YAML = """
kv_pipe: true
kv_pipe_repartition: off
kv_pipe_layers: 4-5,7-8
num_layer_list: [3, 5]
reset_attention_mask: true
reset_position_ids: true
optimizer_selection: fused_torch_adamw
use_flash_attn: true
num_layers: 2  # the flag wins
"""


def list_applied_patches():
    from mindspeed.patch_utils import MindSpeedPatchesManager

    return {
        target: [getattr(part, "__name__", None) for part in (patch.patch_func, *patch.wrappers)]
        for target, patch in MindSpeedPatchesManager.patches_info.items()
    }


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("configs") / "my config.yaml"
    path.write_text(AS_YAML)
    return path


@functools.cache
def get_losses_from_flags():
    return get_host_process(AS_FLAGS).run_launch(CROSSING).losses


def test_yaml_config_selects_same_patches_as_flags(config):
    from_file = get_host_process(
        "--kv-pipe-config", config, model=MODEL.replace("--use-flash-attn", "")
    )
    assert from_file.run_on_ranks(1, list_applied_patches) == get_host_process(
        AS_FLAGS
    ).run_on_ranks(1, list_applied_patches)
    assert from_file.run_launch().losses == get_losses_from_flags()


def run_torchrun(*command):
    path = os.pathsep.join(
        filter(None, [str(ASCEND_DOUBLE_DIRECTORY), os.environ.get("PYTHONPATH")])
    )
    run = subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
            *build_argv("--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"),
            *build_argv(*command),
        ],
        env={**os.environ, **ENVIRONMENT, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    return run.stdout


def get_torchrun_losses(*command):
    return parse_logged_steps(run_torchrun(*command, MODEL, "--data-path", create_dataset()))


def test_launcher_trains_under_torchrun(config):
    assert (
        get_torchrun_losses("-m kvpipe_megatron", SCRIPT, "--kv-pipe-config", config)
        == get_losses_from_flags()
    )


def test_patch_file_matches_launcher(config, tmp_path):
    for name in ("mindspeed_llm", "pretrain_gpt.py"):
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, tmp_path / name)
    for name in ("megatron", "configs"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    target = Path("mindspeed_llm", "training", "__init__.py")

    subprocess.run(["git", "apply", PATCH], cwd=tmp_path, check=True)
    assert (tmp_path / target).read_bytes().startswith((CHECKOUT / target).read_bytes())
    assert (
        get_torchrun_losses(tmp_path / SCRIPT.name, "--kv-pipe-config", config)
        == get_losses_from_flags()
    )
    subprocess.run(["git", "apply", "-R", PATCH], cwd=tmp_path, check=True)
    assert (tmp_path / target).read_bytes() == (CHECKOUT / target).read_bytes()


def test_doctor_self_test_passes(tmp_path):
    script = tmp_path / "kvpipe.py"
    script.write_text(
        "import os\n"
        "from kvpipe_megatron.cli.main import main\n"
        "os.environ['LOCAL_WORLD_SIZE'] = '1'  # the ranks share the double's one device\n"
        "main()\n"
    )
    report = run_torchrun(script, "doctor --checkout", CHECKOUT, "-- --distributed-backend gloo")
    assert re.search(r"Self-test .*PP 2.*CustomDotProductAttention", report)
    assert re.search(r"Result +PASSED", report)


def get_plan_of_separate_config():
    from megatron.core.transformer import TransformerConfig
    from megatron.training import arguments, global_vars

    from kvpipe_megatron.hosts.mcore.config_attachment import get_kv_pipe_config

    os.environ["WORLD_SIZE"] = "2"
    args = arguments.parse_args()
    arguments.validate_args(args)
    global_vars.set_args(args)
    separate_config = TransformerConfig(num_layers=2, hidden_size=32, num_attention_heads=4)
    return separate_config.kv_pipe_config, get_kv_pipe_config(separate_config)


def test_separate_config_has_no_plan_under_config_file(config):
    """The host copies every argument, and so the path of --kv-pipe-config, to every config."""
    host = get_host_process("--kv-pipe-config", config, model=MODEL.replace("--use-flash-attn", ""))
    assert host.run_on_ranks(1, get_plan_of_separate_config) == [(str(config), None)]
