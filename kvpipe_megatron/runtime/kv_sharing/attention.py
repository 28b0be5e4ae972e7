"""Self-attention that computes only queries, and reads another layer's keys and values."""

from dataclasses import replace
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.runtime.kv_sharing.state_dict_adapter import SharedKVStateDictAdapter
from kvpipe_megatron.runtime.module_specs import build_submodule
from kvpipe_megatron.runtime.qkv_layout import make_query_contiguous


class _QueryOnlyLinear:
    """Builds the `original` `linear_qkv` without its K/V rows.

    A class, because old versions of `build_module` return a function without calling it.
    """

    def __new__(cls, input_size: int, output_size: int, *, original: Any, **kwargs: Any) -> Any:
        config = kwargs["config"]
        query_size = output_size - 2 * config.num_query_groups * config.kv_channels
        return build_submodule(original, input_size, query_size, **kwargs)


class SharedKVAttention(SelfAttention):
    """`linear_qkv` keeps its name, on which the fused norm and the checkpoint keys depend."""

    def __init__(self, config: Any, submodules: Any, *, drop_kv_weights: bool, **kwargs: Any):
        linear = ModuleSpec(module=_QueryOnlyLinear, params={"original": submodules.linear_qkv})
        super().__init__(config=config, submodules=replace(submodules, linear_qkv=linear), **kwargs)
        self.k_layernorm = None
        self.core_attention.register_forward_pre_hook(make_query_contiguous)
        self.shared_kv: Tensor | None = None  # stacked; the layer sets it for one call
        self.state_dict_adapter = SharedKVStateDictAdapter(self, drop_kv_weights=drop_kv_weights)

    def forward(self, *args: Any, rotary_pos_emb: Any = None, **kwargs: Any) -> Any:
        if rotary_pos_emb is not None:
            query_emb = rotary_pos_emb[0] if isinstance(rotary_pos_emb, tuple) else rotary_pos_emb
            rotary_pos_emb = (query_emb, None)  # the source has rotated the keys
        return super().forward(*args, rotary_pos_emb=rotary_pos_emb, **kwargs)

    def get_query_key_value_tensors(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        output_gate: bool = False,
        split_qkv: bool = True,
    ) -> tuple[Tensor, ...]:
        if self.shared_kv is None:
            raise KVPipeError(
                "shared_kv is None: the attention of a shared layer was called outside its layer. "
                "Call the whole model, or disable the feature that calls submodules directly."
            )
        projected, _ = self.linear_qkv(hidden_states)
        token_shape, head_size = projected.shape[:2], self.config.kv_channels
        group_shape = (*token_shape, self.num_query_groups_per_partition, -1)
        key, value = self.shared_kv.to(projected.dtype).view(2, *group_shape).unbind()
        parts = projected.view(group_shape).chunk(2, -1) if output_gate else [projected]
        query, *gate = (part.reshape(*token_shape, -1, head_size) for part in parts)
        if self.q_layernorm is not None:
            query = self.q_layernorm(query)
        return (query, key, value, *gate)

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        state_dict = super().sharded_state_dict(prefix, *args, **kwargs)
        return self.state_dict_adapter.add_padding(state_dict, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.state_dict_adapter.remove_kv_weights(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
