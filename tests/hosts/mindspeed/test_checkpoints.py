"""The checkpoint guarantees under MindSpeed-LLM's own save and load functions."""

import json

import pytest

from tests.support.checkpoint_runs import disable_plugin
from tests.support.mindspeed_runs import NEEDS_CHECKOUT, get_host_process, use_forked_writer

pytestmark = NEEDS_CHECKOUT

MOVED = "--kv-pipe --kv-pipe-layers none --kv-pipe-repartition layers"
LARGE_HEAD = "--vocab-size 2000"


def test_rerun_and_restart_preserve_iterations(tmp_path):
    command = ("--kv-pipe --kv-pipe-layers 7-8 --save", tmp_path)
    assert list(get_host_process().run_launch(*command, "--exit-interval 2").losses) == [1, 2]
    resumed = get_host_process().run_launch(*command).losses
    assert list(resumed) == [3, 4]
    assert (
        "rotary_base=500"
        in get_host_process().run_launch(*command, "--rotary-base 500").error_message
    )
    assert (
        get_host_process().run_launch(*command, "--ckpt-step 2 --load", tmp_path).losses == resumed
    )
    assert (tmp_path / "replaced" / "4.1" / "iter_0000004" / "kv_pipe.json").exists()


def test_loose_load_of_moved_layers_fails_without_plugin(tmp_path):
    assert get_host_process().run_launch(MOVED, LARGE_HEAD, "--save", tmp_path).losses
    record = json.loads((tmp_path / "iter_0000004" / "kv_pipe.json").read_text())
    assert record["stage_halves"] != [8, 8]
    flags = (LARGE_HEAD, "--finetune --load-checkpoint-loosely --load", tmp_path)
    with pytest.raises(AssertionError, match="'str' object"):
        get_host_process(plugin=False).run_launch(*flags, prepare=disable_plugin)


def test_torch_dist_load_with_legacy_save_format(tmp_path):
    command = ("--kv-pipe --kv-pipe-layers 7-8 --ckpt-format torch_dist --save", tmp_path)
    expected = get_host_process().run_launch(*command, prepare=use_forked_writer).losses
    assert get_host_process().run_launch("--ckpt-step 2 --load", tmp_path).losses[4] == expected[4]


@pytest.mark.parametrize("optimizer", ["", "--use-distributed-optimizer --bf16"])
def test_checkpoint_with_cut_resumes_with_and_without_plugin(tmp_path, optimizer):
    flags = (LARGE_HEAD, optimizer, "--ckpt-format torch_dist")
    cut = "--kv-pipe --kv-pipe-layers none --kv-pipe-repartition halves --save"
    host = get_host_process()
    expected = host.run_launch(*flags, cut, tmp_path, prepare=use_forked_writer).losses
    record = json.loads((tmp_path / "iter_0000004" / "kv_pipe.json").read_text())
    assert record["stage_halves"][0] % 2
    resume = (*flags, "--ckpt-step 2 --load", tmp_path)
    assert host.run_launch(*resume).losses[4] == expected[4]
    baseline = get_host_process(plugin=False).run_launch(*resume, prepare=disable_plugin).losses
    assert baseline[4] == pytest.approx(expected[4], rel=1e-3 if optimizer else 1e-5)
