"""What a launch takes from a plan file, or from the record of the checkpoint that it loads."""

from argparse import Namespace
from dataclasses import replace

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_file import read_plan
from kvpipe_megatron.hosts.launch_checkpoint import Checkpoint
from kvpipe_megatron.planning.estimate import compute_step_time
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions, format_layers
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import fits_in_memory
from kvpipe_megatron.planning.restrictions import find_plan_blockers
from kvpipe_megatron.planning.sharing import build_sharing

_GRANULARITIES = ("off", "layers", "halves", "slices")  # from coarse to fine


def get_granularity(partition: Partition) -> str:
    """Return the coarsest value of `repartition` that can produce `partition`."""
    return (
        "slices" if partition.has_slices else "layers" if partition.has_whole_layers else "halves"
    )


def find_kept_partition(
    checkpoint: Checkpoint, job: Job, options: PlanOptions, args: Namespace
) -> Partition | None:
    """Return the partition of `checkpoint`, if the launch with `args` is to continue on it."""
    record, assigned = checkpoint.record, job.partition
    if record is None:
        return None
    stored, replaced = record.partition, record.replaced_partition
    if not (stored.has_same_shape(assigned) or (replaced and replaced.has_same_shape(assigned))):
        return None
    changes_schedule = stored.virtual_stages != assigned.virtual_stages
    if changes_schedule and args.kv_pipe_interleave == "keep":
        return None
    if checkpoint.partition_constraint and options.repartition == "auto":
        return stored if stored != assigned or replaced else None
    # `--repartition off --interleave auto` gives Megatron's even split over the virtual stages.
    is_even = changes_schedule and len(set(stored.sublayer_counts)) == 1
    coarsest = "off" if is_even and stored.has_whole_layers else get_granularity(stored)
    allowed = (None, "auto", *_GRANULARITIES[_GRANULARITIES.index(coarsest) :])
    if replaced != assigned or args.kv_pipe_repartition not in allowed:
        return None
    if checkpoint.partition_constraint:
        return stored

    # Any partition can load it. Plan again for a new run, or if the flags ask for more.
    finer = () if stored.has_slices else ("auto", *allowed[3:])
    requests_finer_cuts = args.kv_pipe_repartition in finer
    requests_interleaving = options.interleave == "auto" and not changes_schedule
    if (
        checkpoint.weights_only
        or args.kv_pipe is False
        or requests_finer_cuts
        or requests_interleaving
    ):
        return None
    stored_tp = checkpoint.model_arguments.get("tensor_model_parallel_size")
    if stored.has_slices and stored_tp != job.workload.tp:  # slice sizes depend on it
        return None
    return stored if _is_partition_reusable(stored, record.shared_layers, job, options) else None


def _is_partition_reusable(
    partition: Partition, shared_layers: tuple[int, ...], job: Job, options: PlanOptions
) -> bool:
    """The launch's settings or sizes may have changed since `partition` was planned."""
    try:
        sharing = build_sharing(job.model, shared_layers)
        plan = Plan(job=job, partition=partition, sharing=sharing, options=options)
        if find_plan_blockers(plan) or not fits_in_memory(plan):
            return False
        return compute_step_time(plan) <= compute_step_time(replace(plan, partition=job.partition))
    except KVPipeError:  # such as too few micro-batches for its virtual stages
        return False


def read_plan_file(
    args: Namespace, job: Job, options: PlanOptions
) -> tuple[PlanOptions, Partition | None]:
    """Return `options` with the file's layers and schedule, and its partition if layers move."""
    path = args.kv_pipe_plan
    stored = read_plan(path)
    if args.kv_pipe_schedule is None:
        options = replace(options, schedule=stored.options.schedule)
    if args.kv_pipe_seq_chunks is None:
        options = replace(options, seq_chunks=stored.options.seq_chunks)
    if args.kv_pipe_repartition is None:
        options = replace(options, repartition="off")  # the file is the complete plan
    moves_layers = stored.partition != stored.job.partition
    names = ["layers", "hidden size", *["PP", "virtual stages"] * moves_layers]
    names += ["TP", "KV groups and FFN sizes"] * stored.partition.has_slices
    stored_sizes, sizes = _get_sizes(stored.job), _get_sizes(job)
    for name in names:
        if stored_sizes[name] != sizes[name]:
            raise KVPipeError(
                f"The plan in {path} is for {name} {stored_sizes[name]}, but this launch has "
                f"{sizes[name]}. Plan again, or remove --kv-pipe-plan."
            )
    if options.layers not in (None, stored.sharing.layers):
        raise KVPipeError(
            f"The plan in {path} shares layers {format_layers(stored.sharing.layers)}, but the "
            f"flags request {format_layers(options.layers or ())}. Give only one of them."
        )
    options = replace(options, layers=stored.sharing.layers)
    return options, stored.partition if moves_layers else None


def _get_sizes(job: Job) -> dict[str, object]:
    return {
        "layers": len(job.model.layers),
        "hidden size": job.model.hidden,
        "PP": job.partition.pp,
        "virtual stages": job.partition.virtual_stages,
        "TP": job.workload.tp,
        "KV groups and FFN sizes": list(dict.fromkeys(job.model.sublayer_widths)),
    }
