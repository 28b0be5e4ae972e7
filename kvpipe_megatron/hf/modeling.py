"""Llama, Mistral, Qwen2 and Qwen3 with shared layers. Parameters keep their original names."""

import re
from functools import wraps
from typing import Any, ClassVar, cast

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Cache, DynamicCache
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from kvpipe_megatron import hf_config
from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.model_directory import get_kv_placeholder_names
from kvpipe_megatron.hf.layers import SharingAttention, SharingLayer, select_query_positions

_MASK_FACTORIES = {
    "full_attention": create_causal_mask,
    "sliding_attention": create_sliding_window_causal_mask,
}


def create_kv_placeholders(
    config: transformers.PreTrainedConfig, dtype: torch.dtype, prefix: str = "model."
) -> dict[str, Tensor]:
    """Return zero-row K/V weights of `dtype` for the shared layers, named under `prefix`.

    An original class such as LlamaForCausalLM initializes a missing weight at random and only
    warns, but it raises on a shape mismatch.
    """
    names = get_kv_placeholder_names(hf_config.get_shared_layers(config), prefix)
    return {name: torch.empty(0, config.hidden_size, dtype=dtype) for name in names}


class _SharingPreTrainedModel(transformers.PreTrainedModel):
    _no_split_modules = [SharingLayer.__name__]  # noqa: RUF012
    _can_record_outputs = {"hidden_states": SharingLayer, "attentions": SharingAttention}  # noqa: RUF012

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        prefix = "" if self.base_model is self else f"{self.base_model_prefix}."
        state_dict = {
            **(self.state_dict() if state_dict is None else state_dict),
            **create_kv_placeholders(self.config, self.dtype, prefix),
        }
        super().save_pretrained(save_directory, is_main_process, state_dict, *args, **kwargs)


class SharingModel(_SharingPreTrainedModel):
    """A mixin that precedes a family's original decoder in the list of base classes."""

    embed_tokens: nn.Embedding
    rotary_emb: Any  # the classes of these two differ between the families
    norm: Any

    def __init__(self, config: hf_config.SharingConfig) -> None:
        super().__init__(config)
        windows = hf_config.get_sliding_windows(config)
        self.layers: nn.ModuleList = nn.ModuleList(map(SharingLayer, self.layers, windows))
        self.layer_types = ["sliding_attention" if w else "full_attention" for w in windows]
        self.share_layers(config.shared_layers or [])

    def share_layers(self, layers: list[int]) -> None:
        """Delete the K/V weights of `layers` (1-based), and add them to `config.shared_layers`."""
        self.config.shared_layers = sorted({*self.config.shared_layers, *layers})
        self.kv_source_layers = self.config.kv_source_layers
        for number in layers:
            cast(SharingLayer, self.layers[number - 1]).self_attn.drop_kv_weights()
        placeholder_names = get_kv_placeholder_names(self.config.shared_layers, prefix="")
        self._keys_to_ignore_on_load_unexpected = set(map(re.escape, placeholder_names))

    @merge_with_config_defaults
    @capture_outputs
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        positions_to_keep: int | Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`positions_to_keep` selects the returned positions: the last N, or given indices."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Specify exactly one of input_ids and inputs_embeds.")
        if isinstance(cache, PagedAttentionCache):
            raise KVPipeError(
                "PagedAttentionCache cannot share K/V between layers. Use generate()."
            )
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        indices = torch.arange(hidden.shape[1], device=hidden.device)
        if position_ids is None:
            position_ids = indices[None] + (0 if cache is None else cache.get_seq_length())
        masks = self.create_masks(hidden, attention_mask, cache, position_ids)
        cos_sin = self.rotary_emb(hidden, position_ids)
        if isinstance(positions_to_keep, int):
            positions_to_keep = indices[-positions_to_keep:]
        elif positions_to_keep is not None:
            positions_to_keep = indices[positions_to_keep]

        source_kv: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            if self.kv_source_layers[index] == index:
                source_kv = []
            # After the last source's K/V are computed, the positions are independent.
            positions = positions_to_keep if index == self.kv_source_layers[-1] else None
            mask_type = self.layer_types[index]
            hidden, *new_kv = layer(
                hidden,
                *source_kv,
                cos_sin=cos_sin,
                mask=masks[mask_type],
                positions=positions,
                cache=cache,
                position_ids=position_ids,
                **kwargs,
            )
            source_kv = new_kv or source_kv
            if positions is not None:
                cos_sin, masks[mask_type] = select_query_positions(
                    cos_sin, masks[mask_type], positions, source_kv[0]
                )
        return BaseModelOutputWithPast(
            last_hidden_state=self.norm(hidden), cache=cache if use_cache else None
        )

    def create_masks(
        self, hidden: Tensor, attention_mask: Any, cache: Cache | None, position_ids: Tensor
    ) -> dict[str, Any]:
        if isinstance(attention_mask, dict):  # generate() has already created the masks
            return dict(attention_mask)
        return {
            name: _MASK_FACTORIES[name](self.config, hidden, attention_mask, cache, position_ids)
            for name in set(self.layer_types)
        }


