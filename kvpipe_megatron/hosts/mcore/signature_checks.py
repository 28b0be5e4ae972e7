"""Compares the installed megatron-core with the signatures that KV-Pipe patches or calls."""

import inspect
import pkgutil
from dataclasses import dataclass
from inspect import Parameter

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Hook:
    """A function or class under `megatron.core`, as `module:qualified.name`, and its parameters."""

    target: str
    positional: tuple[str, ...] = ()  # the leading parameters, in this order
    keywords: tuple[str, ...] = ()
    is_called: bool = False  # with these parameters alone, so no other may be required
    # For a method that KV-Pipe overrides: the other parameters that the override accepts.
    override_accepts: tuple[str, ...] | None = None

    def find_mismatch(self) -> str | None:
        name = f"megatron.core.{self.target.replace(':', '.')}"
        try:
            target = pkgutil.resolve_name(f"megatron.core.{self.target}")
        except (ImportError, AttributeError):
            return f"{name} does not exist"
        mismatch = self._compare_parameters(inspect.signature(target))
        return mismatch and f"{name} {mismatch}"

    def _compare_parameters(self, signature: inspect.Signature) -> str | None:
        parameters = [item for item in signature.parameters.values() if item.name != "self"]
        kinds = {item.kind for item in parameters}
        named = {item.name: item for item in parameters if item.kind not in _VARIADIC}
        # A wrapper that takes `*args` or `**kwargs`, as MindSpeed's do, hides what it passes on.
        leading = [name for name, item in named.items() if item.kind < Parameter.VAR_POSITIONAL]
        leading = leading[: len(self.positional)]
        if tuple(leading) != self.positional and Parameter.VAR_POSITIONAL not in kinds:
            return f"starts with ({', '.join(leading)}), expected ({', '.join(self.positional)})"
        missing = [name for name in self.keywords if name not in named]
        if missing and Parameter.VAR_KEYWORD not in kinds:
            return f"has no parameter {missing[0]}"
        for name, parameter in named.items():
            if name in (*self.positional, *self.keywords):
                continue
            if self.is_called and parameter.default is Parameter.empty:
                return f"requires the unknown parameter {name}"
            if self.override_accepts is not None and name not in self.override_accepts:
                return f"has the unknown parameter {name}"
        return None


def list_hooks(series: tuple[int, int]) -> list[Hook]:
    """Return everything that sharing, cuts and Seq1F1B rely on in `series`."""
    return [*_list_model_hooks(series), *_list_transfer_hooks(series), *_list_step_hooks(series)]


def _list_model_hooks(series: tuple[int, int]) -> list[Hook]:
    position = ("vp_stage",) * (series >= (0, 13)) + ("pp_rank",) * (series >= (0, 15))
    block, layer, attention = (
        f"transformer.{name}" for name in ("transformer_block", "transformer_layer", "attention")
    )
    sublayers = (
        *("input_layernorm", "self_attention", "self_attn_bda", "cross_attention"),
        *("pre_mlp_layernorm", "mlp", "mlp_bda"),
    )
    return [
        Hook(
            "models.gpt:GPTModel.__init__",
            keywords=("config", "transformer_layer_spec", *position[:1]),
        ),
        Hook("models.gpt:GPTModel.forward", ("input_ids", "position_ids", "attention_mask")),
        Hook("models.common.language_module.language_module:LanguageModule.__init__", ("config",)),
        Hook("models.common.embeddings:RotaryEmbedding.forward", keywords=("offset",)),
        Hook(f"{block}:get_num_layers_to_build", ("config", *position), is_called=True),
        Hook(f"{block}:_get_block_submodules", ("config", "spec", *position), is_called=True),
        Hook(f"{block}:TransformerBlockSubmodules", keywords=("layer_specs",)),
        Hook(f"{block}:TransformerBlock.__init__", ("config",)),
        Hook(f"{block}:TransformerBlock.forward", keywords=("context",)),
        Hook(f"{layer}:TransformerLayerSubmodules", keywords=sublayers),
        Hook(f"{layer}:TransformerLayer._forward_attention", keywords=("context",)),
        Hook(f"{attention}:SelfAttentionSubmodules", keywords=("linear_qkv", "core_attention")),
        Hook(f"{attention}:SelfAttention.__init__", keywords=("config", "submodules")),
        Hook(f"{attention}:SelfAttention.forward", keywords=("rotary_pos_emb",)),
        Hook(f"{attention}:SelfAttention.sharded_state_dict", ("prefix",)),
        Hook(
            f"{attention}:SelfAttention.get_query_key_value_tensors",
            ("hidden_states", "key_value_states"),
            override_accepts=("output_gate", "split_qkv"),
        ),
        Hook(
            "transformer.dot_product_attention:DotProductAttention.forward",
            ("query", "key", "value", "attention_mask"),
            ("attn_mask_type",),
        ),
    ]


def _list_transfer_hooks(series: tuple[int, int]) -> list[Hook]:
    module = "pipeline_parallel.p2p_communication"
    has_class = series >= (0, 14)
    owner = f"{module}:P2PCommunicator." if has_class else f"{module}:"
    config = () if has_class else ("config",)
    directions = ("tensor_send_next", "tensor_send_prev", "recv_prev", "recv_next")
    hooks = [
        Hook(f"{owner}_communicate", (), (*directions, "tensor_shape", *config), is_called=True),
        Hook(f"{owner}_communicate_shapes", (*directions, *config)),
    ]
    if has_class:
        hooks.append(Hook(f"{owner}__init__", (), ("pp_group", "config"), is_called=True))
    return hooks


def _list_step_hooks(series: tuple[int, int]) -> list[Hook]:
    module = "pipeline_parallel.schedules"
    batch = ("forward_step_func", "data_iterator", "model", "num_microbatches")
    schedules = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
    position = ("cp_group_size", "is_last_stage") if series >= (0, 14) else ()
    model_type = ("model_type",) if series < (0, 17) else ()
    calls = {
        "backward_step": (
            "input_tensor",
            "output_tensor",
            "output_tensor_grad",
            *model_type,
            "config",
        ),
        "check_first_val_step": ("first_val_step", "forward_only", "cond"),
        "deallocate_output_tensor": ("out", "deallocate_pipeline_outputs"),
        "get_schedule_table": (
            "num_microbatches",
            "num_model_chunks",
            "microbatch_group_size_per_vp_stage",
        ),
    }
    return [
        *(
            Hook(
                f"{module}:forward_backward_{name}",
                (),
                (*batch, "seq_length", "micro_batch_size", "forward_only"),
            )
            for name in schedules
        ),
        Hook(
            f"{module}:forward_step",
            (*batch, "input_tensor", "forward_data_store", "config"),
            ("collect_non_loss_data", "is_first_microbatch", *position),
            is_called=True,
        ),
        *(Hook(f"{module}:{name}", names, is_called=True) for name, names in calls.items()),
    ]
