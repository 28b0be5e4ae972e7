"""Divides real training steps into parts, with hooks that mark the start of each.

Every part of a micro-batch runs once before any runs again, so a drift of the device's speed
affects all of them equally, and `compute_medians` divides it out.
"""

import contextlib
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from kvpipe_megatron.planning.profile import PartProfile
from kvpipe_megatron.runtime import boundary

_MARKER = "kvpipe mark"


class Label(NamedTuple):
    part: str
    layer: int = 0
    backward: bool = False


UPDATE, IGNORED = Label("update"), Label("ignored")


class _Allocation(NamedTuple):
    """Bytes allocated during one interval, counted from the start of the step."""

    start: int
    peak: int
    end: int


def compute_medians(rounds: Sequence[Mapping[Label, int]]) -> dict[Label, int]:
    """Return each label's median time, after scaling each of `rounds` to the median speed."""

    def compute_scaled_medians(scales: Sequence[float]) -> dict[Label, int]:
        samples = defaultdict(list)
        for times, scale in zip(rounds, scales, strict=True):
            for label, ns in times.items():
                samples[label].append(ns * scale)
        return {label: round(statistics.median(values)) for label, values in samples.items()}

    medians = compute_scaled_medians([1] * len(rounds))
    return compute_scaled_medians(
        [sum(medians[label] for label in times) / max(1, sum(times.values())) for times in rounds]
    )


class PartRecorder:
    def __init__(self) -> None:
        self._on_gpu = torch.cuda.is_available()
        self._labels: list[Label] = []
        self._timestamps: list[Any] = []
        self._rounds: list[dict[Label, int]] = []  # nanoseconds; a round has each part once
        self._update_times: list[int] = []
        self._bytes: dict[Label, _Allocation] = {}

    def start_part(self, label: Label) -> None:
        """Attribute the time and memory until the next call to `label`."""
        with torch.profiler.record_function(_MARKER):
            self._labels.append(label)
        if self._on_gpu:  # an event, as waiting for the device would empty its queue
            self._timestamps.append(torch.cuda.Event(enable_timing=True))
            self._timestamps[-1].record()
        else:  # CPU time, which other processes do not affect
            self._timestamps.append(time.thread_time_ns())

    def register_hooks(self, model: Any) -> None:
        """Mark the start of every part of the GPTModel `model`, forward and backward."""
        starts = [(Label("embedding"), model.embedding)]
        for number, layer in enumerate(model.decoder.layers, 1):
            starts.append((Label("attention", number), layer))
            starts.append((Label("mlp", number), layer.pre_mlp_layernorm))
        starts.append((Label("head"), model.decoder.final_layernorm))
        model.embedding.register_forward_pre_hook(lambda *_: self.start_part(Label("embedding")))
        for (previous, _), (label, module) in pairwise(starts):
            enter = functools.partial(self._enter_part, previous._replace(backward=True), label)
            module.register_forward_pre_hook(enter, with_kwargs=True)

    def _enter_part(self, previous: Label, label: Label, _: Any, args: Any, kwargs: Any) -> None:
        """Once a part's input has its gradient, the backward pass of the part before it begins."""
        hidden = args[0] if args else kwargs["hidden_states"]
        hidden.register_hook(lambda _: self.start_part(previous))
        self.start_part(label)

    def wrap_with_labels(self, before: Label, after: Label, function: Any) -> Any:
        """Start the part `before` when `function` is called, and `after` when it returns."""

        @functools.wraps(function)
        def call_labeled_function(*args: Any, **kwargs: Any) -> Any:
            self.start_part(before)
            result = function(*args, **kwargs)
            self.start_part(after)
            return result

        return call_labeled_function

    def run_boundary(self, config: Any, seq_length: int, batch_size: int) -> None:
        """Pack K/V and copy a sent tensor of `config`'s width, which one stage never does."""

        def create_tensor(width: int) -> Any:
            shape = (seq_length, batch_size, width)
            return torch.ones(shape, dtype=config.params_dtype, device="cuda").requires_grad_()

        self.start_part(IGNORED)
        hidden, kv = map(create_tensor, (config.hidden_size, boundary.get_packed_kv_width(config)))
        self.start_part(Label("packing"))
        layout = boundary.BoundaryLayout(config.hidden_size, kv_width=kv.shape[-1])
        unpacked = layout.unpack_tensor(layout.pack_tensors(boundary.BoundaryTensors(hidden, kv)))[
            :2
        ]
        self.start_part(Label("packing", backward=True))
        torch.autograd.grad(unpacked, (hidden, kv), [each.detach() for each in unpacked])
        for backward in (False, True):
            self.start_part(Label("transfer", backward=backward))
            hidden.detach().clone()
        self.start_part(IGNORED)

    @contextlib.contextmanager
    def record_times(self) -> Iterator[None]:
        self._labels, self._timestamps = [], []
        yield
        if self._on_gpu:
            torch.cuda.synchronize()
        self._update_times.append(0)
        self._rounds.append({})
        for label, (start, end) in zip(self._labels, pairwise(self._timestamps), strict=False):
            ns = round(start.elapsed_time(end) * 1e6) if self._on_gpu else end - start
            if label == UPDATE or label in self._rounds[-1]:  # UPDATE follows each micro-batch
                self._rounds.append({})
            if label == UPDATE:
                self._update_times[-1] += ns
            elif label != IGNORED:
                self._rounds[-1][label] = ns

    @contextlib.contextmanager
    def record_memory(self) -> Iterator[None]:
        self._labels, self._timestamps = [], []
        activities = [torch.profiler.ProfilerActivity.CPU]  # it reports a GPU's allocations too
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            yield
        device = "CUDA" if self._on_gpu else "CPU"
        allocated, intervals = 0, [[0]]
        for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
            if event.name() == _MARKER:
                intervals.append([allocated])
            elif event.name() == "[memory]" and event.device_type().name == device:
                allocated += event.nbytes()
                intervals[-1].append(allocated)
        # Each label keeps the memory statistics of the last micro-batch.
        for label, samples in zip(self._labels, intervals[1:], strict=True):
            self._bytes[label] = _Allocation(samples[0], max(samples), samples[-1])

    def get_parts(self) -> dict[tuple[str, int], PartProfile]:
        """Return each part's profile, by name and layer."""
        times = self.get_times()
        return {label[:2]: self._get_part(label, times) for label in times if not label.backward}

    def get_times(self) -> dict[Label, int]:
        """Return the typical nanoseconds of each label that `record_times` saw."""
        return compute_medians(self._rounds)

    def get_update_cost(self) -> tuple[int, int]:
        """Return the optimizer step's nanoseconds and transient bytes."""
        start, peak, _ = self._bytes[UPDATE]
        return round(statistics.median(self._update_times)), peak - start

    def _get_part(self, forward: Label, times: Mapping[Label, int]) -> PartProfile:
        backward = forward._replace(backward=True)
        start, peak, end = self._bytes[forward]
        return PartProfile(
            forward_ns=times[forward],
            backward_ns=times[backward],
            kept_bytes=max(0, end - start),
            transient_bytes=max(peak, self._bytes[backward].peak) - end,
        )
