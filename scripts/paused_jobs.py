"""Real launches on CPU that take a training step only on request, for the benchmarks.

Several can be alive at once and take their steps round-robin, so that a drift of the machine's
speed affects all of them equally.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from step_probes import install_action_timer, measure_peak_bytes, measure_resident_bytes

from kvpipe_megatron.tools.train.launch import ENTRY_SCRIPT, build_rank_environment
from kvpipe_megatron.tools.train.ranks import start_rendezvous_store

_COMMON_FLAGS = """--mock-data --split 100,0,0 --eval-iters 0 --eval-interval 100000
    --train-iters 10000 --distributed-backend gloo"""


class PausedJob:
    """Each `measure_` method runs one `train_step`, with data and optimizer."""

    def __init__(
        self, ranks: list[psutil.Process], pipes: list[Connection], log_paths: list[Path]
    ) -> None:
        self._ranks, self._pipes, self._log_paths = ranks, pipes, log_paths
        self.wait_for_step()

    def measure_step_seconds(self) -> float:
        start = time.perf_counter()
        self.measure_resident_bytes()
        return time.perf_counter() - start

    def measure_activation_bytes(self) -> list[int]:
        """Return, per rank, the peak that the step adds to the bytes held between steps."""
        return self._run_step(measure_peak_bytes)

    def measure_resident_bytes(self) -> list[int]:
        return self._run_step(measure_resident_bytes)

    def read_log(self) -> str:
        return "".join(path.read_text() for path in self._log_paths)

    def start_step(self, probe: Callable[..., tuple[Any, Any]]) -> None:
        for rank, pipe in zip(self._ranks, self._pipes, strict=True):
            rank.resume()
            pipe.send(probe)

    def _run_step(self, probe: Callable[..., tuple[Any, int]]) -> list[int]:
        self.start_step(probe)
        return self.wait_for_step()

    def wait_for_step(self) -> list[Any]:
        """Return each rank's measurement, and suspend the ranks."""
        try:
            results = [pipe.recv() for pipe in self._pipes]
        except EOFError:
            log_tail = self.read_log()[-3000:]
            raise SystemExit(f"A rank failed or ran out of memory:\n{log_tail}") from None
        # gloo's polling thread would slow the job that runs next.
        for rank in self._ranks:
            rank.suspend()
        return results


def load_megatron() -> None:
    """Import Megatron in this process, so that the forked ranks need not."""
    os.environ.update(build_rank_environment(2, on_gpus=False), OMP_NUM_THREADS="1")
    from kvpipe_megatron.hosts import cpu

    cpu.install()
    import megatron.training  # noqa: F401


@contextmanager
def start_paused_job(flags: Sequence[str], world_size: int = 2) -> Iterator[PausedJob]:
    context = multiprocessing.get_context("fork")
    with ExitStack() as cleanup:
        log_directory = cleanup.enter_context(tempfile.TemporaryDirectory())
        rendezvous_env = cleanup.enter_context(start_rendezvous_store())
        log_paths = [Path(log_directory, f"{rank}.log") for rank in range(world_size)]
        ranks, pipes = [], []
        for rank, log_path in enumerate(log_paths):
            parent_pipe, child_pipe = context.Pipe()
            environment = rendezvous_env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
            arguments = (flags, environment, log_path, child_pipe)
            process = context.Process(target=_run_rank, args=arguments)
            process.start()
            child_pipe.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            ranks.append(psutil.Process(process.pid))
            pipes.append(parent_pipe)
        yield PausedJob(ranks, pipes, log_paths)


def _run_rank(
    flags: Sequence[str], environment: dict[str, str], log_path: Path, pipe: Connection
) -> None:
    from kvpipe_megatron.__main__ import main
    from kvpipe_megatron.hosts.patching import wrap_attribute

    os.environ.update(environment)
    descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    measurement = None

    def wrap_train_step(train_step: Callable[..., Any]) -> Callable[..., Any]:
        def run_step_on_request(*args: Any, **kwargs: Any) -> Any:
            nonlocal measurement
            pipe.send(measurement)
            result, measurement = pipe.recv()(lambda: train_step(*args, **kwargs))
            return result

        return run_step_on_request

    wrap_attribute(sys.modules["megatron.training.training"], "train_step", wrap_train_step)
    install_action_timer()
    _share_gloo_device()
    sys.argv = ["", str(ENTRY_SCRIPT), *_COMMON_FLAGS.split(), *flags]
    main()


def _share_gloo_device() -> None:
    """Use one polling thread per rank. With one per process group, 24 ranks poll half a core."""
    from torch.distributed import distributed_c10d as c10d

    device = c10d.ProcessGroupGloo.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"])

    class SharedDeviceGloo(c10d.ProcessGroupGloo):
        def __init__(self, store: Any, rank: int, size: int, timeout: Any, **_: Any) -> None:
            options = self._Options()
            options._devices, options._timeout = [device], timeout
            super().__init__(store, rank, size, options)

    c10d.ProcessGroupGloo = SharedDeviceGloo
