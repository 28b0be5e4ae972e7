"""The time of each part of a model over the first `token_count` tokens of a sequence.

The time of a sequence chunk is the difference between the tables at its two ends.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from kvpipe_megatron.planning.cost import flops
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.profile import PartProfile, Profile

ActionTimes = tuple[int, int]  # forward, backward
_ZERO = (0, 0)


class TimingTable(NamedTuple):
    forward: list[int]  # prefix sums over the sublayers
    backward: list[int]
    kv: dict[int, ActionTimes]  # by layer, what sharing it removes
    fixed: list[ActionTimes]  # by stage, the time without any sublayer; zero for stage -1
    packing: ActionTimes  # forward on the stage that sends K/V, backward on the one that receives
    reduction: int  # the tensor-parallel all-reduce in each sublayer's forward and backward time
    slice_overhead: list[ActionTimes]  # on each side of a cut inside an attention, and an MLP


def compute_prefix_sums(values: Iterable[int]) -> list[int]:
    return list(accumulate(values, initial=0))


def build_table_from_flops(
    job: Job, token_count: int, reduction_time: int, cut_time: int
) -> TimingTable:
    """Return the table of `job` for `token_count` tokens.

    `reduction_time` is that of one tensor-parallel all-reduce over a whole sequence. A cut inside
    a block adds `cut_time` in each direction.
    """
    workload = job.workload
    reduction_time = reduction_time * token_count // workload.seq_length

    def get_times(block: flops.BlockCost) -> ActionTimes:
        recomputed = block.core_flops if workload.recompute == "selective" else 0
        communication = block.residuals * reduction_time
        return block.flops + communication, 2 * block.flops + communication + recomputed

    sublayers, kv_costs = flops.compute_model_costs(job.model, token_count)
    head = flops.BlockCost(flops=flops.compute_head_flops(job) // workload.seq_length * token_count)
    fixed = [_ZERO] * len(job.partition.sublayer_counts)
    fixed[-1] = get_times(head + flops.compute_mtp_cost(job, token_count))
    times = map(get_times, sublayers), map(get_times, kv_costs)
    return _build_table(*times, fixed, _ZERO, reduction_time, [(cut_time, cut_time)] * 2)


def build_table_from_profile(
    job: Job, profile: Profile, token_count: int, chunk_count: int, reduction_time: int
) -> TimingTable:
    """Scale `profile` to `token_count` by FLOPs. Each of `chunk_count` chunks adds the overhead."""
    model, seq_length = job.model, job.workload.seq_length

    def get_times(
        part: PartProfile, share: int = token_count, total: int = seq_length
    ) -> ActionTimes:
        return part.forward_ns * share // total, part.backward_ns * share // total

    attention_flops = (
        flops.compute_sublayer_costs(model.layers[0], model.hidden, count)[0].flops
        for count in (token_count, seq_length)
    )
    communication = (reduction_time * token_count // seq_length,) * 2
    attention = _add_times(get_times(profile.attention, *attention_flops), communication)
    mlp = _add_times(get_times(profile.mlp), communication)
    if profile.sequence_chunk:  # measured for a whole layer
        share = chunk_count * seq_length - token_count  # a whole sequence's time includes it once
        chunk_overhead = get_times(profile.sequence_chunk, share, 2 * seq_length)
        attention, mlp = _add_times(attention, chunk_overhead), _add_times(mlp, chunk_overhead)
    # With few K/V heads, the saving can be smaller than the measurement noise.
    unshared, shared = get_times(profile.attention), get_times(profile.shared_attention)
    kv = max(0, unshared[0] - shared[0]), max(0, unshared[1] - shared[1])
    transfer = get_times(profile.transfer) if job.partition.pp > 1 else _ZERO
    overhead = _add_times(get_times(profile.overhead, chunk_count, 1), transfer)
    fixed = [overhead] * len(job.partition.sublayer_counts)
    fixed[0] = _add_times(fixed[0], get_times(profile.embedding))
    fixed[-1] = _add_times(fixed[-1], get_times(profile.head))
    count = len(model.layers)
    times, packing = ([attention, mlp] * count, [kv] * count), get_times(profile.packing)
    # A version 1 profile has no slices. Packing K/V is the most similar work that it has.
    cuts = [
        get_times(cut or profile.packing) for cut in (profile.attention_slice, profile.mlp_slice)
    ]
    return _build_table(*times, fixed, packing, communication[0], cuts)


def _add_times(first: ActionTimes, second: ActionTimes) -> ActionTimes:
    return first[0] + second[0], first[1] + second[1]


def _build_table(
    sublayers: Iterable[ActionTimes],
    kv: Iterable[ActionTimes],
    fixed: list[ActionTimes],
    packing: ActionTimes,
    reduction: int,
    cut_overheads: list[ActionTimes],
) -> TimingTable:
    forward, backward = map(compute_prefix_sums, zip(*sublayers, strict=True))
    halved = [(times[0] // 2, times[1] // 2) for times in cut_overheads]
    kv_by_layer = dict(enumerate(kv, 1))
    return TimingTable(forward, backward, kv_by_layer, [*fixed, _ZERO], packing, reduction, halved)
