import json
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from kvpipe_megatron.planning.options import PlanOptions
from tests.support.cli_calls import (
    JOB,
    LAUNCH,
    UNSLICED_JOB,
    YAML,
    get_error_output,
    get_json_output,
    get_output,
)

LLAMA3 = "llama3-8b --pp 8 --seq-length 8192"


@pytest.fixture(autouse=True)
def _empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_json_has_public_keys():
    plan = get_json_output(f"plan {UNSLICED_JOB}")
    first = {"rank": 0, "layers": [1, 2, 3, 4], "mlp_layers": [1, 2, 3, 4], "slices": []}
    assert first.items() <= plan["stages"][0].items()
    assert plan["shared_layers"] == [29, 30, 31, 32]
    assert (round(plan["baseline_fir"], 4), round(plan["fir"], 4)) == (1.1195, 1.0004)
    assert round(plan["step_time_saving"], 3) == 0.111
    assert plan["trainable"] and plan["kv_cache_saving"] == 4 / 32
    assert plan["step_seconds"] is plan["mfu"] is plan["memory"] is None


def test_hardware_adds_seconds_mfu_and_memory():
    plan = get_json_output(f"plan {UNSLICED_JOB} --hardware 910b")
    assert plan["step_seconds"] < plan["baseline_step_seconds"]
    assert plan["baseline_mfu"] < plan["mfu"] < 1
    assert plan["fits"] and len(plan["memory"]) == 8


def test_report_lists_alternatives():
    savings = {
        row["name"]: row["step_time_saving"] for row in get_json_output(f"plan {LLAMA3}")["plans"]
    }
    assert list(savings) == ["stock", "best stock", "best partition", "Algorithm 1", "this plan"]
    output = get_output(f"plan {LLAMA3}").splitlines()
    for name, saving in savings.items():
        assert any(line.startswith(name) and line.endswith(f"{saving:.2%}") for line in output)


def test_hint_matches_suggested_plan():
    saving = get_json_output(f"plan {LLAMA3}")["step_time_saving"]
    fixed = get_output(f"plan {LLAMA3} --repartition off")
    assert f"Hint: --repartition auto would save {saving:.2%}" in fixed
    assert "Hint: --repartition" not in get_output(f"plan {LLAMA3}")
    unshared = get_json_output(f"plan {JOB} --max-shared 0")["step_time_saving"]
    assert f"Hint: --max-shared 0 would save {unshared:.2%}" in get_output(f"plan {JOB}")


@pytest.mark.parametrize("virtual_stages", [1, 2])
def test_printed_flags_reproduce_plan(virtual_stages):
    job = "llama3-8b --pp 4 --seq-length 8192"
    line = f"plan {job} --virtual-stages {virtual_stages} --repartition layers --layers 31-32"
    plan, output = get_json_output(line), get_output(line).splitlines()
    assert len(set(plan["layers_per_stage"])) > 1
    for host in ("Megatron-LM", "MindSpeed-LLM"):
        flags = output[output.index(f"Add to a {host} launch:") + 1]
        assert flags.strip() == plan["flags"][host] == shlex.join(shlex.split(flags))
        assert get_json_output(f"plan {job} -- {flags}")["stages"] == plan["stages"]


def test_untrainable_plan_has_no_flags():
    line = f"plan --schedule seq1f1b -- {LAUNCH} --mtp-num-layers 1"
    plan = get_json_output(line)
    assert not plan["trainable"] and plan["flags"] == {}
    assert "only an estimate" in get_output(line) and "No flags" in get_output(line)


def test_printed_flags_reproduce_cuts():
    line = f"plan {LLAMA3} --repartition halves"
    plan = get_json_output(line)
    assert any(stage["layers"] != stage["mlp_layers"] for stage in plan["stages"])
    flags = "--kv-pipe --kv-pipe-repartition halves"
    assert plan["flags"] == {"Megatron-LM": flags, "MindSpeed-LLM": flags}
    assert get_json_output(f"plan {LLAMA3}")["flags"] == {"Megatron-LM": "--kv-pipe"}
    assert get_json_output(f"plan {LLAMA3} -- {flags}")["stages"] == plan["stages"]
    assert "launch:\n  --kv-pipe --kv-pipe-plan p.json\n" in get_output(f"{line} --out p.json")


def test_seq1f1b_report_has_chunks_and_flags():
    line = f"plan {JOB} --microbatches 16 --schedule seq1f1b --seq-chunks 3"
    plan, output = (
        get_json_output(line),
        get_output(f"{line} --trace step.json --timeline step.svg"),
    )
    assert sum(plan["chunk_lengths"]) == 8192 and plan["recommended_seq_chunks"] == 8
    assert "chunks of {}, {}, {} tokens".format(*plan["chunk_lengths"]) in output
    replanned = get_json_output(f"plan {JOB} --microbatches 16 -- {plan['flags']['Megatron-LM']}")
    assert replanned["step_time_saving"] == plan["step_time_saving"]
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    pids = [event["pid"] for event in events if event["ph"] == "X"]
    assert (pids.count(1), pids.count(2)) == (2 * 8 * 16, 2 * 8 * 16 * 3)


