"""Simulates a schedule. An action starts when its rank is idle and its input has arrived.

`times` always has one StageTime for each sequence chunk of each stage. Durations are integers in
any one unit, so that every machine computes the same result.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, product
from operator import mul
from typing import NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.schedules.schedule import Action, Schedule

CriticalPath = tuple[tuple[int, ...], ...]  # by stage, a count for each field of each StageTime


class StageTime(NamedTuple):
    forward: int
    backward: int
    link: int = 0  # one transfer between this stage and the previous one, in either direction
    update: int = 0  # the optimizer step. It needs the gradient norm, so it waits for every rank


class SimulationResult(NamedTuple):
    """The step time, and how often the critical path includes each field of each StageTime.

    The path exists for any durations, so its length is a lower bound on any other step time.
    """

    time: int
    path: tuple[StageTime, ...]


# An action in the dependency graph: the node before it on its rank, the node that produces its
# input, and the indices of its duration and its input's transfer in the flattened stage times.
# Nodes count from 1; 0 is the start of the step. A NamedTuple would be slower to unpack.
_Node = tuple[int, int, int, int]


@lru_cache(maxsize=6)
def _build_dependency_graph(schedule: Schedule) -> tuple[list[Action], list[_Node], list[int]]:
    """Return the actions in an order that can run, their nodes, and each rank's last node."""
    _validate_actions(schedule)
    pp, chunk_count = len(schedule.rank_actions), schedule.sequence_chunk_count
    stride = 4 * chunk_count
    no_transfer = stride * schedule.stage_count
    node_ids: dict[tuple[int, int, bool], int] = {}
    nodes: list[_Node] = []
    order: list[Action] = []
    next_index, last_node = [0] * pp, [0] * pp
    blocked_ranks: dict[tuple[int, int, bool], int] = {}
    ready_ranks = list(range(pp))
    while ready_ranks:
        rank = ready_ranks.pop()
        actions = schedule.rank_actions[rank]
        while next_index[rank] < len(actions):
            action = stage, microbatch, backward = actions[next_index[rank]]
            base = stride * stage + 4 * (microbatch % chunk_count)
            if not backward:
                source, transfer = (stage - 1, microbatch, False), base + 2
            elif stage < schedule.stage_count - 1:
                source, transfer = (stage + 1, microbatch, True), base + stride + 2
            else:
                source, transfer = (stage, microbatch, False), no_transfer
            producer = node_ids.get(source) if source[0] >= 0 else 0
            if producer is None:
                blocked_ranks[source] = rank
                break
            transfer = transfer if producer else no_transfer
            nodes.append((last_node[rank], producer, base + backward, transfer))
            order.append(action)
            node_ids[action] = last_node[rank] = len(nodes)
            next_index[rank] += 1
            if action in blocked_ranks:
                ready_ranks.append(blocked_ranks.pop(action))
    if blocked_ranks:
        source, rank = next(iter(blocked_ranks.items()))
        raise KVPipeError(
            f"The schedule deadlocks: rank {rank} waits for {Action(*source)}, which cannot run. "
            "Order each action after the one that produces its input."
        )
    return order, nodes, sorted(last_node)


def _validate_actions(schedule: Schedule) -> None:
    pp = len(schedule.rank_actions)
    for rank, actions in enumerate(schedule.rank_actions):
        indices = range(schedule.microbatch_count * schedule.sequence_chunk_count)
        expected = set(product(range(rank, schedule.stage_count, pp), indices, (False, True)))
        if len(actions) != len(expected) or expected != set(actions):
            raise KVPipeError(
                f"The {len(actions)} actions of rank {rank} are not the {len(expected)} of its "
                "stages. List each forward and backward pass exactly once."
            )


def _compute_end_times(
    nodes: list[_Node], times: Sequence[int], has_links: bool = True
) -> list[float]:
    """Floats are faster than large integers, and exact up to 2**53."""
    durations = list(map(float, times))
    end_times = [0.0]
    if not has_links:  # this loop takes most of a plan's time, and free links simplify it
        for previous, producer, duration, _ in nodes:
            idle = end_times[previous]
            arrival = end_times[producer]
            end_times.append((idle if idle > arrival else arrival) + durations[duration])
        return end_times
    for previous, producer, duration, transfer in nodes:
        idle = end_times[previous]
        arrival = end_times[producer] + durations[transfer]
        end_times.append((idle if idle > arrival else arrival) + durations[duration])
    return end_times


