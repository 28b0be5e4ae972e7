"""Sets MindSpeed-LLM's partition through its own arguments, and corrects its layer numbers."""

import functools
import importlib
import pkgutil
from argparse import Namespace
from typing import Any

from megatron.core import parallel_state

from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.mindspeed import recompute
from kvpipe_megatron.hosts.patch_registry import apply_patch, apply_scoped_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.inputs.megatron import partition as names
from kvpipe_megatron.inputs.megatron.mindspeed_recompute import UNEVEN_STAGE_ARGUMENTS
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.report.layout_flags import format_pipeline_layout


def assign_layers(args: Namespace, partition: Partition, mtp_layer_count: int) -> None:
    """Set `partition` in `args`, and apply the host's patch that reads the argument."""
    counts, pp = [len(stage.layers) for stage in partition.stages], partition.pp
    if not any(getattr(args, name) for name in UNEVEN_STAGE_ARGUMENTS):
        recompute.clamp_stage_index()  # otherwise the launch's memory may rely on the modulo
    vars(args).update({names.FIRST_STAGE_LAYERS: None, names.LAST_STAGE_LAYERS: None})
    vars(args).update({names.ACCOUNT_FOR_EMBEDDING: False, names.ACCOUNT_FOR_LOSS: False})
    if getattr(args, names.LAYOUT_ARGUMENT, None):
        setattr(args, names.LAYOUT_ARGUMENT, format_pipeline_layout(partition, mtp_layer_count))
    elif args.pipeline_num_transformer_layers or partition.virtual_stages > 1:
        args.pipeline_num_transformer_layers = [counts[rank::pp] for rank in range(pp)]
        module_name = "mindspeed.core.pipeline_parallel.unaligned.unaligned_pipeline"
        _patch_layer_count(f"{module_name}:get_num_layers_to_build_unaligned")
    else:
        args.num_layer_list = ",".join(map(str, counts))
        _patch_layer_count(
            "mindspeed_llm.core.transformer.transformer_block:get_num_layers_to_build"
        )
        apply_patch("mindspeed_layer_list", _wrap_config_from_args)


def _patch_layer_count(function_name: str) -> None:
    apply_patch("mindspeed_layer_count", lambda original: pkgutil.resolve_name(function_name))


def _wrap_config_from_args(original: Function) -> Function:
    arguments = importlib.import_module("mindspeed_llm.training.arguments")
    # It expects to be the innermost wrapper, and passes an argument that the others do not take.
    return arguments.core_transformer_config_from_args_wrapper(
        lambda args, config_class: original(args)
    )


def patch_layer_offsets() -> None:
    """Layer numbers select the no-op and dense layers, and are a distributed checkpoint's keys."""
    apply_patch("mindspeed_layer_offset", lambda original: _get_layer_offset)
    apply_patch("mindspeed_build_layers", _wrap_build_layers)
    recompute.patch_recompute_selection()


def _get_layer_offset(config: Any) -> int:
    partition = compat.get_layer_assignment(config)
    vp_stage = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
    rank = parallel_state.get_pipeline_model_parallel_rank()
    return partition.stages[vp_stage * partition.pp + rank].layers.start - 1


def _wrap_build_layers(original: Function) -> Function:
    @functools.wraps(original)
    def build_layers(block: Any) -> None:
        layer_offset = _get_layer_offset(block.config)
        recompute.register_layer_offset(layer_offset)
        with apply_scoped_patch("mindspeed_block_offset", lambda _: lambda args: layer_offset):
            original(block)

    return build_layers
