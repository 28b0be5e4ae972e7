"""MindSpeed's block recompute, which may not cover the first `recompute_num_layers` of a stage."""

from dataclasses import replace

from kvpipe_megatron.formats.argument_reader import ArgumentReader
from kvpipe_megatron.inputs.megatron.partition import (
    FIRST_STAGE_LAYERS,
    LAST_STAGE_LAYERS,
    MINDSPEED_STAGE_ARGUMENTS,
)
from kvpipe_megatron.planning.job import Workload
from kvpipe_megatron.planning.partition import Partition

UNEVEN_STAGE_ARGUMENTS = (FIRST_STAGE_LAYERS, LAST_STAGE_LAYERS, *MINDSPEED_STAGE_ARGUMENTS)
# Set while a launch on MindSpeed-LLM is planned: True from 26.2. Otherwise that is assumed.
IS_PERIODIC_ARGUMENT = "block_recompute_is_periodic"


def adapt_block_recompute(
    workload: Workload, reader: ArgumentReader, partition: Partition
) -> Workload:
    """Return `workload` with the layers that the host recomputes under `partition`."""
    if workload.recompute != "block":
        return workload
    if reader.get_bool("enable_recompute_layers_per_pp_rank"):
        # The virtual stages divide the count. Rounding down keeps the memory estimate a bound.
        layer_count = workload.recompute_layers // partition.virtual_stages
        if not layer_count:
            return replace(workload, recompute="none", recompute_layers=1)
        workload = replace(workload, recompute_layers=layer_count)
    is_mindspeed = any(map(reader.is_set, MINDSPEED_STAGE_ARGUMENTS))
    if reader.get_bool(IS_PERIODIC_ARGUMENT, is_mindspeed) and any(
        map(reader.is_set, UNEVEN_STAGE_ARGUMENTS)
    ):
        even_stage_size = sum(partition.sublayer_counts) // 2 // len(partition.sublayer_counts)
        return replace(workload, recompute_period=even_stage_size or None)
    return workload
