"""What a plan may need of a job, and the settings that block it."""

from collections.abc import Iterable
from enum import Flag, auto
from typing import NamedTuple

from kvpipe_megatron.errors import KVPipeError


class Capability(Flag):
    MOVE = auto()
    CUT = auto()
    SHARE = auto()
    SEQ1F1B = auto()
    SLICE_ATTENTION = auto()
    SLICE_MLP = auto()
    INTERLEAVE = auto()  # changing the number of virtual stages


NONE = Capability(0)
SLICES = Capability.SLICE_ATTENTION | Capability.SLICE_MLP
# These run KV-Pipe's code in each step. The others only set the host's own layer assignment.
RUNTIME = Capability.CUT | Capability.SHARE | Capability.SEQ1F1B | SLICES
ALL = Capability.MOVE | Capability.INTERLEAVE | RUNTIME
# What blocks a key also blocks its value.
_DEPENDENTS = {Capability.CUT: SLICES, Capability.MOVE: Capability.INTERLEAVE}
_DESCRIPTIONS = {
    Capability.MOVE: "moving layers",
    Capability.CUT: "cutting inside a layer",
    SLICES: "slicing an attention or MLP",
    Capability.SLICE_ATTENTION: "slicing an attention",
    Capability.SLICE_MLP: "slicing an MLP",
    Capability.SHARE: "sharing K/V",
    Capability.SEQ1F1B: "Seq1F1B",
    Capability.INTERLEAVE: "changing the number of virtual stages",
}


class UnsupportedFeature(NamedTuple):
    name: str
    value: str
    reason: str
    blocks: Capability
    is_search_only: bool = False  # it limits the planner's choice, and never an explicit request

    def __str__(self) -> str:
        return (
            f"{self.name} is {self.value}, which rules out "
            f"{format_capabilities(self.blocks)}: {self.reason}"
        )


class UnsupportedFeatureError(KVPipeError):
    """A plan needs a capability that the job's settings block."""

    features: tuple[UnsupportedFeature, ...] = ()


def add_dependents(blocked: Capability) -> Capability:
    """Return `blocked` together with the capabilities that need one of them."""
    for capability, dependents in _DEPENDENTS.items():
        if capability in blocked:
            blocked |= dependents
    return blocked


def format_capabilities(blocked: Capability) -> str:
    """Return the `blocked` capabilities as a phrase, without those that the others imply."""
    descriptions = []
    for capabilities, description in _DESCRIPTIONS.items():
        if capabilities in blocked:
            descriptions.append(description)
            blocked &= ~add_dependents(capabilities)
    *first, last = descriptions
    return f"{', '.join(first)} and {last}" if first else last


def get_allowed_capabilities(features: Iterable[UnsupportedFeature]) -> Capability:
    """Return the capabilities that none of `features` blocks."""
    allowed = ALL
    for feature in features:
        allowed &= ~add_dependents(feature.blocks)
    return allowed


def select_blocking_features(
    features: Iterable[UnsupportedFeature], required: Capability
) -> tuple[UnsupportedFeature, ...]:
    """Return the `features` that block part of `required`, each narrowed to that part."""
    narrowed = (item._replace(blocks=add_dependents(item.blocks) & required) for item in features)
    return tuple(dict.fromkeys(feature for feature in narrowed if feature.blocks))


def select_violations(
    features: Iterable[UnsupportedFeature], required: Capability
) -> tuple[UnsupportedFeature, ...]:
    """Return the `features` for which a plan that needs `required` is rejected."""
    return select_blocking_features(
        (item for item in features if not item.is_search_only), required
    )


def validate_capabilities(
    features: Iterable[UnsupportedFeature], required: Capability, *, suffix: str = ""
) -> None:
    """Raise one error, ending in `suffix`, for all `features` that block part of `required`."""
    if blocking := select_violations(features, required):
        blocked = format_capabilities(~get_allowed_capabilities(blocking))
        causes = "".join(f"{feature}.\n" for feature in blocking)
        settings = "those settings" if len(blocking) > 1 else "that setting"
        error = UnsupportedFeatureError(
            f"{causes}Change {settings}, or train without {blocked}.{suffix}"
        )
        error.features = blocking
        raise error
