import json
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from kvpipe_megatron.planning.comparisons import sweep_budgets
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.report import plots
from kvpipe_megatron.report.trace import format_trace
from tests.support.report_cases import build_plan


def test_load_bars_match_rank_flops():
    before, after = plots.plot_loads(build_plan()).axes[0].containers
    assert list(before.datavalues) == pytest.approx([15.46] * 7 + [17.61], abs=0.005)
    assert list(after.datavalues) == pytest.approx([15.46] * 7 + [15.41], abs=0.005)


def test_timeline_draws_all_actions_on_one_scale():
    plan = build_plan(virtual_stages=2, microbatches=16)
    ends = []
    for axes in plots.plot_timeline(plan).axes:
        boxes = [box for patch in axes.patches for box in patch.get_path().to_polygons()]
        assert len(boxes) == 2 * 16 * 16
        ends.append(max(box[:, 0].max() for box in boxes))
    assert ends == pytest.approx([1, 1 - estimate(plan).step_time_saving])


@pytest.mark.parametrize(("hardware", "last"), [(None, "MFU gain"), ("910b", "MFU (%)")])
def test_sweep_marks_optimum_on_each_curve(hardware, last):
    plan = build_plan(hardware=hardware)
    sweep = sweep_budgets(plan.job, plan.options)
    panels = plots.plot_sweep(sweep).axes
    assert len(panels) == 3 and panels[-1].get_ylabel().startswith(last)
    for axes in panels:
        curve, _, star = axes.lines[:3]
        assert star.get_xydata().tolist() == [curve.get_xydata()[sweep.best.budget].tolist()]


@pytest.mark.filterwarnings("error")
def test_svg_is_valid_and_deterministic_with_special_characters():
    plan = build_plan(name="$\\frac{$ <a>&--> 模型 \x1b")
    image = plots.render_plot("loads", plan, "svg")
    assert ElementTree.fromstring(image).tag.endswith("svg")
    assert plots.render_plot("loads", plan, "svg") == image


def test_trace_has_each_action_once_without_overlap():
    plan = build_plan(virtual_stages=2, microbatches=16, hardware="h100")
    events, prediction = json.loads(format_trace(plan))["traceEvents"], estimate(plan)
    tracks = [(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"]
    assert len({thread for _, thread in tracks}) == 2 * 8
    ends = {}
    for track in tracks:
        actions = [e for e in events if e["ph"] == "X" and (e["pid"], e["tid"]) == track]
        assert (
            len({(e["name"], *e["args"].values()) for e in actions}) == len(actions) == 2 * 2 * 16
        )
        assert all(first["ts"] + first["dur"] < second["ts"] for first, second in pairwise(actions))
        ends[track[0]] = max(ends.get(track[0], 0), (actions[-1]["ts"] + actions[-1]["dur"]) / 1e6)
    assert ends == pytest.approx({1: prediction.baseline.step_seconds, 2: prediction.step_seconds})
