"""Selects the checkpoint that a launch loads."""

import copy
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from megatron.training import checkpointing

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.checkpoint_record import RECORD_FILE
from kvpipe_megatron.hosts.launch_checkpoint import (
    LEGACY_FORMAT_CONSTRAINT,
    Checkpoint,
    get_allowed_changes,
    raise_difference_error,
)
from kvpipe_megatron.hosts.megatron_lm import save_directory
from kvpipe_megatron.hosts.megatron_lm.checkpoint_reader import (
    ORIGIN_ARGUMENT,
    StoredIteration,
    read_arguments,
    read_selected_iteration,
)
from kvpipe_megatron.inputs.megatron import checkpoint_directory
from kvpipe_megatron.inputs.megatron.model_settings import describe_differences

_RESHARDABLE_OPTIMIZER_FORMATS = ("fully_reshardable", "fully_sharded_model_space")


class LoadDecision(NamedTuple):
    iteration_directory: Path | None  # None: the launch starts from initial weights
    is_redirected: bool  # it loads from --save, although its flags do not say so


def select_checkpoint(args: Namespace) -> tuple[Checkpoint | None, LoadDecision | None]:
    """Return what the launch loads, after pointing a rerun's `args` at the progress in --save.

    A launch without KV-Pipe flags, on checkpoints that KV-Pipe did not write, has no decision.
    """
    is_enabled = bool(args.kv_pipe or args.kv_pipe_config) or _has_record_file(args)
    try:
        source = _read_source(args)
        is_enabled |= bool(source and source.is_written_by_kv_pipe)
        is_resume = save_directory.resumes_from_save_directory(args)
        may_replace = save_directory.writes_checkpoints(args) and not (is_resume and source)
        progress = save_directory.find_stored_progress(args, source) if may_replace else None
    except KVPipeError:
        if is_enabled:
            raise
        return None, None  # Megatron's own load succeeds, or reports the error
    is_enabled |= bool(progress and progress.is_written_by_kv_pipe)

    is_hugging_face = getattr(args, "enable_hf2mg_convert", False)  # MindSpeed-LLM converts it
    converted_directory = Path(args.load) if is_hugging_face else None
    source_directory = source.directory if source else converted_directory
    is_redirected, decision = bool(is_enabled and progress), None
    if is_enabled and progress:
        save_directory.redirect_to_stored_progress(args, progress, source_directory)
        source = _read_source(args) if args.ckpt_step else progress
    if source and not source.record and not args.ckpt_step:
        checkpoint_directory.validate_not_saved_without_plugin(source.directory, read_arguments)
    if is_enabled:
        origin = str(source_directory.resolve()) if source_directory else ""
        if source and (is_resume or is_redirected):
            origin = source.arguments.get(ORIGIN_ARGUMENT, "" if is_resume else origin)
        setattr(args, ORIGIN_ARGUMENT, origin)
        decision = LoadDecision(source.directory if source else None, is_redirected)

    if source:
        return _describe_checkpoint(args, source, is_redirected), decision
    return Checkpoint(directory=converted_directory) if converted_directory else None, decision


def _has_record_file(args: Namespace) -> bool:
    roots = filter(None, (args.load, args.save, args.pretrained_checkpoint))
    return any(any(Path(root).glob(f"*/{RECORD_FILE}")) for root in roots)


def _read_source(args: Namespace) -> StoredIteration | None:
    if not save_directory.uses_pretrained_checkpoint(args):
        return read_selected_iteration(args, args.load)
    args_copy = copy.copy(args)
    if hasattr(checkpointing, "_ckpt_step_for"):  # there, --ckpt-step applies to --load only
        args_copy.ckpt_step = None
    return read_selected_iteration(args_copy, args.pretrained_checkpoint)


def _describe_checkpoint(
    args: Namespace, source: StoredIteration, is_redirected: bool
) -> Checkpoint:
    is_pretrained = save_directory.uses_pretrained_checkpoint(args)
    is_release = source.directory.name == checkpoint_directory.RELEASE_DIRECTORY
    weights_only = bool(is_pretrained or is_release or args.finetune or args.no_load_optim)
    root = Path(args.pretrained_checkpoint if is_pretrained else args.load)
    # Megatron lets a user load an unshared checkpoint of their own into another model.
    is_compared = source.is_written_by_kv_pipe or is_redirected
    if is_compared and source.arguments:
        stored, allowed = source.effective_arguments, get_allowed_changes(args)
        raise_difference_error(root, describe_differences(stored, vars(args), allowed))
    return Checkpoint(
        directory=root,
        record=source.record,
        weights_only=weights_only,
        partition_constraint=_get_partition_constraint(source, args, weights_only),
        model_arguments=source.arguments if is_compared else {},
    )


def _get_partition_constraint(
    source: StoredIteration, args: Namespace, weights_only: bool
) -> str | None:
    if checkpoint_directory.detect_format(source.directory) == "torch":
        return LEGACY_FORMAT_CONSTRAINT
    if weights_only or source.arguments.get("no_save_optim"):
        return None
    if source.optimizer_sharding:
        is_tied = source.optimizer_sharding not in _RESHARDABLE_OPTIMIZER_FORMATS
    else:
        # Without saved arguments, assume the optimizer of the launch that loads it.
        saved = source.arguments if "use_distributed_optimizer" in source.arguments else vars(args)
        legacy_flag = saved.get("ckpt_fully_parallel_save")  # which decides in the oldest series
        is_reshardable = saved.get("dist_ckpt_optim_fully_reshardable", legacy_flag)
        is_tied = bool(saved.get("use_distributed_optimizer")) and not is_reshardable
    reason = "its optimizer was saved without --dist-ckpt-optim-fully-reshardable"
    return reason if is_tied else None
