"""Profiles a job on a model of three layers: an unshared one, a KV source and a shared one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.profile import PartProfile, Profile, get_profiled_sizes
from kvpipe_megatron.tools.profiling.launch import (
    Measurement,
    build_profile_arguments,
    measure_parts,
)

_PARTS_OUTSIDE_LAYERS = ("embedding", "head", "packing", "transfer", "overhead")


def measure_profile(job: Job, arguments: Mapping[str, Any], steps: int) -> Profile:
    """Time `steps` training steps of `job`, whose Megatron arguments are `arguments`."""
    return build_profile(job, measure_job(job, arguments, steps))


def measure_job(job: Job, arguments: Mapping[str, Any], steps: int) -> Measurement:
    """Like `measure_profile`, but return the measurement of every part of the three layers."""
    return measure_parts(build_profile_arguments(get_profiled_sizes(job), arguments, 3, [3]), steps)


def build_profile(job: Job, measurement: Measurement) -> Profile:
    """Summarise the `measurement` that `measure_job` returned for `job`."""
    parts = measurement.parts
    outside_layers = {name: parts[name, 0] for name in _PARTS_OUTSIDE_LAYERS}
    # Its second interval lies between the passes, on top of the other parts' saved activations.
    outside_layers["overhead"] = replace(outside_layers["overhead"], transient_bytes=0)
    return Profile(
        device=measurement.device,
        software=measurement.software,
        sizes=get_profiled_sizes(job),
        attention=_average_times(parts["attention", 1], parts["attention", 2]),
        shared_attention=parts["attention", 3],
        mlp=_average_times(parts["mlp", 1], parts["mlp", 3]),  # layer 2's also stacks K/V
        update=measurement.update,
        attention_slice=_compute_slice_cost(measurement, "attention"),
        mlp_slice=_compute_slice_cost(measurement, "mlp"),
        sequence_chunk=_compute_chunk_cost(measurement),
        **outside_layers,
    )


def _average_times(part: PartProfile, other_part: PartProfile) -> PartProfile:
    return replace(
        part,
        forward_ns=(part.forward_ns + other_part.forward_ns) // 2,
        backward_ns=(part.backward_ns + other_part.backward_ns) // 2,
    )


def _compute_slice_cost(measurement: Measurement, block: str) -> PartProfile | None:
    if (f"cut {block}", 0) not in measurement.parts:
        return None
    return _subtract_parts(measurement, f"cut {block}", f"uncut {block}")


def _compute_chunk_cost(measurement: Measurement) -> PartProfile:
    from kvpipe_megatron.tools.profiling.sequence_chunks import CHUNK_COUNT  # it imports Megatron

    extra = _subtract_parts(measurement, "separate chunks", "batched chunks")
    forward_ns, backward_ns = (
        ns // (CHUNK_COUNT - 1) for ns in (extra.forward_ns, extra.backward_ns)
    )
    return PartProfile(
        forward_ns=forward_ns, backward_ns=backward_ns, kept_bytes=0, transient_bytes=0
    )


def _subtract_parts(measurement: Measurement, name: str, baseline_name: str) -> PartProfile:
    """Timing noise can exceed the difference, so each field is at least 0."""
    part, baseline = (vars(measurement.parts[each, 0]) for each in (name, baseline_name))
    return PartProfile(**{field: max(0, part[field] - baseline[field]) for field in part})
