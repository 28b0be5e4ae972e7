"""Stages that end between a layer's attention and its MLP."""

from dataclasses import replace

import pytest

from tests.support.parity import find_mismatches
from tests.support.parity_case import ParityCase

# Layer 3 is cut, with its attention on rank 0.
CUT = ParityCase(num_layers=5, stage_halves=(5, 5), shared_layers=(3, 4))
FULL = (("recompute_granularity", "full"), ("recompute_method", "uniform"))
CASES = {
    "nothing shared": {"shared_layers": (), "gpt2": True, "tied_embeddings": True},
    "a shared layer between shared layers": {},
    "a source": {"shared_layers": (4, 5)},
    "the last shared layer of a run": {"shared_layers": (2, 3, 5)},
    "stages of one sublayer and of none": {"pp": 4, "stage_halves": (4, 1, 0, 5)},
    "a stage of one MLP": {"pp": 3, "stage_halves": (5, 1, 4)},
    "the first and last layers": {"pp": 3, "stage_halves": (1, 8, 1), "shared_layers": (2, 5)},
    "sequence parallel": {"tp": 2, "sequence_parallel": True},
    "distributed optimizer": {"dp": 2, "distributed_optimizer": True},
    "moe": {"num_experts": 4},
    "selective recompute": {
        "config_overrides": (
            ("recompute_granularity", "selective"),
            ("recompute_modules", ["core_attn", "mlp"]),
        )
    },
    "full recompute": {"config_overrides": (*FULL, ("recompute_num_layers", 1))},
    "interleaved": {
        "virtual_stages": 2,
        "stage_halves": (3, 2, 2, 3),
        "config_overrides": (("batch_p2p_comm", False),),
    },
    "seq1f1b": {"pp": 3, "stage_halves": (3, 2, 5), "chunk_lengths": (7, 5, 4)},
    "bf16": {"dtype": "bfloat16"},
}


@pytest.mark.parametrize("name", CASES)
def test_cut_layer_matches_reference(name):
    assert find_mismatches(replace(CUT, **CASES[name])) == {}
