"""Runs Seq1F1B in place of Megatron's non-interleaved schedules, for a plan with chunks."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.utils import get_model_config
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.host import Host
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.mcore.config_attachment import get_kv_pipe_config
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.planning.schedules.seq1f1b import P2PAction
from kvpipe_megatron.runtime.layer import assign_kv_cache_ids
from kvpipe_megatron.runtime.schedules.chunk_attention import (
    SequenceChunkContext,
    enable_chunked_attention,
    get_attention_layers,
)
from kvpipe_megatron.runtime.schedules.chunk_batch import ChunkedBatch
from kvpipe_megatron.runtime.schedules.seq1f1b import Seq1F1BSchedule

_FINALIZE_ARGUMENTS = ("pg_collection", "grad_finalize_pgs", "force_all_reduce")
_KNOWN_ARGUMENTS = (
    *("forward_step_func", "data_iterator", "model", "num_microbatches", "seq_length"),
    *("micro_batch_size", "decoder_seq_length", "forward_only", "collect_non_loss_data"),
    *("first_val_step", "is_first_fwd_bwd_per_step", "p2p_communicator", *_FINALIZE_ARGUMENTS),
)


def patch_schedules(host: Host) -> None:
    apply_patch("seq1f1b", functools.partial(_wrap_schedule, host))


def unwrap_model(model: Any) -> Any:
    while hasattr(model, "module"):
        model = model.module
    return model


def _wrap_schedule(host: Host, original: Function) -> Function:
    @functools.wraps(original)
    def run_schedule(**kwargs: Any) -> Any:
        model = _unwrap_list(kwargs["model"])
        kv_pipe_config = get_kv_pipe_config(get_model_config(model))
        if not (kv_pipe_config and kv_pipe_config.chunk_lengths):
            return original(**kwargs)
        _validate_arguments(original, kwargs)
        return _run_seq1f1b(model, kv_pipe_config.chunk_lengths, kwargs, host)

    return run_schedule


def _validate_arguments(original: Function, kwargs: dict[str, Any]) -> None:
    """Reject an argument that Seq1F1B would ignore, such as one that a newer Megatron adds."""
    parameters = inspect.signature(original).parameters
    for name, value in kwargs.items():
        default = parameters[name].default if name in parameters else None
        if name not in _KNOWN_ARGUMENTS and value is not None and value != default:
            raise KVPipeError(
                f"The schedule was called with {name}={value!r}, which Seq1F1B does not "
                "implement. Use the 1f1b schedule."
            )


def _unwrap_list(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def _run_seq1f1b(
    model: Any, chunk_lengths: tuple[int, ...], kwargs: dict[str, Any], host: Host
) -> list[Any]:
    seq_length = kwargs["seq_length"]
    if sum(chunk_lengths) != seq_length:
        raise KVPipeError(
            f"The sequence length is {seq_length}, but Seq1F1B's chunks add up to "
            f"{sum(chunk_lengths)}. Use a constant seq_length, or the 1f1b schedule."
        )
    gpt, step = unwrap_model(model), _MegatronStep(model, kwargs)
    context = SequenceChunkContext(seq_length)
    cache_ids = assign_kv_cache_ids(get_attention_layers(gpt))
    get_batch = functools.partial(
        ChunkedBatch,
        kwargs["forward_step_func"],
        _unwrap_list(kwargs["data_iterator"]),
        model,
        inspect.signature(gpt.forward),
        seq_length,
    )
    timers = step.config.timers
    if timers is not None:
        timers("forward-backward", log_level=1).start(barrier=step.config.barrier_with_L1_time)
    with enable_chunked_attention(gpt, cache_ids, host.align_mask_bottom_right, context):
        Seq1F1BSchedule(step, chunk_lengths, context, get_batch).run_step()
    step.finalize_gradients()
    if timers is not None:
        timers("forward-backward").stop()
    return step.forward_data_store


class _MegatronStep:
    """Implements `PipelineStep` for one call of Megatron's schedule with `kwargs`."""

    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        self.model, self.kwargs, self.config = model, kwargs, get_model_config(model)
        group, self._communicate = compat.get_group_and_communicate(self.config, kwargs)
        self.pp, self.rank = group.size(), group.rank()
        self.num_microbatches: int = kwargs["num_microbatches"]
        self.forward_only: bool = kwargs.get("forward_only", False)
        self.forward_data_store: list[Any] = []
        self._total_num_tokens = torch.zeros([], dtype=torch.int, device="cuda")
        is_first_pass = kwargs.get("is_first_fwd_bwd_per_step", True)
        self._is_first_microbatch = schedules.check_first_val_step(
            kwargs.get("first_val_step"), self.forward_only, is_first_pass
        )

    def send_recv(self, tensor: Tensor | None, action: P2PAction, num_tokens: int) -> Tensor | None:
        sends, receives = action
        if self.config.sequence_parallel:
            num_tokens //= self.config.tensor_model_parallel_size
        activation, gradient, _ = self._communicate(
            tensor_send_next=tensor if sends and not sends.backward else None,
            tensor_send_prev=tensor if sends and sends.backward else None,
            recv_prev=bool(receives and not receives.backward),
            recv_next=bool(receives and receives.backward),
            tensor_shape=(num_tokens, self.kwargs["micro_batch_size"], self.config.hidden_size),
        )
        return gradient if activation is None else activation

    def run_forward(
        self, forward: Callable[[], Any], input_tensor: Tensor | None, *, computes_loss: bool
    ) -> Tensor:
        def run_chunk(*_: Any) -> tuple[Tensor, Any]:
            output, loss_function = forward()
            return output, loss_function if computes_loss else lambda *args, **kwargs: None

        # With `collect_non_loss_data`, Megatron returns the last stage's output unchanged.
        keeps_output = self.kwargs.get("collect_non_loss_data", False) or not computes_loss
        output, num_tokens = schedules.forward_step(
            run_chunk,
            None,
            self.model,
            self.num_microbatches,
            input_tensor,
            self.forward_data_store if computes_loss else [],
            self.config,
            collect_non_loss_data=keeps_output,
            is_first_microbatch=self._is_first_microbatch,
            **compat.get_forward_step_kwargs(is_last_stage=self.rank == self.pp - 1),
        )
        self._is_first_microbatch = False
        if computes_loss:
            self._total_num_tokens += num_tokens
        return output

    def run_backward(self, input_tensor: Tensor | None, output: Tensor, grad: Tensor | None) -> Any:
        return compat.run_backward_step(self.model, input_tensor, output, grad, self.config)

    def deallocate_output(self, output: Tensor) -> None:
        is_enabled = self.config.deallocate_pipeline_outputs and not self.forward_only
        schedules.deallocate_output_tensor(output, is_enabled)

    def no_sync(self) -> contextlib.AbstractContextManager[Any]:
        return (self.config.no_sync_func or contextlib.nullcontext)()

    @property
    def syncs_in_last_backward(self) -> bool:
        """Otherwise gradients are reduced after this rank has sent its last one, as in 1F1B."""
        return self.config.grad_sync_func is None or self.rank == 0

    def finalize_gradients(self) -> None:
        if self.forward_only:
            return
        if not self.syncs_in_last_backward:
            self.config.grad_sync_func(self.model.parameters())
        if self.config.finalize_model_grads_func is not None:
            num_tokens = self._total_num_tokens if self.config.calculate_per_token_loss else None
            extra = {name: self.kwargs[name] for name in _FINALIZE_ARGUMENTS if name in self.kwargs}
            self.config.finalize_model_grads_func([self.model], num_tokens, **extra)
