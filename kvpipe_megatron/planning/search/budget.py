"""A search budget counted in steps, not seconds, so that results do not depend on the machine."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf

from kvpipe_megatron.planning.schedules.schedule import Schedule
from kvpipe_megatron.planning.schedules.simulator import get_simulation_cost

MAX_PHASE_STEPS = 300_000
MIN_SIMULATION_COST = 300  # in a small pipeline, the work around a simulation dominates
MIN_SIMULATIONS = 3
SHORT_PIPELINE = 8  # ranks. A longer pipeline has more to gain from a larger budget


def get_step_limit(schedule: Schedule, simulation_count: int, effort: int) -> int:
    """Return the steps of `simulation_count` simulations of `schedule`, capped by `effort`."""
    cost = max(MIN_SIMULATION_COST, get_simulation_cost(schedule))
    cap = max(MAX_PHASE_STEPS, MIN_SIMULATIONS * cost)
    return min(simulation_count * cost, max(1, effort) * cap)


class _BudgetExhausted(Exception):
    pass


class SearchBudget:
    """A step takes about a microsecond. Outside `limit_steps`, there is no limit."""

    def __init__(self) -> None:
        self._remaining_steps = inf

    @contextmanager
    def limit_steps(self, steps: int) -> Iterator[None]:
        """Exit the `with` block once it has consumed `steps`."""
        self._remaining_steps = steps
        with suppress(_BudgetExhausted):
            yield
        self._remaining_steps = inf

    def consume_steps(self, steps: int) -> None:
        self._remaining_steps -= steps
        if self._remaining_steps < 0:
            raise _BudgetExhausted
