"""The layers that use shared K/V or hold a slice. Every other layer is Megatron's own."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.partition import BlockName
from kvpipe_megatron.runtime.boundary import BoundaryLayout, BoundaryTensors
from kvpipe_megatron.runtime.slices.modules import NORM_NAMES, BlockSlice, shrink_config


@dataclass(frozen=True, kw_only=True)
class LayerRole:
    """What a layer's part on one stage receives and returns. Groups count those of one TP rank."""

    input_layout: BoundaryLayout | None  # set if the input is a packed boundary tensor
    output_layout: BoundaryLayout | None
    input_groups: range  # the KV groups of which K/V are passed in
    output_groups: range
    attention_groups: range  # those of the attention here, which may be none
    is_kv_shared: bool
    slices: dict[BlockName, BlockSlice] = field(default_factory=dict)
    unfused_norms: tuple[str, ...] = ()  # slots whose norm is part of a linear in a whole block

    @property
    def is_kv_source(self) -> bool:
        return bool(self.attention_groups and self.output_groups) and not self.is_kv_shared


class ConvertedLayer(torch.nn.Module):
    """A mixin for the spec's layer class. It carries K/V in the decoder's unused `context`.

    The block passes `context` through each activation checkpoint as a real tensor. K/V stored
    anywhere else lose their gradient under recompute, and mix up the micro-batches in flight.
    For the same reason, a slice's inputs exist only during one call.
    It overrides `__call__`, because MindSpeed-LLM replaces `forward` to recompute the norms.
    """

    self_attention: Any
    config: Any
    layer_number: int

    def __init__(self, config: Any, *args: Any, role: LayerRole, **kwargs: Any) -> None:
        layer_config = shrink_config(config, role.slices) if role.slices else config
        super().__init__(layer_config, *args, **kwargs)
        self.config, self.role = config, role
        self.slices, self.unfused_norms = role.slices, role.unfused_norms
        self._input_norm_name = self._output_norm_name = ""
        for block, (start, stop, width) in role.slices.items():
            # Selective recompute would free the norm output before it is packed.
            setattr(self, f"recompute_{NORM_NAMES[block]}", False)
            if start > 0:
                self._input_norm_name = NORM_NAMES[block]
            if stop < width:
                self._output_norm_name = NORM_NAMES[block]
        self._built_parameter_count = len(list(self.parameters()))
        self._has_run = False

    def validate_parameters(self) -> None:
        """Raise if a sliced layer gained parameters: each slice would train its own adapter."""
        count = len(list(self.parameters()))
        if self.slices and count > self._built_parameter_count:
            raise KVPipeError(
                f"Layer {self.layer_number} is sliced and was built with "
                f"{self._built_parameter_count} parameters, but now has {count}. Slices do not "
                "support adapters such as LoRA. Use repartition halves, or no slice_offsets."
            )

    def __call__(self, hidden_states: Tensor, *, context: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("inference_context") is not None:
            raise KVPipeError(
                "inference_context is set, but Megatron's inference cache does not support shared "
                "K/V or slices. Run the model on whole sequences, with inference_context=None. "
                "If no layer is shared, --kv-pipe-repartition halves avoids slices."
            )
        if not self._has_run:
            self.validate_parameters()
            self._has_run = True
        role, inputs = self.role, BoundaryTensors(hidden_states, context)
        if role.input_layout:
            inputs = role.input_layout.unpack_tensor(hidden_states)
        with ExitStack() as call_scope:
            self._bind_inputs(inputs, call_scope)
            own_kv, norm_outputs = self._capture_outputs(call_scope)
            hidden_states, _ = super().__call__(inputs.hidden_states, **kwargs)
        if role.is_kv_source:
            kv = self._append_kv_groups(inputs.kv, torch.stack(own_kv))
        else:
            kv = self._select_kv_groups(inputs.kv, role.output_groups)
        if not role.output_layout:
            return hidden_states, kv
        norm_output = norm_outputs[0] if norm_outputs else None
        qk_norm_weights = self._get_qk_norm_weights(inputs, role.output_layout)
        outputs = BoundaryTensors(hidden_states, kv, norm_output, qk_norm_weights)
        return role.output_layout.pack_tensors(outputs), None

    def _bind_inputs(self, inputs: BoundaryTensors, call_scope: ExitStack) -> None:
        """Give `inputs` to the submodules that read them, until `call_scope` closes."""

        def bind_tensor(module: Any, name: str, tensor: Tensor | None) -> None:
            setattr(module, name, tensor)
            call_scope.callback(setattr, module, name, None)

        if self.role.is_kv_shared:
            kv = self._select_kv_groups(inputs.kv, self.role.attention_groups)
            bind_tensor(self.self_attention, "shared_kv", kv)
        if self._input_norm_name:
            bind_tensor(getattr(self, self._input_norm_name), "received", inputs.norm_output)
        if inputs.qk_norm_weights is not None:
            norms = self._list_qk_norms()
            for norm, weights in zip(norms, inputs.qk_norm_weights.chunk(len(norms)), strict=True):
                bind_tensor(norm, "received", weights)

    def _capture_outputs(self, call_scope: ExitStack) -> tuple[list[Tensor], list[Tensor]]:
        """Return two lists, which the call fills with the K and V and the norm output to send."""
        kv: list[Tensor] = []
        norm_outputs: list[Tensor] = []

        def capture_norm_output(_norm: Any, _inputs: Any, output: Any) -> None:
            # Transformer Engine's norm can also return the residual.
            norm_outputs.append(output[0] if isinstance(output, tuple) else output)

        if self.role.is_kv_source:
            # Core attention receives K after its norm and RoPE. Selective recompute calls it
            # without gradients, and again in the backward pass: so store references, only now.
            register = self.self_attention.core_attention.register_forward_pre_hook
            call_scope.enter_context(register(lambda _, args: kv.extend(args[1:3]), prepend=True))
        if self._output_norm_name:
            norm = getattr(self, self._output_norm_name)
            call_scope.enter_context(norm.register_forward_hook(capture_norm_output))
        return kv, norm_outputs

    def _select_kv_groups(self, kv: Any, groups: range) -> Any:
        """Return `groups` of the input `kv`, contiguous as Transformer Engine requires."""
        input_groups = self.role.input_groups
        if not groups or groups == input_groups:
            return kv if groups else None
        by_group = kv.view(2, -1, len(input_groups), self.config.kv_channels)
        return by_group.narrow(2, groups.start - input_groups.start, len(groups)).contiguous()

    def _append_kv_groups(self, earlier_kv: Any, own_kv: Tensor) -> Tensor:
        """Join the K/V of this slice of a source to those of its earlier slices, if any."""
        if not self.role.input_groups:
            return own_kv
        return torch.cat([earlier_kv.view(*own_kv.shape[:-2], -1, own_kv.shape[-1]), own_kv], -2)

    def _list_qk_norms(self) -> list[Any]:
        norms = (self.self_attention.q_layernorm, self.self_attention.k_layernorm)
        return [norm for norm in norms if norm is not None]  # a shared layer has no K-norm

    def _get_qk_norm_weights(self, inputs: BoundaryTensors, layout: BoundaryLayout) -> Any:
        """Call it after the norms have run: only then has `overlap_param_gather` updated them."""
        if not layout.qk_norm_size:
            return None
        if inputs.qk_norm_weights is not None:
            return inputs.qk_norm_weights
        return torch.cat([each for norm in self._list_qk_norms() for each in norm.parameters()])


def assign_kv_cache_ids(attention_layers: Iterable[Any]) -> list[int]:
    """Number the built `attention_layers` of a stage, equally where they read the same K/V."""
    cache_ids: list[int] = []
    previous_groups = None
    for layer in attention_layers:
        role = layer.role if isinstance(layer, ConvertedLayer) else None
        groups = role.attention_groups if role else None
        reuses_cache = role and role.is_kv_shared and groups == previous_groups
        cache_ids.append(cache_ids[-1] if reuses_cache else len(cache_ids))
        previous_groups = groups
    return cache_ids
