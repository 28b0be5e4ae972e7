"""The model that Megatron's arguments describe, with Megatron's own defaults."""

from dataclasses import replace

from kvpipe_megatron.formats.argument_reader import ArgumentReader, parse_int
from kvpipe_megatron.inputs.megatron.layer_patterns import read_layer_pattern
from kvpipe_megatron.planning.features.table import RULES
from kvpipe_megatron.planning.limits import MAX_LAYERS
from kvpipe_megatron.planning.model import (
    Attention,
    Experts,
    LatentAttention,
    Layer,
    Mamba,
    Mlp,
    ModelShape,
)

_GATED_ACTIVATION_FLAGS = ("swiglu", "quick_geglu", "gated_linear_unit", "geglu", "gelu_tanh")
_UNCOSTED_ARGUMENTS = {
    name: rule.reason for rule in RULES if not rule.has_costs for name in rule.names
}


def read_model_shape(reader: ArgumentReader, name: str, vocab_size: int) -> ModelShape:
    """Return the model that `reader` describes, with this `name` and unpadded `vocab_size`."""
    for argument, reason in _UNCOSTED_ARGUMENTS.items():
        if reader.get_value(argument):
            reader.raise_error(argument, f"{reason}, so --kv-pipe leaves such a launch unchanged")
    pattern = read_hybrid_pattern(reader)
    layers = _read_hybrid_layers(reader, pattern) if pattern else _read_transformer_layers(reader)
    for index in reader.get_int_list("noop_layers"):
        if index >= len(layers):
            reader.raise_error(
                "noop_layers", f"it is 0-based and the model has {len(layers)} layers"
            )
        layers[index] = Layer(mixer=None, mlp=None)
    return ModelShape(
        name=name,
        hidden=reader.get_int("hidden_size"),
        vocab=vocab_size,
        layers=tuple(layers),
        tied_embeddings=not reader.get_bool("untie_embeddings_and_output_weights"),
        mtp_layers=reader.get_int("mtp_num_layers", 0, minimum=0),
    )


def read_hybrid_pattern(reader: ArgumentReader) -> str | None:
    pattern = reader.get_str("hybrid_layer_pattern") or reader.get_str("hybrid_override_pattern")
    if pattern is None and (
        reader.get_value("hybrid_attention_ratio")
        or reader.get_bool("is_hybrid_model")
        or "mamba" in str(reader.get_value("spec")).lower()
    ):
        reader.raise_error(
            "hybrid_override_pattern", "a hybrid's costs depend on its layers; add it"
        )
    return pattern


def _read_transformer_layers(reader: ArgumentReader) -> list[Layer]:
    name = next(filter(reader.is_set, ("num_layers", "encoder_num_layers")), "num_layers")
    layer_count = reader.get_int(name, maximum=MAX_LAYERS)
    mixers, mlps = _read_mixers(reader, layer_count), _read_mlps(reader, layer_count)
    return [Layer(mixer=mixer, mlp=mlp) for mixer, mlp in zip(mixers, mlps, strict=True)]


def _read_hybrid_layers(reader: ArgumentReader, pattern: str) -> list[Layer]:
    name = next(filter(reader.is_set, ("hybrid_layer_pattern", "hybrid_override_pattern")))
    symbols = pattern.replace("|", "")
    if unknown_symbols := sorted(set(symbols) - set("M*-E")):
        reader.raise_error(
            name, f"the planner has costs for M, *, - and E, and not for {unknown_symbols[0]}"
        )
    if len(symbols) > MAX_LAYERS:
        reader.raise_error(name, f"the limit is {MAX_LAYERS} layers")
    blocks = {
        "M": lambda _: Layer(mixer=_read_mamba(reader), mlp=None),
        "*": lambda mixer: Layer(mixer=mixer, mlp=None),
        "-": lambda _: Layer(mixer=None, mlp=_read_dense_mlp(reader)),
        "E": lambda _: Layer(mixer=None, mlp=_read_experts(reader)),
    }
    mixers = _read_mixers(reader, len(symbols))
    return [blocks[symbol](mixer) for symbol, mixer in zip(symbols, mixers, strict=True)]


