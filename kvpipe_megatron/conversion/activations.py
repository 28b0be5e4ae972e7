"""The hidden states of token windows, propagated through a model one layer at a time."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvpipe_megatron.evaluation.metrics import compute_mean_loss
from kvpipe_megatron.hf.layers import KV, SharingAttention, apply_rope


class ActivationBuffer:
    """The hidden states of every row of `tokens` at one depth of `model`, in host memory."""

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.model, self.decoder, self.tokens = model, model.model, tokens
        self.states = [model.model.embed_tokens(row[None].to(model.device)).cpu() for row in tokens]
        positions = torch.arange(tokens.shape[1], device=model.device)[None]
        self.cos_sin = self.decoder.rotary_emb(self[0], positions)
        masks = self.decoder.create_masks(self[0], None, None, positions)
        self.masks = [masks[layer_type] for layer_type in self.decoder.layer_types]

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, window: int) -> Tensor:
        return self.states[window].to(self.model.device)

    def __setitem__(self, window: int, states: Tensor) -> None:
        self.states[window] = states.cpu()

    def __iter__(self) -> Iterator[Tensor]:
        return (self[window] for window in range(len(self)))

    def copy_buffer(self) -> "ActivationBuffer":
        duplicate = copy.copy(self)
        duplicate.states = list(self.states)
        return duplicate

    def compute_attention(self, attention: SharingAttention, queries: Tensor, kv: KV) -> Tensor:
        """Return the input of `attention.o_proj`. `queries` and `kv` are taken before RoPE."""
        queries, keys = apply_rope(queries, self.cos_sin), apply_rope(kv[0], self.cos_sin)
        return attention.compute_attention(queries, keys, kv[1], self.masks[attention.layer_idx])[0]

    def forward_layers(self, hidden: Tensor, layers: Iterable[int], sources: list[int]) -> Tensor:
        """Return `hidden` after the layer indices `layers`. The first must be its own source."""
        source_kv: list[Tensor] = []
        for index in layers:
            kv = source_kv if sources[index] != index else []
            layer = self.decoder.layers[index]
            hidden, *new_kv = layer(hidden, *kv, cos_sin=self.cos_sin, mask=self.masks[index])
            source_kv = new_kv or source_kv
        return hidden

    def apply_layer(self, index: int) -> None:
        """Replace the states with the output of layer `index`, which uses its own K/V."""
        for window, hidden in enumerate(self):
            self[window] = self.forward_layers(hidden, [index], list(range(index + 1)))

    def compute_loss(self, start: int, sources: list[int]) -> float:
        """Return the log-loss if each layer `i >= start` uses the K/V of layer `sources[i]`."""
        layers = range(start, len(sources))
        outputs = (self.decoder.norm(self.forward_layers(h, layers, sources))[0] for h in self)
        return compute_mean_loss(self.model, zip(self.tokens, outputs, strict=True))
