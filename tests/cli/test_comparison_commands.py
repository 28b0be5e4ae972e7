from pathlib import Path

import pytest

from kvpipe_megatron.planning.options import STRATEGIES
from tests.support.cli_calls import (
    JOB,
    LAUNCH,
    UNSLICED_JOB,
    get_error_output,
    get_json_output,
    get_output,
)


@pytest.fixture(autouse=True)
def _saved_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    get_json_output(f"plan {UNSLICED_JOB} --out plan.json")


def test_compare_lists_strategies_with_published_fir():
    result = get_json_output(f"compare {JOB} --max-shared 4")
    fir = {row["name"]: round(row["fir"], 4) for row in result["plans"]}
    assert set(STRATEGIES) <= set(fir)
    assert [fir[name] for name in ("uniform", "bipolar", "tail")] == [1.1038, 1.0682, 1.0004]
    assert fir[result["best"]] == 1.0004 and "gpipe" in result["best_saving_by_schedule"]
    output = get_output(f"compare {JOB} --max-shared 4").splitlines()
    for name, value in fir.items():
        assert any(line.startswith(name) and f"{value:.4f}" in line for line in output)


def test_compare_explains_omitted_rows():
    output = " ".join(get_output(f"compare {JOB} --max-shared 20").split())
    assert "Left out (tail). max-shared is 20" in output


def test_compare_with_memory_limit():
    line = f"compare {JOB} --device-memory 46 --repartition layers"
    result = get_json_output(line)
    fits = {row["name"]: row["fits"] for row in result["plans"]}
    assert fits["stock"] is False and fits[result["best"]]
    assert "!: estimated not to fit" in get_output(line)


def test_sweep_optimum_matches_plan():
    job = f"{UNSLICED_JOB} --hardware 910b --min-move-gain 0"
    result = get_json_output(f"sweep {job} --plot sweep.png")
    assert [point["budget"] for point in result["points"]] == list(range(9))
    best = result["points"][result["best_budget"]]
    assert best["shared_layers"] == get_json_output(f"plan {job}")["shared_layers"]
    assert result["points"][0]["mfu"] < best["mfu"] > result["points"][-1]["mfu"]
    assert Path("sweep.png").read_bytes().startswith(b"\x89PNG")
    starred = [
        line.split()[1]
        for line in get_output(f"sweep {UNSLICED_JOB}").splitlines()
        if line[:2] == "* "
    ]
    assert starred == ["4", "The"]


@pytest.mark.parametrize("job", ["", JOB, f"-- {LAUNCH}"])
def test_check_same_job_has_no_drift(job):
    result = get_json_output(f"check plan.json {job}")
    assert not result["drifted"] and result["regret"] == 0
    assert "No drift" in get_output(f"check plan.json {job}")


@pytest.mark.parametrize("change", ["--seq-length 1048576", "--pp 16"])
def test_check_changed_job_matches_new_plan(change):
    result = get_json_output(f"check plan.json {change} --out new.json")
    best = get_json_output(f"plan {UNSLICED_JOB} {change}")
    kept = get_json_output(f"plan {JOB} {change} --layers 29-32 --repartition off")
    assert result["drifted"] and result["best"]["stages"] == best["stages"]
    assert result["current"]["stages"] == kept["stages"]
    ratio = (1 - kept["step_time_saving"]) / (1 - best["step_time_saving"])
    assert result["regret"] == pytest.approx(ratio - 1)
    assert f"{abs(ratio - 1):.2%}" in get_output(f"check plan.json {change}")
    assert not get_json_output("check new.json")["drifted"]


def test_check_reports_inapplicable_partition():
    get_output("plan llama3-8b --pp 8 --seq-length 8192 --repartition layers --out moved.json")
    assert "partition is for other stages" in get_output("check moved.json --pp 4")
    assert "partition is for other stages" not in get_output("check moved.json --seq-length 4096")


def test_check_unmoved_plan_uses_job_partition():
    uneven = f"{LAUNCH} --decoder-first-pipeline-num-layers 5 --decoder-last-pipeline-num-layers 3"
    current = get_json_output(f"check plan.json -- {uneven}")["current"]
    assert current["layers_per_stage"] == [5, 4, 4, 4, 4, 4, 4, 3]


def test_check_flags_with_output_file():
    get_output("plan llama3-8b --pp 8 --seq-length 8192 --repartition halves --out cut.json")
    best = get_json_output("check cut.json --seq-length 4096 --out new.json")["best"]
    assert "--kv-pipe-plan new.json" in str(best["flags"])


def test_check_rejects_non_plan_and_input_overwrite():
    Path("report.json").write_text(get_output(f"plan {JOB} --json"))
    assert "kvpipe plan --out" in get_error_output("check report.json")
    assert "missing.json" in get_error_output("check missing.json")
    assert "is an input" in get_error_output("check plan.json --pp 16 --out plan.json")
