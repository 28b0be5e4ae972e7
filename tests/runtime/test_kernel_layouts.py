"""Every call to core attention has a Q/K/V memory layout that Transformer Engine labels correctly.

tests/e2e/gpu runs its real `get_qkv_layout`. This checks the strides and offsets without it.
"""

from dataclasses import replace

import pytest

from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.parity_case import ParityCase
from tests.support.slice_cases import skip_without_slices

pytestmark = pytest.mark.core
FULL_RECOMPUTE = (
    ("recompute_granularity", "full"),
    ("recompute_method", "uniform"),
    ("recompute_num_layers", 1),
)
# In the first three, Megatron's Q is a strided view that no RoPE, norm or reshape copies.
MODELS = {
    "learned positions, MHA": {"gpt2": True, "num_query_groups": 4},
    "no-RoPE layers, one KV group": {"no_rope_layers": (1, 2, 3, 4), "num_query_groups": 1},
    "output gate": {"output_gate": True, "num_query_groups": 4, "gpt2": True},
    "QK-norm": {"qk_norm": True, "num_query_groups": 4, "gpt2": True},
    "RoPE, GQA": {},
    "micro-batch size 1": {"micro_batch_size": 1, "gpt2": True, "num_query_groups": 1},
}
PATHS = {
    "shared": {"shared_layers": (2, 3)},
    "cut": {"shared_layers": (3, 4), "stage_halves": (3, 5)},
    "seq1f1b": {"shared_layers": (3,), "chunk_lengths": (9, 6, 1)},
    "seq1f1b, unshared": {"shared_layers": (), "chunk_lengths": (9, 7)},
    "full recompute": {"config_overrides": FULL_RECOMPUTE},
    "seq1f1b, selective recompute": {
        "chunk_lengths": (9, 7),
        "config_overrides": (("recompute_granularity", "selective"),),
    },
    "packed": {"documents": (6, 10)},
}
BASE_CASE = ParityCase(microbatches=1)


def classify_layout(query, key, value):
    """Return "copied" or "contiguous" for a valid layout, and otherwise the violation."""
    if not (key.is_contiguous() and value.is_contiguous()):
        return "copied"  # Megatron's own views, which Transformer Engine detects or copies
    if not query.is_contiguous():
        return "strided query"
    is_stacked = key.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()
    offsets = (key.storage_offset(), value.storage_offset())
    return "contiguous" if offsets == (0, key.numel() if is_stacked else 0) else "invalid offsets"


def collect_layouts(cases, prepare=None):
    """For each case, the layouts by layer number, as core attention's `forward` receives them."""
    from tests.support import megatron_model

    if prepare:
        prepare()
    megatron_model.initialize_parallel_state(BASE_CASE)
    layouts = {name: set() for name in cases}
    for name, case in cases.items():
        models = megatron_model.build_models(case)
        for layer in models[0].decoder.layers:
            if hasattr(layer.self_attention, "core_attention"):
                layer.self_attention.core_attention.register_forward_hook(
                    lambda _, inputs, __, name=name, number=layer.layer_number: layouts[name].add(
                        (number, classify_layout(*inputs[:3]))
                    )
                )
        megatron_model.run_step(case, megatron_model.wrap_with_ddp(case, models))
    return layouts


def find_violations(cases, prepare=None):
    first, last = run_on_ranks(2, collect_layouts, cases, prepare)
    violations = {}
    for name, case in cases.items():
        layouts = first[name] | last[name]
        assert {number for number, _ in layouts} == {1, 2, 3, 4}
        for number, layout in layouts:
            has_supplied_kv = case.chunk_lengths or number in case.shared_layers
            if layout != "contiguous" and (has_supplied_kv or layout != "copied"):
                violations[name, number] = layout
    return violations


def test_layouts_on_every_path_and_model():
    cases = {
        (model, path): replace(BASE_CASE, **MODELS[model], **PATHS[path])
        for model in MODELS
        for path in PATHS
    }
    cases = {
        name: case
        for name, case in cases.items()
        if get_megatron_series() >= (0, 16)
        or not (case.output_gate or case.no_rope_layers or case.stage_halves)
    }
    assert find_violations(cases) == {}


def test_layouts_in_slices():
    skip_without_slices()
    model = replace(BASE_CASE, **MODELS["learned positions, MHA"], slice_offsets=(1,))
    cases = {
        (first_count, lengths): replace(
            model, stage_halves=(first_count, 8 - first_count), chunk_lengths=lengths
        )
        for first_count in (2, 4, 6)
        for lengths in [(), (9, 7)]
    }
    assert find_violations(cases) == {}


def transpose_rope_output_memory():
    """As Apex's fused RoPE does under megatron-core 0.12, with `transpose_output_memory=True`."""
    from megatron.core.transformer import attention

    apply_rope = attention.apply_rotary_pos_emb
    attention.apply_rotary_pos_emb = lambda *args, **kwargs: (
        apply_rope(*args, **kwargs).transpose(0, 1).contiguous().transpose(0, 1)
    )


def test_layouts_with_transposed_rope_output():
    cases = {path: replace(BASE_CASE, **PATHS[path]) for path in ("shared", "seq1f1b")}
    assert find_violations(cases, transpose_rope_output_memory) == {}


def disable_query_copy():
    from kvpipe_megatron.runtime.kv_sharing import attention
    from kvpipe_megatron.runtime.schedules import chunk_attention

    attention.make_query_contiguous = chunk_attention.make_query_contiguous = lambda _, args: args


def test_control_without_query_copy_fails():
    case = replace(BASE_CASE, **MODELS["learned positions, MHA"], **PATHS["seq1f1b, unshared"])
    violations = find_violations({"control": case}, disable_query_copy)
    assert violations == {("control", number): "strided query" for number in (1, 2, 3, 4)}
