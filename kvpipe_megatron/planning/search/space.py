"""The search space: the allowed cuts, and the layers that each stage may share."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise, starmap
from operator import mul
from typing import NamedTuple

from kvpipe_megatron.planning.cost.cost_model import CostModel
from kvpipe_megatron.planning.cost.memory import get_memory_model
from kvpipe_megatron.planning.cost.sublayer_costs import get_attention_sublayer
from kvpipe_megatron.planning.cost.timing_tables import compute_prefix_sums
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.model import Attention, Mlp
from kvpipe_megatron.planning.partition import StageBoundary, build_boundaries, get_attention_layers
from kvpipe_megatron.planning.restrictions import (
    get_recompute_segment_layers,
    has_experts,
    lacks_layer_spec,
)
from kvpipe_megatron.planning.search.budget import SearchBudget

MLP_ALIGNMENT = 128  # columns per tensor-parallel rank, for which matmuls are efficient
LARGE_HIDDEN_SIZE = 2048  # a smaller model's alignment shrinks to give MIN_MLP_CUT_COUNT per MLP
MIN_MLP_CUT_COUNT = 16
MIN_ALIGNMENT = 8
MAX_SMALL_SIZE = 100  # stages x sublayers


class Candidate(NamedTuple):
    cuts: tuple[int, ...]
    shared: tuple[int, ...]
    offsets: tuple[int, ...] = ()  # as `Partition.slice_offsets`

    @classmethod
    def from_boundaries(
        cls, boundaries: Sequence[StageBoundary], shared: tuple[int, ...]
    ) -> "Candidate":
        cuts, offsets = zip(*boundaries, strict=True)
        return cls(cuts, shared, offsets[1:-1] if any(offsets) else ())

    @property
    def boundaries(self) -> tuple[StageBoundary, ...]:
        return _build_cached_boundaries(self.cuts, self.offsets)


_build_cached_boundaries = lru_cache(maxsize=64)(build_boundaries)


class SharingCandidates(NamedTuple):
    """The layers that a range of sublayers can share."""

    given: tuple[int, ...]
    ranked: tuple[int, ...]  # the optional layers: those that save most first, then the deepest
    saved: list[int]  # the time saved by the first n of them


class SearchSpace:
    def __init__(
        self,
        costs: CostModel,
        repartition: str,
        *,
        given: Sequence[int] = (),
        optional: Sequence[int] = (),
        max_shared: int = 0,
        memory_limit: int | None = None,
        sliceable: Sequence[bool] = (),
    ) -> None:
        """Every plan shares the `given` layers and at most `max_shared` of the `optional` ones.

        With `repartition="slices"`, it may cut inside the sublayers for which `sliceable` is set.
        """
        job = costs.job
        self.costs, self.repartition = costs, repartition
        self.given, self.optional = tuple(sorted(given)), tuple(sorted(optional))
        self.max_shared = min(max_shared, len(optional))
        self.host_cuts = job.partition.cuts
        self.host_candidate = Candidate(self.host_cuts, self.given)
        self.stage_count = len(self.host_cuts) - 1
        self.memory_limit = memory_limit or 0
        self.memory = get_memory_model(costs) if memory_limit else None
        segment_layers = get_recompute_segment_layers(job)
        can_cut = repartition in ("halves", "slices") and segment_layers == 1
        self.unit = 1 if can_cut else 2 * segment_layers  # the sublayers between adjacent cuts
        self.alignments = [0] * len(costs.sublayers)  # by sublayer; 0 if it cannot be sliced
        if can_cut and repartition == "slices":
            self.alignments = list(map(mul, compute_slice_alignments(job), sliceable))
        self.has_slices = any(self.alignments)
        self.slice_overhead = costs.get_mean_slice_overhead() if self.has_slices else 0
        self.is_continuous = self.has_slices and not self.slice_overhead
        self.is_stock = self.unit > 1 and not self.max_shared  # the search is for a layout alone
        self._needs_mlp = can_cut and has_experts(job)
        self.is_small = is_small_job(job)
        # Interleaving has too many critical paths for branch and bound.
        is_tractable = self.is_small or job.partition.virtual_stages == 1 or repartition == "off"
        self.is_enumerable = is_tractable and not self.has_slices
        self.search_budget = SearchBudget()
        self.get_sharing_candidates = cache(self._rank_sharing_candidates)

    def count_optional_layers(self, candidate: Candidate) -> int:
        """Return the number of optional layers that `candidate` shares."""
        return len(candidate.shared) - len(self.given)

    def get_allowed_cuts(self, boundary: int) -> range:
        """Return the cuts where stage `boundary` may start. As in a layout, it may be empty."""
        if self.repartition == "off" or boundary in (0, self.stage_count):
            return range(self.host_cuts[boundary], self.host_cuts[boundary] + 1)
        return range(0, self.host_cuts[-1] + 1, self.unit)

    def is_stage_allowed(self, start: StageBoundary, stop: StageBoundary) -> bool:
        """Return whether the runtime can build the stage from `start` to `stop`."""
        if start == stop:
            return not start.offset
        return not (self._needs_mlp and lacks_layer_spec(start, stop))

    def is_allowed(self, candidate: Candidate) -> bool:
        if not (self._needs_mlp or candidate.offsets):
            return True
        return all(starmap(self.is_stage_allowed, pairwise(candidate.boundaries)))

    def build_candidate(
        self, boundaries: Sequence[StageBoundary], shared: tuple[int, ...]
    ) -> Candidate:
        """Return the candidate at `boundaries`. An invalid stage grows to the end of a layer."""
        allowed = [boundaries[0]]
        for boundary in boundaries[1:]:
            start, stop = allowed[-1], max(allowed[-1], boundary)
            is_allowed = self.is_stage_allowed(start, stop)
            allowed.append(stop if is_allowed else StageBoundary(2 * start.layer))
        return Candidate.from_boundaries(allowed, shared)

    def shift_by_sublayers(self, boundary: StageBoundary, count: int) -> StageBoundary:
        """Return the `count`-th start of a sublayer after `boundary`, or before it if negative."""
        sublayer = boundary.sublayer + count + (count < 0 < boundary.offset)
        return StageBoundary(min(max(0, sublayer), self.host_cuts[-1]))

    def shift_by_slice_step(self, boundary: StageBoundary, direction: int) -> StageBoundary:
        """Return the next allowed boundary after `boundary`, or before it if `direction` is -1."""
        sublayer, offset = boundary
        if direction < 0 and not offset:
            sublayer -= 1
            offset = self.costs.widths[sublayer]
        if not (0 <= sublayer < len(self.alignments) and (alignment := self.alignments[sublayer])):
            return self.shift_by_sublayers(boundary, direction)
        offset = (offset + (alignment if direction > 0 else -1)) // alignment * alignment
        is_inside = offset < self.costs.widths[sublayer]
        return StageBoundary(sublayer, offset) if is_inside else StageBoundary(sublayer + 1)

    def generate_selections(self, start: int, end: int, count: int) -> Iterator[tuple[int, ...]]:
        """Yield the undominated choices of `count` optional layers in `range(start, end)`.

        Only the first attention layer can cause a crossing, so there are at most two: the best
        without it, and the best with it if that saves more.
        """
        given, ranked, saved = self.get_sharing_candidates(start, end)
        first = self.costs.next_attention[start]
        if first in ranked[:count] and count < len(ranked):
            yield given + tuple(layer for layer in ranked[: count + 1] if layer != first)
            index = ranked.index(first)
            if saved[index + 1] - saved[index] == saved[count + 1] - saved[count]:
                return
        yield given + ranked[:count]

    def can_stage_fit(self, stage: int, start: int, end: int, shared: Sequence[int]) -> bool:
        """Return False only if `stage` alone is too large for its device."""
        if self.memory is None:
            return True
        return self.memory.get_stage_lower_bound(stage, start, end, shared) <= self.memory_limit

    def _rank_sharing_candidates(self, start: int, end: int) -> SharingCandidates:
        recompute_end = self.costs.get_recompute_end(start, end)
        savings = {
            layer: self.costs.get_sharing_saving(
                layer, get_attention_sublayer(layer) < recompute_end
            )
            for layer in reversed(_filter_attention_layers(self.optional, start, end))
        }
        ranked = tuple(sorted(savings, key=savings.__getitem__, reverse=True))
        saved = compute_prefix_sums(map(savings.__getitem__, ranked))
        given = _filter_attention_layers(self.given, start, end)
        self.search_budget.consume_steps(3 + len(ranked) // 2 + len(given) // 4)
        return SharingCandidates(given, ranked, saved)


def is_small_job(job: Job) -> bool:
    """Return whether `job` is small enough that an exact search is always quick."""
    return len(job.partition.sublayer_counts) * 2 * len(job.model.layers) <= MAX_SMALL_SIZE


def compute_slice_alignments(job: Job) -> list[int]:
    """Return by sublayer the multiple of KV groups or FFN columns at which `job` is sliced."""
    tp, is_large = job.workload.tp, job.model.hidden >= LARGE_HIDDEN_SIZE

    def get_slice_alignment(block: object) -> int:
        if isinstance(block, Attention):
            group_columns = block.heads // block.kv_heads * block.head_size
            return tp * (-(-MLP_ALIGNMENT // group_columns) if is_large else 1)
        if isinstance(block, Mlp):
            power_of_two = 1 << (block.ffn // (tp * MIN_MLP_CUT_COUNT)).bit_length() >> 1
            return tp * (
                MLP_ALIGNMENT if is_large else min(max(MIN_ALIGNMENT, power_of_two), MLP_ALIGNMENT)
            )
        return 0

    alignments = (
        get_slice_alignment(block)
        for layer in job.model.layers
        for block in (layer.mixer, layer.mlp)
    )
    pairs = zip(alignments, job.model.sublayer_widths, strict=True)
    return [alignment if alignment < width and width % tp == 0 else 0 for alignment, width in pairs]


def _filter_attention_layers(layers: tuple[int, ...], start: int, end: int) -> tuple[int, ...]:
    stage_layers = get_attention_layers(start, end)
    return layers[bisect_left(layers, stage_layers.start) : bisect_left(layers, stage_layers.stop)]
