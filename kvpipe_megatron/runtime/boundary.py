"""Packs everything that crosses a stage boundary into the one tensor that Megatron sends.

The layout is flat, `[K | V | norm output | hidden states | QK-norm weights | padding]`, viewed as
`[sequence, batch, width]`. Only the last dimension grows, because rotary embeddings read the first.
K comes first, because Transformer Engine's attention rejects a K with a nonzero storage offset.
The schedule returns the gradient of the whole tensor, and so of each part.
"""

from typing import Any, NamedTuple

import torch
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.boundary_payload import get_boundary_payload
from kvpipe_megatron.planning.partition import StageBoundary
from kvpipe_megatron.planning.sharing import Sharing

_NORM_PARAMETER_COUNTS = {"RMSNorm": 1, "LayerNorm": 2}


class BoundaryTensors(NamedTuple):
    """The parts of a boundary tensor. Those that a boundary lacks are None."""

    hidden_states: Tensor
    kv: Any = None  # K and V, stacked or flat
    norm_output: Any = None  # the input of the block that the boundary divides
    qk_norm_weights: Any = None  # of that block, flat


class BoundaryLayout(NamedTuple):
    """The sizes on one TP rank. A width counts values per token of the hidden states."""

    hidden_size: int
    kv_width: int = 0
    norm_width: int = 0
    qk_norm_size: int = 0

    @property
    def is_packed(self) -> bool:
        return bool(self.kv_width or self.norm_width)

    def get_width(self, token_count: int) -> int:
        """Return the last dimension of the tensor, whose first two hold `token_count` tokens."""
        qk_norm_width = -(-self.qk_norm_size // token_count)
        return self.kv_width + self.norm_width + self.hidden_size + qk_norm_width

    def pack_tensors(self, tensors: BoundaryTensors) -> Tensor:
        """Concatenate `tensors` in the dtype of the hidden states."""
        hidden_states = tensors.hidden_states
        seq_length, batch_size, _ = hidden_states.shape
        token_count = seq_length * batch_size
        parts = [tensors.kv, tensors.norm_output, hidden_states, tensors.qk_norm_weights]
        if padding_size := -self.qk_norm_size % token_count:
            parts.append(hidden_states.new_zeros(padding_size))
        flat = torch.cat([p.flatten().to(hidden_states.dtype) for p in parts if p is not None])
        # The explicit width fails here, and not at a receiver that NCCL would leave waiting.
        packed = flat.view(seq_length, batch_size, self.get_width(token_count))
        return make_viewless_tensor(packed, requires_grad=packed.requires_grad, keep_graph=True)

    def unpack_tensor(self, packed: Tensor) -> BoundaryTensors:
        """Return the parts as views of `packed`."""
        seq_length, batch_size, width = packed.shape
        token_count = seq_length * batch_size
        if width != (expected_width := self.get_width(token_count)):
            raise KVPipeError(
                f"Expected input_tensor.shape[-1] == {expected_width} (hidden_size="
                f"{self.hidden_size} + kv_width={self.kv_width} + slice inputs), got {width}. "
                "Pass the same shared_layers and slice_offsets on every rank."
            )
        sizes = [token_count * w for w in (self.kv_width, self.norm_width, self.hidden_size)]
        sizes += [self.qk_norm_size, -self.qk_norm_size % token_count]
        # One split, so that the backward pass builds the gradient with a single concatenation.
        kv, norm_output, hidden_states, qk_norm_weights, _ = packed.flatten().split(sizes)
        return BoundaryTensors(
            hidden_states.view(seq_length, batch_size, -1),
            kv if self.kv_width else None,
            norm_output.view(seq_length, batch_size, -1) if self.norm_width else None,
            qk_norm_weights if self.qk_norm_size else None,
        )


def build_boundary_layout(boundary: StageBoundary, sharing: Sharing, config: Any) -> BoundaryLayout:
    """Return the layout at `boundary` under `sharing`, for the model's TransformerConfig."""
    payload = get_boundary_payload(boundary, sharing, config.num_query_groups)
    norm_count = payload.has_qk_norm_weights * (1 if boundary.layer in sharing.layers else 2)
    return BoundaryLayout(
        hidden_size=config.hidden_size,
        kv_width=get_packed_kv_width(config) * len(payload.kv_groups) // config.num_query_groups,
        norm_width=config.hidden_size * payload.has_norm_output,
        qk_norm_size=norm_count * count_qk_norm_parameters(config) * config.kv_channels,
    )


def get_packed_kv_width(config: Any) -> int:
    """Return the values of all KV groups per hidden-state token, under `config`."""
    tp = config.tensor_model_parallel_size
    # Sequence parallelism splits the hidden states' tokens over the ranks, but not those of K/V.
    token_ratio = tp if config.sequence_parallel else 1
    return 2 * max(1, config.num_query_groups // tp) * config.kv_channels * token_ratio


def count_qk_norm_parameters(config: Any) -> int:
    """Return how many vectors of `config.kv_channels` values the Q-norm has, as does the K-norm."""
    has_weights = config.qk_layernorm and not getattr(config, "qk_l2_norm", False)
    return _NORM_PARAMETER_COUNTS.get(config.normalization, 0) if has_weights else 0
