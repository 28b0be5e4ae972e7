import json
import os
import signal
import stat
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from kvpipe_megatron.cli.main import main
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.cleanup import create_temporary_directory
from kvpipe_megatron.formats.output_directory import create_output_directory_atomically
from kvpipe_megatron.formats.output_file import write_output

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

PLAN_COMMAND = "plan llama2-7b --pp 2 --seq-length 512 --microbatches 4"
PLAN_TEXT = json.dumps({"format": "kvpipe-plan", "version": 1})
PROFILE_PATH = Path(__file__).parent / "data" / "profile-version-1-distinct-values.json"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command):
    return CliRunner().invoke(main, command.split())


def list_files():
    return sorted(str(path) for path in Path().rglob("*"))


def run_in_child(function):
    """Return the exit code of a forked process: negative for a signal, 130 for an interrupt."""
    if (pid := os.fork()) == 0:
        exit_code = 1
        try:
            function()
            exit_code = 0
        except KeyboardInterrupt:
            exit_code = 130
        finally:
            os._exit(exit_code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def write_model(output_directory, before_commit=lambda: None):
    with create_output_directory_atomically(Path(output_directory)) as directory:
        (directory / "config.json").write_text("{}")
        (directory / "weights").mkdir()
        (directory / "weights" / "shard").write_text("values")
        before_commit()


@pytest.mark.parametrize(
    "option", ["--out a.json", "--trace a.json", "--plot a.png", "--timeline a.svg"]
)
def test_output_overwrite_by_kind(option):
    path = Path(option.split()[1])
    path.touch(mode=0o600)
    assert run_command(f"{PLAN_COMMAND} {option}").exit_code == 0
    first_content = path.read_bytes()
    assert run_command(f"{PLAN_COMMAND} --pp 4 {option}").exit_code == 0
    assert path.read_bytes() != first_content
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    if path.suffix == ".svg":
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
    if path.suffix == ".png":
        from PIL import Image

        with Image.open(path) as image:
            assert image.text["Source"] == "kvpipe-plot"
    for content in (b"notes", f'{{"backup": {PLAN_TEXT}}}'.encode(), PROFILE_PATH.read_bytes()):
        path.write_bytes(content)
        result = run_command(f"{PLAN_COMMAND} {option}")
        assert result.exit_code == 2
        assert "Choose another name, or delete the file" in result.output
        assert path.read_bytes() == content
    assert list_files() == [path.name]


@pytest.mark.parametrize("name", ["mine.png", "mine.svg"])
def test_plot_keeps_other_matplotlib_image(name):
    from matplotlib.figure import Figure

    Figure().savefig(name)
    content = Path(name).read_bytes()
    assert run_command(f"{PLAN_COMMAND} --plot {name}").exit_code == 2
    assert Path(name).read_bytes() == content


def test_profile_validates_output_before_measuring():
    Path("plan.json").write_text(PLAN_TEXT)
    result = run_command("profile llama2-7b --seq-length 8192 --out plan.json")
    assert "is a KV-Pipe plan, but a profile replaces only" in result.output


def test_signal_during_file_write_keeps_previous_file():
    Path("plan.json").write_text(PLAN_TEXT)

    def write_output_until_signal():
        os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
        write_output("plan.json", PLAN_TEXT + "\n", [])

    assert run_in_child(write_output_until_signal) == -signal.SIGTERM
    assert list_files() == ["plan.json"]
    assert Path("plan.json").read_text() == PLAN_TEXT


@pytest.mark.parametrize("name", [".", "private", "link"])
def test_output_into_empty_directory(name):
    if name != ".":
        Path("private").mkdir(mode=0o700)
        Path("link").symlink_to("private")
    before = Path(name).stat()
    write_model(name)
    after = Path(name).stat()
    assert (after.st_ino, after.st_mode) == (before.st_ino, before.st_mode)
    assert sorted(path.name for path in Path(name).iterdir()) == ["config.json", "weights"]


def test_new_directory_is_created_with_parents():
    write_model("a/b")
    assert list_files() == ["a", "a/b", "a/b/config.json", "a/b/weights", "a/b/weights/shard"]


def test_nonempty_output_directory_raises():
    Path("out").mkdir()
    with pytest.raises(KVPipeError, match=r"contains config\.json"):
        write_model("out", lambda: Path("out/config.json").write_text("mine"))
    for name in ("out", "out/config.json", "out/config.json/child"):
        with pytest.raises(KVPipeError, match=r"overwritten|cannot write"):
            write_model(name)
    assert list_files() == ["out", "out/config.json"]
    assert Path("out/config.json").read_text() == "mine"


@pytest.mark.parametrize("name", [".", "new/model"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT])
def test_signal_leaves_no_files(name, number):
    def write_output_until_signal():
        is_interrupt = number == signal.SIGINT
        signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
        write_model(name, lambda: signal.raise_signal(number))

    assert run_in_child(write_output_until_signal) == (130 if number == signal.SIGINT else -number)
    assert list_files() == []


def test_signal_removes_temporary_directory(tmp_path, monkeypatch):
    def write_output_until_signal():
        with create_temporary_directory() as directory:
            (tmp_path / directory.name / "tokens").write_text("values")
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert run_in_child(write_output_until_signal) == -signal.SIGTERM
    assert list_files() == []


def test_signal_between_renames_rolls_back():
    def write_output_until_signal():
        def rename_file_with_signal(source, target):
            Path.rename = original_rename
            source.rename(target)
            signal.raise_signal(signal.SIGTERM)

        original_rename, Path.rename = Path.rename, rename_file_with_signal
        write_model(".")

    assert run_in_child(write_output_until_signal) == -signal.SIGTERM
    assert list_files() == []


def test_output_with_ignored_signal_and_killed_worker():
    def send_signals():
        signal.raise_signal(signal.SIGHUP)
        assert run_in_child(lambda: signal.raise_signal(signal.SIGTERM)) == -signal.SIGTERM

    def write_model_under_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        write_model("out", send_signals)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    assert run_in_child(write_model_under_nohup) == 0
    assert Path("out/weights/shard").read_text() == "values"


@pytest.mark.parametrize("name", [".", "out"])
def test_rerun_removes_files_left_by_sigkill(name):
    run_in_child(lambda: write_model(name, lambda: signal.raise_signal(signal.SIGKILL)))
    assert any(path.endswith("shard") for path in list_files())
    write_model(name)
    assert not any("partial" in path for path in list_files())


def test_staging_directory_of_concurrent_run():
    def start_second_run():
        with pytest.raises(ZeroDivisionError):
            write_model("out", lambda: 1 / 0)

    write_model("out", start_second_run)
    assert list_files() == ["out", "out/config.json", "out/weights", "out/weights/shard"]
