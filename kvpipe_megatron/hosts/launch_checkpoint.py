"""The checkpoint that a launch is about to load, and the models and plans that can load it."""

import math
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.training.checkpointing import checkpoint_exists

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import normalize_argument_name
from kvpipe_megatron.formats.checkpoint_record import CheckpointRecord
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.plan import Plan

LEGACY_FORMAT_CONSTRAINT = "it has the legacy torch format"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    directory: Path
    record: CheckpointRecord | None = None  # None if it was saved without KV-Pipe
    weights_only: bool = True  # this launch does not load its optimizer state
    partition_constraint: str | None = None  # why it loads only under its own partition
    model_arguments: dict[str, Any] = field(default_factory=dict)  # empty if not compared

    @property
    def shared_layers(self) -> tuple[int, ...]:
        return self.record.shared_layers if self.record else ()


def is_same_path(first: str | Path | None, second: str | Path | None) -> bool:
    return bool(first and second and Path(first).resolve() == Path(second).resolve())


def get_allowed_changes(args: Namespace) -> list[str]:
    """Return the names of the model arguments in which `args` may differ from the checkpoint."""
    names = [normalize_argument_name(name) for name in args.kv_pipe_allow_model_change or ()]
    return [*names, "num_experts"] if getattr(args, "moe_use_upcycling", False) else names


def raise_difference_error(directory: Path, differences: dict[str, str]) -> None:
    """`differences` describes each argument that differs from the checkpoint in `directory`."""
    if differences:
        raise KVPipeError(
            f"This launch describes another model than the checkpoint in {directory}: "
            f"{', '.join(differences.values())}. Give the checkpoint's values or, to change the "
            f"model on purpose, --kv-pipe-allow-model-change {' '.join(differences)}."
        )


def validate_checkpoint_load(checkpoint: Checkpoint, plan: Plan, args: Namespace) -> None:
    """Raise unless a launch with `args` and `plan` loads `checkpoint` without losing weights."""
    _validate_vocabulary(checkpoint, plan.job, args)
    stored = checkpoint.record.partition if checkpoint.record else plan.job.partition
    if checkpoint.partition_constraint and plan.partition != stored:
        # Megatron would load the layers that match, and leave the others as initialised.
        raise KVPipeError(
            f"The checkpoint in {checkpoint.directory} has stages of {_format_stages(stored)}"
            f", and this launch has {_format_stages(plan.partition)}, but layers cannot "
            f"move, as {checkpoint.partition_constraint}. Launch with the flags that saved it. "
            f"{describe_repartition_steps(checkpoint)}"
        )
    if plan.sharing.layers != checkpoint.shared_layers:
        _validate_kv_drop(checkpoint, plan.sharing.layers, args)


def describe_repartition_steps(checkpoint: Checkpoint) -> str:
    """Return how to make `checkpoint`, which is tied to its partition, load under another."""
    if checkpoint.partition_constraint == LEGACY_FORMAT_CONSTRAINT:
        return "To change its partition, first resume it with --ckpt-format torch_dist, and save."
    return (
        "To change its partition, first resume it with --dist-ckpt-optim-fully-reshardable and "
        "save, or give --no-load-optim to discard the optimizer state."
    )


def _format_stages(partition: Partition) -> str:
    slices = f" with slice_offsets={list(partition.slice_offsets)}" * partition.has_slices
    return f"{partition.layer_counts_text} layers{slices}"


def _validate_vocabulary(checkpoint: Checkpoint, job: Job, args: Namespace) -> None:
    """Megatron truncates or zero-pads an embedding to any size, but only padding may differ."""
    stored = checkpoint.model_arguments
    stored_row_count = stored.get("padded_vocab_size") or stored.get("vocab_size")
    if not stored_row_count or "vocab_size" in get_allowed_changes(args):
        return
    names = ("make_vocab_size_divisible_by", "tensor_model_parallel_size")
    stored_multiple = math.prod(stored.get(name) or 1 for name in names)
    token_count = job.model.vocab
    is_truncated = job.padded_vocab_size <= stored_row_count - stored_multiple
    # An import stores no padded size, and its tokenizer may have more tokens than it has rows.
    is_extended = token_count > stored_row_count and stored.get("padded_vocab_size")
    if is_truncated or is_extended:
        difference = f"vocab_size={token_count} (checkpoint: {stored_row_count} embedding rows)"
        raise_difference_error(checkpoint.directory, {"vocab_size": difference})


def _validate_kv_drop(checkpoint: Checkpoint, layers: tuple[int, ...], args: Namespace) -> None:
    stored = format_layers(checkpoint.shared_layers)
    difference = (
        f"The checkpoint in {checkpoint.directory} shares layers {stored}, but this launch would "
        f"share {format_layers(layers)}"
    )
    if missing := set(checkpoint.shared_layers) - set(layers):
        raise KVPipeError(
            f"{difference}, and it has no K/V weights for {format_layers(missing)}. Launch with "
            f"--kv-pipe --kv-pipe-layers {stored}."
        )
    if not (args.kv_pipe_drop_kv_weights and checkpoint.weights_only):
        raise KVPipeError(
            f"{difference}, which discards trained K/V weights and damages the model. To "
            f"continue the same model, give --kv-pipe-layers {stored}. To drop the weights and "
            "retrain, give --kv-pipe-drop-kv-weights, this checkpoint as --pretrained-checkpoint, "
            "and a new directory as --load and --save."
        )
    if is_same_path(args.save, checkpoint.directory):
        raise KVPipeError(
            f"--save is {args.save}, which holds the K/V weights that this launch drops, and "
            "saving could overwrite them. Save to a new directory."
        )
    directory = args.non_persistent_ckpt_type == "global" and args.non_persistent_global_ckpt_dir
    if directory and checkpoint_exists(directory):
        raise KVPipeError(
            f"--non-persistent-global-ckpt-dir is {directory}, which holds a checkpoint with the "
            "K/V weights that this launch drops, and saving would replace it. Give a new directory."
        )
