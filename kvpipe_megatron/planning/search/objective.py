"""The objective of `exact`, as one integer that also breaks ties."""

from collections.abc import Sequence
from operator import eq, sub

from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.search.space import Candidate


class Objective:
    """A plan's score is `time_weight` times its step time, plus a penalty for each stage.

    Each term outweighs the sum of all after it: step time with min-gain for each shared layer,
    shared layers, slices, crossings, shallowness (so a trailing run is best), empty stages, and
    distance from the host's partition.
    """

    def __init__(self, costs: CostModel, min_gain: float, baseline_step_time: int) -> None:
        job = costs.job
        self._costs, self._host_cuts = costs, job.partition.cuts
        self._layers = layers = len(job.model.layers)
        stages = len(job.partition.sublayer_counts)
        self.baseline_step_time = baseline_step_time
        self.shared_layer_cost = round(min_gain * self.baseline_step_time)
        self._empty = (2 * layers + 2) * stages
        self._shallow = self._empty * (stages + 1)
        self._crossing = self._shallow * layers**2
        self._slice = self._crossing * stages
        self._shared = self._slice * stages
        self.time_weight = self._shared * (layers + 1)
        # One micro-batch spends at most bounds[s] / 2**32 of a step on the first s stages.
        self.prefix_time_bounds = bounds = [0]
        for _ in range(stages):
            latency = bounds[-1] if costs.schedule.sequence_chunk_count == 1 else 0
            bounds.append(bounds[-1] - (latency - 2**32) // job.workload.microbatches)

    def get_stage_penalty(
        self, stage: int, start: int, end: int, shared: Sequence[int], crossing: bool
    ) -> int:
        return (
            self._get_sharing_penalty(shared)
            + crossing * self._crossing
            + (start == end) * self._empty
            + abs(start - self._host_cuts[stage])
            + 2 * (start % 2)
        )

    def compute_score(self, candidate: Candidate, step_time: int) -> int:
        """Return the score of `candidate`, which includes all stage penalties."""
        cuts, shared, offsets = candidate
        crossing_count = sum(self._costs.find_kv_crossings(cuts, shared)) if shared else 0
        return (
            step_time * self.time_weight
            + self._get_sharing_penalty(shared)
            + (len(offsets) - offsets.count(0)) * self._slice
            + crossing_count * self._crossing
            + sum(map(eq, candidate.boundaries, candidate.boundaries[1:])) * self._empty
            + sum(map(abs, map(sub, cuts, self._host_cuts)))
            + 2 * sum(cut % 2 for cut in cuts)
        )

    def _get_sharing_penalty(self, shared: Sequence[int]) -> int:
        per_layer = self.shared_layer_cost * self.time_weight + self._shared
        return len(shared) * per_layer + (len(shared) * self._layers - sum(shared)) * self._shallow

    def get_max_step_time(self, score: int, shared_count: int) -> int:
        """Return the longest step of a plan with `shared_count` layers and at most `score`."""
        return score // self.time_weight - shared_count * self.shared_layer_cost
