"""Runs one process per rank on this machine, and kills all of them when the job ends.

torchrun would print a traceback of its own for bad input, and every rank's copy of the error.
"""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvpipe_megatron.formats.cleanup import create_temporary_directory

SCRATCH_VARIABLE = "KVPIPE_SCRATCH"  # names a temporary directory that all ranks share
_BAD_INPUT_STATUS = 2

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1
# A rank's peers can crash on its closed sockets before it has finished exiting.
_FAILURE_TIMEOUT_SECONDS = 3.0
_TRACEBACK_DELAY_SECONDS = 30.0
_PR_SET_PDEATHSIG = 1


@dataclass(eq=False)
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    partial_line: bytes = b""
    buffered_lines: list[bytes] = field(default_factory=list)
    flush_time: float = 0.0
    line_counts: Counter[bytes] = field(default_factory=Counter)


def run_ranks(command: Sequence[str], world_size: int, environment: Mapping[str, str]) -> int:
    """Run `command` in `environment` on `world_size` ranks, and return a shell's exit status."""
    ranks: list[_Rank] = []
    with (
        _forward_signals(ranks),
        create_temporary_directory() as scratch_directory,
        start_rendezvous_store() as rendezvous_env,
    ):
        common_env = {**environment, **rendezvous_env, SCRATCH_VARIABLE: str(scratch_directory)}
        common_env.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        try:
            for number in range(world_size):
                process = subprocess.Popen(
                    command,
                    env={**common_env, "RANK": str(number), "LOCAL_RANK": str(number)},
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    preexec_fn=_create_preexec_fn(),
                )
                ranks.append(_Rank(number, process))
            return _supervise_ranks(ranks)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            for rank in ranks:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(rank.process.pid, signal.SIGKILL)
            for rank in ranks:
                with rank.process:  # closes its pipe and waits
                    pass


@contextlib.contextmanager
def start_rendezvous_store() -> Iterator[dict[str, str]]:
    """Yield the variables of a TCPStore on loopback. Rank 0 would listen on every interface."""
    import torch

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.11",  # in 2.7, for one, libuv takes no open socket
    )
    yield {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


@contextlib.contextmanager
def _forward_signals(ranks: list[_Rank]) -> Iterator[None]:
    """Let `ranks` handle a scheduler's signal, since --exit-signal-handler saves first."""

    def forward_signal(number: int, frame: Any) -> None:
        if not ranks:
            sys.exit(128 + number)
        for rank in ranks:
            rank.process.send_signal(number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _create_preexec_fn() -> Callable[[], None]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def set_up_child() -> None:
        # A new process group includes the rank's workers, and does not receive Ctrl-C.
        os.setpgid(0, 0)
        if prctl:  # covers SIGKILL, which gives this process no chance to clean up
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    return set_up_child


def _supervise_ranks(ranks: list[_Rank]) -> int:
    failed: list[_Rank] = []
    deadline = float("inf")
    with contextlib.closing(_StderrRelay(ranks)) as relay:
        while time.monotonic() < deadline:
            statuses = [rank.process.poll() for rank in ranks]
            failed += [rank for rank in ranks if rank.process.returncode and rank not in failed]
            if None not in statuses or _BAD_INPUT_STATUS in statuses:
                break
            if failed:
                deadline = min(deadline, time.monotonic() + _FAILURE_TIMEOUT_SECONDS)
            relay.read_output(_POLL_SECONDS)
        # Status 1 is an exception, which another rank's exit may have caused.
        cause = min(failed, key=lambda rank: rank.process.returncode == 1, default=None)
        relay.flush_ranks(ranks if cause is None else [cause])
    if cause is None:
        return 0
    status = cause.process.returncode
    if status < 0:
        print(f"rank {cause.number} was ended by {signal.Signals(-status).name}", file=sys.stderr)
        return 128 - status
    if status != _BAD_INPUT_STATUS:
        print(f"rank {cause.number} failed with exit status {status}", file=sys.stderr)
    return status


class _StderrRelay:
    """Forwards the ranks' standard error, and prints a line that several ranks write once.

    A traceback is buffered until it is known whether its rank was the cause of the failure.
    """

    def __init__(self, ranks: list[_Rank]) -> None:
        self._ranks = ranks
        self._printed_counts: Counter[bytes] = Counter()
        self._selector = selectors.DefaultSelector()
        for rank in ranks:
            assert rank.process.stderr is not None
            self._selector.register(rank.process.stderr, selectors.EVENT_READ, rank)

    def read_output(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for output, and return whether there was any."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            chunk = os.read(key.fd, 2**16)
            if not chunk:
                self._selector.unregister(key.fileobj)
            self._buffer_output(key.data, chunk)
        for rank in self._ranks:
            if time.monotonic() >= rank.flush_time:
                self._flush_rank(rank)
        return bool(ready)

    def flush_ranks(self, ranks: list[_Rank]) -> None:
        while self.read_output(0):
            pass
        for rank in ranks:
            self._flush_rank(rank)

    def close(self) -> None:
        self._selector.close()

    def _buffer_output(self, rank: _Rank, chunk: bytes) -> None:
        lines = (rank.partial_line + chunk).splitlines(keepends=True)
        is_partial = chunk and not chunk.endswith((b"\n", b"\r"))
        rank.partial_line = lines.pop() if is_partial else b""
        rank.buffered_lines += lines
        if any(b"Traceback (most recent call last)" in line for line in lines):
            rank.flush_time = time.monotonic() + _TRACEBACK_DELAY_SECONDS

    def _flush_rank(self, rank: _Rank) -> None:
        for line in rank.buffered_lines:
            rank.line_counts[line] += 1
            if rank.line_counts[line] > self._printed_counts[line]:
                self._printed_counts[line] += 1
                sys.stderr.buffer.write(line)
        rank.buffered_lines.clear()
        sys.stderr.buffer.flush()
