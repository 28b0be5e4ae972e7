"""Chooses among the fastest plans of each kind, so that every change meets its minimum gain."""

from collections.abc import Iterable
from typing import NamedTuple

from kvpipe_megatron.planning.search.space import Candidate

GRANULARITIES = ("off", "layers", "halves", "slices")  # from coarse to fine


class ScoredCandidate(NamedTuple):
    """Lower is better."""

    overflow: int  # bytes past the memory limit
    value: int  # the step time, plus the costs of the chosen shared layers and virtual stages
    granularity: int  # the index of the coarsest of GRANULARITIES that has the candidate's cuts
    virtual_stages: int
    step_time: int
    changes_model: bool  # it shares layers that the planner chose
    candidate: Candidate


def select_candidate(
    candidates: Iterable[ScoredCandidate], min_move_gain: int, are_slices_requested: bool
) -> tuple[ScoredCandidate, int]:
    """Return the best of `candidates` that meets its minimum gains, and by how much it does.

    Each granularity must save `min_move_gain` over the coarser ones. If `are_slices_requested`,
    slices must save it only over the host's partition.
    """
    pool = sorted(set(candidates))
    pool = [scored for scored in pool if scored.overflow == pool[0].overflow]
    unshared = [scored.value for scored in pool if not scored.changes_model]
    # A plan whose sharing misses min-gain does not block a move.
    pool = [s for s in pool if not s.changes_model or all(s.value < value for value in unshared)]

    def get_slack(scored: ScoredCandidate) -> int:
        slacks = [value - 1 - scored.value for value in unshared if scored.changes_model]
        is_exempt = are_slices_requested and GRANULARITIES[scored.granularity] == "slices"
        coarser = [other for other in pool if other.granularity < scored.granularity]
        slacks += [other.value - 1 - scored.value for other in coarser[:1]]
        for other in [each for each in coarser if not (is_exempt and each.granularity)][:1]:
            # It may reach the gain in step time, or by sharing fewer layers.
            gain = max(other.step_time - scored.step_time, other.value - scored.value)
            slacks.append(gain - min_move_gain)
        return min(slacks, default=0)

    best = next(scored for scored in pool if get_slack(scored) >= 0)
    return best, get_slack(best)
