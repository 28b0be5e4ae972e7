"""Evaluates many linear functions of the stages at once, such as the known critical paths.

Each function's value is one 64-bit lane of a Python integer. Adding two such integers adds all
lanes, which is far faster than a loop over a list.
"""

import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import mul

Path = tuple[tuple[int, ...], ...]  # by stage, a coefficient for each field of the stage's vector

_LANE_BITS = 64
_VALUE_BITS = 36  # of a typical value after scaling, which leaves room for much larger ones


class PathPool:
    def __init__(self, typical_value: int, paths: Iterable[Path] = ()) -> None:
        """Hold `paths`, whose values are of the order of `typical_value`."""
        self._shift = max(0, typical_value.bit_length() - _VALUE_BITS)
        self._paths = dict.fromkeys(paths)
        self._ones = _pack_lanes([1] * len(self._paths))
        self.columns = [
            [_pack_lanes(field) for field in zip(*stage, strict=True)]
            for stage in zip(*self._paths, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._paths)

    def add_path(self, path: Path) -> None:
        if path in self._paths:
            return
        position = _LANE_BITS * len(self._paths)
        self._paths[path] = None
        self._ones |= 1 << position
        self.columns = self.columns or [[0] * len(counts) for counts in path]
        for columns, counts in zip(self.columns, path, strict=True):
            for field, count in enumerate(counts):
                if count:
                    columns[field] |= count << position

    def scale_vector(self, vector: Iterable[int]) -> list[int]:
        """Return `vector` in the lanes' unit. Its dot product with a stage's `columns` is lanes."""
        return [value >> self._shift for value in vector]

    def get_total_lanes(self, vectors: Iterable[Sequence[int]]) -> int:
        """Return the lanes for one vector on each stage."""
        values = self.scale_vector(chain.from_iterable(vectors))
        return sum(map(mul, chain.from_iterable(self.columns), values))

    def get_constant_lanes(self, value: int) -> int:
        return self._ones * (value >> self._shift)

    def get_limit_test(self, limit: int) -> tuple[int, int]:
        """Return `bias` and `mask`: `(lanes + bias) & mask` is 0 if no lane exceeds `limit`."""
        mask = self._ones << (_LANE_BITS - 1)
        return mask - self._ones - self.get_constant_lanes(limit), mask

    def get_maximum(self, lanes: int) -> int:
        """Return the largest value in `lanes`."""
        return max(self._unpack_lanes(lanes)) << self._shift

    def get_longest_path(self, lanes: int) -> Path:
        """Return the first path with the largest value in `lanes`."""
        values = self._unpack_lanes(lanes)
        return list(self._paths)[values.index(max(values))]

    def _unpack_lanes(self, lanes: int) -> "array[int]":
        bit_count = len(self._paths) * _LANE_BITS
        values = array("Q", (lanes & ((1 << bit_count) - 1)).to_bytes(bit_count // 8, "little"))
        if sys.byteorder == "big":
            values.byteswap()
        return values


def _pack_lanes(values: Iterable[int]) -> int:
    lanes = array("Q", values)
    if sys.byteorder == "big":
        lanes.byteswap()
    return int.from_bytes(lanes, "little")
