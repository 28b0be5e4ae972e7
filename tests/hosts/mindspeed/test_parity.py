"""The loss and every gradient on MindSpeed-LLM's own model, with K/V crossing a stage."""

import functools

import pytest

from tests.support.launches import force_partition
from tests.support.mindspeed_parity import compare_with_reference, create_case
from tests.support.mindspeed_runs import MODEL, NEEDS_CHECKOUT, get_host_process, has_flag

pytestmark = NEEDS_CHECKOUT

SHARED = (4, 5, 7, 8)  # layer 3 serves both stages, and layer 6 its own
SHARING = "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers 4-5,7-8"
FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"
BLOCK = "--recompute-granularity full --recompute-method block --recompute-num-layers 3"
PACKED = "--reset-attention-mask --reset-position-ids"
SPLIT = "--tensor-model-parallel-size 2 --sequence-parallel"
ULYSSES = "--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo"
EXPERTS = (
    "--num-experts 4 --moe-router-topk 2 --moe-router-load-balancing-type none "
    "--moe-token-dispatcher-type alltoall"
)
NORMS = "--recompute-norm --recompute-activation-function"
SEQ1F1B = "--kv-pipe-schedule seq1f1b --kv-pipe-seq-chunks 3"
LAYOUT = "--pipeline-model-parallel-layout Et*3|t*5L"
QWEN3 = "--spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec --qk-layernorm"

# The flags from which MindSpeed-LLM chooses patches, the other flags, and the reference's changes.
FEATURES = {
    "plain": ("", "", {}),
    "uniform recompute": ("", f"{FULL_RECOMPUTE} 1", {}),
    "uniform recompute in pairs": ("", f"{FULL_RECOMPUTE} 2", {}),
    "selective recompute": ("", "--recompute-granularity selective", {}),
    "block recompute": (BLOCK, "", {}),
    "norm and activation recompute": (NORMS, "", {}),
    "seq1f1b with norm recompute": (NORMS, SEQ1F1B, {}),
    "sequence parallel": ("", SPLIT, {"tp": 2}),
    "distributed optimizer": (
        "",
        "--use-distributed-optimizer --overlap-grad-reduce --global-batch-size 16",
        {"dp": 2, "distributed_optimizer": True},
    ),
    "bf16": ("", "--bf16", {"dtype": "bfloat16"}),
    "qkv bias and head-major layout": ("", "--add-qkv-bias --shape-order BNSD", {"qkv_bias": True}),
    "sliding window": ("", "--sliding-window 6", {"window": 7}),
    "qwen3 spec": ("", QWEN3, {"qk_norm": True}),
    "transformer engine spec": ("--transformer-impl transformer_engine", "", {}),
    # In fp32, the stock model cannot take its loss from these linears.
    "coc": (
        f"--use-ascend-coc --coc-parallel-num 2 {SPLIT}",
        "--bf16",
        {"tp": 2, "dtype": "bfloat16"},
    ),
    "ring": ("--context-parallel-size 2", "", {"cp": 2}),
    "experts": (EXPERTS, "", {"num_experts": 4}),
    "ulysses": (ULYSSES, "", {"cp": 2}),
    "packed": (PACKED, "", {"documents": True}),
    "packed with recompute": (PACKED, f"{FULL_RECOMPUTE} 1", {"documents": True}),
    "packed with sequence parallel": (PACKED, SPLIT, {"documents": True, "tp": 2}),
    "seq1f1b": ("", SEQ1F1B, {}),
    "seq1f1b with sequence parallel": ("", f"{SEQ1F1B} {SPLIT}", {"tp": 2}),
    "seq1f1b with recompute": ("", f"{SEQ1F1B} --recompute-granularity selective", {}),
    "seq1f1b with a window wider than a chunk": (
        "",
        f"{SEQ1F1B} --sliding-window 9",
        {"window": 10},
    ),
}


def get_host_with_flags(flags):
    if flags == LAYOUT and not has_flag(LAYOUT.split()[0]):
        pytest.skip("this branch has no layout strings")
    return get_host_process(flags) if flags else get_host_process()


@pytest.mark.parametrize("name", FEATURES)
def test_feature_matches_reference(name):
    early_flags, late_flags, overrides = FEATURES[name]
    mismatches, _ = compare_with_reference(
        get_host_with_flags(early_flags), create_case(SHARED, **overrides), SHARING, late_flags
    )
    assert mismatches == {}


CUT = "--kv-pipe-repartition halves --ckpt-format torch_dist"


@pytest.mark.parametrize(
    ("early_flags", "late_flags", "overrides", "sublayer_counts"),
    [
        (*FEATURES["plain"], (5, 11)),  # inside a source
        (*FEATURES["uniform recompute"], (9, 7)),  # inside a consumer
        (*FEATURES["seq1f1b with sequence parallel"], (7, 9)),
        (*FEATURES["block recompute"], (11, 5)),
        (*FEATURES["packed"], (7, 9)),
        (*FEATURES["experts"], (7, 9)),
        (*FEATURES["transformer engine spec"], (7, 9)),
        ("--num-layers-per-virtual-pipeline-stage 2", "", {}, (5, 4, 4, 3)),
        ("", "--recompute-activation-function", {}, (7, 9)),
    ],
)
def test_cut_matches_reference(early_flags, late_flags, overrides, sublayer_counts):
    host, case = get_host_with_flags(early_flags), create_case(SHARED, **overrides)
    prepare = functools.partial(force_partition, sublayer_counts)
    mismatches, stages = compare_with_reference(
        host, case, SHARING, CUT, late_flags, prepare=prepare
    )
    assert mismatches == {}
    assert stages[0][-1] == stages[1][0] == (sublayer_counts[0] + 1) // 2


