"""Runs a function on fresh processes that see the environment torchrun would give them.

They use the Megatron-LM checkout in MEGATRON_LM_DIR if that is set, and else the installed wheel.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import traceback
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest import mock

import psutil

from kvpipe_megatron.tools.train.ranks import start_rendezvous_store
from tests.support.paths import REPOSITORY_ROOT

CONTEXT = multiprocessing.get_context("forkserver")
TIMEOUT_SECONDS = 150
CHECKOUT = os.environ.get("MEGATRON_LM_DIR") and Path(os.environ["MEGATRON_LM_DIR"]).resolve()


@contextlib.contextmanager
def start_ranks(world_size, function, *args):
    """Start `function(*args)` on `world_size` ranks, and yield their processes and result pipes."""
    _start_server()
    ranks = []
    with start_rendezvous_store() as rendezvous_env:
        try:
            for rank in range(world_size):
                receiver, sender = CONTEXT.Pipe(duplex=False)
                rank_env = {
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank),
                    "WORLD_SIZE": str(world_size),
                }
                arguments = (rendezvous_env | rank_env, sender, function, args)
                process = CONTEXT.Process(target=_run_rank, args=arguments)
                process.start()
                sender.close()
                ranks.append((process, receiver))
            yield ranks
        finally:
            _stop_ranks(ranks)


def run_on_ranks(world_size, function, *args):
    """Return `function(*args)` of each rank. An exception, exit or timeout fails the test."""
    results = [None] * world_size
    with start_ranks(world_size, function, *args) as ranks:
        pending = {pipe: rank for rank, (_, pipe) in enumerate(ranks)}
        while pending:
            ready = connection.wait(list(pending), TIMEOUT_SECONDS)
            assert ready, f"ranks {list(pending.values())} timed out"
            for pipe in ready:
                rank = pending.pop(pipe)
                failure, results[rank] = pipe.recv()
                assert not failure, f"rank {rank} failed:\n{failure}"
    return results


@functools.cache
def get_megatron_series():
    return run_on_ranks(1, _read_series)[0]


@functools.cache
def has_training_package():
    """Checkouts have `megatron.training`, and the older wheels do not."""
    return run_on_ranks(1, _is_training_imported)[0]


def _is_training_imported():
    return "megatron.training" in sys.modules  # by rank_preload


def _read_series():
    from megatron.core import package_info

    return package_info.MAJOR, package_info.MINOR


def _stop_ranks(ranks):
    for process, _ in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
    for process, pipe in ranks:
        process.join()
        pipe.close()


def _start_server():
    CONTEXT.set_forkserver_preload(["tests.support.rank_preload"])
    roots = [str(directory) for directory in (REPOSITORY_ROOT, CHECKOUT) if directory]
    path = filter(None, [*roots, os.environ.get("PYTHONPATH")])
    # The tests' ranks share a few cores, whatever devices the machine has.
    environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with (
        mock.patch.dict(os.environ, environment, PYTHONPATH=os.pathsep.join(path)),
        mock.patch("sys.path", [*roots, *sys.path]),  # which newer Pythons give the server instead
    ):
        forkserver.ensure_running()


def _run_rank(environment, pipe, function, args):
    os.environ.update(environment)
    try:
        pipe.send((None, function(*args)))
    except BaseException:
        pipe.send((traceback.format_exc(limit=-6), None))
    # Exiting now would break connections that slower ranks still read from.
    multiprocessing.parent_process().join(TIMEOUT_SECONDS)
