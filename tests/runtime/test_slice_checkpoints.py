"""Distributed checkpoints of sliced models, through megatron-core's own save and load."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.each_series

MODEL = ParityCase(num_layers=3, num_heads=8, num_query_groups=4, head_size=4, shared_layers=())
DATA_PARALLEL = {"pp": 1, "dp": 4, "microbatches": 1}
TENSOR_PARALLEL = {"pp": 2, "tp": 2, "layout": (1, 2)}
ATTENTION_CUT = {"pp": 2, "tp": 2, "stage_halves": (2, 4), "slice_offsets": (2,)}
MLP_CUT = {"pp": 2, "dp": 2, "microbatches": 2, "stage_halves": (3, 3), "slice_offsets": (7,)}
MIDDLE_SLICE = {"pp": 4, "stage_halves": (3, 1, 0, 2), "slice_offsets": (30, 1, 3)}
INTERLEAVED = {
    "pp": 2,
    "tp": 2,
    "virtual_stages": 2,
    "stage_halves": (1, 0, 3, 2),
    "slice_offsets": (10, 36, 2),
}
RESHARDABLE = {"distrib_optim_sharding_type": "fully_reshardable"}
# The model, the sharding metadata, and the partitions that the checkpoint passes through.
CHAINS = {
    "adam, gated attention": (
        replace(MODEL, output_gate=True, qk_norm=True),
        {},
        (MLP_CUT, MIDDLE_SLICE, TENSOR_PARALLEL),
    ),
    "distributed optimizer, shared layers": (
        replace(MODEL, shared_layers=(3,), qk_norm=True, qkv_bias=True, distributed_optimizer=True),
        RESHARDABLE,
        (ATTENTION_CUT, MLP_CUT, MIDDLE_SLICE, INTERLEAVED, TENSOR_PARALLEL),
    ),
    "biases, softmax offsets, a key for each layer": (
        replace(
            MODEL,
            gpt2=True,
            config_overrides=(
                ("softmax_type", "learnable"),
                ("hetereogenous_dist_checkpoint", True),
            ),
        ),
        {},
        (INTERLEAVED,),
    ),
    "bf16, singleton shards": (
        replace(MODEL, dtype="bfloat16", shared_layers=(2,), distributed_optimizer=True),
        RESHARDABLE | {"singleton_local_shards": True},
        (INTERLEAVED,),
    ),
    "experts": (
        replace(MODEL, num_experts=2),
        {},
        (MLP_CUT | {"stage_halves": (2, 4), "slice_offsets": (1,)},),
    ),
}


@pytest.fixture(autouse=True)
def skip_before_irregular_shards(request):
    if get_megatron_series() < (0, 16) and "old_series" not in request.node.name:
        pytest.skip("this megatron-core cannot store slices")


def run_chain(model, metadata, partitions, root):
    """Return each partition's losses, and the keys in which its checkpoint differs."""
    import torch

    from tests.support import resharding

    cases = [replace(model, **sizes) for sizes in (DATA_PARALLEL, *partitions)]
    directories = [root / str(index) for index in range(len(cases))]
    results = []
    for case, (source, target) in zip(cases, pairwise([None, *directories]), strict=True):
        losses = resharding.reshard_checkpoint(case, source, target, metadata)
        is_reader = source and torch.distributed.get_rank() == 0
        keys = resharding.find_different_entries(directories[0], target) if is_reader else []
        results.append((losses, keys))
    return results


@pytest.mark.parametrize("name", CHAINS)
def test_resume_at_other_cuts_matches_baseline(name, tmp_path):
    """Each chain starts without slices, which is stock Megatron if no layer is shared."""
    model = CHAINS[name][0]

    (expected, _), *results = run_on_ranks(4, run_chain, *CHAINS[name], tmp_path)[0]
    tolerance = 1e-5 if model.dtype == "float32" else 1e-2
    assert results == [(pytest.approx(expected, rel=tolerance), [])] * len(results)


def draw_cuts(model, seed):
    """Return `model` with three random cuts inside blocks."""
    generator, widths = random.Random(seed), (model.num_query_groups, model.ffn_hidden_size)
    sublayers = generator.choices(range(2 * model.num_layers), k=3)
    cuts = sorted((i, generator.randrange(model.tp, widths[i % 2], model.tp)) for i in sublayers)
    ends = [0, *(sublayer for sublayer, _ in cuts), 2 * model.num_layers]
    counts = tuple(stop - start for start, stop in pairwise(ends))
    return replace(model, stage_halves=counts, slice_offsets=tuple(offset for _, offset in cuts))


def load_sliced_models(unsliced, cases, root):
    """Return the misloaded weights of each of `cases`, and of the first with wrong offsets."""
    from kvpipe_megatron.runtime.slices import state_dict
    from tests.support import megatron_model, resharding

    resharding.set_parallel_sizes(unsliced)
    resharding.save_state(resharding.get_model_state(megatron_model.build_models(unsliced)), root)
    resharding.set_parallel_sizes(cases[0])
    misloaded = [resharding.find_misloaded_weights(case, root) for case in cases]

    move_shard = state_dict._move_shard

    def move_to_block_start(shard, block_slice, axis):
        start, stop, _ = block_slice
        return move_shard(shard, block_slice._replace(start=0, stop=stop - start), axis)

    state_dict._move_shard = move_to_block_start
    return misloaded, resharding.find_misloaded_weights(cases[0], root)


def test_random_cuts_load_reference_weights(tmp_path):
    model = replace(MODEL, num_heads=16, num_query_groups=8, shared_layers=(3,), qkv_bias=True)
    sliced = replace(model, tp=2, virtual_stages=2)
    cases = [replace(model, **INTERLEAVED), *(draw_cuts(sliced, seed) for seed in range(12))]
    results = run_on_ranks(4, load_sliced_models, replace(model, **DATA_PARALLEL), cases, tmp_path)
    assert [misloaded for misloaded, _ in results] == [[[]] * len(cases)] * 4
    control = {name for _, names in results for name in names}
    assert control == {"1.up", "1.down", "3.q", "3.q.bias", "3.out"}


def get_apply_error(case):
    from kvpipe_megatron import KVPipeError
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    with pytest.raises(KVPipeError) as error:
        megatron_model.build_models(case)
    return str(error.value)


def test_slices_on_old_series_are_rejected():
    if not (0, 13) <= get_megatron_series() < (0, 16):
        pytest.skip("needs a megatron-core with pipeline layouts but without irregular shards")
    case = replace(MODEL, stage_halves=(4, 2), slice_offsets=(1,))
    assert all("shards of equal size" in error for error in run_on_ranks(2, get_apply_error, case))


def load_local_state(case, other_cuts):
    """Return whether a plain state dict loads at the same cuts, and the error at `other_cuts`."""
    from tests.support import megatron_model, resharding

    resharding.set_parallel_sizes(case)
    (saved,), (loaded,) = (megatron_model.build_models(case) for _ in range(2))
    resharding.set_weights_to_nan([loaded])
    loaded.load_state_dict(saved.state_dict(), strict=True)
    pairs = zip(saved.parameters(), loaded.parameters(), strict=True)
    with pytest.raises(RuntimeError, match="size mismatch"):
        megatron_model.build_models(other_cuts)[0].load_state_dict(saved.state_dict(), strict=False)
    return all(first.equal(second) for first, second in pairs)


def test_plain_state_dict_at_same_and_other_cuts():
    case = replace(MODEL, shared_layers=(3,), stage_halves=(4, 2), slice_offsets=(1,))
    assert all(run_on_ranks(2, load_local_state, case, replace(case, slice_offsets=(2,))))