def test_unfused_kernel_matches_reference():
    unfused = get_host_process(model=MODEL.replace("--use-flash-attn", ""))
    assert compare_with_reference(unfused, create_case(SHARED), SHARING)[0] == {}


def use_top_left_mask():
    from kvpipe_megatron.hosts.mindspeed import host

    host.BOTTOM_RIGHT_MODE = 2


def test_seq1f1b_control_with_top_left_mask():
    mismatches, _ = compare_with_reference(
        get_host_process(), create_case(SHARED), SHARING, SEQ1F1B, prepare=use_top_left_mask
    )
    assert {"loss", "1.q", "8.q"} <= set(mismatches)


def test_unshared_seq1f1b_matches_reference():
    assert (
        compare_with_reference(
            get_host_process(), create_case(()), "--kv-pipe --kv-pipe-max-shared 0", SEQ1F1B
        )[0]
        == {}
    )


LIST = "--num-layer-list 3,5"
VIRTUAL = "--num-layers-per-virtual-pipeline-stage 2"
ASSIGNMENTS = {
    "list": (LIST, "", [[1, 2, 3], [4, 5, 6, 7, 8]]),
    "list with recompute": (LIST, f"{FULL_RECOMPUTE} 1", [[1, 2, 3], [4, 5, 6, 7, 8]]),
    "last stage": ("", "--decoder-last-pipeline-num-layers 2", [[1, 2, 3, 4, 5, 6], [7, 8]]),
    "interleaved": (VIRTUAL, "", [[1, 2], [3, 4], [5, 6], [7, 8]]),
    "nested list": (
        f"{VIRTUAL} --pipeline-num-transformer-layers [[1,3],[3,1]]",
        "",
        [[1], [2, 3, 4], [5, 6, 7], [8]],
    ),
    "layout": (LAYOUT, "", [[1, 2, 3], [4, 5, 6, 7, 8]]),
}


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_assignment_matches_reference(name):
    early_flags, late_flags, stages = ASSIGNMENTS[name]
    assert compare_with_reference(
        get_host_with_flags(early_flags), create_case(SHARED), SHARING, late_flags
    ) == (
        {},
        stages,
    )


NO_OPS = (
    "--num-layers 12 --noop-layers 0,5,6,9"  # on both sides of the boundary, and after a source
)
SHARING_AROUND_NO_OPS = "--kv-pipe --kv-pipe-repartition off --kv-pipe-layers 5,8,11-12"


@pytest.mark.parametrize("late_flags", ["", f"{FULL_RECOMPUTE} 1", SEQ1F1B])
def test_kv_pass_through_no_op_layers(late_flags):
    stages = [[None, 1, 2, 3, 4, None], [None, 5, 6, None, 7, 8]]
    assert compare_with_reference(
        get_host_process(NO_OPS), create_case(SHARED), SHARING_AROUND_NO_OPS, late_flags
    ) == ({}, stages)


MOVE = "--kv-pipe-repartition layers --vocab-size 1020"  # a head that outweighs several layers


@pytest.mark.parametrize(
    ("early_flags", "late_flags"),
    [
        ("", ""),
        ("", "--decoder-last-pipeline-num-layers 5"),
        (LIST, ""),
        (VIRTUAL, ""),
        (LAYOUT, ""),
    ],
)
def test_repartition_matches_reference(early_flags, late_flags):
    case = create_case(SHARED, vocab_size=1024)
    mismatches, stages = compare_with_reference(
        get_host_with_flags(early_flags), case, SHARING, late_flags, MOVE
    )
    assert mismatches == {}
    assert sum(map(len, stages[1::2])) < 4  # each starts with 4 or more on the head's rank


@pytest.mark.parametrize("segment_size", [2, 4])
def test_repartition_under_uniform_recompute(segment_size):
    """The host indexes past the end of a stage whose size is no multiple of `segment_size`."""
    flags = f"--kv-pipe --kv-pipe-max-shared 0 {MOVE} {FULL_RECOMPUTE} {segment_size}"
    mismatches, stages = compare_with_reference(
        get_host_process(), create_case((), vocab_size=1024), flags
    )
    assert mismatches == {}
    assert all(len(stage) % segment_size == 0 for stage in stages)
    assert segment_size == 4 or len(stages[1]) < 4


def test_repartition_preserves_no_op_indices():
    mismatches, stages = compare_with_reference(
        get_host_process(NO_OPS), create_case(SHARED, vocab_size=1024), SHARING_AROUND_NO_OPS, MOVE
    )
    assert mismatches == {}
    assert len(stages[0]) > 6
    assert [index for index, layer in enumerate(stages[0] + stages[1]) if not layer] == [0, 5, 6, 9]
