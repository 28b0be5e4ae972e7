"""The self-test's reference model: plain torch, in float64 on the CPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

WeightKey = tuple[int, str]  # the layer (0 outside the decoder's layers) and the role
Weights = Mapping[WeightKey, Sequence[Tensor]]  # a shard for each TP rank and slice
Batch = tuple[Tensor, Tensor]  # tokens and labels


@dataclass(frozen=True, kw_only=True)
class ReferenceModel:
    """A Llama decoder over Megatron's weight layout, with optional QK-norm and positions."""

    num_layers: int
    shared_layers: Collection[int]
    num_query_groups: int
    head_size: int
    epsilon: float
    rotary_base: float
    rotary_layers: Collection[int]
    has_output_gate: bool
    detaches_shared_kv: bool = False  # the control's fault, which leaves the loss unchanged

    def compute_loss_and_gradients(
        self, weights: Weights, batches: Sequence[Batch]
    ) -> tuple[float, Weights]:
        """Return the mean loss on `batches`, and its gradient for each of `weights`."""
        leaves = {key: [w.double().requires_grad_() for w in weights[key]] for key in weights}
        total = 0.0
        for tokens, labels in batches:
            logits = self._compute_logits(leaves, tokens)
            loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) / len(batches)
            loss.backward()
            total += loss.item()
        gradients: dict[WeightKey, list[Any]] = {}
        for name, shards in leaves.items():
            # Norms and positions are replicated on every TP rank, and only the first copy is used.
            is_replicated = name[1].endswith(("norm", "positions"))
            gradients[name] = [(shards[0] if is_replicated else shard).grad for shard in shards]
        return total, gradients

    def _compute_logits(self, weights: Weights, tokens: Tensor) -> Tensor:
        def apply_norm(x: Tensor, role: str, layer: int = 0) -> Tensor:
            if (layer, role) not in weights:
                return x
            scale = (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
            return x * scale * weights[layer, role][0]

        def gather_weight(role: str, layer: int = 0, axis: int = 0) -> Tensor:
            return torch.cat(list(weights[layer, role]), axis)

        hidden = gather_weight("embedding")[tokens]
        if (0, "positions") in weights:
            hidden = hidden + weights[0, "positions"][0][: tokens.shape[1]]
        for layer in range(1, self.num_layers + 1):
            x = apply_norm(hidden, "attention norm", layer) @ gather_weight("qkv", layer).T
            # As [batch, group, head, token, channel]. A group's K and V follow its queries.
            heads = x.unflatten(-1, (self.num_query_groups, -1, self.head_size)).movedim(1, 3)
            if layer not in self.shared_layers:
                heads, key, value = heads.split([heads.shape[2] - 2, 1, 1], 2)
                key = self._apply_rope(apply_norm(key, "key norm", layer), layer)
            elif self.detaches_shared_kv:
                key, value = key.detach(), value.detach()
            if self.has_output_gate:
                heads, output_gate = heads.chunk(2, 2)
            query = self._apply_rope(apply_norm(heads, "query norm", layer), layer)
            scores = query @ key.mT / self.head_size**0.5
            causal_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            attn_output = scores.masked_fill(causal_mask, -torch.inf).softmax(-1) @ value
            if self.has_output_gate:
                attn_output = attn_output * output_gate.sigmoid()
            hidden = (
                hidden + attn_output.movedim(3, 1).flatten(2) @ gather_weight("output", layer, 1).T
            )

            x = apply_norm(hidden, "MLP norm", layer)
            for up, down in zip(weights[layer, "up"], weights[layer, "down"], strict=True):
                gate, linear = (x @ up.T).chunk(2, -1)
                hidden = hidden + (functional.silu(gate) * linear) @ down.T
        return apply_norm(hidden, "final norm") @ gather_weight("head").T

    def _apply_rope(self, x: Tensor, layer: int) -> Tensor:
        if layer not in self.rotary_layers:
            return x
        exponents = torch.arange(0, self.head_size, 2, dtype=x.dtype) / self.head_size
        angles = torch.arange(x.shape[-2])[:, None] * self.rotary_base**-exponents
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
