"""Bottom-right causal attention on CPU, whose fused kernel has no such mode.

An explicit mask makes that kernel 25% slower. So the queries attend without a mask to the keys
before them, and causally to their own, and the two results are merged by their log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def compute_prefix_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None = None
) -> Tensor:
    """Attend `query` to a longer `key` and `value`, all `[batch, heads, tokens, head_size]`."""
    return _PrefixAttention.apply(query, key, value, scale)


def _split_keys(query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    """Return the K, V and `is_causal` of the prefix, and those of the queries' own tokens."""
    sizes = [key.shape[2] - query.shape[2], query.shape[2]]
    return list(zip(key.split(sizes, 2), value.split(sizes, 2), (False, True), strict=True))


class _PrefixAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (output, prefix_lse), (own_output, own_lse) = (
            _aten._scaled_dot_product_flash_attention_for_cpu(query, k, v, 0.0, causal, scale=scale)
            for k, v, causal in _split_keys(query, key, value)
        )
        lse = torch.logaddexp(prefix_lse, own_lse)
        output.lerp_(own_output, (own_lse - lse).exp().unsqueeze(-1).to(output.dtype))
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # With the merged output and log-sum-exp, each call yields its keys' share of the gradients.
        query, key, value, output, lse = ctx.saved_tensors
        prefix, own = (
            _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient, query, k, v, output, lse, 0.0, causal, scale=ctx.scale
            )
            for k, v, causal in _split_keys(query, key, value)
        )
        key_gradient, value_gradient = (torch.cat([prefix[i], own[i]], 2) for i in (1, 2))
        return prefix[0] + own[0], key_gradient, value_gradient, None
