"""The allowed stage boundaries, located by the work that lies before them."""

from bisect import bisect_right
from collections.abc import Collection

from kvpipe_megatron.planning.cost.timing_tables import compute_prefix_sums
from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.search.space import SearchSpace


class WorkAxis:
    def __init__(self, space: SearchSpace, shared: Collection[int]) -> None:
        """Measure the boundaries of `space` in forward plus backward time, with `shared` layers."""
        self._space, self._widths = space, space.costs.widths
        times = space.costs.get_sublayer_times()
        for layer in shared:
            times[2 * layer - 2] -= space.costs.get_sharing_saving(layer, False)
        self._prefix = compute_prefix_sums(times)
        self.total, self.end = self._prefix[-1], StageBoundary(len(times))

    def get_work(self, boundary: StageBoundary) -> int:
        """Return the work before `boundary`."""
        sublayer, offset = boundary
        work = self._prefix[sublayer]
        if offset:
            work += (self._prefix[sublayer + 1] - work) * offset // self._widths[sublayer]
        return work

    def find_bracket(
        self, work: int, can_slice: bool = True
    ) -> tuple[StageBoundary, StageBoundary]:
        """Return the last allowed boundary up to `work`, and the first after it."""
        if not 0 <= work < self.total:
            return (StageBoundary(0),) * 2 if work < 0 else (self.end,) * 2
        sublayer, unit = bisect_right(self._prefix, work) - 1, self._space.unit
        if can_slice and (alignment := self._space.alignments[sublayer]):
            start, stop = self._prefix[sublayer : sublayer + 2]
            offset = (
                (work - start) * self._widths[sublayer] // (stop - start) // alignment * alignment
            )
            below = StageBoundary(sublayer, offset)
            return below, self._space.shift_by_slice_step(below, 1)
        sublayer -= sublayer % unit
        return StageBoundary(sublayer), min(self.end, StageBoundary(sublayer + unit))

    def find_nearest_boundary(self, work: int, can_slice: bool = True) -> StageBoundary:
        """Return the allowed boundary nearest to `work`. It is not a slice unless `can_slice`."""
        below, above = self.find_bracket(work, can_slice)
        return below if 2 * work <= self.get_work(below) + self.get_work(above) else above

    def shift_by_work(self, boundary: StageBoundary, work: int) -> StageBoundary:
        """Return the allowed boundary that is nearest to `work` after `boundary`."""
        return self.find_nearest_boundary(self.get_work(boundary) + work)

    def find_farthest_boundary(
        self, origin: StageBoundary, capacity: int, direction: int
    ) -> StageBoundary:
        """Return the other end of the largest stage at `origin` that takes at most `capacity`."""
        overhead, start, side = self._space.slice_overhead, self.get_work(origin), direction < 0
        limit = start + direction * (capacity - overhead * (origin.offset > 0)) - side
        edge = self.find_bracket(limit, can_slice=False)[side]
        sliced = self.find_bracket(limit - direction * overhead)[side]
        # The next stage pays for a slice too.
        is_worthwhile = direction * (self.get_work(sliced) - self.get_work(edge)) > overhead
        return (min if side else max)(origin, sliced if is_worthwhile else edge)
