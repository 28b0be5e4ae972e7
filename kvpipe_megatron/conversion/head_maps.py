"""Adapt a layer's query and output projections to the K/V heads of another layer.

A rotary key is a vector of complex numbers, one per frequency. Multiplying each by a constant is
the only linear map that commutes with RoPE, and can therefore be folded into the queries.
"""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.conversion.ridge import solve_ridge
from kvpipe_megatron.hf.layers import KV, SharingAttention

MATCHING_WINDOW_COUNT = 2  # windows on which every pair of a source head and an own head is scored


def pack_complex_heads(heads: Tensor) -> Tensor:
    return torch.complex(*heads.float().chunk(2, dim=-1))


def unpack_complex_heads(heads: Tensor) -> Tensor:
    return torch.cat([heads.real, heads.imag], dim=-1)


def get_affine(linear: nn.Linear) -> Tensor:
    """Return the [input, output] matrix of `linear`, with any bias as the last row."""
    rows = [linear.weight.T] if linear.bias is None else [linear.weight.T, linear.bias[None]]
    return torch.cat(rows).float()


def set_affine(linear: nn.Linear, affine: Tensor) -> None:
    linear.weight.copy_(affine[: linear.in_features].T)
    if linear.bias is not None:
        linear.bias.copy_(affine[-1])


def compute_output_grams(attention: SharingAttention) -> Tensor:
    """Return, for each K/V head, the Gram matrix of the `o_proj` columns of its query heads."""
    width = attention.num_key_value_groups * attention.head_dim
    blocks = attention.o_proj.weight.float().unflatten(1, (-1, width)).transpose(0, 1)
    return blocks.mT @ blocks


@dataclass(frozen=True)
class HeadMaps:
    """Maps from a source layer's K/V heads to a layer's own. All are indexed by source head."""

    own_heads: Tensor  # the index of the layer's own K/V head that each replaces
    key_factors: Tensor  # [head, frequency]: least-squares fit of own key = factor * source key
    value_maps: Tensor  # [head, head size, head size]: own value = source value @ map

    def fold_into_attention(self, attention: SharingAttention) -> None:
        shape = (-1, attention.num_key_value_groups, attention.head_dim)
        queries = get_affine(attention.q_proj).unflatten(1, shape)[:, self.own_heads]
        norm = getattr(attention, "q_norm", None)
        scaled = queries if norm is None else queries * norm.weight
        mapped = unpack_complex_heads(pack_complex_heads(scaled) * self.key_factors.conj()[:, None])
        if norm is not None:
            # The norm cancels any scaling of the projection, so the scale moves into its gain.
            # All heads share that gain, which makes this fold approximate.
            mean_squares = queries.square().mean((0, 3), keepdim=True).clamp_min(1e-20)
            gain = (mapped.square() / mean_squares).mean((0, 1, 2)).sqrt().clamp_min(1e-6)
            mapped /= gain
            norm.weight.copy_(gain)
        set_affine(attention.q_proj, mapped.flatten(1))
        outputs = attention.o_proj.weight.float().unflatten(1, shape)[:, self.own_heads]
        folded = torch.einsum("hkgo,kso->hkgs", outputs, self.value_maps)
        attention.o_proj.weight.copy_(folded.flatten(1))


class HeadMatcher:
    """Accumulates statistics that predict each K/V head of `attention` from each source head."""

    def __init__(self, attention: SharingAttention, buffer: ActivationBuffer) -> None:
        self.attention, self.buffer = attention, buffer
        self.sums: list[Tensor] = []
        self.samples: list[tuple[Tensor, Tensor, KV]] = []

    def add_window(self, queries: Tensor, own_kv: KV, attn_output: Tensor, source_kv: KV) -> None:
        """Add one window's heads, taken before RoPE, and the `attn_output` under `own_kv`."""
        if len(self.samples) < MATCHING_WINDOW_COUNT:
            self.samples.append((queries, attn_output, source_kv))
        # The first position is an attention sink, whose statistics are outliers.
        own_keys, keys = (pack_complex_heads(kv[0][0, :, 1:]) for kv in (own_kv, source_kv))
        own_values, values = (kv[1][0, :, 1:].float() for kv in (own_kv, source_kv))
        sums = [
            torch.einsum("snf,onf->sof", keys.conj(), own_keys),
            keys.abs().square().sum(1, keepdim=True),
            torch.einsum("sni,onj->soij", values, own_values),
            (values.mT @ values)[:, None],
        ]
        self.sums = list(map(torch.add, self.sums, sums)) if self.sums else sums

    def solve_assignment(self) -> HeadMaps:
        """Return the one-to-one assignment of heads that minimizes the layer's output error."""
        key_cross, key_power, value_cross, value_gram = self.sums
        factors = key_cross / key_power.clamp_min(1e-20)
        maps = solve_ridge(value_gram.expand_as(value_cross), value_cross, 1e-4)
        heads = torch.arange(len(maps), device=maps.device)
        metric = compute_output_grams(self.attention)
        errors = torch.zeros(maps.shape[:2], dtype=torch.float32, device=maps.device)
        for shift in range(len(heads)):
            candidates = heads.roll(shift)
            for queries, target, (keys, values) in self.samples:
                keys = pack_complex_heads(keys[:, candidates]) * factors[candidates, heads][:, None]
                values = values[:, candidates].float() @ maps[candidates, heads]
                kv = unpack_complex_heads(keys).to(target), values.to(target)
                residual = self.buffer.compute_attention(self.attention, queries, kv) - target
                residual = residual[0, 1:].float().unflatten(1, (len(heads), -1)).transpose(0, 1)
                errors[candidates, heads] += (residual @ metric * residual).sum((1, 2))
        own_heads = heads.new_tensor(linear_sum_assignment(errors.cpu().numpy())[1])
        return HeadMaps(own_heads, factors[heads, own_heads], maps[heads, own_heads])
