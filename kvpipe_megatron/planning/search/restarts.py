"""New starting points for the local search, once it has reached a local optimum."""

import random

from kvpipe_megatron.planning.search.evaluator import Evaluator
from kvpipe_megatron.planning.search.local_search import LocalSearch
from kvpipe_megatron.planning.search.relaxation import Relaxation
from kvpipe_megatron.planning.search.rounding import generate_roundings
from kvpipe_megatron.planning.search.space import Candidate

SAMPLES_PER_RESTART = 4


class Restarts:
    def __init__(self, evaluator: Evaluator, search: LocalSearch, relaxation: Relaxation) -> None:
        """Restart `search` near `relaxation` and near the best candidate of `evaluator`."""
        self._evaluator, self._search, self._relaxation = evaluator, search, relaxation
        self._space, self._pp = evaluator.space, evaluator.space.costs.job.partition.pp
        self._random = random.Random(0).random  # the one method whose sequence Python guarantees

    def run_restarts(self, max_stalled_restarts: int) -> None:
        """Descend from the best of a few samples, until `max_stalled_restarts` gain nothing."""
        space, stalled_count = self._space, 0
        samplers = [self._sample_rounding] * (space.stage_count > self._pp)
        samplers += [self._sample_transfers] * (space.max_shared > 0 or not samplers)
        tried = {self._evaluator.best.candidate}
        while stalled_count < max_stalled_restarts:
            previous = self._evaluator.best
            sampler = samplers[stalled_count % len(samplers)]
            samples = (sampler() for _ in range(SAMPLES_PER_RESTART))
            ranked = sorted(map(self._search.reselect_shared_layers, samples))
            for candidate in [each for _, each in ranked if each not in tried][:1]:
                tried.add(candidate)
                self._search.improve_candidate(candidate)
            is_better = self._evaluator.best.value < previous.value
            stalled_count = 0 if is_better else stalled_count + 1

    def _sample_rounding(self) -> Candidate:
        """Round the relaxation after moving random work between each rank's stages."""
        space, pp, shares = self._space, self._pp, list(self._relaxation.shares)
        space.search_budget.consume_steps(60 * pp + 4 * space.stage_count)
        amplitude = self._random() * space.unit / len(space.costs.sublayers)
        spread = self._random()
        for first in range(0, len(shares) - pp, pp):
            common = 2 * self._random() - 1
            for stage in range(first, first + pp):
                change = amplitude * (common + spread * (2 * self._random() - 1))
                change = max(-shares[stage], min(change, shares[stage + pp]))
                shares[stage] += change
                shares[stage + pp] -= change
        perturbed = self._relaxation._replace(shares=tuple(shares))
        return next(generate_roundings(space, perturbed, self._evaluator.best.candidate.shared))

    def _sample_transfers(self) -> Candidate:
        """Move a layer or a sublayer between random stages of the best candidate, once or twice."""
        space, best = self._space, self._evaluator.best.candidate
        boundaries = list(best.boundaries)
        for _ in range(1 + (self._random() < 0.5)):
            source, target = (int(self._random() * space.stage_count) for _ in range(2))
            count = max(space.unit, 1 + (self._random() < 0.5)) * (1 if target < source else -1)
            for index in range(min(source, target) + 1, max(source, target) + 1):
                boundaries[index] = space.shift_by_sublayers(boundaries[index], count)
        return space.build_candidate(boundaries, best.shared)
