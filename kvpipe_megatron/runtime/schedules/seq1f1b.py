"""Runs a Seq1F1B action list with Megatron's own transfers and forward and backward steps."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Protocol

from torch import Tensor

from kvpipe_megatron.planning.schedules import seq1f1b
from kvpipe_megatron.planning.schedules.schedule import Action
from kvpipe_megatron.planning.schedules.seq1f1b import P2PAction
from kvpipe_megatron.runtime.schedules.chunk_attention import SequenceChunkContext
from kvpipe_megatron.runtime.schedules.chunk_batch import ChunkedBatch


class PipelineStep(Protocol):
    """One rank's interface to Megatron for one step, the same on every version."""

    pp: int
    rank: int
    num_microbatches: int
    forward_only: bool

    def send_recv(self, tensor: Tensor | None, action: P2PAction, num_tokens: int, /) -> Any:
        """Send `tensor` if `action.sends` is set. Receive `num_tokens` if `action.receives` is."""

    def run_forward(self, run_model: Any, input_tensor: Any, /, *, computes_loss: bool) -> Tensor:
        """`run_model()` returns an output and a loss function, called only if `computes_loss`."""

    def run_backward(self, input_tensor: Any, output: Tensor, output_grad: Any, /) -> Any:
        """Backpropagate `output_grad` from `output`, and return `input_tensor`'s gradient."""

    def deallocate_output(self, output: Tensor, /) -> None:
        """Free the data of `output`, and keep its autograd graph."""

    def no_sync(self) -> contextlib.AbstractContextManager[Any]: ...

    @property
    def syncs_in_last_backward(self) -> bool: ...


@dataclass
class _MicrobatchState:
    batch: ChunkedBatch
    kv_caches: dict[int, Any] = field(default_factory=dict)
    inputs_and_outputs: dict[int, tuple[Any, Tensor]] = field(default_factory=dict)  # by chunk


class Seq1F1BSchedule:
    """Runs `step` in chunks of `chunk_lengths` tokens, and stores the current one in `context`."""

    def __init__(
        self,
        step: PipelineStep,
        chunk_lengths: Sequence[int],
        context: SequenceChunkContext,
        fetch_batch: Callable[[], ChunkedBatch],
    ) -> None:
        self._step, self._context, self._fetch_batch = step, context, fetch_batch
        self._chunk_lengths = chunk_lengths
        self._spans = [slice(*ends) for ends in pairwise(accumulate(chunk_lengths, initial=0))]
        self._in_flight: dict[int, _MicrobatchState] = {}

    def run_step(self) -> None:
        step, chunk_count = self._step, len(self._spans)
        actions = seq1f1b.build_rank_actions(step.pp, step.rank, step.num_microbatches, chunk_count)
        if step.forward_only:
            actions = tuple(action for action in actions if not action.backward)
        received: Any = None
        result: Any = None
        with contextlib.ExitStack() as no_sync:
            no_sync.enter_context(step.no_sync())
            for action in seq1f1b.insert_p2p_actions(actions, step.pp):
                if isinstance(action, P2PAction):
                    chunk = action.receives.microbatch % chunk_count if action.receives else 0
                    received = step.send_recv(result, action, self._chunk_lengths[chunk])
                    if action.sends and not action.sends.backward:
                        step.deallocate_output(result)
                    continue
                if action is actions[-1] and action.backward and step.syncs_in_last_backward:
                    no_sync.close()
                result, received = self._run_action(action, received), None

    def _run_action(self, action: Action, received: Tensor | None) -> Any:
        microbatch, chunk = divmod(action.microbatch, len(self._spans))
        if microbatch not in self._in_flight:
            self._in_flight[microbatch] = _MicrobatchState(self._fetch_batch())
        state = self._in_flight[microbatch]
        self._context.span, self._context.kv_caches = self._spans[chunk], state.kv_caches
        if action.backward:
            if self._step.rank == self._step.pp - 1:
                received = state.batch.get_output_gradient(chunk)
            result = self._step.run_backward(*state.inputs_and_outputs.pop(chunk), received)
            is_finished = chunk == 0
        else:
            result = self._run_forward(state, chunk, received)
            is_finished = self._step.forward_only and chunk == len(self._spans) - 1
        if is_finished:
            del self._in_flight[microbatch]
            state.kv_caches.clear()
        return result

    def _run_forward(self, state: _MicrobatchState, chunk: int, input_tensor: Any) -> Tensor:
        step, batch = self._step, state.batch
        has_head = step.rank == step.pp - 1
        computes_loss = has_head and chunk == len(self._spans) - 1

        def run_model() -> tuple[Tensor, Any]:
            output = batch.run_chunk(self._spans[chunk])
            if has_head:
                output = batch.join_outputs(output) if computes_loss else batch.store_output(output)
            return output, batch.loss_function

        output = step.run_forward(run_model, input_tensor, computes_loss=computes_loss)
        if has_head and not computes_loss:
            step.deallocate_output(output)
        if not step.forward_only:
            state.inputs_and_outputs[chunk] = (input_tensor, output)
        return output
