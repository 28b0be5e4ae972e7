"""Refit a source layer's K and V projections for all the layers that will consume them.

Each consumer's own K/V are regressed on the source's input. The new projections are the principal
components of those regressions, each weighted by its effect on the consumer's output.
"""

import functools

import torch
from torch import Tensor

from kvpipe_megatron.conversion import head_maps
from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.conversion.head_maps import get_affine, pack_complex_heads, set_affine
from kvpipe_megatron.hf.layers import KV, SharingAttention

SOURCE_WEIGHT = 2.0  # the weight of the source's own K/V; each consumer's is 1
PENALTY = 0.03  # relative to the diagonal of the Gram matrix
RANK_OVERSAMPLING = 4  # the rank that is kept while consumers are added, over the final rank


class SourceFit:
    def __init__(self, buffer: ActivationBuffer, index: int) -> None:
        """`buffer` holds the inputs of the source, which is layer `index` (0-based)."""
        self.buffer = buffer.copy_buffer()
        self.layer = buffer.decoder.layers[index]
        self.attention: SharingAttention = self.layer.self_attn
        inputs = map(self._get_inputs, range(len(buffer)))
        self.gram = functools.reduce(torch.add, (rows.T @ rows for rows in inputs))
        self.crosses: list[Tensor] = []
        self.keys: list[Tensor] = []  # [head, frequency, input, component], complex
        self.values: list[Tensor] = []  # [head, input, component]
        own_kv = [get_affine(self.attention.k_proj), get_affine(self.attention.v_proj)]
        self._add_projections(own_kv, buffer, index, slice(None), SOURCE_WEIGHT)

    def _get_inputs(self, window: int) -> Tensor:
        rows = self.layer.input_layernorm(self.buffer[window])[0, 1:].float()
        if self.attention.k_proj.bias is None:
            return rows
        return torch.cat([rows, torch.ones_like(rows[:, :1])], dim=1)

    def add_window(self, window: int, own_kv: KV) -> None:
        """Accumulate the current consumer's `own_kv`, taken before RoPE, for one `window`."""
        inputs = self._get_inputs(window)
        sums = [inputs.T @ heads[0, :, 1:].transpose(0, 1).flatten(1).float() for heads in own_kv]
        self.crosses = list(map(torch.add, self.crosses, sums)) if self.crosses else sums

    def finish_consumer(self, buffer: ActivationBuffer, index: int, own_heads: Tensor) -> None:
        """`buffer` holds the inputs of layer `index`. `own_heads` is that of its HeadMaps."""
        regularized = self.gram + torch.diag(PENALTY * self.gram.diagonal() + 1e-20)
        regressions = torch.linalg.solve(regularized, torch.cat(self.crosses, dim=1))
        self.crosses = []
        self._add_projections(list(regressions.chunk(2, dim=1)), buffer, index, own_heads, 1.0)

    def _add_projections(
        self,
        affines: list[Tensor],
        buffer: ActivationBuffer,
        index: int,
        order: Tensor | slice,
        weight: float,
    ) -> None:
        layer = buffer.decoder.layers[index]
        attention, head_dim = layer.self_attn, layer.self_attn.head_dim
        keys, values = (affine.unflatten(1, (-1, head_dim)).transpose(0, 1) for affine in affines)
        hidden = buffer[0][:, 1:]

        # A key's error is weighted by the RMS of the queries at its frequency.
        queries = pack_complex_heads(attention.project_heads("q", layer.input_layernorm(hidden)))
        query_rms = queries.abs().square().reshape(len(keys), -1, head_dim // 2).mean(1).sqrt()
        keys = (pack_complex_heads(keys) * query_rms[:, None] * weight).mT[order, ..., None]
        self.keys = [self._reduce_rank([*self.keys, keys], RANK_OVERSAMPLING)]

        # A value's error is weighted by its relative contribution to the residual stream.
        grams = head_maps.compute_output_grams(attention).unflatten(1, (-1, head_dim))
        grams = grams.unflatten(3, (-1, head_dim))
        scales, axes = torch.linalg.eigh(grams.diagonal(dim1=1, dim2=3).sum(-1))
        values = values @ (axes * scales.clamp_min(0).sqrt()[:, None])
        values = values[order] * weight / hidden.float().square().mean().sqrt()
        self.values = [self._reduce_rank([*self.values, values], RANK_OVERSAMPLING * head_dim)]

    def _reduce_rank(self, projections: list[Tensor], rank: int) -> Tensor:
        """Return the `rank` combinations of `projections` with the largest output on the inputs."""
        stacked = torch.cat(projections, dim=-1)
        weighted = (stacked.mT.flatten(0, -2) @ self.gram.to(stacked.dtype)).view(stacked.mT.shape)
        return stacked @ torch.linalg.eigh(weighted.conj() @ stacked)[1][..., -rank:]

    def update_weights(self) -> None:
        """Write the new projections, scaled to the old norms so that further training is stable."""
        head_dim = self.attention.head_dim
        values = self._reduce_rank(self.values, head_dim).transpose(0, 1)
        old_values = get_affine(self.attention.v_proj).view(values.shape)
        set_affine(self.attention.v_proj, _match_norm(values, old_values, (0, 2)).flatten(1))
        if hasattr(self.attention, "k_norm"):
            return  # normalized keys are not linear in the input
        keys = self._reduce_rank(self.keys, 1)[..., 0].permute(2, 0, 1)
        old_keys = get_affine(self.attention.k_proj).unflatten(1, (-1, head_dim))
        keys = head_maps.unpack_complex_heads(_match_norm(keys, pack_complex_heads(old_keys), (0,)))
        set_affine(self.attention.k_proj, keys.flatten(1))


def _match_norm(new: Tensor, old: Tensor, dims: tuple[int, ...]) -> Tensor:
    new_norm, old_norm = (torch.linalg.vector_norm(w, dim=dims, keepdim=True) for w in (new, old))
    return new * (old_norm / new_norm.clamp_min(1e-20))
