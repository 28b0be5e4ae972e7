"""The FLOPs, time and boundary bytes of stages that may start and stop inside a block.

A partition is given as `cuts` and `offsets` (its `slice_offsets`), and `shared` lists the shared
layers. A sliced stage costs as much as all sublayers that it touches, minus the matmuls of their
absent parts, plus a fixed overhead at each end that is sliced.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

from kvpipe_megatron.planning.boundary_payload import build_boundary_payload
from kvpipe_megatron.planning.cost import flops
from kvpipe_megatron.planning.cost.sublayer_costs import SublayerCosts
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import (
    StageBoundary,
    build_boundaries,
    get_attention_layers,
    get_touched_sublayers,
)
from kvpipe_megatron.planning.schedules.simulator import StageTime, unflatten_stage_times


def compute_removed_flops_per_token(model: ModelShape, shared_layers: Iterable[int]) -> int:
    """Return the forward FLOPs of the K/V projections that `shared_layers` remove from `model`."""
    layers = (model.layers[layer - 1] for layer in shared_layers)
    return sum(flops.compute_kv_projection_cost(each, model.hidden, 1).flops for each in layers)


def group_by_stage(cuts: Sequence[int], layers: Iterable[int]) -> list[tuple[int, ...]]:
    """Group `layers` by the stage of `cuts` on which their attention ends."""
    selected = set(layers)
    return [select_attention_layers(*span, selected) for span in pairwise(cuts)]


def select_attention_layers(start: int, end: int, layers: Collection[int]) -> tuple[int, ...]:
    """Return those of `layers` whose attention is one of the sublayers `range(start, end)`."""
    return tuple(filter(layers.__contains__, get_attention_layers(start, end))) if layers else ()


class CostModel(SublayerCosts):
    @cached_property
    def widths(self) -> tuple[int, ...]:
        return self.job.model.sublayer_widths

    def generate_absent_parts(
        self, start: StageBoundary, stop: StageBoundary
    ) -> Iterator[tuple[int, int, int]]:
        """Yield (sublayer, absent width, width) for each sliced end of a non-empty stage."""
        if start.offset and start < stop:
            yield start.sublayer, start.offset, self.widths[start.sublayer]
        if stop.offset and start < stop:
            width = self.widths[stop.sublayer]
            yield stop.sublayer, width - stop.offset, width

    def get_payload_bytes(
        self, boundary: StageBoundary, shared: Collection[int]
    ) -> tuple[int, int]:
        """Return the bytes of K/V and of the norm output in a transfer across `boundary`."""
        cut, offset = boundary
        later = cut + (offset > 0)
        is_read_later = self.next_attention[later] in shared
        if not offset:
            return is_read_later and self.get_kv_bytes(cut), 0
        group_count = self.widths[cut] if boundary.block == "attention" else 1
        is_shared = boundary.layer in shared
        payload = build_boundary_payload(boundary, group_count, is_shared, is_read_later)
        kv_bytes = self.get_kv_bytes(cut) * len(payload.kv_groups) // group_count
        return kv_bytes, payload.has_norm_output * self.get_hidden_bytes()

    def get_sliced_flops(
        self, stage: int, start: StageBoundary, stop: StageBoundary, shared: Collection[int]
    ) -> int:
        """Return the forward FLOPs per sequence of `stage`, over all of its devices."""
        first, end = get_touched_sublayers(start, stop)
        total = self.get_stage_flops(stage, first, end, select_attention_layers(first, end, shared))
        for sublayer, absent, width in self.generate_absent_parts(start, stop):
            layers = select_attention_layers(sublayer, sublayer + 1, shared)
            total -= self.get_stage_flops(-1, sublayer, sublayer + 1, layers) * absent // width
        return total

    def get_sliced_times(
        self, stage: int, start: StageBoundary, stop: StageBoundary, shared: Collection[int]
    ) -> tuple[int, ...]:
        """Return the flattened StageTime of each sequence chunk of `stage`."""
        first, end = get_touched_sublayers(start, stop)
        # A slice's overhead includes the packing of K/V.
        receives_kv = not start.offset and self.next_attention[start.sublayer] in shared
        sends_kv = not stop.offset and self.next_attention[stop.sublayer] in shared
        layers = select_attention_layers(first, end, shared)
        whole = self.get_chunk_times(stage, first, end, layers, receives_kv, sends_kv)
        if not (start.offset or stop.offset):
            return whole
        times, recompute_end = list(whole), self.get_recompute_end(first, end)
        for sublayer, absent, width in self.generate_absent_parts(start, stop):
            is_shared = sublayer % 2 == 0 and sublayer // 2 + 1 in shared
            divisible, overhead = self.get_slice_times(
                sublayer, is_shared, sublayer < recompute_end
            )
            times = [
                time - part * absent // width + extra
                for time, part, extra in zip(times, divisible, overhead, strict=True)
            ]
        if start.offset and self.hardware:
            byte_count = sum(self.get_payload_bytes(start, shared))
            times[2::4] = self.split_by_chunk(self.get_link_time(stage, first, byte_count))
        return tuple(times)

    def find_kv_crossings(self, cuts: Sequence[int], shared: Iterable[int]) -> list[bool]:
        """Return for each stage of `cuts` whether its first attention is shared."""
        shared_set = set(shared)
        return [self.next_attention[cut] in shared_set for cut in cuts[:-1]]

    def get_stage_times(
        self, cuts: Sequence[int], shared: Iterable[int], offsets: Sequence[int] = ()
    ) -> list[StageTime]:
        """Return a StageTime for each sequence chunk of each stage."""
        shared_set = set(shared)
        return [
            time
            for stage, span in enumerate(pairwise(build_boundaries(cuts, offsets)))
            for time in unflatten_stage_times(self.get_sliced_times(stage, *span, shared_set))
        ]


def get_cost_model(job: Job, options: PlanOptions) -> CostModel:
    """Return a cached CostModel of `job`. Its options are those of `options` that affect costs."""
    cost_options = PlanOptions(
        hardware=options.hardware,
        profile=options.profile,
        schedule=options.schedule,
        seq_chunks=options.seq_chunks,
    )
    return _build_cost_model(job, cost_options)


_build_cost_model = lru_cache(maxsize=8)(CostModel)
