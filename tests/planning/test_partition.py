"""Stage boundaries and slices."""

import random

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.partition import Partition, Slice, StageBoundary

WIDTHS = (4, 64) * 3


def test_block_cut_twice_has_three_slices():
    partition = Partition(pp=4, sublayer_counts=(1, 0, 3, 2), slice_offsets=(16, 48, 2))
    assert [stage.get_slices(WIDTHS) for stage in partition.stages] == [
        (Slice(1, "mlp", 0, 16),),
        (Slice(1, "mlp", 16, 48),),
        (Slice(1, "mlp", 48, 64), Slice(3, "attention", 0, 2)),
        (Slice(3, "attention", 2, 4),),
    ]
    assert [list(stage.layers) for stage in partition.stages] == [[1], [], [2], [3]]
    assert [list(stage.mlp_layers) for stage in partition.stages] == [[], [], [1, 2], [3]]


def test_zero_offsets_are_normalized():
    partition = Partition(pp=2, sublayer_counts=(2, 4), slice_offsets=(0,))
    assert partition == Partition.from_layer_counts(2, [1, 2])
    assert partition.has_whole_layers and not partition.has_slices
    assert not Partition(pp=2, sublayer_counts=(2, 4), slice_offsets=(1,)).has_whole_layers


def test_random_boundaries_cover_each_block_once():
    rng = random.Random(0)
    positions = [StageBoundary(i, at) for i, width in enumerate(WIDTHS) for at in (0, width // 2)]
    for _ in range(200):
        boundaries = (positions[0], *sorted(rng.choices(positions, k=5)), StageBoundary(6))
        partition = Partition.from_boundaries(3, boundaries)
        assert partition.boundaries == boundaries
        covered = [0] * len(WIDTHS)
        for stage in partition.stages:
            sizes = {
                2 * part.layer - 1 - (part.block == "attention"): part.stop - part.start
                for part in stage.get_slices(WIDTHS)
            }
            assert all(sizes.values())
            for sublayer in stage.sublayers:
                covered[sublayer] += sizes.get(sublayer, WIDTHS[sublayer])
        assert tuple(covered) == WIDTHS


@pytest.mark.parametrize(
    ("counts", "offsets", "message"),
    [
        ((1, 0, 3), (8,), "has 1 entries"),
        ((1, 0, 3), (8, 4), "must not decrease"),
        ((1, 3, 0), (0, 4), "after the last sublayer"),
        ((1, 0, 3), (-1, 4), "slice_offsets is -1"),
    ],
)
def test_invalid_offsets_raise(counts, offsets, message):
    with pytest.raises(KVPipeError, match=message):
        Partition(pp=3, sublayer_counts=counts, slice_offsets=offsets)