def _read_mixers(reader: ArgumentReader, layer_count: int) -> list[Attention | LatentAttention]:
    if reader.get_bool("multi_latent_attention"):
        return [_read_latent_attention(reader)] * layer_count
    attention, window = _read_attention(reader), _read_window(reader)
    window_mask = read_layer_pattern(
        reader, "window_attn_skip_freq", layer_count, lambda number, period: number % period != 0
    )
    if reader.is_set("interleave_sliding_window"):  # a MindSpeed argument
        window = reader.get_int("interleave_sliding_window")
        window_mask = [index % 2 == 0 for index in range(layer_count)]
    no_rope_mask = None
    if reader.get_value("no_rope_freq"):
        no_rope_mask = read_layer_pattern(
            reader, "no_rope_freq", layer_count, lambda number, period: number % period == 0
        )
    masks = zip(
        window_mask or [True] * layer_count, no_rope_mask or [False] * layer_count, strict=True
    )
    return [
        replace(
            attention,
            window=window if has_window else None,
            rope="none" if skips_rope else attention.rope,
        )
        for has_window, skips_rope in masks
    ]


def _read_attention(reader: ArgumentReader) -> Attention:
    hidden, heads = reader.get_int("hidden_size"), reader.get_int("num_attention_heads")
    if hidden % heads and not reader.is_set("kv_channels"):
        reader.raise_error("kv_channels", f"{heads} heads do not divide the hidden size {hidden}")
    is_grouped = reader.get_bool("group_query_attention")
    return Attention(
        heads=heads,
        kv_heads=reader.get_int("num_query_groups", 1) if is_grouped else heads,
        head_size=reader.get_int("kv_channels", hidden // heads),
        output_gate=reader.get_bool("attention_output_gate"),
    )


def _read_window(reader: ArgumentReader) -> int | None:
    """Megatron's `window_size` excludes the query's own key, and -1 means unlimited."""
    sides = reader.get_int_list("window_size", minimum=-1)
    if len(sides) not in (0, 2):
        reader.raise_error("window_size", "must be the keys to the left and right, such as 4095,0")
    if not sides:
        return reader.get_optional_int("sliding_window")  # a MindSpeed argument
    return sides[0] + 1 or None


def _read_latent_attention(reader: ArgumentReader) -> LatentAttention:
    return LatentAttention(
        heads=reader.get_int("num_attention_heads"),
        query_rank=reader.get_optional_int("q_lora_rank"),
        kv_rank=reader.get_int("kv_lora_rank", 32),
        qk_head_size=reader.get_int("qk_head_dim", 128),
        rope_head_size=reader.get_int("qk_pos_emb_head_dim", 64),
        value_head_size=reader.get_int("v_head_dim", 128),
    )


def _read_mamba(reader: ArgumentReader) -> Mamba:
    head_size = reader.get_int("mamba_head_dim", 64)
    heads = reader.get_int("mamba_num_heads", 2 * reader.get_int("hidden_size") // head_size)
    return Mamba(
        inner=heads * head_size,
        state=reader.get_int("mamba_state_dim", 128),
        groups=reader.get_int("mamba_num_groups", 8),
        heads=heads,
    )


def _read_mlps(reader: ArgumentReader, layer_count: int) -> list[Mlp | Experts]:
    dense = _read_dense_mlp(reader)
    if not reader.get_optional_int("num_experts", minimum=0):
        return [dense] * layer_count
    experts = _read_experts(reader)
    moe_mask = None
    if parse_int(reader.get_value("moe_layer_freq")) != -1:  # in MindSpeed, -1 means 1
        moe_mask = read_layer_pattern(
            reader, "moe_layer_freq", layer_count, lambda number, period: (number - 1) % period == 0
        )
    first_moe_index = reader.get_int("first_k_dense_replace", 0, minimum=-1)  # a MindSpeed argument
    return [
        experts if is_routed and index >= first_moe_index else dense
        for index, is_routed in enumerate(moe_mask or [True] * layer_count)
    ]


def _read_dense_mlp(reader: ArgumentReader) -> Mlp:
    hidden, swiglu = reader.get_int("hidden_size"), reader.get_bool("swiglu")
    default = 8 * hidden // 3 // 64 * 64 if swiglu else 4 * hidden
    gated = any(map(reader.get_bool, _GATED_ACTIVATION_FLAGS))
    return Mlp(ffn=reader.get_int("ffn_hidden_size", default), gated=gated)


def _read_experts(reader: ArgumentReader) -> Experts:
    dense = _read_dense_mlp(reader)
    ffn = reader.get_int("moe_ffn_hidden_size", dense.ffn)
    shared_ffn = ffn * reader.get_int("n_shared_experts", 0, minimum=0)  # a MindSpeed argument
    return Experts(
        count=reader.get_int("num_experts"),
        top_k=reader.get_int("moe_router_topk", 2),
        ffn=ffn,
        gated=dense.gated,
        shared_ffn=reader.get_int("moe_shared_expert_intermediate_size", shared_ffn, minimum=0),
    )
