"""The modules in which a slice differs from a whole block of the same size.

A block computes `x + A(n) + B(n)` for `n = norm(x)`. The first slice owns the norms and the output
bias, and sends `n`, `x + A(n)` and its QK-norm weights. A second copy of a norm would get only
part of the gradient, and the loss would not show it.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor
from torch.nn import functional

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.partition import BlockName
from kvpipe_megatron.runtime.module_specs import build_submodule

NORM_NAMES: dict[BlockName, str] = {"attention": "input_layernorm", "mlp": "pre_mlp_layernorm"}


class BlockSlice(NamedTuple):
    """`range(start, stop)` of a block's `width` KV groups or FFN columns, over all TP ranks.

    Each TP rank holds `range(start // tp, stop // tp)` of its own shard of the whole block.
    """

    start: int
    stop: int
    width: int


def shrink_config(config: Any, slices: Mapping[BlockName, BlockSlice]) -> Any:
    """Return a shallow copy of `config` from which Megatron builds only `slices` of a layer."""
    config = copy.copy(config)
    if attention := slices.get("attention"):
        heads_per_group = config.num_attention_heads // config.num_query_groups
        config.num_query_groups = attention.stop - attention.start
        config.num_attention_heads = heads_per_group * config.num_query_groups
    if mlp := slices.get("mlp"):
        config.ffn_hidden_size = mlp.stop - mlp.start
    return config


class SlicedLinear:
    """Builds the `original` linear layer for `block_slice`, which divides its weight's `axis`."""

    def __new__(
        cls, *sizes: int, original: Any, block_slice: BlockSlice, axis: int, **kwargs: Any
    ) -> Any:
        initialize = functools.partial(_initialize_slice, kwargs["init_method"], block_slice, axis)
        is_bias_elsewhere = axis == 1 and block_slice.start > 0
        overrides = {"init_method": initialize, "bias": kwargs["bias"] and not is_bias_elsewhere}
        return build_submodule(original, *sizes, **kwargs | overrides)


@torch.no_grad()
def _initialize_slice(
    init_method: Callable[[Tensor], Any], block_slice: BlockSlice, axis: int, weight: Tensor
) -> Tensor:
    """Copy `weight` from its range of a whole block's initial weight.

    An `init_method` such as Xavier's depends on the shape, and two slices of one size would be
    identical, and stay so, on ranks with the same seed.
    """
    shape, (start, stop, width) = list(weight.shape), block_slice
    size = shape[axis]
    shape[axis] = size * width // (stop - start)
    init_method(whole := weight.new_empty(shape))
    return weight.copy_(whole.narrow(axis, size * start // (stop - start), size))


class ReceivedNormOutput(IdentityOp):
    """Returns the first slice's norm output. Megatron never recomputes an IdentityOp."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.params_dtype = config.params_dtype  # the transfer's may be fp32
        self.received: Tensor | None = None  # the layer sets it for one call

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return _get_received_tensor(self).to(self.params_dtype)


class ReceivedQKNorm(torch.nn.Module):
    """Applies a Q-norm or a K-norm with the first slice's weights."""

    def __init__(self, config: Any, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.is_zero_centered = eps, config.layernorm_zero_centered_gamma
        is_rms = config.normalization == "RMSNorm"
        self.apply_norm: Any = functional.rms_norm if is_rms else functional.layer_norm
        self.received: Tensor | None = None  # the weight, then any bias; set for one call

    def forward(self, heads: Tensor) -> Tensor:
        # `1 + weight` would lose most of a small weight in 16 bits.
        dtype = torch.float32 if self.is_zero_centered else heads.dtype
        weight, *bias = _get_received_tensor(self).to(dtype).view(-1, heads.shape[-1]).unbind()
        weight = weight + 1 if self.is_zero_centered else weight
        output = self.apply_norm(heads.to(dtype), weight.shape, weight, *bias, eps=self.eps)
        return output.to(heads.dtype)


def _get_received_tensor(module: Any) -> Tensor:
    if module.received is None:
        raise KVPipeError(
            f"{type(module).__name__}.received is None: a slice's norm was called outside its "
            "layer. Disable the feature that calls submodules directly, or use repartition halves."
        )
    return module.received
