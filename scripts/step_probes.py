"""Measurements of one training step, taken inside a rank.

A probe calls `run_step` and returns its result with the measurement.
"""

import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import psutil


class TimedAction(NamedTuple):
    is_backward: bool
    cpu_ns: int  # of the main thread since the previous action ended, so with its transfers
    timestamp: float  # orders the actions of all ranks and jobs


class StepTrace(NamedTuple):
    actions: list[TimedAction]
    update_ns: int  # CPU time after the last action: gradient clipping and the optimizer


# Inherited by every rank of every job. One action runs at a time, so none evicts another's cache.
_action_lock = multiprocessing.get_context("fork").Lock()
_action_ends: list[tuple[bool, int, float]] | None = None  # None outside `trace_actions`


def install_action_timer() -> None:
    """Let `trace_actions` see every forward and backward pass of Megatron's schedules."""
    from megatron.core.pipeline_parallel import schedules

    from kvpipe_megatron.hosts.patching import wrap_attribute

    def wrap_action(is_backward: bool, run_action: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed_action(*args: Any, **kwargs: Any) -> Any:
            if _action_ends is None:
                return run_action(*args, **kwargs)
            with _action_lock:
                result = run_action(*args, **kwargs)
                _action_ends.append((is_backward, time.thread_time_ns(), time.monotonic()))
            return result

        return run_timed_action

    wrap_attribute(schedules, "forward_step", partial(wrap_action, False))
    wrap_attribute(schedules, "backward_step", partial(wrap_action, True))


def trace_actions(run_step: Callable[[], Any]) -> tuple[Any, StepTrace]:
    global _action_ends
    _action_ends, actions = [], []
    previous_end = time.thread_time_ns()
    result = run_step()
    for is_backward, end, timestamp in _action_ends:
        actions.append(TimedAction(is_backward, end - previous_end, timestamp))
        previous_end = end
    _action_ends = None
    return result, StepTrace(actions, time.thread_time_ns() - previous_end)


def measure_resident_bytes(run_step: Callable[[], Any]) -> tuple[Any, int]:
    return run_step(), psutil.Process().memory_info().rss


def measure_peak_bytes(run_step: Callable[[], Any]) -> tuple[Any, int]:
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        result = run_step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return result, max(accumulate(change for _, change in changes))
