"""Plans for the report tests."""

from dataclasses import replace

from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.presets import PRESETS
from kvpipe_megatron.planning.sharing import Sharing


def build_plan(
    shared=(29, 30, 31, 32),
    *,
    layers=32,
    pp=8,
    virtual_stages=1,
    sublayer_counts=None,
    slice_offsets=(),
    microbatches=64,
    hardware=None,
    name="llama2-7b",
):
    """Return a plan for LLaMA2-7B's layers at 8K tokens, without a search."""
    model = PRESETS["llama2-7b"]
    job = Job(
        model=replace(model, name=name, layers=model.layers[:1] * layers),
        workload=Workload(seq_length=8192, microbatches=microbatches),
        partition=Partition.even(layers, pp, virtual_stages),
    )
    return Plan(
        job=job,
        partition=Partition(pp=pp, sublayer_counts=sublayer_counts, slice_offsets=slice_offsets)
        if sublayer_counts
        else job.partition,
        sharing=Sharing.from_layers(shared),
        options=PlanOptions(hardware=hardware and parse_hardware(hardware), layers=tuple(shared)),
    )
