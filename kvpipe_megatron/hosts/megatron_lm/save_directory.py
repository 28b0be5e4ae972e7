"""Ensures that a launch saves over stored progress only if it starts from that progress."""

import copy
from argparse import Namespace
from pathlib import Path

from megatron.training import checkpointing

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.launch_checkpoint import is_same_path
from kvpipe_megatron.hosts.megatron_lm.checkpoint_reader import (
    ORIGIN_ARGUMENT,
    StoredIteration,
    read_arguments,
    read_selected_iteration,
)
from kvpipe_megatron.inputs.megatron import checkpoint_directory


def writes_checkpoints(args: Namespace) -> bool:
    # A frozen run keeps only a position in --save, and a conversion writes elsewhere.
    other_modes = ("skip_train", "freeze_all_layers", "ckpt_convert_format")
    return bool(args.save) and not any(getattr(args, name, None) for name in other_modes)


def uses_pretrained_checkpoint(args: Namespace) -> bool:
    return bool(args.pretrained_checkpoint) and not checkpointing.checkpoint_exists(args.load)


def resumes_from_save_directory(args: Namespace) -> bool:
    if getattr(args, "lora_target_modules", None) and is_same_path(args.lora_load, args.save):
        return True  # MindSpeed-LLM loads the adapters from there, and the base model from --load
    is_restart = args.finetune or uses_pretrained_checkpoint(args)
    return not is_restart and _is_save_directory(args, args.load)


def find_stored_progress(args: Namespace, source: StoredIteration | None) -> StoredIteration | None:
    """Return the latest iteration in --save or its non-persistent directory, if any is at risk."""
    args_copy = copy.copy(args)
    args_copy.ckpt_step = None
    latest = read_selected_iteration(args_copy, args.save)
    is_release = latest and latest.directory.name == checkpoint_directory.RELEASE_DIRECTORY
    if latest and not (is_release and source and is_same_path(source.directory, latest.directory)):
        return latest
    root = Path(args.save)
    if untracked := checkpoint_directory.find_last_complete_iteration(root, read_arguments):
        raise KVPipeError(
            f"--save holds {untracked}, but no tracker file names it, so this launch would start "
            f"over. To resume from it, {checkpoint_directory.describe_tracker_repair(untracked)}. "
            "To start a new run, give another --save."
        )
    return None


def redirect_to_stored_progress(
    args: Namespace, progress: StoredIteration, source: Path | None
) -> None:
    """Make a rerun load `progress` in place of the iteration directory `source`, or raise."""
    stored = f"--save is {args.save}, which holds {progress.directory.name}"
    fix = "To start a new run, give another --save."
    if progress.directory.name == checkpoint_directory.RELEASE_DIRECTORY:
        raise KVPipeError(
            f"--save is {args.save}, which holds converted weights that this launch does not "
            "load, and saving would replace them as its latest checkpoint. Give another --save."
        )
    if args.finetune and _is_save_directory(args, args.load):
        raise KVPipeError(
            f"{stored}, and --finetune would restart at iteration 0 and overwrite it. To resume, "
            f"remove --finetune. {fix}"
        )
    if getattr(args, "lora_target_modules", None):
        raise KVPipeError(f"{stored}. To resume from it, give --lora-load {args.save}. {fix}")
    if source is not None and not _is_rerun(progress, source):
        raise KVPipeError(
            f"{stored} of a run that did not start from {source}, and this launch would overwrite "
            f"it. To resume that run, give --load {args.save} without --finetune. {fix}"
        )
    # These options described the first start. The stored run is resumed with all of its state.
    ckpt_step = args.ckpt_step if source is None else None
    vars(args).update(load=args.save, pretrained_checkpoint=None, finetune=False)
    args.ckpt_step = ckpt_step
    args.no_load_optim = progress.arguments.get("no_save_optim")
    args.no_load_rng = progress.arguments.get("no_save_rng")
    for name, value in (("override_ckpt_iteration", None), ("enable_hf2mg_convert", False)):
        if hasattr(args, name):
            setattr(args, name, value)


def _is_save_directory(args: Namespace, path: str | None) -> bool:
    """Megatron's main branch also accepts one iteration's directory as --load."""
    if path and checkpoint_directory.parse_iteration(Path(path)) is not None:
        return is_same_path(Path(path).parent, args.save)
    return is_same_path(path, args.save)


def _is_rerun(progress: StoredIteration, source: Path) -> bool:
    if is_same_path(source, progress.directory):  # a non-persistent checkpoint takes precedence
        return True
    if ORIGIN_ARGUMENT in progress.arguments:
        return is_same_path(source, progress.arguments[ORIGIN_ARGUMENT])
    roots = (progress.arguments.get(name) for name in ("load", "pretrained_checkpoint"))
    return any(is_same_path(source.parent, root) for root in roots)
