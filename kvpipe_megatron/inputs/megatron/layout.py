"""Parse Megatron's --pipeline-model-parallel-layout."""

import re
import reprlib
from typing import NoReturn

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.limits import MAX_LAYERS, MAX_STAGES
from kvpipe_megatron.planning.partition import Partition

_MAX_EXPANDED_LENGTH = 4 * (MAX_LAYERS + MAX_STAGES)


def parse_layout(text: str, pp: int) -> Partition:
    """Return the partition over `pp` ranks that the layout string `text` describes."""
    expanded_length = 0

    def raise_error(rule: str) -> NoReturn:
        raise KVPipeError(f"The pipeline layout is {reprlib.repr(text)}, but {rule}.")

    def expand_repetition(match: re.Match[str]) -> str:
        nonlocal expanded_length
        expanded_length += len(match[1]) * int(match[2])
        if expanded_length > _MAX_EXPANDED_LENGTH:
            raise_error(f"the limits are {MAX_LAYERS} layers and {MAX_STAGES} stages")
        return match[1] * int(match[2])

    expanded = text.replace(",", "")
    for repetition in (r"\(([^()]+)\)\*([0-9]{1,9})", r"(.)\*([0-9]{1,9})"):
        expanded = re.sub(repetition, expand_repetition, expanded)
    if not re.fullmatch(r"\|*E[t|]*(m[m|]*)?L\|*", expanded):
        raise_error("it must be E, a t for each layer, any m, then L, with | between the stages")
    stages = expanded.split("|")
    if "E" not in stages[0] or "L" not in stages[-1] or "m" in "".join(stages[:-1]):
        raise_error(
            "the planner needs E on the first stage, and every m and L on the last; move them"
        )
    return Partition.from_layer_counts(pp, [stage.count("t") for stage in stages])
