"""Builds and runs any pipeline stage in a process without a pipeline."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from kvpipe_megatron.hosts.detection import get_host
from kvpipe_megatron.hosts.mcore.config_attachment import set_kv_pipe_config
from kvpipe_megatron.planning.limits import MAX_LAYERS
from kvpipe_megatron.planning.partition import Stage
from kvpipe_megatron.runtime.config import KVPipeConfig
from kvpipe_megatron.runtime.specs import build_layer_specs, get_stage_layers
from kvpipe_megatron.tools.host_output import suppress_host_output


def reinitialize_parallel_state() -> None:
    """Recreate the one-rank process groups, which the end of a training run destroys."""
    parallel_state.destroy_model_parallel()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()


class StageBuilder:
    """Builds stages with the config and kernels of `model`, whose first layer must be unchanged.

    A micro-batch has `batch_size` sequences. `grad_reduce_in_fp32` is Megatron's DDP setting.
    """

    def __init__(self, model: Any, batch_size: int, grad_reduce_in_fp32: bool) -> None:
        self.config = copy.copy(model.config)
        set_kv_pipe_config(self.config, None, get_host())  # `build_stage` converts the specs itself
        self.config.num_layers = MAX_LAYERS  # a stage may hold the layers of a deeper model
        self._block_spec = model.transformer_layer_spec
        self._ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=grad_reduce_in_fp32)
        names = ("vocab_size", "max_sequence_length", "position_embedding_type", "rotary_percent")
        self._model_arguments = {name: getattr(model, name) for name in names}
        shape = (batch_size, model.max_sequence_length)
        self._tokens = torch.randint(model.vocab_size, shape, device="cuda")
        self._positions = torch.arange(shape[1], device="cuda").expand(shape)

    def build_stage(
        self,
        stage: Stage,
        shared_layers: Sequence[int] = (),
        *,
        pre_process: bool = False,
        post_process: bool = False,
    ) -> Any:
        """Return the GPTModel of `stage` in Megatron's DDP wrapper, which accumulates gradients.

        `pre_process` adds the embedding, and `post_process` the LM head and the loss.
        """
        original_specs = self._block_spec.layer_specs[:1] * len(get_stage_layers(stage))
        kv_pipe_config = KVPipeConfig(shared_layers=tuple(shared_layers), attention="stock")
        specs = build_layer_specs(original_specs, stage, kv_pipe_config, self.config)
        with suppress_host_output():
            model = GPTModel(
                self.config,
                replace(self._block_spec, layer_specs=specs),
                pre_process=pre_process,
                post_process=post_process,
                **self._model_arguments,
            )
            model.cuda().to(self.config.params_dtype)
            return DistributedDataParallel(self.config, self._ddp_config, model)

    def create_hidden_states(self) -> Tensor:
        """Return a random input for a stage that starts at a layer and receives no K/V."""
        shape = (*reversed(self._tokens.shape), self.config.hidden_size)
        return torch.randn(shape, dtype=self.config.params_dtype, device="cuda").requires_grad_()

    def run_forward(self, model: Any, input_tensor: Tensor | None) -> Tensor:
        """Return what `model`, from `build_stage`, sends on after it receives `input_tensor`."""
        model.module.set_input_tensor(input_tensor)
        output: Tensor = model(self._tokens, self._positions, None, labels=self._tokens)
        model.module.set_input_tensor(None)  # or the next call would free it, in a measurement
        return output
