"""Core attention on PyTorch's fused kernels, for a Megatron without Transformer Engine.

`DotProductAttention` saves every head's scores, so long sequences run out of memory.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvpipe_megatron.runtime import attention_masks
from kvpipe_megatron.runtime.attention_masks import Window, get_window_mask
from kvpipe_megatron.runtime.cpu_prefix_attention import compute_prefix_attention

_QUERY_BLOCK_SIZE = 2048  # under a sliding window


class FusedAttention(DotProductAttention):
    """Causal, with the last query aligned to the last key when there are more keys."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        if self.attn_mask_type != AttnMaskType.causal or any(
            argument is not None for argument in kwargs.values()
        ):
            return super().forward(query, key, value, attention_mask, attn_mask_type, **kwargs)

        window = getattr(self.scale_mask_softmax, "window_size", None)
        dropout_p = self.attention_dropout.p if self.training else 0.0
        forks_rng = dropout_p and not self.config.sequence_parallel  # as in the base class
        with get_cuda_rng_tracker().fork() if forks_rng else contextlib.nullcontext():
            return compute_causal_attention(
                query,
                key,
                value,
                attention_mask,
                window=tuple(window) if window else None,
                dropout_p=dropout_p,
                scale=self.softmax_scale * (self.scale_mask_softmax.scale or 1),
            )


def compute_causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    window: Window | None = None,
    **options: Any,
) -> Tensor:
    """Map `[tokens, batch, heads, head_size]` inputs to `[queries, batch, heads * head_size]`.

    `attention_mask` is True at the excluded keys. `options` go to `scaled_dot_product_attention`.
    """
    if attention_mask is not None:
        bias = attention_masks.get_attention_bias(attention_mask, window, query.dtype)
        if len(bias) == 1:
            return _run_kernel(query, key, value, attn_mask=bias, **options)
        # One call per sequence, or each bias would be copied for every KV group.
        sequences = zip(*(part.split(1, 1) for part in (query, key, value)), bias, strict=True)
        return torch.cat(
            [_run_kernel(*qkv, attn_mask=row[None], **options) for *qkv, row in sequences], 1
        )
    if window is None:
        if query.is_cpu and len(query) < len(key) and not options.get("dropout_p"):
            scale = options.get("scale")
            return _run_kernel(query, key, value, compute_prefix_attention, scale=scale)
        options |= attention_masks.get_causal_arguments(query, key)
        return _run_kernel(query, key, value, **options)
    return _compute_window_attention(query, key, value, window, options)


def _compute_window_attention(
    query: Tensor, key: Tensor, value: Tensor, window: Window, options: dict[str, Any]
) -> Tensor:
    """Run blocks of queries on the keys in their windows, so that all blocks share one mask."""
    (left, right), query_offset = window, len(key) - len(query)
    if left < 0 or right != 0:  # not a causal window
        mask = get_window_mask(len(query), len(key), window, query.dtype, query.device)
        return _run_kernel(query, key, value, attn_mask=mask, **options)

    outputs = []
    start = max(query_offset, min(left + 1, len(key)))
    if start > query_offset:  # the windows of these queries reach the first key
        prefix = query[: start - query_offset], key[:start], value[:start]
        outputs.append(compute_causal_attention(*prefix, **options))
    if start < len(key):
        block_size = min(_QUERY_BLOCK_SIZE, len(key) - start)
        mask = get_window_mask(block_size, block_size + left, window, query.dtype, query.device)
        for block in query[start - query_offset :].split(block_size):
            keys = slice(start - left, start + len(block))
            block_mask = mask[: len(block), : len(block) + left]
            outputs.append(
                _run_kernel(block, key[keys], value[keys], attn_mask=block_mask, **options)
            )
            start += len(block)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _run_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel: Callable[..., Tensor] = scaled_dot_product_attention,
    **options: Any,
) -> Tensor:
    query_count, batch_size, head_count, head_size = query.shape
    group_count = key.shape[2]

    def fold_groups(tensor: Tensor) -> Tensor:
        # With the KV groups in the batch dimension, K/V are expanded to their heads without a copy.
        folded = tensor.reshape(len(tensor), batch_size * group_count, -1, head_size)
        return folded.permute(1, 2, 0, 3).expand(-1, head_count // group_count, -1, -1)

    query, key, value = map(fold_groups, (query, key, value))
    output = kernel(query, key, value, **options)
    return output.permute(2, 0, 1, 3).reshape(query_count, batch_size, head_count * head_size)


def find_unfusable_setting(config: Any) -> str | None:
    """Return the field of `config` that selects a softmax which the fused kernels lack, if any."""
    if getattr(config, "attn_logit_softcapping", None) is not None:
        return "attn_logit_softcapping"
    return "softmax_type" if getattr(config, "softmax_type", "vanilla") != "vanilla" else None
