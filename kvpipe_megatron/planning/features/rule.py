"""A row of the feature table, and the conditions and reasons that several rows use."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvpipe_megatron.planning.capabilities import Capability

# Values of the setting `host`. It, `megatron_core_series`, `incompatible_hooks`, `script_model` and
# `has_encoder` are derived from a job, and are not the host's own arguments.
MEGATRON_LM, MINDSPEED_LLM, MINDSPEED = "Megatron-LM", "MindSpeed-LLM", "MindSpeed"

OTHER_STRUCTURE = "it builds layers of another structure"
UNVERIFIED = "that combination's gradients have not been verified"
WHOLE_BATCH = "it is computed over a whole micro-batch, and sequence chunks would change it"
KV_CACHE = "its inference caches every layer's K/V"

GetSetting = Callable[[str], Any]  # returns None for a setting that the host does not have
Predicate = Callable[[Any, GetSetting], object]


class Condition(NamedTuple):
    text: str  # for docs/compatibility.md
    applies: Predicate


IS_SET = Condition("set", lambda value, get_setting: value)
ABOVE_ONE = Condition("above 1", lambda value, get_setting: value != 1)


class Rule:
    """Each of the space-separated `names` rules out `blocks`, for `reason`, under `condition`.

    Args:
        names: in the host's arguments or its TransformerConfig, on any version.
        host: the only host that the rule applies to, or None for all.
        has_costs: False if the planner cannot even estimate such a model.
        is_search_only: True if an explicit request is validated on the built model instead.
    """

    def __init__(
        self,
        names: str,
        blocks: Capability,
        reason: str,
        condition: Condition = IS_SET,
        *,
        host: str | None = None,
        has_costs: bool = True,
        is_search_only: bool = False,
    ) -> None:
        self.names, self.blocks, self.reason = tuple(names.split()), blocks, reason
        self.condition, self.applies = condition
        self.host, self.has_costs, self.is_search_only = host, has_costs, is_search_only


def match_value(blocked: str) -> Condition:
    """Return the condition that a setting equals `blocked`."""
    return Condition(blocked, lambda value, get_setting: value == blocked)


def match_values_except(*allowed: str) -> Condition:
    """Return the condition that a setting is none of `allowed`."""
    text = " or ".join(filter(None, (", ".join(allowed[:-1]), allowed[-1])))
    return Condition(f"not {text}", lambda value, get_setting: value not in allowed)


def match_series_before(minor: int, condition: Condition = IS_SET) -> Condition:
    """Return `condition`, limited to megatron-core before 0.`minor`."""
    prefix = "" if condition is IS_SET else f"{condition.text}, "
    return Condition(
        f"{prefix}before 0.{minor}",
        lambda value, get_setting: (
            is_series_before((0, minor), get_setting) and condition.applies(value, get_setting)
        ),
    )


def is_series_before(series: tuple[int, int], get_setting: GetSetting) -> bool:
    """Return whether megatron-core predates `series`. `kvpipe plan` assumes that it does not."""
    return (get_setting("megatron_core_series") or series) < series
