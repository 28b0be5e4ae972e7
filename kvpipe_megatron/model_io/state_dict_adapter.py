"""The mapping between transformers' parameters and Megatron's, for both import and export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hf_config import build_unshared_config
from kvpipe_megatron.model_io.megatron_checkpoint.torch_dist import TensorKey
from kvpipe_megatron.model_io.safetensors_files import EMBEDDING, HEAD

EMBEDDING_KEY = TensorKey("embedding.word_embeddings.weight")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_NON_LAYER_NAMES = {
    EMBEDDING_KEY.name: EMBEDDING,
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": HEAD,
}
# Each prefix is followed by `weight` or `bias`.
_LAYER_NAME_PREFIXES = {
    "self_attention.linear_qkv.layer_norm_": ("input_layernorm.",),
    "self_attention.linear_qkv.": ("self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."),
    "self_attention.q_layernorm.": ("self_attn.q_norm.",),
    "self_attention.k_layernorm.": ("self_attn.k_norm.",),
    "self_attention.linear_proj.": ("self_attn.o_proj.",),
    "mlp.linear_fc1.layer_norm_": ("post_attention_layernorm.",),
    "mlp.linear_fc1.": ("mlp.gate_proj.", "mlp.up_proj."),
    "mlp.linear_fc2.": ("mlp.down_proj.",),
}


class HFParameter(NamedTuple):
    name: str  # in transformers
    shape: tuple[int, ...]
    is_padding: bool  # a shared layer lacks this weight, and torch_dist stores NaN for it


@dataclass(frozen=True, kw_only=True)
class ParamMapping:
    """Megatron's tensor `key` has `group_count` row blocks, each with a part of every parameter."""

    key: TensorKey
    parameters: tuple[HFParameter, ...]
    group_count: int

    @property
    def weights(self) -> tuple[HFParameter, ...]:
        return tuple(parameter for parameter in self.parameters if not parameter.is_padding)

    def fuse_tensors(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        padding = {p.name: torch.full(p.shape, torch.nan) for p in self.parameters if p.is_padding}
        inputs = ((tensors | padding)[p.name].to(dtype) for p in self.parameters)
        blocks = [tensor.unflatten(0, (self.group_count, -1)) for tensor in inputs]
        return torch.cat(blocks, dim=1).flatten(0, 1)

    def split_tensor(self, tensor: Tensor) -> dict[str, Tensor]:
        # The legacy format stores a shared layer without NaN padding.
        is_unpadded = tensor.shape == _get_fused_shape(self.weights)
        parameters = self.weights if is_unpadded else self.parameters
        if tensor.shape != _get_fused_shape(parameters):
            raise KVPipeError(
                f"The checkpoint's {self.key} has shape {tuple(tensor.shape)}, but its arguments "
                f"describe {_get_fused_shape(parameters)}. Export requires the unmodified GPTModel."
            )
        row_counts = [parameter.shape[0] // self.group_count for parameter in parameters]
        blocks = tensor.unflatten(0, (self.group_count, -1)).split(row_counts, dim=1)
        tensors = {}
        for parameter, block in zip(parameters, blocks, strict=True):
            if not parameter.is_padding:
                tensors[parameter.name] = block.flatten(0, 1).clone()
            elif not block.isnan().all():
                raise KVPipeError(
                    f"The checkpoint records a layer as shared, but holds its K/V weights in "
                    f"{self.key}. Export an iteration that a launch through KV-Pipe saved."
                )
        return tensors


def build_param_mappings(config: PreTrainedConfig) -> list[ParamMapping]:
    """Return the mapping of every tensor of the model of `config`, in model order."""
    present, shapes = map(_get_parameter_shapes, (config, build_unshared_config(config)))
    mappings = []
    for key, names in _iterate_name_mappings(config.num_hidden_layers):
        if names[0] in shapes:
            parameters = tuple(HFParameter(n, shapes.pop(n), n not in present) for n in names)
            group_count = config.num_key_value_heads if "q_proj" in names[0] else 1
            mappings.append(ParamMapping(key=key, parameters=parameters, group_count=group_count))
    if shapes:
        raise KVPipeError(
            f"This release of transformers gives the model {min(shapes)}, which Megatron's "
            "lacks. Upgrade kvpipe-megatron."
        )
    return mappings


def validate_tensor_values(name: str, tensor: Tensor, hint: str) -> None:
    """Raise unless `tensor` is finite and has a supported dtype. `hint` ends the error for NaN."""
    if tensor.dtype not in DTYPES.values():
        raise KVPipeError(
            f"{name} is stored as {tensor.dtype}, but only float32, bfloat16 and float16 weights "
            "are supported. Pass the unquantized model."
        )
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise KVPipeError(f"{name} holds NaN or infinite values. {hint}")


def _iterate_name_mappings(layer_count: int) -> Iterator[tuple[TensorKey, Sequence[str]]]:
    for name, hf_name in _NON_LAYER_NAMES.items():
        yield TensorKey(name), [hf_name]
    for layer in range(layer_count):
        for prefix, hf_prefixes in _LAYER_NAME_PREFIXES.items():
            for suffix in ("weight", "bias"):
                hf_names = [f"model.layers.{layer}.{p}{suffix}" for p in hf_prefixes]
                yield TensorKey(prefix + suffix, layer), hf_names


def _get_parameter_shapes(config: PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    """Return the shapes in the model that transformers builds. A tied head is omitted."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _get_fused_shape(parameters: Sequence[HFParameter]) -> tuple[int, ...] | None:
    row_count = sum(parameter.shape[0] for parameter in parameters)
    return (row_count, *parameters[0].shape[1:]) if parameters else None
