"""A decoder layer that accepts and returns K/V, built from the modules of an original layer.

K/V are arguments and return values, never module state, so that activation checkpointing and
layer wrappers propagate their gradients.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward, rotate_half

CosSin = tuple[Tensor, Tensor]  # rotary position embeddings, each [batch, position, head_dim]
KV = tuple[Tensor, Tensor]  # keys and values, each [batch, head, position, head_dim]


def apply_rope(heads: Tensor, cos_sin: CosSin) -> Tensor:
    cos, sin = (tensor.unsqueeze(1) for tensor in cos_sin)
    return heads * cos + rotate_half(heads) * sin


class SharingAttention(nn.Module):
    """Attention over K/V that the caller passes in, with the submodules of `original`."""

    q_proj: nn.Linear
    k_proj: nn.Linear  # k_proj and v_proj are absent from a shared layer
    v_proj: nn.Linear
    o_proj: nn.Linear

    def __init__(self, original: Any, sliding_window: int | None) -> None:
        super().__init__()
        self.config: PreTrainedConfig = original.config
        self.layer_idx: int = original.layer_idx
        self.head_dim: int = original.head_dim
        self.num_key_value_groups: int = original.num_key_value_groups
        self.scaling, self.attention_dropout = original.scaling, original.attention_dropout
        self.is_causal, self.sliding_window = original.is_causal, sliding_window
        for name, module in original.named_children():
            self.add_module(name, module)

    def drop_kv_weights(self) -> None:
        for name in ("k_proj", "v_proj", "k_norm"):
            if hasattr(self, name):
                delattr(self, name)

    def project_heads(self, kind: str, hidden_states: Tensor) -> Tensor:
        """Return the heads of `kind` "q", "k" or "v", after any QK norm and before RoPE."""
        heads = getattr(self, f"{kind}_proj")(hidden_states).unflatten(-1, (-1, self.head_dim))
        if (norm := getattr(self, f"{kind}_norm", None)) is not None:
            heads = norm(heads)
        return heads.transpose(1, 2)

    def project_kv(self, hidden_states: Tensor) -> KV:
        return self.project_heads("k", hidden_states), self.project_heads("v", hidden_states)

    def forward(
        self, hidden_states: Tensor, kv: KV, cos_sin: CosSin, mask: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        queries = apply_rope(self.project_heads("q", hidden_states), cos_sin)
        attn_output, attn_weights = self.compute_attention(queries, *kv, mask, **kwargs)
        return self.o_proj(attn_output), attn_weights

    def compute_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the input of `o_proj`, and the attention weights if the kernel computes them."""
        kernel = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        attn_output, attn_weights = kernel(
            self,
            queries,
            keys,
            values,
            mask,
            dropout=self.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
            sliding_window=self.sliding_window,
            **kwargs,
        )
        return attn_output.reshape(len(queries), queries.shape[2], -1), attn_weights


class SharingLayer(GradientCheckpointingLayer):
    def __init__(self, original: Any, sliding_window: int | None) -> None:
        super().__init__()
        self.self_attn = SharingAttention(original.self_attn, sliding_window)
        self.mlp: nn.Module = original.mlp
        self.input_layernorm: nn.Module = original.input_layernorm
        self.post_attention_layernorm: nn.Module = original.post_attention_layernorm

    def forward(
        self,
        hidden_states: Tensor,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        cos_sin: CosSin,
        mask: Any,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Return `(hidden_states,)`, followed by the layer's own K and V if `keys` is None.

        If `positions` is set, K/V cover all positions and the hidden states only those indices.
        """
        normed = self.input_layernorm(hidden_states)
        new_kv: tuple[Tensor, ...] = ()
        if keys is None or values is None:
            keys, values = self.self_attn.project_kv(normed)
            keys = apply_rope(keys, cos_sin)
            if cache is not None:
                keys, values = cache.update(keys, values, self.self_attn.layer_idx, kwargs=kwargs)
            new_kv = (keys, values)
        if positions is not None:
            hidden_states, normed = hidden_states[:, positions], normed[:, positions]
            cos_sin, mask = select_query_positions(cos_sin, mask, positions, keys)
        attn_output, _ = self.self_attn(normed, (keys, values), cos_sin, mask, **kwargs)
        hidden_states = hidden_states + attn_output
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states)), *new_kv


def select_query_positions(
    cos_sin: CosSin, mask: Tensor | None, positions: Tensor, keys: Tensor
) -> tuple[CosSin, Tensor]:
    """Return the rows of `cos_sin` and `mask` for the query indices in `positions`."""
    cos, sin = cos_sin
    positions = positions.to(cos.device)
    if mask is None:  # SDPA's `is_causal` would align the first query with the first key
        mask = (torch.arange(keys.shape[2], device=cos.device) <= positions[:, None])[None, None]
    else:
        mask = mask.expand(-1, -1, cos.shape[1], -1)[:, :, positions.to(mask.device)]
    return (cos[:, positions], sin[:, positions]), mask
