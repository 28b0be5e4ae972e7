"""Masks for `scaled_dot_product_attention`, with the last query aligned to the last key.

The kernel saves its mask for the backward pass, so every layer must receive the same storage.
"""

import weakref
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

Window = tuple[int, int]  # Megatron's `window_size`: keys to the left and right of the query
_ROW_ALIGNMENT = 16  # at any other row stride, the CUDA kernel pads a copy in every call
# An entry lives as long as an autograd graph that saved it.
_attention_biases: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


class _EmptyCausalBias(CausalBias):
    """`CausalBias(variant, q, k)` allocates an unused host tensor of shape `[variant, q, k]`."""

    def __new__(cls, *_: Any) -> "_EmptyCausalBias":
        return super().__new__(cls)


def get_causal_arguments(query: Tensor, key: Tensor) -> dict[str, Any]:
    """Return the kernel arguments that mask `key` causally for `query`."""
    if len(query) == len(key):
        return {"is_causal": True}  # aligned to the first key, so correct only for equal lengths
    if query.is_cuda:
        return {"attn_mask": _EmptyCausalBias(CausalVariant.LOWER_RIGHT, len(query), len(key))}
    # Other devices have no bottom-right mode.
    window = (len(key), 0)
    return {"attn_mask": get_window_mask(len(query), len(key), window, query.dtype, query.device)}


@lru_cache(maxsize=32)
def get_window_mask(
    query_count: int, key_count: int, window: Window, dtype: Any, device: Any
) -> Tensor:
    """Return the additive `[query_count, key_count]` mask of `window`."""
    with torch.inference_mode(False):  # a later training step may save the cached tensor
        mask = _allocate_aligned_zeros((query_count, key_count), dtype, device)
        return _exclude_keys_outside_window(mask, window)


def get_attention_bias(attention_mask: Tensor, window: Window | None, dtype: Any) -> Tensor:
    """Convert Megatron's boolean `attention_mask` to an additive one, once for all layers."""
    version = None if attention_mask.is_inference() else attention_mask._version
    cache_key = (id(attention_mask), version, window, dtype)
    if (bias := _attention_biases.get(cache_key)) is None:
        bias = _allocate_aligned_zeros(attention_mask.shape, dtype, attention_mask.device)
        if window:
            _exclude_keys_outside_window(bias, window)
        bias.masked_fill_(attention_mask, torch.finfo(dtype).min)
        vars(bias)["source_mask"] = attention_mask  # prevents the reuse of its id
        _attention_biases[cache_key] = bias
    return bias


def _allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> Tensor:
    *outer_sizes, key_count = shape
    row_stride = key_count + -key_count % _ROW_ALIGNMENT
    padded = torch.zeros(*outer_sizes, row_stride, dtype=dtype, device=device)
    return padded[..., :key_count].detach()  # not a view, so that its own views keep it alive


def _exclude_keys_outside_window(bias: Tensor, window: Window) -> Tensor:
    query_count, key_count = bias.shape[-2:]
    keys = torch.arange(key_count, device=bias.device)
    queries = torch.arange(key_count - query_count, key_count, device=bias.device)[:, None]
    bias.masked_fill_(keys < queries - window[0], -torch.inf)
    return bias.masked_fill_(keys > queries + window[1], -torch.inf)
