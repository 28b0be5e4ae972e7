"""The published strategies, which choose shared layers without simulating anything."""

from itertools import pairwise

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.cost.cost_model import CostModel, group_by_stage
from kvpipe_megatron.planning.estimate import compute_imbalance, compute_stage_flops, sum_by_rank
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.sharing import find_unshareable_layers


def find_eligible_layers(model: ModelShape, min_depth: float) -> list[int]:
    """Return the layers of `model` that have a compatible source and lie past `min_depth`."""
    count, unshareable = len(model.layers), find_unshareable_layers(model)
    return [n for n in range(1, count + 1) if n / count > min_depth and n not in unshareable]


def select_balanced_layers(
    costs: CostModel, partition: Partition, options: PlanOptions
) -> list[int]:
    """Run Algorithm 1 on `partition`, limited by `options`. A rank's stages count as one.

    If `costs` has a profile, loads are times and not FLOPs: the paper's stage-time variant.
    """
    model, pp = costs.job.model, costs.job.partition.pp
    spans = enumerate(pairwise(partition.boundaries))
    chunk_times = [costs.get_sliced_times(stage, *span, ()) for stage, span in spans]
    times = [sum(each[::4] + each[1::4]) for each in chunk_times]
    loads = list(
        sum_by_rank(times if costs.profile else compute_stage_flops(costs, partition, ()), pp)
    )
    is_recomputed = costs.job.workload.recompute == "uniform"
    stages = group_by_stage(partition.cuts, find_eligible_layers(model, options.min_depth))
    unshared = [[layer for stage in stages[rank::pp] for layer in stage] for rank in range(pp)]
    shared: list[int] = []
    tolerance, max_shared = 1 + options.epsilon, options.get_sharing_budget(len(model.layers))
    while compute_imbalance(loads) > tolerance and len(shared) < max_shared:
        rank = pp - 1
        if loads[rank] * pp / sum(loads) <= tolerance:
            rank = max(reversed(range(pp)), key=loads.__getitem__)
        if not unshared[rank]:
            break
        shared.append(layer := unshared[rank].pop())
        saved_time = costs.get_sharing_saving(layer, is_recomputed)
        loads[rank] -= saved_time if costs.profile else costs.kv_projections[layer].flops
    return sorted(shared)


def select_pattern_layers(model: ModelShape, options: PlanOptions) -> list[int]:
    """Return the layers of `model` for `options.strategy` `uniform`, `bipolar` or `tail`."""
    eligible = find_eligible_layers(model, options.min_depth)
    count = min(options.get_sharing_budget(len(model.layers)), len(eligible))
    if count < (options.max_shared or 0):
        raise KVPipeError(
            f"max-shared is {options.max_shared}, and {options.strategy} shares exactly that many, "
            f"but only {len(eligible)} layers can be shared past min-depth {options.min_depth}. "
            "Lower max-shared or min-depth."
        )
    unshared_count = len(eligible) - count
    if options.strategy == "tail" or count < 2:
        return eligible[unshared_count:]
    if options.strategy == "uniform":
        return [eligible[step * (len(eligible) - 1) // (count - 1)] for step in range(count)]
    middle = min(unshared_count, sum(2 * layer <= len(model.layers) for layer in eligible))
    return eligible[middle : middle + count // 2] + eligible[unshared_count + count // 2 :]
