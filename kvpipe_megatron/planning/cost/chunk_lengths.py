"""Seq1F1B's chunk lengths. Later tokens attend to more keys, so later chunks are shorter."""

from bisect import bisect_left
from collections import Counter
from itertools import pairwise
from math import lcm

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost import flops
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions

_ALIGNMENT = 64  # tokens; kernels run faster on multiples of it


def compute_chunk_lengths(job: Job, options: PlanOptions) -> tuple[int, ...]:
    """Split a sequence of `job` into `options.seq_chunks` of equal FLOPs; () under 1F1B."""
    if options.schedule != "seq1f1b":
        return ()
    model, workload, count = job.model, job.workload, options.seq_chunks
    length = workload.seq_length
    step = workload.tp if workload.sequence_parallel else 1
    if length % step or length < count * step:
        raise KVPipeError(
            f"A sequence of {length} tokens cannot be cut into {count} chunks that are multiples "
            f"of {step}. Lower seq-chunks, or change the sequence length."
        )
    if length >= 8 * count * lcm(step, _ALIGNMENT):
        step = lcm(step, _ALIGNMENT)
    layer_counts, head_flops = Counter(model.layers), flops.compute_head_flops(job) // length

    def get_prefix_flops(token_count: int) -> int:
        return head_flops * token_count + sum(
            layer_count * sublayer.flops
            for layer, layer_count in layer_counts.items()
            for sublayer in flops.compute_sublayer_costs(layer, model.hidden, token_count)
        )

    ends = [0]
    for chunk in range(1, count):
        # Each end leaves room for the chunks after it.
        choices = range(ends[-1] + step, length - (count - chunk) * step + 1, step)
        target = get_prefix_flops(length) * chunk // count
        index = bisect_left(choices, target, key=get_prefix_flops)
        nearest = choices[max(0, index - 1) : index + 1]
        ends.append(min((abs(get_prefix_flops(end) - target), end) for end in nearest)[1])
    return tuple(end - start for start, end in pairwise([*ends, length]))
