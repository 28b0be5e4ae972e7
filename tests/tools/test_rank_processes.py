import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kvpipe_megatron.tools.train.ranks import run_ranks

PRELUDE = """
import os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
"""
START_WORKER = """
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
os.write(1, f"{os.getpid()} {worker.pid}\\n".encode())
"""


def run_script(script):
    return run_ranks([sys.executable, "-c", PRELUDE + script], 2, os.environ)


def start_job(script):
    job = "import os, sys; from kvpipe_megatron.tools.train.ranks import run_ranks; "
    job += "sys.exit(run_ranks([sys.executable, '-c', sys.argv[1]], 2, os.environ))"
    return subprocess.Popen(
        [sys.executable, "-c", job, PRELUDE + script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job inherits an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def assert_processes_exited(pids):
    assert pids
    for pid in map(int, pids):
        try:
            process = psutil.Process(pid)
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.time() - process.create_time() < 50, f"{pid} is still running"
                psutil.wait_procs([process], timeout=0.05)
        except psutil.NoSuchProcess:
            pass


def test_ranks_use_loopback_and_temporary_directory(capfd):
    names = "'RANK WORLD_SIZE MASTER_ADDR KVPIPE_SCRATCH'.split()"
    assert (
        run_script(f"os.write(1, ('|'.join(os.environ[n] for n in {names}) + '\\n').encode())") == 0
    )
    first, second = sorted(line.split("|") for line in capfd.readouterr().out.splitlines())
    assert (first[:3], second[:3]) == (["0", "2", "127.0.0.1"], ["1", "2", "127.0.0.1"])
    assert first[3] == second[3]
    assert not Path(first[3]).exists()


def test_error_on_every_rank_is_printed_once(capfd):
    assert run_script("print('too many\\nuse fewer', file=sys.stderr); sys.exit(2)") == 2
    assert capfd.readouterr().err == "too many\nuse fewer\n"


def test_input_error_with_secondary_crash(capfd):
    script = """
crashed = os.environ["KVPIPE_SCRATCH"] + "/crashed"
if rank == 0:
    open(crashed, "w")
    raise RuntimeError("connection closed")
while not os.path.exists(crashed):
    time.sleep(0.01)
time.sleep(0.2)
print("no", file=sys.stderr)
sys.exit(2)
"""
    assert run_script(script) == 2
    assert capfd.readouterr().err == "no\n"


def test_crash_traceback_is_printed_once(capfd):
    assert run_script("1 / 0") == 1
    errors = capfd.readouterr().err
    assert errors.count("Traceback") == errors.count("ZeroDivisionError") == 1


def test_killed_rank_stops_all_ranks_and_workers(capfd):
    script = START_WORKER + "os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(60)"
    assert run_script(script) == 128 + signal.SIGKILL
    output = capfd.readouterr()
    assert output.err == "rank 1 was ended by SIGKILL\n"
    assert_processes_exited(output.out.split())


def test_sigint_leaves_no_process_or_traceback():
    with start_job(START_WORKER + "time.sleep(60)") as job:
        pids = job.stdout.readline().split() + job.stdout.readline().split()
        job.send_signal(signal.SIGINT)
        assert job.communicate(timeout=30)[1] == ""
    assert job.returncode == 130
    assert_processes_exited(pids)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_killed_parent_stops_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start_job("os.write(1, f'{os.getpid()}\\n'.encode()); time.sleep(60)") as job:
        pids = [job.stdout.readline(), job.stdout.readline()]
        job.kill()
        assert_processes_exited(pids)


def test_sigterm_is_forwarded_to_ranks():
    script = """
signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"saved\\n"), os._exit(0)))
os.write(1, b"ready\\n")
time.sleep(60)
"""
    with start_job(script) as job:
        assert job.stdout.readline() == job.stdout.readline() == "ready\n"
        job.terminate()
        assert job.stdout.read() == "saved\nsaved\n"
    assert job.returncode == 0
