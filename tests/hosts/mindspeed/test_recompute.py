"""KV-Pipe's layer numbers do not change which layers MindSpeed-LLM recomputes."""

import functools
import sys
from itertools import pairwise

import pytest

from tests.support.checkpoint_runs import disable_plugin
from tests.support.launches import record_launches
from tests.support.mindspeed_parity import create_case, run_step_instead_of_training
from tests.support.mindspeed_runs import NEEDS_CHECKOUT, get_host_process

pytestmark = NEEDS_CHECKOUT

BLOCK = "--recompute-granularity full --recompute-method block --recompute-num-layers"
PARTIAL = (
    "--recompute-norm --recompute-norm-num-layers 1 "
    "--recompute-activation-function --recompute-activation-function-num-layers 1"
)
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 2"
SHARING = "--kv-pipe --kv-pipe-layers 8 --kv-pipe-repartition"


def exit_with_recomputed_layers(run_step, chunks):
    """For each virtual stage, the stage-local indices that each kind of recompute selects."""
    from megatron.core import mpu
    from megatron.training.utils import unwrap_model
    from mindspeed.model.transformer import should_recompute_activation

    models, calls = unwrap_model(chunks), []
    for model in models:
        for layer in model.decoder.layers:
            layer.mlp.register_forward_hook(lambda mlp, *_: calls.append(mlp))
    microbatch_count = run_step()
    stages = []
    for vp_stage, model in enumerate(models):
        if len(models) > 1:
            mpu.set_virtual_pipeline_model_parallel_rank(vp_stage)
        predicates = {
            "block": lambda layer: calls.count(layer.mlp) == 2 * microbatch_count,
            "norm": lambda layer: "forward" in vars(layer),
            "activation": lambda layer: should_recompute_activation(layer.mlp.layer_number),
        }
        layers = model.decoder.layers
        selected = {
            kind: [index for index, layer in enumerate(layers) if is_selected(layer)]
            for kind, is_selected in predicates.items()
        }
        stages.append({"size": len(layers), **selected})
    sys.exit(stages)


def prepare_rank(prepare):
    run_step_instead_of_training(create_case(()), exit_with_recomputed_layers)
    if prepare:
        prepare()


def get_recomputed_layers(launch_host, *flags, prepare=None):
    result = launch_host.run_launch(*flags, prepare=functools.partial(prepare_rank, prepare))
    assert all(isinstance(stages, list) for stages in result.exit_statuses), result.log_tail
    return [stage for stages in result.exit_statuses for stage in stages]


UNEVEN = f"--num-layer-list 6,2 {BLOCK} 1 {PARTIAL}"
NESTED = f"{VIRTUAL} --pipeline-num-transformer-layers [[1,3],[3,1]] {BLOCK} 1"


@pytest.mark.parametrize(
    ("early_flags", "late_flags"),
    [(UNEVEN, ""), (NESTED, ""), (NESTED, "--enable-recompute-layers-per-pp-rank")],
)
def test_uneven_stage_recompute_matches_baseline(early_flags, late_flags):
    baseline = get_recomputed_layers(
        get_host_process(early_flags), late_flags, prepare=disable_plugin
    )
    assert baseline[0]["block"][0] == 0
    assert (
        get_recomputed_layers(get_host_process(early_flags), late_flags, SHARING, "off") == baseline
    )


def exit_with_planned_counts():
    from kvpipe_megatron.planning.cost.cost_model import CostModel

    launches = record_launches()

    def exit_with_counts(*_, **__):
        plan = launches[-1].plan
        stages = pairwise(plan.partition.cuts)
        costs = CostModel(plan.job)
        sys.exit([(costs.get_recompute_end(start, end) - start) // 2 for start, end in stages])

    sys.modules["mindspeed_llm.training.training"].train = exit_with_counts


@pytest.mark.parametrize("repartition", ["off", "layers --vocab-size 1020"])
def test_plan_counts_recomputed_layers(repartition):
    flags = f"{SHARING} {repartition}"
    planned_counts = (
        get_host_process(UNEVEN)
        .run_launch(flags, prepare=exit_with_planned_counts)
        .exit_statuses[0]
    )
    stages = get_recomputed_layers(get_host_process(UNEVEN), flags)
    assert planned_counts == [len(stage["block"]) for stage in stages]


def disable_recompute_patch():
    from kvpipe_megatron.hosts.mindspeed import recompute

    recompute.patch_recompute_selection = lambda: None


def test_control_without_patch_skips_last_stage():
    patched = get_recomputed_layers(get_host_process(UNEVEN), SHARING, "off")[-1]
    unpatched = get_recomputed_layers(
        get_host_process(UNEVEN), SHARING, "off", prepare=disable_recompute_patch
    )
    assert patched == {"size": 2, "block": [0], "norm": [1], "activation": [1]}
    assert (unpatched[-1]["norm"], unpatched[-1]["activation"]) == ([], [])


def test_recompute_on_moved_stages():
    flags = f"{SHARING} layers --vocab-size 1020"
    first, last = get_recomputed_layers(get_host_process(f"{BLOCK} 1 {PARTIAL}"), flags)
    assert first["size"] > 4 > last["size"] > 0
    assert first == {"size": first["size"], "block": [0], "norm": [1], "activation": [1]}
    assert last["block"] == [0]
