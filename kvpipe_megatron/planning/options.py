"""The planning options, each declared once.

Every field's metadata holds `help`, `metavar`, `choices` (or None) and `parse`, which turns the
option's text into its value or raises KVPipeError. `format_option_value` is its inverse. The
profile is the exception: its text names a file, which formats.plan_options reads.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.hardware import DEVICES, Hardware, parse_hardware
from kvpipe_megatron.planning.limits import MAX_LAYERS, validate_int, validate_number
from kvpipe_megatron.planning.profile import Profile

STRATEGIES = ("exact", "balanced", "uniform", "bipolar", "tail")
REPARTITIONS = ("auto", "off", "layers", "halves", "slices")
INTERLEAVINGS = ("keep", "auto")
SCHEDULES = ("1f1b", "seq1f1b")
MAX_SEQ_CHUNKS = 64


def parse_layers(text: str) -> tuple[int, ...]:
    """Parse `text` such as `17,22,29-32` or `none`."""
    if text.strip().lower() == "none":
        return ()
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= MAX_LAYERS:
            raise KVPipeError(
                f"layers has {part.strip()!r}, but each item must be a layer from 1 to "
                f"{MAX_LAYERS} or a rising range. Write it like 17,22,29-32, or none."
            )
        layers.update(range(first, last + 1))
    return tuple(sorted(layers))


def format_layers(layers: Iterable[int]) -> str:
    """Return `layers` in the form that `parse_layers` reads."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0]):
        consecutive = [layer for _, layer in pairs]
        parts.append(
            f"{consecutive[0]}-{consecutive[-1]}" if len(consecutive) > 1 else str(consecutive[0])
        )
    return ",".join(parts) or "none"


def format_option_value(value: object) -> str:
    """Return the text that an option's parser reads back as `value`."""
    return format_layers(value) if isinstance(value, tuple) else str(value)


def _declare_option(
    default: object,
    parse: Callable[[str], object],
    metavar: str,
    help_text: str,
    choices: tuple[str, ...] | None = None,
) -> Any:
    metadata = {"parse": parse, "metavar": metavar, "help": help_text, "choices": choices}
    return field(default=default, metadata=metadata)


def _declare_choice(choices: tuple[str, ...], help_text: str) -> Any:
    return _declare_option(choices[0], str.strip, "|".join(choices), help_text, choices)


def _declare_number(
    name: str, kind: type[int] | type[float], default: object, help_text: str
) -> Any:
    def parse_value(text: str) -> float:
        try:
            return kind(text)
        except ValueError:
            rule = "an integer, such as 4" if kind is int else "a number, such as 0.5"
            raise KVPipeError(f"{name} is {text!r}, but it must be {rule}.") from None

    return _declare_option(default, parse_value, "N" if kind is int else "X", help_text)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    strategy: str = _declare_choice(STRATEGIES, "How to choose the shared layers.")
    max_shared: int | None = _declare_number(
        "max-shared",
        int,
        None,
        "Most layers to share; for uniform, bipolar and tail, how many. "
        "A quarter of the layers unless given.",
    )
    min_depth: float = _declare_number(
        "min-depth", float, 0.5, "Layer l of L may be shared only if l / L exceeds this."
    )
    min_gain: float = _declare_number(
        "min-gain",
        float,
        0.0025,
        "For exact: the fraction of the step time that each shared layer must save.",
    )
    epsilon: float = _declare_number(
        "epsilon", float, 0.05, "For balanced: stop at FIR <= 1 + epsilon."
    )
    layers: tuple[int, ...] | None = _declare_option(
        None,
        parse_layers,
        "LAYERS",
        "Share exactly these, such as 17,22,29-32 or none, whatever the strategy and its limits.",
    )
    repartition: str = _declare_option(
        None,
        str.strip,
        "|".join(REPARTITIONS),
        "off keeps Megatron's layer assignment, layers moves whole layers, halves also cuts "
        "between attention and MLP, slices also cuts inside either, and auto takes the finest "
        "that the job supports and that pays. "
        "Default: auto, or off with a strategy other than exact.",
        REPARTITIONS,
    )
    interleave: str = _declare_choice(
        INTERLEAVINGS,
        "keep leaves the job's virtual stages as they are, and auto also chooses their number: "
        "1 to 4, or the job's own.",
    )
    min_move_gain: float = _declare_number(
        "min-move-gain",
        float,
        0.005,
        "The fraction of the step time that moving layers must save, and then each of "
        "halves, slices and another number of virtual stages.",
    )
    schedule: str = _declare_choice(
        SCHEDULES, "1f1b is Megatron's own schedule, and seq1f1b pipelines chunks of each sequence."
    )
    seq_chunks: int = _declare_number("seq-chunks", int, 4, "For seq1f1b: chunks in each sequence.")
    hardware: Hardware | None = _declare_option(  # noqa: RUF009 (it returns a field)
        None,
        parse_hardware,
        "DEVICE",
        f"Estimate compute, links and memory for a device ({', '.join(DEVICES)}). Your own "
        "numbers follow or replace the name, as in h100,inter-node=50 or tflops=200,link=64.",
    )
    profile: Profile | None = _declare_option(  # noqa: RUF009
        None,
        str.strip,
        "FILE",
        "Read compute and activation costs from a `kvpipe profile` file, or none. "
        "Links still come from the hardware.",
    )
    device_memory: float | None = _declare_number(
        "device-memory",
        float,
        None,
        "GiB that a plan must fit in, on each device. Otherwise the hardware's, "
        "or at a launch the real device's.",
    )

    def __post_init__(self) -> None:
        if self.repartition is None:
            object.__setattr__(self, "repartition", "auto" if self.strategy == "exact" else "off")
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            if choices and value not in choices:
                raise KVPipeError(
                    f"{option.name} is {value!r}, which is not a choice. "
                    f"Use one of {', '.join(choices)}."
                )
        if self.max_shared is not None:
            validate_int("max-shared", self.max_shared, minimum=0)
        validate_int("seq-chunks", self.seq_chunks, maximum=MAX_SEQ_CHUNKS)
        validate_number("min-depth", self.min_depth, minimum=0, maximum=1)
        validate_number("min-gain", self.min_gain, minimum=0, maximum=1)
        validate_number("min-move-gain", self.min_move_gain, minimum=0, maximum=1)
        validate_number("epsilon", self.epsilon, minimum=0, maximum=1e3)
        if self.device_memory is not None:
            validate_number("device-memory", self.device_memory, minimum=1e-6, maximum=1e9)
        if self.layers is not None:
            for layer in self.layers:
                validate_int("A shared layer", layer, maximum=MAX_LAYERS)
            object.__setattr__(self, "layers", tuple(sorted(set(self.layers))))
        if not isinstance(self.hardware, Hardware | None):
            raise KVPipeError(
                f"hardware is {self.hardware!r}, but it must be a Hardware. "
                "Pass parse_hardware(text)."
            )

    def get_sharing_budget(self, layer_count: int) -> int:
        """Return the maximum number of shared layers in a model of `layer_count` layers."""
        return layer_count // 4 if self.max_shared is None else self.max_shared

    @property
    def searches_shared_layers(self) -> bool:
        return self.layers is None and self.strategy == "exact"

    @property
    def with_1f1b_schedule(self) -> "PlanOptions":
        return replace(self, schedule="1f1b")

    @property
    def memory_gib(self) -> float | None:
        return self.device_memory or (self.hardware.memory if self.hardware else None)
