"""One micro-batch of a script's own `forward_step`, run a chunk at a time.

The script is called once, so it fetches the batch once. Its loss function is called once too, on
the token losses of the whole micro-batch, so that unequal chunks are weighted as it intends.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError

_PER_TOKEN_ARGUMENTS = ("input_ids", "position_ids", "labels", "loss_mask")
_HINT = "Train with --kv-pipe-schedule 1f1b."


class _RecordingModel:
    """A proxy of the model that records the script's calls without running them."""

    def __init__(self, model: Any) -> None:
        self.__dict__.update(_model=model, calls=[], placeholder=torch.empty(0))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.calls.append((args, kwargs))
        return self.placeholder


class ChunkedBatch:
    """The call that `forward_step` makes to `model`, whose `forward` has `signature`."""

    def __init__(
        self,
        forward_step: Callable[..., Any],
        data_iterator: Any,
        model: Any,
        signature: inspect.Signature,
        seq_length: int,
    ) -> None:
        recorder = _RecordingModel(model)
        output, self.loss_function = forward_step(data_iterator, recorder)
        if len(recorder.calls) != 1 or output is not recorder.placeholder:
            raise KVPipeError(
                "The script's forward_step does not return the result of one call to the model "
                f"unchanged, so Seq1F1B cannot run it in chunks. {_HINT}"
            )
        args, kwargs = recorder.calls[0]
        self._model = model
        self._arguments = signature.bind(*args, **kwargs).arguments
        self._outputs: list[Tensor] = []  # of the earlier chunks, detached
        for name, value in self._arguments.items():
            if value is None or name in ("attention_mask", "runtime_gather_output"):
                continue
            if name not in _PER_TOKEN_ARGUMENTS:
                raise KVPipeError(f"Seq1F1B cannot split the model argument {name}. {_HINT}")
            if value.shape[1] != seq_length:
                raise KVPipeError(
                    f"{name}.shape[1] is {value.shape[1]}, but Seq1F1B's chunk_lengths add up to "
                    f"{seq_length}. {_HINT}"
                )

    def run_chunk(self, span: slice) -> Tensor:
        arguments = dict(self._arguments)
        for name in _PER_TOKEN_ARGUMENTS:
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][:, span].contiguous()
        if (mask := arguments["attention_mask"]) is not None:
            later_keys = mask[..., span, span.stop :]
            torch._assert_async(later_keys.all(), f"The attention mask is not causal. {_HINT}")
            arguments["attention_mask"] = mask[..., span, : span.stop]
        return self._model(**arguments)

    def store_output(self, output: Tensor) -> Tensor:
        """Store the token losses `output` for the loss function, and return a copy to free."""
        self._outputs.append(output.detach().requires_grad_(output.requires_grad))
        return output.clone()

    def join_outputs(self, last_output: Tensor) -> Tensor:
        return torch.cat([*self._outputs, last_output], dim=1)

    def get_output_gradient(self, chunk: int) -> Tensor | None:
        """Return the loss gradient of `chunk`, or None for the last, which computes the loss."""
        return self._outputs[chunk].grad if chunk < len(self._outputs) else None
