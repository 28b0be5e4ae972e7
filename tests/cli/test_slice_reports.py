"""Slices, `--interleave auto` and the best stock configuration in the planning commands."""

import json
import shlex
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.cli_calls import LAUNCH, get_error_output, get_json_output, get_output

JOB = "llama3-8b --pp 4 --seq-length 8192 --microbatches 16"
SLICED = f"{JOB} --repartition slices --max-shared 0"
INTERLEAVED = f"{SLICED} --interleave auto"


@pytest.fixture(autouse=True)
def _empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_slices(plan):
    return [part for stage in plan["stages"] for part in stage["slices"]]


@pytest.mark.parametrize("job", [SLICED, f"{SLICED} --tp 2", INTERLEAVED])
def test_slice_coverage_of_blocks(job):
    plan, bounds_by_block = get_json_output(f"plan {job}"), defaultdict(list)
    for stage in plan["stages"]:
        for part in stage["slices"]:
            assert part.keys() == {"layer", "block", "start", "stop"}
            bounds_by_block[part["layer"], part["block"]].append((part["start"], part["stop"]))
            width, key = (8, "layers") if part["block"] == "attention" else (14336, "mlp_layers")
            assert (part["layer"] in stage[key]) == (part["stop"] == width)
    assert bounds_by_block and plan["trainable"]
    for (_, block), bounds in bounds_by_block.items():
        assert (bounds[0][0], bounds[-1][1]) == (0, 8 if block == "attention" else 14336)
        assert all(first[1] == second[0] for first, second in pairwise(bounds))
    for key in ("layers", "mlp_layers"):
        assert [layer for stage in plan["stages"] for layer in stage[key]] == list(range(1, 33))
    assert sum(plan["layers_per_stage"]) == pytest.approx(32, abs=1e-3)
    assert plan["idle"] < plan["best_stock"]["idle"] or plan["virtual_stages"] == 1


def test_interleave_hint_matches_interleaved_plan():
    kept, chosen = get_json_output(f"plan {SLICED}"), get_json_output(f"plan {INTERLEAVED}")
    count, saving = chosen["virtual_stages"], chosen["step_time_saving"]
    assert kept["virtual_stages"] == chosen["baseline_virtual_stages"] == 1 < count
    assert len(chosen["stages"]) == 4 * count and chosen["interleave_hint"] is None
    assert kept["interleave_hint"]["step_time_saving"] == saving
    hint = f"Hint: --interleave auto would save {saving:.2%}, with {count} virtual stages."
    assert hint in get_output(f"plan {SLICED}").splitlines()
    assert f"no interleaving -> {count} virtual stages" in get_output(f"plan {INTERLEAVED}")


def test_best_stock_across_commands():
    expected = get_json_output(f"plan {SLICED} --out plan.json")["best_stock"]
    assert expected["shared_layers"] == [] and expected["virtual_stages"] > 1
    for line in (
        f"compare {SLICED}",
        f"sweep {SLICED}",
        "check plan.json",
        "plan --plan plan.json",
    ):
        assert get_json_output(line)["best_stock"] == expected
        lines = get_output(line).lower().splitlines()
        saving = f"{expected['step_time_saving']:.2%}"
        assert any(text.startswith("best stock") and saving in text for text in lines)


def test_best_stock_flags_without_plugin():
    best_stock = get_json_output(f"plan {SLICED}")["best_stock"]
    flags = best_stock["flags"]["Megatron-LM"]
    assert shlex.split(flags)[::2] == ["--pipeline-model-parallel-layout"]
    stock = get_json_output(f"plan {JOB} --repartition off --layers none -- {flags}")
    assert stock["layers_per_stage"] == best_stock["layers_per_stage"]
    assert stock["baseline_idle"] == best_stock["idle"]


@pytest.mark.parametrize("job", [SLICED, INTERLEAVED])
def test_printed_flags_and_saved_plan_reproduce_slices(job):
    plan = get_json_output(f"plan {job}")
    ((host, flags),) = plan["flags"].items()
    assert host == "Megatron-LM"
    assert get_json_output(f"plan {JOB} -- {flags}")["stages"] == plan["stages"]
    output = get_output(f"plan {job} --out plan.json")
    assert "--hidden-dropout 0" in output and max(map(len, output.splitlines())) <= 80
    assert get_json_output("plan --plan plan.json")["stages"] == plan["stages"]
    assert not get_json_output("check plan.json")["drifted"]


@pytest.mark.parametrize("change", ["--microbatches 5", "--tp 8", "--pp 2"])
def test_check_with_partition_invalid_at_new_sizes(change):
    plan = get_json_output(f"plan {INTERLEAVED} --out plan.json")
    assert any(part["block"] == "attention" for part in list_slices(plan))
    result = get_json_output(f"check plan.json {change}")
    assert not result["kept_partition"] and not list_slices(result["current"])


def test_slices_with_default_dropout():
    launch = LAUNCH.replace("--hidden-dropout 0", "--global-batch-size 16 --micro-batch-size 1")
    auto = get_json_output(f"plan --max-shared 0 -- {launch}")
    assert auto["trainable"] and not list_slices(auto)
    assert [feature["name"] for feature in auto["limited_by"]] == ["hidden_dropout"]
    request = get_json_output(f"plan --max-shared 0 --repartition slices -- {launch}")
    assert [feature["name"] for feature in request["unsupported_features"]] == ["hidden_dropout"]
    assert not request["trainable"] and request["flags"] == {}


def test_slice_kinds_with_experts():
    flags = "--num-experts 4 --global-batch-size 16 --micro-batch-size 1"
    plan = get_json_output(f"plan --max-shared 0 --repartition slices -- {LAUNCH} {flags}")
    assert plan["trainable"] and {part["block"] for part in list_slices(plan)} == {"attention"}
    assert [(item["name"], item["blocks"]) for item in plan["limited_by"]] == [
        ("num_experts", ["slice_mlp"])
    ]


def test_blocked_interleaving_keeps_schedule():
    line = f"{JOB} --repartition layers --layers none"
    flags = "--use-ring-exchange-p2p"
    plan = get_json_output(f"plan {line} --interleave auto -- {flags}")
    assert plan["virtual_stages"] == plan["best_stock"]["virtual_stages"] == 1
    assert "use_ring_exchange_p2p" in [feature["name"] for feature in plan["limited_by"]]
    assert "is ruled out by use_ring_exchange_p2p" in get_output(f"plan {line} -- {flags}")


def test_trace_and_plots_with_interleave_auto():
    plan = get_json_output(f"plan {INTERLEAVED} --trace a.json --timeline b.svg --plot c.svg")
    events = json.loads(Path("a.json").read_text())["traceEvents"]
    pids = [event["pid"] for event in events if event["ph"] == "X"]
    assert (pids.count(1), pids.count(2)) == (2 * 4 * 16, 2 * 4 * 16 * plan["virtual_stages"])
    assert "best stock" in Path("b.svg").read_text()


def test_invalid_interleave_value_is_rejected():
    assert "Use one of keep, auto" in get_error_output(f"plan {JOB} --interleave 2")
