"""The sizes of a model, layer by layer. Layers count from 1."""

from dataclasses import dataclass

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.limits import MAX_LAYERS, validate_int


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Multi-head, grouped-query or multi-query self-attention."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # keys that a query sees, itself included; None is all of them
    rope: str = "default"  # equal only between layers that rotate their keys alike
    causal: bool = True
    output_gate: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's multi-latent attention (MLA)."""

    heads: int
    query_rank: int | None
    kv_rank: int
    qk_head_size: int  # without the rotary part
    rope_head_size: int
    value_head_size: int


@dataclass(frozen=True, kw_only=True)
class Mamba:
    inner: int
    state: int
    groups: int = 1
    heads: int | None = None  # None is Mamba-1
    time_step_rank: int = 0  # Mamba-1 only
    conv_kernel: int = 4


@dataclass(frozen=True, kw_only=True)
class Mlp:
    ffn: int
    gated: bool


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    ffn: int
    gated: bool
    shared_ffn: int = 0  # the always-active experts, summed


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A token mixer, then an MLP. Hybrids with single-block layers lack one of them."""

    mixer: Attention | LatentAttention | Mamba | None
    mlp: Mlp | Experts | None
    cross_attention: Attention | None = None


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    name: str
    hidden: int
    vocab: int  # before padding
    layers: tuple[Layer, ...]  # an encoder's layers come first
    tied_embeddings: bool = False
    mtp_layers: int = 0
    num_labels: int | None = None  # of a classifier that replaces the LM head; 0 is no head

    def __post_init__(self) -> None:
        validate_int("The number of layers", len(self.layers), maximum=MAX_LAYERS)
        validate_int("The hidden size", self.hidden)
        validate_int("The vocabulary size", self.vocab)
        validate_int("The number of MTP layers", self.mtp_layers, minimum=0, maximum=MAX_LAYERS)
        if self.num_labels is not None:
            validate_int("num_labels", self.num_labels, minimum=0)
        for layer in dict.fromkeys(self.layers):
            for part in (layer.mixer, layer.cross_attention, layer.mlp):
                if part is not None:
                    _validate_part(part)

    def __hash__(self) -> int:
        # The planner's caches hash a model often, and hashing every layer is slow.
        return hash((self.name, self.hidden, self.vocab, len(self.layers)))

    @property
    def sublayer_widths(self) -> tuple[int, ...]:
        """KV groups or FFN columns, by sublayer. A block that has neither has width 1."""
        return tuple(_get_width(part) for layer in self.layers for part in (layer.mixer, layer.mlp))


def _get_width(part: object) -> int:
    if isinstance(part, Attention):
        return part.kv_heads
    return part.ffn if isinstance(part, Mlp) else 1


def _validate_part(part: Attention | LatentAttention | Mamba | Mlp | Experts) -> None:
    for name, size in vars(part).items():
        if not isinstance(size, bool | str | None):
            minimum = 0 if name in ("shared_ffn", "time_step_rank") else 1
            validate_int(f"{type(part).__name__} {name.replace('_', ' ')}", size, minimum=minimum)
    if isinstance(part, Attention) and part.heads % part.kv_heads:
        raise KVPipeError(
            f"{part.heads} attention heads cannot form {part.kv_heads} equal K/V groups. "
            "Give a number of K/V heads that divides the number of heads."
        )
    if isinstance(part, Experts) and part.top_k > part.count:
        raise KVPipeError(
            f"Each token is routed to {part.top_k} experts, but there are only {part.count}. "
            "Lower the router's top-k."
        )
