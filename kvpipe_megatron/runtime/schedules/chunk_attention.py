"""Extends the attention of one sequence chunk to the K/V of the earlier chunks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvpipe_megatron.runtime.qkv_layout import make_query_contiguous

# Maps the keyword arguments of core attention to those that align its mask bottom-right.
AlignMask = Callable[[dict[str, Any]], dict[str, Any]]


class _ChunkKVCache:
    """One micro-batch's K/V of one layer, and the gradient that later chunks accumulate in them."""

    def __init__(self, sequence_length: int, key: Tensor, value: Tensor) -> None:
        # Separate storages: Transformer Engine accepts a prefix of each at any offset of Q.
        self.buffers = [part.new_empty((sequence_length, *part.shape[1:])) for part in (key, value)]
        self.cached_length = 0
        self.gradients: list[Tensor] = []
        self.pending_length = sequence_length  # the gradient of later tokens has been returned

    def append_chunk(self, span: slice, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Return views of K and V from the first token to `span.stop`."""
        # `.data` has a version counter of its own, so autograd accepts the writes of later chunks,
        # which never overlap what an earlier one has read.
        if self.cached_length < span.stop:  # not again for a recompute, or for a shared layer
            for buffer, part in zip(self.buffers, (key, value), strict=True):
                buffer.data[span] = part
            self.cached_length = span.stop
        return tuple(buffer.data[: span.stop] for buffer in self.buffers)

    def split_gradient(self, span: slice, *gradients: Tensor) -> list[Tensor]:
        """Accumulate the earlier chunks' rows, and return the total for the rows in `span`."""
        if not self.gradients:
            self.gradients = [torch.zeros_like(part, dtype=torch.float32) for part in self.buffers]
        is_pending = span.start < self.pending_length  # once, however many layers read this cache
        chunk_gradients = []
        for accumulated, gradient in zip(self.gradients, gradients, strict=True):
            accumulated[: span.start] += gradient[: span.start]
            total = gradient[span] + accumulated[span] if is_pending else gradient[span]
            chunk_gradients.append(total.to(gradient.dtype))
        self.pending_length = span.start
        return chunk_gradients


class _PrependCachedKV(torch.autograd.Function):
    """The result is a view of the cache, so no chunk keeps a copy of its prefix."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, cache: _ChunkKVCache, span: slice) -> Any:
        ctx.cache, ctx.span = cache, span
        return cache.append_chunk(span, key, value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        cache, ctx.cache = ctx.cache, None  # a finished graph may outlive its micro-batch
        return *cache.split_gradient(ctx.span, *gradients), None, None


@dataclass
class SequenceChunkContext:
    """The current chunk. The schedule also sets it for the backward pass, which may recompute."""

    seq_length: int
    span: slice = field(default_factory=lambda: slice(0))
    kv_caches: dict[int, _ChunkKVCache] = field(default_factory=dict)


def get_attention_layers(model: Any) -> list[Any]:
    """Return the layers of `model` with an attention, which cut and no-op layers may lack."""
    return [
        layer
        for layer in model.decoder.layers
        if hasattr(getattr(layer, "self_attention", None), "core_attention")
    ]


@contextlib.contextmanager
def enable_chunked_attention(
    model: Any, cache_ids: Sequence[int], align_mask: AlignMask, context: SequenceChunkContext
) -> Iterator[None]:
    """Make `model` attend to the chunks before `context.span`, with masks from `align_mask`.

    `cache_ids` has an entry per attention layer. Layers that read the same K/V have the same one.
    """

    def offset_positions(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {**kwargs, "offset": context.span.start}

    def create_cache_hook(cache_id: int) -> Callable[..., Any]:
        def prepend_cached_kv(core_attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            query, key, value, *other_args = make_query_contiguous(core_attention, args)
            caches, span = context.kv_caches, context.span
            if cache_id not in caches:
                caches[cache_id] = _ChunkKVCache(context.seq_length, key, value)
            key, value = _PrependCachedKV.apply(key, value, caches[cache_id], span)
            return (query, key, value, *other_args), align_mask(kwargs) if span.start else kwargs

        return prepend_cached_kv

    hooks = [
        (layer.self_attention.core_attention, create_cache_hook(cache_id))
        for layer, cache_id in zip(get_attention_layers(model), cache_ids, strict=True)
    ]
    if hasattr(model, "rotary_pos_emb"):
        hooks.append((model.rotary_pos_emb, offset_positions))
    with contextlib.ExitStack() as handles:
        for module, pre_hook in hooks:
            handles.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
        yield
