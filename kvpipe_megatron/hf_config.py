"""Each family's config with the additional field `shared_layers` and its own `model_type`.

Under the original `model_type`, transformers would initialize the missing K/V weights at random.
This module is outside `kvpipe_megatron.hf` so that importing it does not import the models.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import LlamaConfig, MistralConfig, PreTrainedConfig, Qwen2Config, Qwen3Config

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import model_directory, versioning
from kvpipe_megatron.formats.model_directory import SHARED_MODEL_NAMES
from kvpipe_megatron.planning.model import Attention, Layer, ModelShape
from kvpipe_megatron.planning.sharing import build_sharing


class SharingConfig(PreTrainedConfig):
    """`shared_layers` is 1-based. The properties, which transformers reads, are 0-based."""

    shared_layers: list[int] | None = None
    kvpipe_format: int = versioning.get_current_version(versioning.MODEL_DIRECTORY)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        config_dict = versioning.migrate_document(versioning.MODEL_DIRECTORY, config_dict)
        return super().from_dict(config_dict, **kwargs)

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.shared_layers = model_directory.decode_shared_layers(self.shared_layers)
        build_sharing(_build_attention_shape(self), self.shared_layers)

    @property
    def kv_source_layers(self) -> list[int]:
        """For each layer, the index of the layer whose K/V it uses: its own, unless shared."""
        sources = dict(build_sharing(_build_attention_shape(self), self.shared_layers or ()).pairs)
        return [sources.get(n, n) - 1 for n in range(1, self.num_hidden_layers + 1)]

    @property
    def kv_sharing_modes(self) -> list[str | None]:
        """The caches of transformers store nothing for a layer whose mode is "reuse"."""
        sources = self.kv_source_layers
        return [
            "reuse" if source != index else "store" if sources.count(index) > 1 else None
            for index, source in enumerate(sources)
        ]


class KVPipeLlamaConfig(SharingConfig, LlamaConfig):
    model_type = SHARED_MODEL_NAMES["llama"].model_type


class KVPipeMistralConfig(SharingConfig, MistralConfig):
    model_type = SHARED_MODEL_NAMES["mistral"].model_type


class KVPipeQwen2Config(SharingConfig, Qwen2Config):
    model_type = SHARED_MODEL_NAMES["qwen2"].model_type


class KVPipeQwen3Config(SharingConfig, Qwen3Config):
    model_type = SHARED_MODEL_NAMES["qwen3"].model_type


_CONFIG_CLASSES = {
    "llama": (LlamaConfig, KVPipeLlamaConfig),
    "mistral": (MistralConfig, KVPipeMistralConfig),
    "qwen2": (Qwen2Config, KVPipeQwen2Config),
    "qwen3": (Qwen3Config, KVPipeQwen3Config),
}
FAMILIES = tuple(_CONFIG_CLASSES)


def get_family(config: PreTrainedConfig) -> str:
    """Return the entry of FAMILIES for `config`, with or without shared layers."""
    return parse_family(config.model_type)


def parse_family(model_type: object) -> str:
    family = str(model_type).removeprefix("kvpipe_")
    if family not in FAMILIES:
        raise KVPipeError(
            f"Unsupported model_type={model_type!r}. Pass a model of type {', '.join(FAMILIES)}."
        )
    return family


def get_shared_layers(config: PreTrainedConfig) -> tuple[int, ...]:
    """Return the 1-based shared layers of `config`, which may be an unshared config."""
    return tuple(config.shared_layers or ()) if isinstance(config, SharingConfig) else ()


def shared_config(config: PreTrainedConfig, shared_layers: Iterable[int]) -> SharingConfig:
    """Return a copy of `config` in which exactly `shared_layers` (1-based) are shared."""
    family = get_family(config)
    config_class, architecture = _CONFIG_CLASSES[family][1], SHARED_MODEL_NAMES[family].architecture
    return _copy_config(config_class, config, architecture, shared_layers=list(shared_layers))


def build_unshared_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of `config` with its family's original `model_type` and no shared layers."""
    config_class = _CONFIG_CLASSES[get_family(config)][0]
    architecture = config_class.__name__.replace("Config", "ForCausalLM")
    return _copy_config(config_class, config, architecture)


def _copy_config(cls: Any, config: PreTrainedConfig, architecture: str, **changes: Any) -> Any:
    settings = config.to_dict()
    for name in ("model_type", "auto_map", "transformers_weights", *model_directory.SHARING_KEYS):
        settings.pop(name, None)
    return cls(**settings | {"architectures": [architecture]} | changes)


def get_head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def get_sliding_windows(config: PreTrainedConfig) -> list[int | None]:
    """Return each layer's sliding window, as the original model of `config` applies it."""
    family = get_family(config)
    if family in ("qwen2", "qwen3"):
        return [
            config.sliding_window if layer_type == "sliding_attention" else None
            for layer_type in config.layer_types
        ]
    return [config.sliding_window if family == "mistral" else None] * config.num_hidden_layers


def _build_attention_shape(config: PreTrainedConfig) -> ModelShape:
    """Return the part of the model's shape that determines which layers can be shared."""
    mixer = Attention(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=get_head_dim(config),
    )
    windows = get_sliding_windows(config)
    layers = tuple(Layer(mixer=replace(mixer, window=window), mlp=None) for window in windows)
    return ModelShape(
        name=config.model_type, hidden=config.hidden_size, vocab=config.vocab_size, layers=layers
    )
