"""The supported versions of megatron-core, and the differences between them that KV-Pipe uses."""

import copy
import functools
import importlib
import math
from argparse import Namespace
from types import ModuleType
from typing import Any

import torch
from megatron.core import package_info, parallel_state, utils
from megatron.core.pipeline_parallel import p2p_communication, schedules
from megatron.core.transformer import transformer_block
from megatron.core.transformer.enums import AttnMaskType

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.mcore.signature_checks import list_hooks
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function, override_attributes
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.runtime.fused_attention import FusedAttention

OLDEST_SERIES, NEWEST_TESTED_SERIES = (0, 12), (0, 22)
SERIES = (package_info.MAJOR, package_info.MINOR)
HAS_LAYOUTS = SERIES >= (0, 13)
_HAS_VP_STAGE = SERIES >= (0, 13)  # before, the virtual stage is global state
_HAS_COMMUNICATOR = SERIES >= (0, 14)  # before, transfers are functions that take a config
_HAS_PP_RANK = SERIES >= (0, 15)  # before, the layer counts read the rank from global state
_HAS_BOTTOM_RIGHT_MASK = SERIES >= (0, 15)


def find_incompatibilities() -> list[str]:
    """Return each reason why sharing, cuts and Seq1F1B cannot run on the installed megatron-core.

    A series after `NEWEST_TESTED_SERIES` is judged by its signatures, and not by its number.
    """
    if SERIES < OLDEST_SERIES:
        return [f"the oldest supported series is {_format_series(OLDEST_SERIES)}"]
    return list(filter(None, (hook.find_mismatch() for hook in list_hooks(SERIES))))


def validate_megatron_core() -> None:
    if incompatibilities := find_incompatibilities():
        raise KVPipeError(
            f"megatron-core {package_info.__version__} is incompatible with KV-Pipe: "
            f"{'; '.join(incompatibilities)}. Use a series from {_format_series(OLDEST_SERIES)} "
            f"to {_format_series(NEWEST_TESTED_SERIES)}, or upgrade KV-Pipe."
        )


def _format_series(series: tuple[int, int]) -> str:
    return ".".join(map(str, series))


def get_layer_assignment(config: Any) -> Partition:
    """Return the layers that Megatron assigns to every stage. It needs no process groups."""
    pp = config.pipeline_model_parallel_size
    vp_stages = range(config.virtual_pipeline_model_parallel_size or 1)
    counts = [_count_layers(config, rank, vp_stage) for vp_stage in vp_stages for rank in range(pp)]
    return Partition.from_layer_counts(pp, counts)


def _count_layers(config: Any, rank: int, vp_stage: int) -> int:
    if HAS_LAYOUTS and (layout := config.pipeline_model_parallel_layout) is not None:
        # The layout's getters cover the calling rank only.
        return sum(kind.name == "decoder" for kind in layout.layout[rank][vp_stage])
    vp_size = config.virtual_pipeline_model_parallel_size
    position = _get_stage_position_args(rank, vp_stage if vp_size else None)
    global_position = {
        "_MPU_PIPELINE_MODEL_PARALLEL_RANK": rank,
        "_MPU_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": config.pipeline_model_parallel_size,
        "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK": vp_stage,
        "_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE": vp_size,
    }
    with override_attributes(parallel_state, **({} if _HAS_PP_RANK else global_position)):
        return transformer_block.get_num_layers_to_build(config, *position)


def _get_stage_position_args(rank: int, vp_stage: int | None) -> tuple[int | None, ...]:
    """Return the trailing `vp_stage` and `pp_rank` arguments, as far as this series takes them."""
    return (vp_stage,) * _HAS_VP_STAGE + (rank,) * _HAS_PP_RANK


def get_pipeline_group_and_vp_stage(model_arguments: dict[str, Any]) -> tuple[Any, int | None]:
    """`model_arguments` are those of `GPTModel.__init__`."""
    groups = model_arguments.get("pg_collection") or model_arguments.get("model_comm_pgs")
    group = groups.pp if groups else parallel_state.get_pipeline_model_parallel_group()
    if not _HAS_VP_STAGE:
        return group, parallel_state.get_virtual_pipeline_model_parallel_rank()
    return group, model_arguments.get("vp_stage")


