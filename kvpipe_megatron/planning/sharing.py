"""The shared layers, their K/V sources, and the stages that receive K/V."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.model import Attention, LatentAttention, Layer, Mamba, ModelShape
from kvpipe_megatron.planning.partition import Stage


@dataclass(frozen=True)
class Sharing:
    """(shared layer, its source) pairs in layer order. At most one K/V is in flight at a time."""

    pairs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_layers(cls, shared_layers: Iterable[int]) -> "Sharing":
        """Pair `shared_layers` with their sources, in a model with attention in every layer."""
        sources: dict[int, int] = {}
        for layer in sorted(shared_layers):
            sources[layer] = sources.get(layer - 1, layer - 1)
        return cls(tuple(sources.items()))

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(layer for layer, _ in self.pairs)

    def is_kv_received_by(self, stage: Stage) -> bool:
        """Return whether the input of `stage` includes K/V, for its own or for later layers."""
        return any(source < stage.layers.start <= layer for layer, source in self.pairs)


def find_unshareable_layers(model: ModelShape) -> dict[int, str]:
    """Return the layers of `model` that cannot be shared, each with the reason.

    Compatibility is transitive, so it is enough to look at the attention layer just before:
    whatever else is shared, the source is then compatible too.
    """
    reasons = {}
    previous = None
    for number, layer in enumerate(model.layers, 1):
        if isinstance(layer.mixer, Mamba):
            reasons[number] = "it is a Mamba layer, which has no K/V"
        elif layer.mixer is None:
            reasons[number] = "it has no attention"
        else:
            if isinstance(layer.mixer, LatentAttention):
                reasons[number] = "it uses multi-latent attention (MLA)"
            elif previous is None:
                reasons[number] = "no attention layer comes before it"
            elif difference := _find_difference(layer, previous):
                reasons[number] = f"the attention layer before it differs in {difference}"
            previous = layer
    return reasons


def _find_difference(layer: Layer, previous: Layer) -> str | None:
    mixer, previous_mixer = layer.mixer, previous.mixer
    if not (isinstance(mixer, Attention) and isinstance(previous_mixer, Attention)):
        return "kind (MLA)"
    differences = {
        "side (encoder or decoder)": mixer.causal != previous_mixer.causal
        or (layer.cross_attention is None) != (previous.cross_attention is None),
        "K/V heads": mixer.kv_heads != previous_mixer.kv_heads,
        "head size": mixer.head_size != previous_mixer.head_size,
        "window": mixer.window != previous_mixer.window,
        "rotary embedding": mixer.rope != previous_mixer.rope,
    }
    return next((name for name, differs in differences.items() if differs), None)


def build_sharing(model: ModelShape, layers: Iterable[int]) -> Sharing:
    """Pair each of `layers` with the nearest earlier unshared attention layer of `model`."""
    shared = set(layers)
    reasons = find_unshareable_layers(model)
    for number in sorted(shared):
        if not 1 <= number <= len(model.layers):
            raise KVPipeError(
                f"Layer {number} cannot be shared: the model's layers are 1 to "
                f"{len(model.layers)}. Remove it from the shared layers."
            )
        if number in reasons:
            raise KVPipeError(
                f"Layer {number} cannot be shared: {reasons[number]}, and a shared layer needs a "
                "compatible source. Remove it from the shared layers."
            )
    pairs = []
    source = 0
    for number, layer in enumerate(model.layers, 1):
        if number in shared:
            pairs.append((number, source))
        elif isinstance(layer.mixer, Attention):
            source = number
    return Sharing(tuple(pairs))
