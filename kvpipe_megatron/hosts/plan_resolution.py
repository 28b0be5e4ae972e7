"""Resolves a launch: the host's arguments to a Job, that to a Plan, and that to a KVPipeConfig."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.formats.plan_options import OPTION_FIELDS, parse_plan_options
from kvpipe_megatron.hosts import stored_plans
from kvpipe_megatron.hosts.argument_validator import ArgumentValidator
from kvpipe_megatron.hosts.hardware_detection import detect_accelerator
from kvpipe_megatron.hosts.host import Host, validate_settings
from kvpipe_megatron.hosts.job_reader import add_restrictions, read_launch_job
from kvpipe_megatron.hosts.launch_checkpoint import (
    Checkpoint,
    describe_repartition_steps,
    validate_checkpoint_load,
)
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.inputs.megatron.settings import describe_trained_weights
from kvpipe_megatron.planning import capabilities
from kvpipe_megatron.planning.capabilities import Capability, UnsupportedFeature
from kvpipe_megatron.planning.hardware import Hardware
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.planner import make_plan, reserve_headroom
from kvpipe_megatron.planning.restrictions import find_plan_blockers, get_requested_capabilities
from kvpipe_megatron.planning.sharing import build_sharing
from kvpipe_megatron.runtime.config import KVPipeConfig

_REPARTITION = Capability.MOVE | Capability.CUT | Capability.INTERLEAVE


@dataclass(frozen=True, kw_only=True)
class Launch:
    plan: Plan
    origin: str | None  # where the shared layers were stored, if they were not planned now
    kv_pipe_config: KVPipeConfig
    detected_hardware: Hardware | None  # None on CPU, or if the flags give the hardware


class PlanningSkipped(Exception):
    """The job cannot be planned, and nothing was requested, so the host runs it unchanged."""


def validate_flags(args: Namespace) -> None:
    """Reject contradictory KV-Pipe flags in `args`."""
    names = (*OPTION_FIELDS, "kv_pipe_plan", "kv_pipe_drop_kv_weights")
    given = [name for name in names if getattr(args, name) is not None]
    if given and args.kv_pipe is None:
        raise KVPipeError(
            f"{format_flag(given[0])} is given without --kv-pipe, so it would do nothing. "
            "Add --kv-pipe, or --no-kv-pipe to train without it."
        )
    options = _read_options(args, kv_pipe_profile=None)  # a file may be missing on one node only
    if args.kv_pipe and args.kv_pipe_seq_chunks is not None and options.schedule != "seq1f1b":
        raise KVPipeError(
            f"--kv-pipe-seq-chunks is {args.kv_pipe_seq_chunks}, but only Seq1F1B has chunks. "
            "Add --kv-pipe-schedule seq1f1b, or remove --kv-pipe-seq-chunks."
        )


def validate_requested_capabilities(args: Namespace, host: Host) -> None:
    """Reject flags in `args` that `host` cannot follow, for a launch that has no plan."""
    if args.kv_pipe:
        options = _read_options(args, kv_pipe_profile=None)
        validate_settings(host, args, get_requested_capabilities(options))


def resolve_launch(
    args: Namespace,
    checkpoint: Checkpoint | None,
    host: Host,
    validator: ArgumentValidator | None = None,
) -> Launch | None:
    """Plan the launch that loads `checkpoint`, and store its partition and record in `args`.

    Return None if neither `args` nor `checkpoint` enables KV-Pipe. Without `validator`, the
    launch keeps its number of virtual stages.
    """
    if not args.kv_pipe and not (checkpoint and checkpoint.record):
        return None
    options = _read_options(args)
    is_requested = args.kv_pipe_plan or get_requested_capabilities(options)
    try:
        job = read_launch_job(args, host, validator.parsed_args if validator else args)
    except Exception as error:  # if it is the host's, the host will raise it again
        if is_requested or (checkpoint and _needs_plan(checkpoint)):
            raise
        raise PlanningSkipped(f"The job cannot be planned: {error}") from error
    detected_hardware = None
    if accelerator := detect_accelerator(args.local_rank or 0, args.world_size):
        hardware, device_gib = accelerator
        if options.hardware is None:
            options = replace(options, hardware=(detected_hardware := hardware))
        if options.device_memory is None:
            options = reserve_headroom(job, options, device_gib)

    plan, origin = _resolve_plan(args, job, options, checkpoint)
    # Each rejection blocks a capability that the plan used, so this ends after at most two.
    while rejection := _try_moving_layers(args, plan, host, validator):
        job = add_restrictions(job, rejection)
        plan, origin = _resolve_plan(args, job, options, checkpoint)
    drops_weights = checkpoint is not None and checkpoint.shared_layers != plan.sharing.layers
    kv_pipe_config = KVPipeConfig.from_plan(plan, drop_kv_weights=drops_weights)
    chose_partition = plan.options.repartition != "off" or plan.partition != job.partition
    record = checkpoint_record.serialize_plan_record(plan, chose_partition=chose_partition)
    setattr(args, checkpoint_record.RECORD_ARGUMENT, record)
    return Launch(
        plan=plan, origin=origin, kv_pipe_config=kv_pipe_config, detected_hardware=detected_hardware
    )


def _read_options(args: Namespace, **overrides: object) -> PlanOptions:
    if not args.kv_pipe:  # a checkpoint's record still applies, unless --no-kv-pipe is given
        return PlanOptions(layers=() if args.kv_pipe is False else None, repartition="off")
    options = parse_plan_options(vars(args) | overrides)
    shares_nothing = options.layers is None and options.max_shared == 0
    return replace(options, layers=()) if shares_nothing else options


def _needs_plan(checkpoint: Checkpoint) -> bool:
    """Return whether the host alone could not build the model that loads `checkpoint`."""
    is_moved = checkpoint.record and checkpoint.record.is_repartitioned
    return bool(checkpoint.shared_layers or (is_moved and checkpoint.partition_constraint))


def _resolve_plan(
    args: Namespace, job: Job, options: PlanOptions, checkpoint: Checkpoint | None
) -> tuple[Plan, str | None]:
    """Return the plan and `Launch.origin`. The plan file and `checkpoint` override the search."""
    partition, origin = None, None
    if args.kv_pipe and args.kv_pipe_plan:
        options, partition = stored_plans.read_plan_file(args, job, options)
        origin = args.kv_pipe_plan
    if checkpoint and checkpoint.record and not _starts_new_model(checkpoint, args):
        if options.layers is None:
            options = replace(options, layers=checkpoint.shared_layers)
        if options.layers == checkpoint.shared_layers:
            origin = f"the checkpoint in {checkpoint.directory}"
    if checkpoint:
        partition = partition or stored_plans.find_kept_partition(checkpoint, job, options, args)
        job = add_restrictions(job, *_find_checkpoint_limits(checkpoint, options, partition, args))

    if partition is None:
        plan = make_plan(job, options, at_launch=True)
    else:
        plan = _build_plan_on_partition(job, options, partition)
    blockers, suffix = find_plan_blockers(plan), ""
    if checkpoint and checkpoint.partition_constraint and checkpoint.record:
        partition_capabilities = ~(Capability.SHARE | Capability.SEQ1F1B)
        is_stored = plan.partition == checkpoint.record.partition
        if is_stored and capabilities.select_blocking_features(blockers, partition_capabilities):
            suffix = (
                f"\nThe partition is that of the checkpoint in {checkpoint.directory}, as "
                f"{checkpoint.partition_constraint}. Launch with the flags that saved it. "
                f"{describe_repartition_steps(checkpoint)}"
            )
    capabilities.validate_capabilities(blockers, capabilities.ALL, suffix=suffix)
    if checkpoint:
        validate_checkpoint_load(checkpoint, plan, args)
    return plan, origin


def _build_plan_on_partition(job: Job, options: PlanOptions, partition: Partition) -> Plan:
    if options.layers is None:  # search for the shared layers only
        fixed_job = replace(job, partition=replace(partition, slice_offsets=()))
        fixed_options = replace(options, repartition="off", interleave="keep")
        searched = make_plan(fixed_job, fixed_options, at_launch=True)
        options = replace(options, layers=searched.sharing.layers)
    if options.repartition == "off" or not partition.has_whole_layers:
        options = replace(options, repartition=stored_plans.get_granularity(partition))
    if partition.virtual_stages != job.partition.virtual_stages:
        options = replace(options, interleave="auto")
    sharing = build_sharing(job.model, options.layers or ())
    return Plan(job=job, partition=partition, sharing=sharing, options=options)


def _find_checkpoint_limits(
    checkpoint: Checkpoint, options: PlanOptions, partition: Partition | None, args: Namespace
) -> Iterator[UnsupportedFeature]:
    """Yield what the search must not change. Explicit requests are validated afterwards."""
    if options.searches_shared_layers and not _starts_new_model(checkpoint, args):
        yield describe_trained_weights("the checkpoint", checkpoint.directory)
    if reason := checkpoint.partition_constraint:
        limit = UnsupportedFeature(
            "the checkpoint", repr(str(checkpoint.directory)), reason, _REPARTITION
        )
        # A stored or requested partition is not a choice, but the limit still applies to advice.
        yield limit._replace(is_search_only=options.repartition != "auto" or partition is not None)


def _starts_new_model(checkpoint: Checkpoint, args: Namespace) -> bool:
    may_drop_weights = args.kv_pipe_drop_kv_weights and checkpoint.weights_only
    return bool(may_drop_weights and not checkpoint.shared_layers)


def _try_moving_layers(
    args: Namespace, plan: Plan, host: Host, validator: ArgumentValidator | None
) -> UnsupportedFeature | None:
    """Give `args` the plan's partition. If `host` rejects it, restore them and return why."""
    target = plan.partition.round_to_layers()
    if target == plan.job.partition:
        return None
    original_args = vars(args).copy()
    changes_schedule = target.virtual_stages != plan.job.partition.virtual_stages

    def move_layers(moved_args: Namespace) -> None:
        host.move_layers(moved_args, target, plan.job.model.mtp_layers)

    try:
        move_layers(args)
        if changes_schedule and validator:
            vars(args).update(validator.find_derived_changes(move_layers))
        config = compat.get_config_builder_module().core_transformer_config_from_args(args)
        if compat.get_layer_assignment(config) == target:
            return None
        reason = "the host assigned the layers differently"
    except (AssertionError, NotImplementedError, ValueError) as error:  # the config's validation
        reason = f"the host rejected it ({error})"
    vars(args).update(original_args)
    layer_counts = f"[{plan.partition.layer_counts_text}]"
    blocked = Capability.INTERLEAVE if changes_schedule else _REPARTITION
    return UnsupportedFeature("the planned partition", layer_counts, reason, blocked)