def test_yaml_and_launch_line_match_preset():
    Path("job.yaml").write_text(YAML)
    loads = [stage["flops"] for stage in get_json_output(f"plan {JOB}")["stages"]]
    for source in ("job.yaml", f"-- {LAUNCH}", f"-- {shlex.quote(LAUNCH)}"):
        assert [stage["flops"] for stage in get_json_output(f"plan {source}")["stages"]] == loads


def test_option_precedence():
    Path("job.yaml").write_text(YAML + "kv_pipe_max_shared: 1\nkv_pipe_repartition: off\n")
    assert get_json_output("plan job.yaml")["shared_layers"] == [32]
    assert get_json_output("plan job.yaml -- --kv-pipe-max-shared 2")["shared_layers"] == [31, 32]
    assert (
        get_json_output("plan job.yaml --max-shared 0 -- --kv-pipe-max-shared 2")["shared_layers"]
        == []
    )


def test_help_lists_every_plan_option():
    output = get_output("plan --help")
    assert all(f"--{option.name.replace('_', '-')} " in output for option in fields(PlanOptions))


def test_job_options_set_workload():
    sizes = {"microbatches": 16, "micro_batch_size": 2, "tp": 2, "cp": 4, "dp": 8}
    flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in sizes.items())
    plan = get_json_output(f"plan {JOB} {flags} --recompute full --sequence-parallel --layers none")
    expected = sizes | {"recompute": "uniform", "sequence_parallel": True}
    assert expected.items() <= plan["workload"].items()
    disabled = get_json_output(
        f"plan {JOB} --no-distributed-optimizer -- --use-distributed-optimizer"
    )
    assert not disabled["workload"]["distributed_optimizer"]


def test_saved_plan_skips_search(monkeypatch):
    expected = get_json_output(f"plan {LLAMA3} --repartition layers --layers 32 --out plan.json")
    del expected["plans"][2:-1]  # all but the two stock rows and the plan itself
    expected["repartition_hint"] = expected["interleave_hint"] = None
    for module in ("cli.plan", "planning.comparisons", "planning.recommendations"):
        monkeypatch.delattr(f"kvpipe_megatron.{module}.make_plan")
    assert get_json_output("plan --plan plan.json") == expected
    longer = get_json_output("plan --plan plan.json --seq-length 32768 --hardware v100-16gb")
    assert longer["layers_per_stage"] == expected["layers_per_stage"]
    assert longer["shared_layers"] == [32] and longer["fits"] is False


def test_saved_plan_rejects_other_model_and_search_options():
    get_output(f"plan {UNSLICED_JOB} --out plan.json")
    assert "40 layers" in get_error_output(
        "plan llama2-13b --pp 8 --seq-length 8192 --plan plan.json"
    )
    assert "--max-shared" in get_error_output("plan --plan plan.json --max-shared 2")


def test_plots_and_trace_are_written_with_json():
    get_json_output(f"plan {JOB} --microbatches 8 --plot a.svg --timeline b.PNG --trace c.json")
    assert sorted(path.name for path in Path().iterdir()) == ["a.svg", "b.PNG", "c.json"]
    assert "<svg" in Path("a.svg").read_text()
    assert Path("b.PNG").read_bytes().startswith(b"\x89PNG")
    assert json.loads(Path("c.json").read_text())["traceEvents"]


@pytest.mark.parametrize("option", ["--out", "--trace", "--plot"])
def test_symlinked_input_is_not_overwritten(option):
    Path("job.yaml").write_text(YAML)
    Path("link.svg").symlink_to("job.yaml")
    assert "is an input" in get_error_output(f"plan job.yaml {option} link.svg")
    assert Path("job.yaml").read_text() == YAML


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pp 0", "is 0"),
        ("--tp two", "'two'"),
        ("--strategy best", "'best'"),
        ("--layers 1", "Layer 1"),
        ("--hardware b9000", "'b9000'"),
        ("--seq-len 1", "Did you mean --seq-length?"),
        ("--global-batch-size 8", "go after --"),
        ("--out plan.json --plot loads.jpg", ".png or .svg"),
        ("--microbatches 9000 --trace a", "fewer --microbatches"),
        ("--out a --trace ./a", "two outputs"),
        ("--out missing/plan.json", "cannot write"),
    ],
)
def test_invalid_input_error_without_output(flags, message):
    assert message in get_error_output(f"plan {JOB} {flags}")
    assert not list(Path().iterdir())
