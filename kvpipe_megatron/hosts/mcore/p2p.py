"""Gives Megatron's communicator the shape of each received tensor that packs several parts.

With `variable_seq_lengths`, it asks `_communicate_shapes`, which the patch answers from the plan.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron.core.pipeline_parallel import schedules
from megatron.core.utils import get_model_config

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.runtime.boundary import BoundaryLayout
from kvpipe_megatron.runtime.transfers import RankLayouts, iterate_received_layouts


@dataclass
class P2PShapes:
    """The value of `config.kv_pipe_p2p_shapes`. Each pair is for activations and gradients."""

    layouts: RankLayouts
    # During an interleaved schedule, the layouts that remain to be received.
    pending_layouts: tuple[Iterator[BoundaryLayout], ...] = field(default=(), compare=False)
    recv_shapes: tuple[tuple[int, ...], ...] = ()  # only in the config copy of one transfer

    def pop_layout(self, direction: int) -> BoundaryLayout | None:
        if len(self.layouts[direction]) == 1:
            return self.layouts[direction][0]
        layout = next(self.pending_layouts[direction], None) if self.pending_layouts else None
        if layout is None:
            raise KVPipeError(
                "A rank with virtual stages is about to receive a tensor that Megatron's "
                "interleaved schedule does not send, so its width is unknown. Take the schedule "
                "from get_forward_backward_func() after KV-Pipe is applied."
            )
        return layout


def patch_communicator() -> None:
    apply_patch("p2p_communicate", _wrap_communicate, owner=compat.get_communicator_owner())
    apply_patch("p2p_shapes", _wrap_communicate_shapes, owner=compat.get_communicator_owner())
    apply_patch("p2p_receive_order", _wrap_interleaved_schedule)


def set_boundary_layouts(config: Any, layouts: RankLayouts) -> None:
    """Make the transfers under `config` receive tensors with `layouts`."""
    is_packed = any(each and each.is_packed for each in layouts.activations + layouts.gradients)
    config.kv_pipe_p2p_shapes = P2PShapes(layouts) if is_packed else None


def _get_planned_shapes(config: Any) -> P2PShapes | None:
    shapes = getattr(config, "kv_pipe_p2p_shapes", None)
    # Variable lengths need Megatron's own shape exchange, which includes the width.
    return None if shapes is None or config.variable_seq_lengths else shapes


def _wrap_interleaved_schedule(original: Function) -> Function:
    @functools.wraps(original)
    def run_schedule(*, model: list[Any], num_microbatches: int, **kwargs: Any) -> Any:
        config = get_model_config(model[0])
        if _get_planned_shapes(config) is None:
            return original(model=model, num_microbatches=num_microbatches, **kwargs)
        # A communicator that the caller passes may have another copy of the config.
        communicator_config = getattr(kwargs.get("p2p_communicator"), "config", config)
        shapes = _get_planned_shapes(communicator_config) or config.kv_pipe_p2p_shapes
        group_size = config.microbatch_group_size_per_vp_stage
        table = schedules.get_schedule_table(num_microbatches, len(model), group_size)
        vp_stages = (vp_stage for _, vp_stage in table)
        shapes.pending_layouts = iterate_received_layouts(shapes.layouts, vp_stages)
        try:
            return original(model=model, num_microbatches=num_microbatches, **kwargs)
        finally:
            shapes.pending_layouts = ()

    return run_schedule


def _wrap_communicate(original: Function) -> Function:
    @functools.wraps(original)
    def communicate_planned_shapes(*args: Any, **kwargs: Any) -> Any:
        config = compat.get_communicator_config(args, kwargs)
        if shapes := _get_planned_shapes(config):
            layouts = [
                shapes.pop_layout(direction) if kwargs[name] else None
                for direction, name in enumerate(("recv_prev", "recv_next"))
            ]
            if any(layout and layout.is_packed for layout in layouts):
                seq_length, batch_size, hidden_size = kwargs["tensor_shape"]
                token_count = seq_length * batch_size
                widths = (each.get_width(token_count) if each else hidden_size for each in layouts)
                recv_shapes = tuple((seq_length, batch_size, width) for width in widths)
                config = copy.copy(config)
                config.variable_seq_lengths = True
                config.kv_pipe_p2p_shapes = replace(shapes, recv_shapes=recv_shapes)
                args, kwargs = compat.replace_communicator_config(config, args, kwargs)
        return original(*args, **kwargs)

    return communicate_planned_shapes


def _wrap_communicate_shapes(original: Function) -> Function:
    @functools.wraps(original)
    def get_recv_shapes(*args: Any, **kwargs: Any) -> Any:
        shapes = getattr(compat.get_communicator_config(args, kwargs), "kv_pipe_p2p_shapes", None)
        return (shapes and shapes.recv_shapes) or original(*args, **kwargs)

    return get_recv_shapes
