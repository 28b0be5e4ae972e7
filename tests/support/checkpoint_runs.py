"""Launches for checkpoint tests: without the plugin, and killed during a save."""

import functools
import hashlib
import os
import signal
import sys
import tempfile
from multiprocessing import connection

from kvpipe_megatron.hosts import bootstrap
from tests.support.forked_ranks import TIMEOUT_SECONDS, start_ranks
from tests.support.launches import MODEL, build_argv, run_launch, run_launcher


def hash_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {
        path.relative_to(directory): hashlib.sha256(path.read_bytes()).hexdigest() for path in files
    }


def disable_plugin():
    """Make the launcher only run the script."""
    bootstrap.install_launch_hooks = lambda: None


def launch_without_plugin(*flags, **options):
    """Raises AssertionError with the traceback of the first rank that fails."""
    return run_launch(*flags, prepare=disable_plugin, **options)


def _kill_rank_on_write(iteration):
    """Rank 1 kills itself when it opens a file of `iteration` for writing."""

    def kill_rank_on_open(event, details):
        is_write = event == "open" and "w" in str(details[1])
        if is_write and f"iter_{iteration:07}" in str(details[0]):
            os.kill(rank_process, signal.SIGKILL)
            os._exit(1)  # in a writer that the rank forked

    def save_checkpoint_or_kill_rank(state, target, *args, **kwargs):
        kill_rank_on_open("open", (target, "w"))  # torch opens a path without an audit event
        return torch_save(state, target, *args, **kwargs)

    rank_process, torch_save = os.getpid(), sys.modules["torch"].save
    if os.environ["RANK"] == "1":
        sys.addaudithook(kill_rank_on_open)
        sys.modules["torch"].save = save_checkpoint_or_kill_rank


def kill_during_save(iteration, *flags, model=MODEL):
    prepare = functools.partial(_kill_rank_on_write, iteration)
    with (
        tempfile.TemporaryDirectory() as log_directory,
        start_ranks(2, run_launcher, build_argv(model, *flags), log_directory, prepare) as ranks,
    ):
        process, pipe = ranks[1]
        connection.wait([process.sentinel, pipe], TIMEOUT_SECONDS)
        process.join(10)
        assert process.exitcode == -signal.SIGKILL
        connection.wait([ranks[0][1]], 10)  # rank 0 may try to finish the save alone
