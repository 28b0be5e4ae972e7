"""The memory layout in which core attention receives K/V that KV-Pipe supplies.

Transformer Engine's `get_qkv_layout` labels Q, K and V contiguous from the strides of K and V and
the storage offsets alone, and cuDNN derives every stride from that label. Megatron's own V is a
strided view, which makes it copy all three. Supplied K/V are contiguous, so Q must be too.
"""

from typing import Any


def make_query_contiguous(_core_attention: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copy a strided `inputs[0]`. As a pre-hook it follows fused RoPE, which may transpose it."""
    query, *other_inputs = inputs
    return query.contiguous(), *other_inputs