class SharingForCausalLM(_SharingPreTrainedModel):
    """A mixin that precedes a family's original causal LM in the list of base classes."""

    decoder_class: ClassVar[type[SharingModel]]

    def __init__(self, config: hf_config.SharingConfig) -> None:
        # Skip the original __init__, which would also build an unshared decoder.
        transformers.PreTrainedModel.__init__(self, config)
        self.model = self.decoder_class(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    # generate() and Trainer read the signature, which is the same in all four families.
    @wraps(transformers.LlamaForCausalLM.forward, assigned=())
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._can_skip_positions(args, kwargs):
            kwargs["positions_to_keep"] = kwargs.pop("logits_to_keep")
        return super().forward(*args, **kwargs)

    def _can_skip_positions(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        logits_to_keep = kwargs.get("logits_to_keep", 0)
        inputs = args[0] if args else kwargs.get("input_ids")
        inputs = kwargs.get("inputs_embeds") if inputs is None else inputs
        if inputs is None or inputs.shape[1] == 1:
            return False
        if isinstance(logits_to_keep, Tensor):
            is_subset = logits_to_keep.ndim == 1
        else:
            is_subset = isinstance(logits_to_keep, int) and 0 < logits_to_keep < inputs.shape[1]
        output_flags = (
            kwargs.get(name, getattr(self.config, name))
            for name in ("output_hidden_states", "output_attentions")
        )
        return (
            is_subset
            and not any(output_flags)
            # The masks of the other kernels cannot be indexed by query position.
            and self.config._attn_implementation in ("sdpa", "eager")
            and kwargs.get("is_causal", getattr(self.config, "is_causal", None)) is not False
        )


class KVPipeLlamaModel(SharingModel, transformers.LlamaModel):
    config_class = hf_config.KVPipeLlamaConfig


class KVPipeLlamaForCausalLM(SharingForCausalLM, transformers.LlamaForCausalLM):
    config_class = hf_config.KVPipeLlamaConfig
    decoder_class = KVPipeLlamaModel


class KVPipeMistralModel(SharingModel, transformers.MistralModel):
    config_class = hf_config.KVPipeMistralConfig


class KVPipeMistralForCausalLM(SharingForCausalLM, transformers.MistralForCausalLM):
    config_class = hf_config.KVPipeMistralConfig
    decoder_class = KVPipeMistralModel


class KVPipeQwen2Model(SharingModel, transformers.Qwen2Model):
    config_class = hf_config.KVPipeQwen2Config


class KVPipeQwen2ForCausalLM(SharingForCausalLM, transformers.Qwen2ForCausalLM):
    config_class = hf_config.KVPipeQwen2Config
    decoder_class = KVPipeQwen2Model


class KVPipeQwen3Model(SharingModel, transformers.Qwen3Model):
    config_class = hf_config.KVPipeQwen3Config


class KVPipeQwen3ForCausalLM(SharingForCausalLM, transformers.Qwen3ForCausalLM):
    config_class = hf_config.KVPipeQwen3Config
    decoder_class = KVPipeQwen3Model


def register_auto_classes() -> None:
    for model_class in SharingForCausalLM.__subclasses__():
        config_class = cast(type[hf_config.SharingConfig], model_class.config_class)
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        AutoModel.register(config_class, model_class.decoder_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