def _flatten_stage_times(times: Iterable[Sequence[int]]) -> list[int]:
    return [*chain.from_iterable(times), 0]


def unflatten_stage_times(values: Sequence[int]) -> Iterator[StageTime]:
    """Yield a StageTime for every four `values`."""
    return map(StageTime, values[::4], values[1::4], values[2::4], values[3::4])


def get_simulation_cost(schedule: Schedule) -> int:
    """Return the search steps that computing stage times and simulating `schedule` take."""
    return sum(map(len, schedule.rank_actions)) // 12 + 6 * schedule.stage_count


def simulate_step(schedule: Schedule, times: Sequence[StageTime]) -> SimulationResult:
    """Return the duration and the critical path of one step of `schedule` with these `times`."""
    step_time, counts = _simulate_durations(schedule, _flatten_stage_times(times))
    return SimulationResult(step_time, tuple(unflatten_stage_times(counts)))


def simulate_stages(schedule: Schedule, times: Iterable[Sequence[int]]) -> tuple[int, CriticalPath]:
    """As `simulate_step`, but `times` and the path have one flat sequence for each stage."""
    step_time, counts = _simulate_durations(schedule, _flatten_stage_times(times))
    return step_time, tuple(zip(*[iter(counts)] * (4 * schedule.sequence_chunk_count), strict=True))


def _simulate_durations(schedule: Schedule, durations: list[int]) -> tuple[int, list[int]]:
    _, nodes, last_nodes = _build_dependency_graph(schedule)
    end_times = _compute_end_times(nodes, durations, has_links=any(durations[2::4]))
    counts = [0] * len(durations)
    node_id = max(last_nodes, key=end_times.__getitem__)
    while node_id:
        previous, producer, duration, transfer = nodes[node_id - 1]
        counts[duration] += 1
        if end_times[previous] > end_times[producer] + durations[transfer]:
            node_id = previous
        else:
            counts[transfer] += 1
            node_id = producer
    step_time = sum(map(mul, counts, durations))
    if any(durations[3::4]):
        pp, chunk_count = len(schedule.rank_actions), schedule.sequence_chunk_count
        rank_updates = [
            [4 * i + 3 for i in range(len(durations) // 4) if i // chunk_count % pp == rank]
            for rank in range(pp)
        ]
        for index in max(rank_updates, key=lambda indices: sum(durations[i] for i in indices)):
            step_time += durations[index]
            counts[index] = 1
    return step_time, counts[:-1]


def replay_step(
    schedule: Schedule, durations: Mapping[Action, int], link_times: Sequence[int] = ()
) -> int:
    """Return the step time of `schedule` if each action takes its entry of `durations`.

    `link_times` has the `StageTime.link` of each sequence chunk of each stage. The default is 0.
    """
    order, nodes, _ = _build_dependency_graph(schedule)
    links = link_times or [0] * (schedule.stage_count * schedule.sequence_chunk_count)
    flat = _flatten_stage_times([StageTime(0, 0, link) for link in links])
    nodes = [(node[0], node[1], index, node[3]) for index, node in enumerate(nodes, len(flat))]
    return int(max(_compute_end_times(nodes, flat + [durations[action] for action in order])))


def compute_action_spans(
    schedule: Schedule, times: Sequence[StageTime]
) -> list[tuple[Action, int, int]]:
    """Return each action of `schedule` with its start and end, given the stage `times`."""
    (order, nodes, _), durations = _build_dependency_graph(schedule), _flatten_stage_times(times)
    spans = zip(order, nodes, _compute_end_times(nodes, durations)[1:], strict=True)
    return [(action, int(end) - durations[node[2]], int(end)) for action, node, end in spans]


def compute_steady_period(times: Sequence[StageTime]) -> float:
    """Return the time per micro-batch of 1F1B without a flush, given the stage `times`.

    Any n adjacent stages finish n micro-batches per round trip, and the slowest such cycle decides.
    """
    round_trips = list(accumulate((f + b + 2 * link for f, b, link, _ in times), initial=0))
    return max(
        (round_trips[end] - round_trips[start] - 2 * times[start].link) / (end - start)
        for end in range(1, len(round_trips))
        for start in range(end)
    )
