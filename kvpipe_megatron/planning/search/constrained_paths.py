"""Finds a path through a layered graph that keeps several sums within their limits.

Constraints are added one at a time and limits only ever fall, so
an edge or a path that has been ruled out stays ruled out.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import sub
from typing import Generic, TypeVar

from kvpipe_megatron.planning.search.budget import SearchBudget

SOURCE, SINK = 0, 1
_UNREACHABLE = 2**512

Label = TypeVar("Label")


@dataclass(slots=True, eq=False)
class Edge(Generic[Label]):
    tail: int
    head: int
    label: Label
    order: int = 0
    # Per constraint: what this edge adds to the shortest path from its tail to SINK.
    reduced_costs: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Constraint(Generic[Label]):
    costs: Callable[[int, list[Label]], list[int]]  # of one level's edges, given its number
    limit: Callable[[], int]
    min_cost: int = 0  # the shortest path's sum
    edge_count: int = 0  # the size of the graph when it was last applied


class ConstrainedPaths(Generic[Label]):
    def __init__(
        self, levels: list[list[Edge[Label]]], node_count: int, budget: SearchBudget
    ) -> None:
        """A path takes one edge of each level, from SOURCE to SINK. Earlier edges go first."""
        self._levels, self._node_count, self._budget = levels, node_count, budget
        self._constraints: list[Constraint[Label]] = []
        self._last_path: list[Edge[Label]] = []
        for level in levels:
            for order, edge in enumerate(level):
                edge.order = order
        self._size = sum(map(len, levels))

    def add_constraint(self, constraint: Constraint[Label]) -> None:
        self._constraints.append(constraint)
        for level in self._levels:
            for edge in level:
                edge.reduced_costs.append(0)
        self._apply_constraint(len(self._constraints) - 1)

    def __iter__(self) -> Iterator[list[Label]]:
        """Paths that meet every constraint. The caller must rule each out before the next."""
        while self._propagate_constraints() and self._find_next_path():
            yield [edge.label for edge in self._last_path]

    def _propagate_constraints(self) -> bool:
        """Fewer edges make every bound tighter, which removes more edges."""
        repeat = True
        while repeat:
            repeat = False
            for index, constraint in enumerate(self._constraints):
                if 0 < 5 * self._size < 4 * constraint.edge_count:
                    self._apply_constraint(index)
                    repeat = True
        return self._size > 0

    def _apply_constraint(self, index: int) -> None:
        """Drop each edge whose shortest path violates constraint `index`."""
        constraint, levels = self._constraints[index], self._levels
        self._budget.consume_steps(self._size + 4 * len(levels))
        cost_to_sink = [_UNREACHABLE] * self._node_count
        cost_to_sink[SINK] = 0
        for level_index in reversed(range(len(levels))):
            costs = constraint.costs(level_index, [edge.label for edge in levels[level_index]])
            for edge, cost in zip(levels[level_index], costs, strict=True):
                edge.reduced_costs[index] = cost = cost + cost_to_sink[edge.head]
                if cost < cost_to_sink[edge.tail]:
                    cost_to_sink[edge.tail] = cost
        constraint.min_cost = cost_to_sink[SOURCE]
        slack = constraint.limit() - constraint.min_cost
        cost_from_source = [_UNREACHABLE] * self._node_count
        cost_from_source[SOURCE] = 0
        for level_index, level in enumerate(levels):
            levels[level_index] = kept = []
            for edge in level:
                edge.reduced_costs[index] = reduced_cost = (
                    edge.reduced_costs[index] - cost_to_sink[edge.tail]
                )
                total = cost_from_source[edge.tail] + reduced_cost
                if total <= slack:
                    kept.append(edge)
                    if total < cost_from_source[edge.head]:
                        cost_from_source[edge.head] = total
        constraint.edge_count = self._size = sum(map(len, levels))

    def _find_next_path(self) -> bool:
        """Continue depth first from the last path to the next that meets every constraint."""
        out_edges: dict[int, list[Edge[Label]]] = {}
        for level in self._levels:
            for edge in level:
                out_edges.setdefault(edge.tail, []).append(edge)
        for edge in self._last_path:  # no path that starts as the last did may take an earlier edge
            out_edges[~edge.tail] = [
                e for e in out_edges.get(edge.tail, ()) if e.order >= edge.order
            ]
        slacks = [constraint.limit() - constraint.min_cost for constraint in self._constraints]
        step = 1 + len(slacks) // 12
        path: list[Edge[Label]] = []
        stack = [
            (
                iter(out_edges.get(~SOURCE if self._last_path else SOURCE, ())),
                slacks,
                bool(self._last_path),
            )
        ]
        while stack:
            edges, slacks, is_on_last_path = stack[-1]
            del path[len(stack) - 1 :]
            for edge in edges:
                self._budget.consume_steps(step)
                remaining = list(map(sub, slacks, edge.reduced_costs))
                if min(remaining, default=0) < 0:
                    continue
                is_on_last_path = is_on_last_path and edge is self._last_path[len(path)]
                path.append(edge)
                if edge.head == SINK:
                    self._last_path = path
                    return True
                following = out_edges.get(~edge.head if is_on_last_path else edge.head, ())
                stack.append((iter(following), remaining, is_on_last_path))
                break
            else:
                stack.pop()
        return False
