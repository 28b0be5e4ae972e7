"""A dual simplex method for small dense programs whose constraints are added one at a time.

It uses only IEEE arithmetic in a fixed order, so every machine gets the same solution.
"""

from collections.abc import Sequence

from kvpipe_megatron.planning.search.budget import SearchBudget

_TOLERANCE = 1e-9
_MAX_SUM = 1e3  # bounds the first solution; the caller scales its optimum to about 1


class PackingProgram:
    """Maximizes `sum(x)` for `x >= 0`, subject to constraints `dot(coefficients, x) <= limit`.

    The variables have the labels 0 to `size - 1`, and each constraint's slack has the next label.
    A row `[*coefficients, value]` means: basic variable = value - dot(coefficients, nonbasic).
    """

    def __init__(self, size: int, budget: SearchBudget) -> None:
        self._size, self._budget = size, budget
        self._nonbasic = list(range(size))
        self._basic: list[int] = []
        self._rows: list[list[float]] = []
        # Slightly unequal weights break the ties on which the simplex method could cycle.
        self._objective = [*(-1 + 1e-7 * index / size for index in range(size)), 0.0]
        self._next_label = size
        self.add_constraint([1.0] * size, _MAX_SUM)
        self._pivot_tableau(0, 0)

    def add_constraint(self, coefficients: Sequence[float], limit: float) -> None:
        """Require `dot(coefficients, x) <= limit` from the next call of `solve_program` on."""
        size = self._size
        row = [*(coefficients[i] if i < size else 0.0 for i in self._nonbasic), limit]
        for label, basic_row in zip(self._basic, self._rows, strict=True):
            if label < size:
                factor = coefficients[label]
                row = [a - factor * b for a, b in zip(row, basic_row, strict=True)]
        self._budget.consume_steps(len(self._rows) * (1 + size // 30))
        self._rows.append(row)
        self._basic.append(self._next_label)
        self._next_label += 1

    def solve_program(self) -> list[float] | None:
        """Return the optimal `x`, or None if rounding errors have made the program infeasible."""
        while True:
            values = [row[-1] for row in self._rows]
            if min(values) >= -_TOLERANCE:
                break
            index = values.index(min(values))
            entries = enumerate(self._rows[index][:-1])
            ratios = [(self._objective[i] / -a, i) for i, a in entries if a < -_TOLERANCE]
            if not ratios:
                return None
            self._pivot_tableau(index, min(ratios)[1])
        solution = [0.0] * self._size
        for label, value in zip(self._basic, values, strict=True):
            if label < self._size:
                solution[label] = max(0.0, value)
        self._drop_slack_constraints()
        return solution

    def _drop_slack_constraints(self) -> None:
        """Keep the tableau small. The caller adds a constraint again if it is violated later."""
        slack = [i for i, label in enumerate(self._basic) if label >= self._size]
        slack.sort(key=lambda index: self._rows[index][-1])
        for index in sorted(slack[4 + self._size // 4 :], reverse=True):
            del self._rows[index], self._basic[index]

    def _pivot_tableau(self, index: int, column: int) -> None:
        self._budget.consume_steps(len(self._rows) * (1 + self._size // 30))
        pivot = self._rows[index][column]
        pivot_row = [value / pivot for value in self._rows[index]]
        pivot_row[column] = 1 / pivot
        rows = [*self._rows, self._objective]
        for i, row in enumerate(rows):
            if factor := row[column]:
                row[column] = 0.0
                rows[i] = [a - factor * b for a, b in zip(row, pivot_row)]  # noqa: B905 (hot loop)
        rows[index] = pivot_row
        *self._rows, self._objective = rows
        self._basic[index], self._nonbasic[column] = self._nonbasic[column], self._basic[index]
