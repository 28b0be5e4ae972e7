"""Parity cases whose stages end inside blocks."""

from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.forked_ranks import get_megatron_series
from tests.support.parity_case import ParityCase

BASE_CASE = ParityCase(num_heads=8, num_query_groups=4, head_size=6, microbatches=2)


def skip_without_slices():
    if get_megatron_series() < (0, 16):
        pytest.skip("slices need the checkpoints of megatron-core 0.16")


def make_case(boundaries, **changes):
    """Return a case whose stages end at `boundaries`, each a (sublayer, offset) pair."""
    case = replace(BASE_CASE, **changes)
    cuts = [0, *(sublayer for sublayer, _ in boundaries), 2 * case.num_layers]
    return replace(
        case,
        pp=(len(boundaries) + 1) // case.virtual_stages,
        stage_halves=tuple(stop - start for start, stop in pairwise(cuts)),
        slice_offsets=tuple(offset for _, offset in boundaries),
    )