def get_block_submodules(config: Any, spec: Any, rank: int, vp_stage: int | None) -> Any:
    """Return one spec for each layer of the stage, for any form of the model's `spec`."""
    return transformer_block._get_block_submodules(
        config, spec, *_get_stage_position_args(rank, vp_stage)
    )


def get_communicator_owner() -> ModuleType | type:
    """Return the owner of `_communicate` and `_communicate_shapes`."""
    return p2p_communication.P2PCommunicator if _HAS_COMMUNICATOR else p2p_communication


def get_communicator_config(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the config of a call to either of those functions with `args` and `kwargs`."""
    return args[0].config if _HAS_COMMUNICATOR else (kwargs.get("config") or args[-1])


def replace_communicator_config(
    config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the `args` and `kwargs` of a call to `_communicate`, changed to use `config`."""
    if not _HAS_COMMUNICATOR:
        return args, {**kwargs, "config": config}
    owner = copy.copy(args[0])
    owner.config = config
    return (owner, *args[1:]), kwargs


def get_group_and_communicate(config: Any, kwargs: dict[str, Any]) -> tuple[Any, Function]:
    """Return the pipeline group and the `_communicate` of a schedule called with `kwargs`."""
    get_group = parallel_state.get_pipeline_model_parallel_group
    if not _HAS_COMMUNICATOR:
        return get_group(), functools.partial(p2p_communication._communicate, config=config)
    owner = kwargs.get("p2p_communicator")
    owner = owner or p2p_communication.P2PCommunicator(pp_group=get_group(), config=config)
    return owner.pp_group, owner._communicate


def get_forward_step_kwargs(*, is_last_stage: bool) -> dict[str, Any]:
    """Return the position arguments of `forward_step` for a rank without context parallelism."""
    return {"cp_group_size": 1, "is_last_stage": is_last_stage} if SERIES >= (0, 14) else {}


def run_backward_step(model: Any, input_tensor: Any, output: Any, grad: Any, config: Any) -> Any:
    model_type = (utils.get_model_type(model),) if SERIES < (0, 17) else ()
    return schedules.backward_step(input_tensor, output, grad, *model_type, config)


def align_mask_bottom_right(kwargs: dict[str, Any]) -> dict[str, Any]:
    """For Transformer Engine. The fused PyTorch kernel aligns its mask without the argument."""
    if not _HAS_BOTTOM_RIGHT_MASK:
        return kwargs
    return {**kwargs, "attn_mask_type": AttnMaskType.causal_bottom_right}


def supports_bottom_right_mask(kernel: Any) -> bool:
    is_transformer_engine = getattr(kernel, "__name__", None) == "TEDotProductAttention"
    return kernel is FusedAttention or (is_transformer_engine and _HAS_BOTTOM_RIGHT_MASK)


def get_config_builder_module() -> ModuleType:
    """Return the module of `core_transformer_config_from_args`, usable without process groups."""
    apply_patch("layout_parser", _wrap_layout_parser)
    name = "arguments" if SERIES < (0, 18) else "argument_utils"
    return importlib.import_module(f"megatron.training.{name}")


def _wrap_layout_parser(original: Function) -> Function:
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    def parse_layout(*args: Any, **kwargs: Any) -> Any:
        parse = original if torch.distributed.is_initialized() else PipelineParallelLayerLayout
        return parse(*args, **kwargs)

    return parse_layout


def build_tokenizer(args: Namespace) -> None:
    """Set `args.padded_vocab_size` to the number of rows of the LM head that Megatron will build.

    It stays None if `--no-pad-vocab-size` is given without `--vocab-size`, which Megatron rejects.
    """
    if getattr(args, "padded_vocab_size", None) is not None:
        return
    if getattr(args, "pad_vocab_size", True):
        name = "training.tokenizer" if SERIES < (0, 17) else "core.tokenizers.utils.build_tokenizer"
        vocab_size = importlib.import_module(f"megatron.{name}").build_tokenizer(args).vocab_size
    else:
        vocab_size = args.vocab_size  # the model builder ignores the tokenizer, and pads this
    # Before 0.21, building the tokenizer has set it, by MindSpeed-LLM's rule on that host.
    if getattr(args, "padded_vocab_size", None) is None and vocab_size is not None:
        multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
        args.padded_vocab_size = math.ceil(vocab_size / multiple) * multiple
