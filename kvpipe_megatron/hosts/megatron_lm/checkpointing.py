"""The hooks on Megatron's save and load."""

import functools
import inspect
import re
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from megatron.training.global_vars import get_args

from kvpipe_megatron.formats import checkpoint_record
from kvpipe_megatron.hosts.launch_checkpoint import is_same_path
from kvpipe_megatron.hosts.megatron_lm.checkpoint_reader import read_arguments
from kvpipe_megatron.hosts.megatron_lm.resume import LoadDecision
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function, override_attributes
from kvpipe_megatron.hosts.rank_validation import validate_across_ranks
from kvpipe_megatron.hosts.startup import exit_on_error
from kvpipe_megatron.hosts.workarounds.checkpoint_metadata import patch_metadata_copy
from kvpipe_megatron.inputs.megatron import checkpoint_directory
from kvpipe_megatron.inputs.megatron.model_settings import get_model_settings

_LAYER_KEY = re.compile(r"decoder\.layers\.(\d+)")
_LAYOUT_GUARD = "This stage has no such layer. See kv_pipe.json for the stored pipeline layout."


@dataclass
class CheckpointHooks:
    load_decision: LoadDecision | None = None  # None disables the hooks
    saved_directories: set[Path] = field(default_factory=set)

    def apply_patches(self) -> None:
        patch_metadata_copy()
        apply_patch("layout_guard", self._wrap_generate_state_dict)
        # MindSpeed-LLM patches these names in `training`, so those are the outermost functions.
        apply_patch("save_checkpoint", self._wrap_save_checkpoint)
        apply_patch("load_checkpoint", self._wrap_load_checkpoint)
        apply_patch("resume_check", self._wrap_setup)

    def _wrap_setup(self, original: Function) -> Function:
        @exit_on_error()
        @functools.wraps(original)
        def build_model_after_resume_check(*args: Any, **kwargs: Any) -> Any:
            self.saved_directories.clear()  # after an in-process restart, they are earlier progress
            directory, is_redirected = self.load_decision or (None, False)
            start = f"{directory.name} in --save" if directory and is_redirected else "no rerun"
            validate_across_ranks(lambda: (None, start))  # --save may be visible on some nodes only
            if is_redirected and torch.distributed.get_rank() == 0:
                message = f"KV-Pipe resumes from {directory}, which this run saved earlier."
                print(message, flush=True)
            return original(*args, **kwargs)

        return build_model_after_resume_check

    def _wrap_generate_state_dict(self, original: Function) -> Function:
        @functools.wraps(original)
        def generate_guarded_state(*args: Any, **kwargs: Any) -> Any:
            state_dict = original(*args, **kwargs)
            record = checkpoint_record.get_record(vars(get_args())) if self.load_decision else None
            if record and record.is_repartitioned:
                for key, value in state_dict.items():
                    if re.fullmatch(r"model\d*", key) and hasattr(value, "_metadata"):
                        _add_layout_guard(value._metadata)
            return state_dict

        return generate_guarded_state

    def _wrap_load_checkpoint(self, original: Function) -> Function:
        takes_format = "ckpt_format" in inspect.signature(original).parameters

        @functools.wraps(original)
        def load_checkpoint(*load_args: Any, **kwargs: Any) -> Any:
            args = get_args()
            directory = self.load_decision.iteration_directory if self.load_decision else None
            is_sharded = directory and checkpoint_directory.detect_format(directory) == "torch_dist"
            if not is_sharded or args.ckpt_format != "torch":
                return original(*load_args, **kwargs)
            if takes_format:
                return original(*load_args, **{"ckpt_format": "torch_dist", **kwargs})
            with override_attributes(args, ckpt_format="torch_dist", use_dist_ckpt=True):
                return original(*load_args, **kwargs)

        return load_checkpoint

    def _wrap_save_checkpoint(self, original: Function) -> Function:
        @exit_on_error()
        @functools.wraps(original)
        def save_checkpoint(iteration: int, *save_args: Any, **kwargs: Any) -> Any:
            args, decision = get_args(), self.load_decision
            # MindSpeed-LLM's emergency save runs on the surviving ranks only.
            is_collective = not getattr(args, "enable_high_availability", False)
            if not (decision and is_collective) or kwargs.get("non_persistent_ckpt"):
                return original(iteration, *save_args, **kwargs)
            root = Path(kwargs.get("save") or args.save)
            directory = checkpoint_directory.get_iteration_directory(root, iteration)
            is_finished = iteration >= (args.train_iters or 0)
            if is_finished and is_same_path(directory, decision.iteration_directory):
                return None  # a rerun of a finished job: an interrupted rewrite would corrupt it
            if directory not in self.saved_directories:
                self.saved_directories.add(directory)
                _archive_existing_iteration(directory)
            result = original(iteration, *save_args, **kwargs)
            _write_record_file(directory, args)
            return result

        return save_checkpoint


def _add_layout_guard(module_metadata: dict[str, Any]) -> None:
    """Make a legacy stage unloadable into a stage that has more layers.

    Megatron retries a failed load with `strict=False`, which leaves such layers as initialised.
    `load_state_dict` reads the metadata of every module that the reader has, and raises on a
    string. Under any other layout, some stage has more layers than were stored for it.
    """
    layer_count = sum(1 for name in module_metadata if _LAYER_KEY.fullmatch(name))
    module_metadata[f"decoder.layers.{layer_count}"] = _LAYOUT_GUARD


def _archive_existing_iteration(directory: Path) -> None:
    """After a restart from an earlier iteration, keep the later one that this save replaces."""
    is_rank_0 = torch.distributed.get_rank() == 0
    if is_rank_0 and checkpoint_directory.is_complete(directory, read_arguments):
        archive = checkpoint_directory.archive_iteration(directory)
        print(f"KV-Pipe moved the existing {directory} to {archive}.", flush=True)
    torch.distributed.barrier()


def _write_record_file(directory: Path, args: Namespace) -> None:
    record = checkpoint_record.get_record(vars(args))
    if record and torch.distributed.get_rank() == 0 and directory.is_dir():
        record = replace(record, arguments=get_model_settings(vars(args)))
        checkpoint_record.write_record_file(directory, record)
