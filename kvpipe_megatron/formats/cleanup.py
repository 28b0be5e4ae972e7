"""Remove temporary files on every exit: a return, an exception or a terminating signal."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

# What terminals and job schedulers send. Their default action skips `finally` blocks.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
_callbacks: list[Callable[[], None]] = []


@contextmanager
def cleanup_on_exit(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback`, which must be idempotent, when the block exits or a signal ends it.

    The signal then has its default effect. Ignored signals and custom handlers are left unchanged.
    """
    owner_pid = os.getpid()

    def run_callback_in_owner() -> None:
        if os.getpid() == owner_pid:  # a forked worker inherits the handlers
            callback()

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        for registered in reversed(_callbacks):
            registered()
        signal.signal(signal_number, original_handlers[signal_number])
        signal.raise_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    original_handlers = {
        number.value: signal.getsignal(number)
        for number in signal.Signals
        if is_main_thread
        and number.name in _SIGNAL_NAMES
        and signal.getsignal(number) in _DEFAULT_HANDLERS
    }
    _callbacks.append(run_callback_in_owner)
    try:
        for number in original_handlers:
            signal.signal(number, handle_signal)
        yield
    finally:
        try:
            run_callback_in_owner()
        finally:
            _callbacks.remove(run_callback_in_owner)
            for number, handler in original_handlers.items():
                signal.signal(number, handler)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Like `tempfile.TemporaryDirectory`, but a terminating signal also removes it."""
    directory = Path(tempfile.gettempdir(), f"kvpipe-{os.urandom(8).hex()}")
    with cleanup_on_exit(lambda: shutil.rmtree(directory, ignore_errors=True)):
        directory.mkdir(mode=0o700)
        yield directory
