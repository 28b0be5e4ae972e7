"""The planner's count of the layers that MindSpeed recomputes. tests/hosts tests the host."""

from itertools import pairwise

import pytest

from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.inputs.megatron.launch_line import parse_launch_line
from kvpipe_megatron.inputs.megatron.mindspeed_recompute import IS_PERIODIC_ARGUMENT
from kvpipe_megatron.planning.cost.cost_model import CostModel

LAUNCH = """
    --num-layers 8 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --vocab-size 256
    --pipeline-model-parallel-size 2 --recompute-granularity full --recompute-method block
    --recompute-num-layers 2
"""
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 2"
PER_RANK = f"{VIRTUAL} --enable-recompute-layers-per-pp-rank"


@pytest.mark.parametrize(
    ("flags", "is_periodic", "expected_counts"),
    [
        ("--num-layer-list 6,2", None, [4, 2]),
        ("--num-layer-list 5,3", None, [3, 2]),
        ("--num-layer-list 7,1 --recompute-num-layers 5", None, [7, 1]),
        ("--num-layer-list 6,2", False, [2, 2]),
        ("--decoder-last-pipeline-num-layers 2", None, [2, 2]),
        ("--decoder-last-pipeline-num-layers 2", True, [4, 2]),
        (VIRTUAL, True, [2, 2, 2, 2]),
        (PER_RANK, True, [1, 1, 1, 1]),
        (f"{PER_RANK} --recompute-num-layers 1", True, [0, 0, 0, 0]),
    ],
)
def test_recomputed_layer_counts(flags, is_periodic, expected_counts):
    arguments = parse_launch_line(f"{LAUNCH} {flags}".split())
    job = read_job(arguments | {IS_PERIODIC_ARGUMENT: is_periodic})
    costs, stages = CostModel(job), pairwise(job.partition.cuts)
    counts = [(costs.get_recompute_end(start, end) - start) // 2 for start, end in stages]
    assert counts == expected_counts
