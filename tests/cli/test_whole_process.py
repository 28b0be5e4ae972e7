import json
import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvpipe_megatron.cli.main import COMMANDS, main
from tests.support.cli_calls import JOB, UNSLICED_JOB, YAML, get_output, run_in_subprocess
from tests.support.paths import REPOSITORY_ROOT


def build_import_blocker(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))"


def test_json_output_without_optional_modules():
    blocked = build_import_blocker(
        "torch", "numpy", "matplotlib", "rich", "yaml", "kvpipe_megatron.hosts"
    )
    result = run_in_subprocess(f"plan {UNSLICED_JOB} --json", setup_code=blocked)
    assert (result.returncode, result.stderr) == (0, b"")
    assert json.loads(result.stdout)["shared_layers"] == [29, 30, 31, 32]


def test_help_lists_commands_without_torch():
    result = run_in_subprocess(
        "--help", setup_code=build_import_blocker("torch", "megatron", "matplotlib")
    )
    assert all(f"\n  {command} ".encode() in result.stdout for command in COMMANDS)


def test_plot_without_matplotlib_fails_on_stderr(tmp_path):
    result = run_in_subprocess(
        f"plan {JOB} --json --plot {tmp_path}/a.png", setup_code=build_import_blocker("matplotlib")
    )
    assert (result.returncode, result.stdout) == (2, b"")
    assert result.stderr.count(b"\n") == 1 and b"pip install matplotlib" in result.stderr


def test_unencodable_name_is_escaped(tmp_path):
    (tmp_path / "模型.yaml").write_text(YAML)
    result = run_in_subprocess(f"plan {tmp_path}/模型.yaml", PYTHONIOENCODING="latin-1")
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.startswith(rb"\u6a21\u578b: 32 layers") and result.stdout.isascii()


def test_closed_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    result = run_in_subprocess(f"plan {JOB}", stdout=writer)
    os.close(writer)
    assert result.stderr == b""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_fails_without_traceback():
    with Path("/dev/full").open("wb") as full:
        result = run_in_subprocess(f"plan {JOB}", stdout=full)
    assert result.returncode == 2 and result.stderr.count(b"\n") == 1


@pytest.mark.parametrize("argv", [["--out", "missing/\x1b[2J"], ["\x1b[2J"]])
def test_errors_escape_control_characters(argv):
    result = CliRunner().invoke(main, ["plan", *JOB.split(), *argv], color=True)
    assert result.exit_code == 2 and "\\x1b[2J" in result.output and "\x1b" not in result.output


def test_manual_examples_match_output(tmp_path, monkeypatch):
    page = (REPOSITORY_ROOT / "docs" / "planning.md").read_text()
    examples = re.findall(r"```console\n\$ kvpipe (.*?)\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert len(examples) >= 4
    for line, expected in examples:
        assert get_output(line) == expected
