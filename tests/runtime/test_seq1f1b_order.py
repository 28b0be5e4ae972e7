"""The action lists that the runtime executes, under transfers that block until they are matched."""

from collections import deque
from itertools import product

from kvpipe_megatron.planning.schedules.schedule import Action, build_1f1b_schedule
from kvpipe_megatron.planning.schedules.seq1f1b import (
    P2PAction,
    build_rank_actions,
    insert_p2p_actions,
)

SIZES = list(product(range(1, 9), range(1, 11), range(1, 7)))


def build_programs(pp, microbatches, chunk_count, forward_only=False):
    lists = [build_rank_actions(pp, rank, microbatches, chunk_count) for rank in range(pp)]
    selected = [
        [each for each in actions if not (forward_only and each.backward)] for actions in lists
    ]
    return [list(insert_p2p_actions(actions, pp)) for actions in selected]


def is_deadlock_free(steps_by_rank):
    """A transfer completes only while both of its ends are posted, and must name the same chunk."""
    queues = [deque(steps) for steps in steps_by_rank]
    posted = [set() for _ in queues]  # (is a send, direction is backward, unit)
    computed = set()
    progress = True
    while progress:
        progress = False
        for rank, queue in enumerate(queues):
            while queue and not posted[rank]:
                step, progress = queue.popleft(), True
                if isinstance(step, Action):
                    computed.add(step)
                    continue
                assert step.sends is None or step.sends in computed
                ends = [(True, step.sends), (False, step.receives)]
                posted[rank] = {
                    (is_send, end.backward, end.microbatch) for is_send, end in ends if end
                }
            for _, backward, unit in [end for end in posted[rank] if end[0]]:
                peer = posted[rank - 1 if backward else rank + 1]
                if (False, backward, unit) in peer:
                    peer.remove((False, backward, unit))
                    posted[rank].remove((True, backward, unit))
                    progress = True
    return not any(queues) and not any(posted)


def test_all_sizes_are_deadlock_free():
    assert all(
        is_deadlock_free(build_programs(*size, only)) for size in SIZES for only in (False, True)
    )


def test_control_with_unpaired_transfers_deadlocks():
    def split_p2p_action(step):
        is_pair = isinstance(step, P2PAction) and all(step)
        return [P2PAction(step.sends, None), P2PAction(None, step.receives)] if is_pair else [step]

    assert not is_deadlock_free(
        [[part for s in steps for part in split_p2p_action(s)] for steps in build_programs(2, 4, 2)]
    )


def test_action_order_and_uniqueness():
    for pp, microbatches, chunk_count in SIZES:
        for rank in range(pp):
            actions = build_rank_actions(pp, rank, microbatches, chunk_count)
            indices = {(unit, backward): index for index, (_, unit, backward) in enumerate(actions)}
            assert len(indices) == len(actions) == 2 * microbatches * chunk_count
            for first in range(0, microbatches * chunk_count, chunk_count):
                units = range(first, first + chunk_count)
                order = [indices[unit, False] for unit in units]
                order += [indices[unit, True] for unit in reversed(units)]
                assert order == sorted(order)


def test_single_chunk_matches_1f1b():
    assert (
        tuple(build_rank_actions(4, rank, 6, 1) for rank in range(4))
        == build_1f1b_schedule(4, 6).rank_actions
    )
