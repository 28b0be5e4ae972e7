"""Formatting of numbers, layers and jobs, in tables and plots."""

from collections.abc import Iterable
from itertools import pairwise

from kvpipe_megatron.planning.hardware import GIB
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.options import PlanOptions, format_layers
from kvpipe_megatron.planning.partition import Partition, Stage
from kvpipe_megatron.planning.plan import Plan

_PREFIXES = ("", "K", "M", "G", "T", "P", "E")


def escape_unprintable(text: str) -> str:
    """Return `text` with its control characters escaped, so that no terminal interprets them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural_suffix}"


def format_percent(fraction: float, digits: int = 2) -> str:
    return f"{round(100 * fraction, digits) + 0.0:.{digits}f}%"  # + 0.0 turns -0.0 into 0.0


def format_time_change(saving: float, digits: int = 2) -> str:
    """Return a step-time `saving`, which may be negative, as `1.50% less` or `1.50% more`."""
    return f"{format_percent(abs(saving), digits)} {'less' if saving >= 0 else 'more'}"


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


def format_gib(byte_count: int) -> str:
    return f"{byte_count / GIB:.1f}" if byte_count >= GIB else f"{byte_count / GIB:.3f}"


def format_bytes(byte_count: int) -> str:
    power = min(max(byte_count.bit_length() - 1, 10) // 10, len(_PREFIXES) - 1)
    return f"{byte_count / 1024**power:.4g} {_PREFIXES[power]}iB"


def select_flops_unit(largest: int) -> tuple[int, str]:
    """Return the divisor and the name of the unit in which `largest` has one to three digits."""
    power = min((len(str(largest)) - 1) // 3, len(_PREFIXES) - 1)
    return 1000**power, f"{_PREFIXES[power]}FLOP"


def format_layer_list(layers: Iterable[int], max_length: int | None = None) -> str:
    """Return `layers` as a list that can wrap, truncated between items to `max_length`."""
    text = format_layers(layers).replace(",", ", ")
    if max_length is None or len(text) <= max_length:
        return text
    return text[: max_length - 3].rpartition(" ")[0] + " ..."


def format_stage_layers(stage: Stage) -> str:
    """Return where `stage` starts and ends, as in `5-8`, `4m-8a` or `4m[128:]-8a[:3]`.

    `8a` is layer 8's attention and `8m` its MLP. Brackets hold KV groups or FFN columns.
    """
    if not stage.sublayers:
        return "none"
    first, last = stage.sublayers[0], stage.sublayers[-1]
    start, stop = stage.start.offset, stage.stop.offset
    if first == last:
        return _format_sublayer(first, start, stop)
    starts_inside, stops_inside = start or first % 2, stop or not last % 2
    if first // 2 == last // 2:
        starts_inside = stops_inside = starts_inside or stops_inside
    labels = (
        _format_sublayer(first, start, 0) if starts_inside else str(first // 2 + 1),
        _format_sublayer(last, 0, stop) if stops_inside else str(last // 2 + 1),
    )
    return "-".join(dict.fromkeys(labels))


def _format_sublayer(sublayer: int, start: int, stop: int) -> str:
    bounds = f"[{start or ''}:{stop or ''}]" if start or stop else ""
    return f"{sublayer // 2 + 1}{'am'[sublayer % 2]}{bounds}"


def compute_layers_per_stage(partition: Partition, model: ModelShape) -> list[float]:
    """Return the layers of `model` on each stage of `partition`. A sublayer counts as a half."""
    widths = model.sublayer_widths
    positions = [
        index + (offset and offset / widths[index]) for index, offset in partition.boundaries
    ]
    counts = (round((stop - start) / 2, 4) for start, stop in pairwise(positions))
    return [int(count) if count.is_integer() else count for count in counts]


def format_layers_per_stage(partition: Partition, model: ModelShape) -> str:
    """Return `compute_layers_per_stage(partition, model)` as `4.26, 3.74`."""
    return ", ".join(f"{round(count, 2):g}" for count in compute_layers_per_stage(partition, model))


def format_granularity(plan: Plan) -> str:
    """Return the `repartition` value that the boundaries of `plan` need."""
    if plan.partition.has_whole_layers:
        return "off" if plan.partition == plan.job.partition else "layers"
    return "slices" if plan.partition.has_slices else "halves"


def format_virtual_stages(partition: Partition) -> str:
    """Return the interleaving of `partition` as a phrase."""
    count = partition.virtual_stages
    return f"{count} virtual stages" if count > 1 else "no interleaving"


def format_min_gain(options: PlanOptions) -> str:
    return f"when each shared layer must save {100 * options.min_gain:g}% (min-gain)"


def format_job_summary(job: Job) -> str:
    """Return the main sizes of `job`, and those that differ from Megatron's defaults."""
    workload, partition = job.workload, job.partition
    sizes = {"TP": workload.tp, "CP": workload.cp, "EP": workload.ep, "DP": workload.dp}
    recompute = {
        "selective": "selective recompute",
        "uniform": "full recompute",
        "block": f"recompute of {format_count(workload.recompute_layers, 'layer')} a stage",
    }
    batch_size = f" of {workload.micro_batch_size}" if workload.micro_batch_size > 1 else ""
    parts = [
        format_count(len(job.model.layers), "layer"),
        f"PP {partition.pp}",
        f"{partition.virtual_stages} virtual stages" if partition.virtual_stages > 1 else None,
        *(f"{name} {size}" for name, size in sizes.items() if size > 1),
        f"sequence {workload.seq_length}",
        format_count(workload.microbatches, "micro-batch", "es") + batch_size,
        recompute.get(workload.recompute),
    ]
    return f"{escape_unprintable(job.model.name)}: {', '.join(filter(None, parts))}"
