"""MindSpeed-LLM as a host. hosts/host.py documents the methods."""

import contextlib
import functools
import importlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from megatron.training import global_vars

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.megatron_lm.host import MegatronLM
from kvpipe_megatron.hosts.mindspeed import adaptor, assignment, recompute
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function, override_attributes
from kvpipe_megatron.inputs.megatron.mindspeed_recompute import IS_PERIODIC_ARGUMENT
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.runtime.config import KVPipeConfig

# Values of npu_fusion_attention's sparse_mode. The usual causal one, 2, aligns to the first key.
BOTTOM_RIGHT_MODE, BAND_MODE = 3, 4


class MindSpeedLLM(MegatronLM):
    def get_name(self) -> str:
        return MINDSPEED_LLM

    def select_pending_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if adaptor.is_kv_pipe_setting(key)}

    @contextlib.contextmanager
    def enter_planning(self, args: Namespace) -> Iterator[None]:
        """The host's config builder and checkpoint reader read the global arguments."""
        setattr(args, IS_PERIODIC_ARGUMENT, recompute.has_priority_function())
        try:
            with override_attributes(global_vars, _GLOBAL_ARGS=args):
                yield
        finally:
            delattr(args, IS_PERIODIC_ARGUMENT)

    def move_layers(self, args: Namespace, partition: Partition, mtp_layer_count: int) -> None:
        assignment.assign_layers(args, partition, mtp_layer_count)
        assignment.patch_layer_offsets()

    def install_model_hooks(self) -> None:
        compat.validate_megatron_core()
        assignment.patch_layer_offsets()
        apply_patch("mindspeed_rope", _wrap_apply_rope)
        super().install_model_hooks()

    def adapt_kv_pipe_config(self, kv_pipe_config: KVPipeConfig, settings: Any) -> KVPipeConfig:
        if kv_pipe_config.attention == "fused":
            raise KVPipeError(
                "attention is 'fused', which is PyTorch's kernel, but MindSpeed-LLM has its own. "
                "Leave it on auto, and give --use-flash-attn."
            )
        no_op_layers = tuple(sorted(index + 1 for index in settings.noop_layers or ()))
        return replace(kv_pipe_config, attention="stock", no_op_layers=no_op_layers)

    def supports_bottom_right_mask(self, kernel: Any) -> bool:
        return getattr(kernel, "__name__", None) == "CustomDotProductAttention"

    def align_mask_bottom_right(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The kernel reads its mode from the arguments. Neither mode changes a whole sequence.

        It selects the band itself only if the queries alone are longer than the window.
        """
        args = global_vars.get_args()
        if args.sliding_window is None:
            args.sparse_mode = BOTTOM_RIGHT_MODE
        else:
            args.sparse_mode, args.pre_tockens = BAND_MODE, args.sliding_window
        return kwargs

    def get_training_module(self) -> ModuleType:
        return importlib.import_module("mindspeed_llm.training.training")


def _wrap_apply_rope(original: Function) -> Function:
    @functools.wraps(original)
    def apply_rope(tensor: Any, freqs: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if freqs is None else original(tensor, freqs, *args, **kwargs)

    return apply_rope
