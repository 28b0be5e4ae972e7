"""Ascend's fused operators in plain torch, after their reference pages in Ascend/op-plugin.

What those pages call wrong or unsupported fails an assertion, where a device might compute on.
"""

import functools
from itertools import pairwise

import torch
from einops import rearrange
from torch.nn import functional

UNLIMITED = 2**31 - 1
LAYOUTS = {
    "SBH": "s b (n d)",
    "BSH": "b s (n d)",
    "BSND": "b s n d",
    "BNSD": "b n s d",
    "TND": "(b s) n d",
}
DEFAULT_MASK, ALL_MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = range(5)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, scale=1.0, keep_prob=1.0, **masking
):
    scores, value = _compute_scores_and_values(
        query, key, value, head_num, input_layout, scale, **masking
    )
    attn_output = functional.dropout(scores.softmax(-1), 1 - keep_prob) @ value
    output = rearrange(
        attn_output.to(query.dtype), f"b n s d -> {LAYOUTS[input_layout]}"
    ).contiguous()
    softmax_max = scores.detach().amax(-1, keepdim=True)
    softmax_sum = (scores.detach() - softmax_max).exp().sum(-1, keepdim=True)
    return output, softmax_max.repeat(1, 1, 1, 8), softmax_sum.repeat(1, 1, 1, 8), None, 0, 0, 0


@torch.enable_grad()
def npu_fusion_attention_grad(query, key, value, dy, head_num, input_layout, **kwargs):
    """Ring attention calls it for a block of keys, with the whole row's softmax and output."""
    assert kwargs.pop("keep_prob") == 1
    softmax_max, softmax_sum = (
        kwargs.pop(name)[..., :1] for name in ("softmax_max", "softmax_sum")
    )
    output, dy = (
        _split_heads(x, input_layout, n=head_num) for x in (kwargs.pop("attention_in"), dy)
    )
    for dropout_argument in ("seed", "offset", "numels"):
        del kwargs[dropout_argument]
    inputs = [part.detach().requires_grad_() for part in (query, key, value)]
    scale = kwargs.pop("scale_value")
    scores, value = _compute_scores_and_values(*inputs, head_num, input_layout, scale, **kwargs)
    softmax_grad = dy @ value.mT - (dy * output).sum(-1, keepdim=True)
    return torch.autograd.grad(
        ((scores - softmax_max).exp() / softmax_sum * softmax_grad).sum(), inputs
    )


def _compute_scores_and_values(
    query,
    key,
    value,
    head_num,
    layout,
    scale,
    *,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    pre_tockens=UNLIMITED,
    next_tockens=UNLIMITED,
    inner_precise=0,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=DEFAULT_MASK,
):
    assert pse is None and padding_mask is None
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape
    query = _split_heads(query, layout, n=head_num)
    key, value = (_split_heads(part, layout, d=query.shape[-1]) for part in (key, value))
    assert len(query) == len(key) and head_num % key.shape[1] == 0
    key, value = (part.repeat_interleave(head_num // part.shape[1], 1) for part in (key, value))

    build_mask = functools.partial(
        _build_visibility_mask, atten_mask, sparse_mode, pre_tockens, next_tockens
    )
    if layout == "TND":
        assert (actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (query.shape[2], key.shape[2])
        is_visible = torch.block_diag(
            *map(build_mask, _get_lengths(actual_seq_qlen), _get_lengths(actual_seq_kvlen))
        )
    else:
        is_visible = build_mask(query.shape[2], key.shape[2])
    return (scale * query @ key.mT).masked_fill(~is_visible, -torch.inf), value


def _split_heads(tensor, layout, **sizes):
    batch_size = {"b": 1} if layout == "TND" else {}
    return rearrange(tensor.float(), f"{LAYOUTS[layout]} -> b n s d", **sizes, **batch_size)


def _get_lengths(ends):
    return [end - start for start, end in pairwise([0, *ends])]


def _build_visibility_mask(mask, mode, before, after, queries, keys):
    if mask is None:  # whatever the mode
        return torch.ones(queries, keys, dtype=torch.bool)
    assert mask.dtype in (torch.bool, torch.uint8)
    offsets = torch.arange(keys) - torch.arange(queries)[:, None]
    if mode in (DEFAULT_MASK, ALL_MASK):
        assert mask.shape[-2:] == (queries, keys), "these modes take the whole mask"
        skipped = (offsets < -before) | (offsets > after)
        assert mode == ALL_MASK or mask[..., skipped].all(), "the mask must agree with the band"
        return mask == 0
    assert mode in (TOP_LEFT, BOTTOM_RIGHT, BAND)
    assert mask.shape == (2048, 2048), "these modes take the compressed causal mask"
    corner = mask[:64, :64].bool()
    assert corner.equal(torch.ones_like(corner).triu(1))
    if mode != TOP_LEFT:
        offsets = offsets - (keys - queries)
    return (-before <= offsets) & (offsets <= after) if mode == BAND else offsets <= 0


def npu_rms_norm(x, gamma, epsilon=1e-6):
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(x.dtype), inverse


def npu_swiglu(x, dim=-1):
    gate, linear = x.chunk(2, dim)
    return functional.silu(gate) * linear


def npu_rotary_position_embedding(x, cos, sin, mode=0):
    """MindSpeed compiles this one itself. Mode 0 rotates halves."""
    assert mode == 0
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
