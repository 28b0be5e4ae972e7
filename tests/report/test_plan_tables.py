from dataclasses import replace

import pytest

from kvpipe_megatron.planning.comparisons import Comparison, compute_mfu_gain, evaluate_plan
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.report.comparison_tables import format_comparison_table
from kvpipe_megatron.report.formatting import format_layer_list, format_percent, format_stage_layers
from kvpipe_megatron.report.startup_summary import format_startup_summary
from kvpipe_megatron.report.tables import (
    format_plan,
    format_plan_summary,
    format_rank_table,
    format_stage_table,
)
from kvpipe_megatron.report.text import format_table
from tests.support.report_cases import build_plan


def split_rows(text):
    return [line.split() for line in text.splitlines()]


def test_plan_text_has_loads_source_and_crossing():
    text = format_plan(build_plan())
    assert ["0", "1-4", "15.46", "1-4", "15.46"] in split_rows(text)
    assert ["7", "29-32", "17.61", "29-32", "15.41", "29-32", "128", "MiB"] in split_rows(text)
    for fragment in ("1.1195 -> 1.0004", "11.13% less (simulated)", "layer 28", "12.50% less"):
        assert fragment in text


def test_plan_text_with_and_without_hardware():
    without_hardware, with_hardware = (
        format_plan(build_plan()),
        format_plan(build_plan(hardware="h100")),
    )
    for fragment in ("MFU", "GiB", " s -> "):
        assert fragment in with_hardware and fragment not in without_hardware


def test_slower_plan_reports_more_time():
    plan = build_plan((), sublayer_counts=(2, 2, 2, 2, 2, 2, 2, 50))
    assert "% more (simulated)" in format_plan_summary(plan, estimate(plan))


def test_cut_layer_is_labelled_and_trainable():
    stages = Partition(pp=5, sublayer_counts=(3, 1, 0, 1, 3)).stages
    assert list(map(format_stage_layers, stages)) == ["1-2a", "2m", "none", "3a", "3m-4"]
    plan = build_plan((), pp=2, sublayer_counts=(33, 31))
    assert "Trainable      yes" in format_plan_summary(plan, estimate(plan))


def test_slice_labels_with_bounds():
    offsets = (2, 5, 128, 0, 64, 0)
    stages = Partition(pp=7, sublayer_counts=(2, 0, 1, 1, 1, 3, 0), slice_offsets=offsets).stages
    labels = [
        "1-2a[:2]",
        "2a[2:5]",
        "2a[5:]-2m[:128]",
        "2m[128:]",
        "3a-3m[:64]",
        "3m[64:]-4",
        "none",
    ]
    assert list(map(format_stage_layers, stages)) == labels


def test_startup_summary_names_slices_and_best_stock():
    plan = build_plan((), pp=2, sublayer_counts=(33, 31), slice_offsets=(5504,), microbatches=8)
    summary = " ".join(format_startup_summary(plan).split())
    assert "[16, 16] to [16.75, 15.25]; slices make 1 of the stages end inside" in summary
    assert "Best stock a layout with" in summary
    assert "--kv-pipe-interleave auto would save" in summary


def test_virtual_stages_are_summed_by_rank():
    plan = build_plan(virtual_stages=2)
    assert ["7", "17.61", "16.51"] in split_rows(format_rank_table(plan, estimate(plan)))


def test_table_width_with_128_stages():
    shared = range(1001, 2049, 2)
    plan = build_plan(
        shared, layers=2048, pp=16, virtual_stages=8, microbatches=16, hardware="h100"
    )
    prediction = estimate(plan)
    stages = format_stage_table(plan, prediction)
    comparison = format_comparison_table(
        Comparison(rows=(evaluate_plan("best partition", plan),), errors=())
    )
    text = "\n".join(
        [
            stages,
            format_rank_table(plan, prediction),
            format_plan_summary(plan, prediction),
            comparison,
        ]
    )
    assert text.isascii() and max(map(len, text.splitlines())) <= 80
    assert {str(layer) for layer in shared} <= set(stages.replace(",", " ").split())
    assert "best partition" in comparison


def test_markup_in_names_and_cells_is_literal():
    text = format_plan(build_plan(name="[bold]x[/] :smile: \x1b[2J\n\u202e"))
    assert text.startswith("[bold]x[/] :smile: \\x1b[2J\\n\\u202e: 32 layers")
    assert "[/red] :smile:" in format_table([{"cell": "[/red] :smile:"}])


def test_table_ignores_terminal_settings(monkeypatch):
    plain = format_plan(build_plan())
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    assert format_plan(build_plan()) == plain


def test_mfu_gain_equals_mfu_ratio():
    prediction = estimate(build_plan(hardware="910b"))
    assert 1 + compute_mfu_gain(prediction) == pytest.approx(
        prediction.mfu / prediction.baseline.mfu
    )


def test_list_truncation_and_unsigned_zero():
    assert format_layer_list(range(100, 200, 2), 14) == "100, 102, ..."
    assert format_percent(-1e-9) == "0.00%"


@pytest.mark.parametrize(("depth", "reason"), [(0.5, "(min-gain)"), (1, "compatible source")])
def test_unshared_plan_reports_reason(depth, reason):
    plan = replace(build_plan(()), options=PlanOptions(min_depth=depth))
    assert format_plan_summary(plan, estimate(plan)).splitlines()[0].endswith(reason)
