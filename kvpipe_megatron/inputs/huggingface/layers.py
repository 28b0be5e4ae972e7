"""Read the layers of each Hugging Face family from a config with its defaults filled in."""

from collections.abc import Callable
from dataclasses import replace

from kvpipe_megatron.formats.argument_reader import ArgumentReader
from kvpipe_megatron.inputs.huggingface.defaults import FAMILY_DEFAULTS, UNGATED_FAMILIES
from kvpipe_megatron.planning.limits import MAX_LAYERS
from kvpipe_megatron.planning.model import Attention, Experts, LatentAttention, Layer, Mamba, Mlp

# Whether the layer at a 0-based index has a sliding window, if the config has no layer_types.
_IS_SLIDING_LAYER: dict[str, Callable[[ArgumentReader, int], bool]] = {
    "qwen2": lambda config, index: index >= config.get_int("max_window_layers", minimum=0),
    "qwen3": lambda config, index: index >= config.get_int("max_window_layers", minimum=0),
    "qwen2_moe": lambda config, index: (
        index % 2 == 0 and index < config.get_int("max_window_layers", minimum=0)
    ),
    "gemma2": lambda _, index: index % 2 == 0,
    "gpt_oss": lambda _, index: index % 2 == 0,
    "gemma3_text": lambda config, index: (
        (index + 1) % config.get_int("sliding_window_pattern", 6) > 0
    ),
}
_NEMOTRON_BLOCKS = {
    **dict.fromkeys(("mamba", "linear_attention"), "M"),
    **dict.fromkeys(("attention", "full_attention"), "*"),
    "mlp": "-",
    "moe": "E",
}


def read_layers(family: str, config: ArgumentReader) -> list[Layer]:
    """Return the layers that `config` describes. `family` is a key of `FAMILY_DEFAULTS`."""
    family_readers = {
        "gpt2": _read_gpt2_layers,
        "t5": _read_t5_layers,
        "jamba": _read_jamba_layers,
        "nemotron_h": _read_nemotron_h_layers,
    }
    if family in family_readers:
        return family_readers[family](config)
    layer_count = config.get_int("num_hidden_layers", maximum=MAX_LAYERS)
    mixers = _read_mixers(family, config, layer_count)
    mlps = _read_mlps(family, config, layer_count)
    return [Layer(mixer=mixer, mlp=mlp) for mixer, mlp in zip(mixers, mlps, strict=True)]


def _read_attention(config: ArgumentReader) -> Attention:
    heads = config.get_int("num_attention_heads")
    return Attention(
        heads=heads,
        kv_heads=config.get_int("num_key_value_heads", heads),
        head_size=config.get_int("head_dim", config.get_int("hidden_size") // heads),
    )


def _read_mixers(
    family: str, config: ArgumentReader, layer_count: int
) -> list[Attention | LatentAttention]:
    if "kv_lora_rank" in FAMILY_DEFAULTS[family]:
        return [_read_latent_attention(config)] * layer_count
    full = _read_attention(config)
    if "sliding_window" not in FAMILY_DEFAULTS[family] or not config.get_bool(
        "use_sliding_window", True
    ):
        return [full] * layer_count
    sliding = replace(
        full,
        window=config.get_optional_int("sliding_window"),
        rope="local" if family == "gemma3_text" else full.rope,  # it has its own rotary base
    )
    if not config.is_set("layer_types"):
        is_sliding = _IS_SLIDING_LAYER.get(family, lambda *_: True)
        return [sliding if is_sliding(config, index) else full for index in range(layer_count)]
    kinds = {"full_attention": full, "sliding_attention": sliding}
    names = config.get_choice_list("layer_types", kinds)
    if len(names) != layer_count:
        config.raise_error(
            "layer_types", f"it covers {len(names)} layers and the model has {layer_count}"
        )
    return [kinds[name] for name in names]


def _read_latent_attention(config: ArgumentReader) -> LatentAttention:
    return LatentAttention(
        heads=config.get_int("num_attention_heads"),
        query_rank=config.get_optional_int("q_lora_rank"),
        kv_rank=config.get_int("kv_lora_rank"),
        qk_head_size=config.get_int("qk_nope_head_dim"),
        rope_head_size=config.get_int("qk_rope_head_dim"),
        value_head_size=config.get_int("v_head_dim"),
    )


def _read_mlps(family: str, config: ArgumentReader, layer_count: int) -> list[Mlp | Experts]:
    dense = _read_dense_mlp(family, config)
    if "num_experts" not in FAMILY_DEFAULTS[family] or not config.get_optional_int(
        "num_experts", 0
    ):
        return [dense] * layer_count
    experts = _read_experts(family, config)
    dense_indices = set(config.get_int_list("mlp_only_layers"))
    first_moe_index = config.get_int("first_k_dense_replace", 0, minimum=0)
    deepseek_period = config.get_int("moe_layer_freq", 1)
    qwen_period = config.get_int("decoder_sparse_step", 1)
    return [
        dense
        if index < first_moe_index
        or index % deepseek_period
        or (index + 1) % qwen_period
        or index in dense_indices
        else experts
        for index in range(layer_count)
    ]


def _read_dense_mlp(family: str, config: ArgumentReader) -> Mlp:
    return Mlp(ffn=config.get_int("intermediate_size"), gated=family not in UNGATED_FAMILIES)


def _read_experts(family: str, config: ArgumentReader) -> Experts:
    has_own_width = "moe_intermediate_size" in FAMILY_DEFAULTS[family]
    ffn = config.get_int("moe_intermediate_size" if has_own_width else "intermediate_size")
    shared_ffn = ffn * config.get_int("n_shared_experts", 0, minimum=0)
    for name in ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"):
        if name in FAMILY_DEFAULTS[family]:
            shared_ffn = config.get_int(name, minimum=0)
    return Experts(
        count=config.get_int("num_experts"),
        top_k=config.get_int("num_experts_per_tok"),
        ffn=ffn,
        gated=family not in UNGATED_FAMILIES,
        shared_ffn=shared_ffn,
    )


def _read_jamba_layers(config: ArgumentReader) -> list[Layer]:
    def has_block(prefix: str, index: int) -> bool:
        offset = config.get_int(f"{prefix}_layer_offset", minimum=0)
        return index % config.get_int(f"{prefix}_layer_period") == offset

    hidden, is_auto = config.get_int("hidden_size"), config.get_value("mamba_dt_rank") == "auto"
    attention, dense = _read_attention(config), _read_dense_mlp("jamba", config)
    experts = _read_experts("jamba", config) if config.get_int("num_experts") > 1 else dense
    mamba = Mamba(
        inner=config.get_int("mamba_expand") * hidden,
        state=config.get_int("mamba_d_state"),
        time_step_rank=-(-hidden // 16) if is_auto else config.get_int("mamba_dt_rank"),
        conv_kernel=config.get_int("mamba_d_conv"),
    )
    return [
        Layer(
            mixer=attention if has_block("attn", index) else mamba,
            mlp=experts if has_block("expert", index) else dense,
        )
        for index in range(config.get_int("num_hidden_layers", maximum=MAX_LAYERS))
    ]


def _read_nemotron_h_layers(config: ArgumentReader) -> list[Layer]:
    for name in ("moe_latent_size", "num_nextn_predict_layers"):
        if config.get_value(name):
            config.raise_error(name, "the planner has no costs for it in a hybrid model")
    name = next(
        filter(config.is_set, ("layers_block_type", "layer_types")), "hybrid_override_pattern"
    )
    if name == "hybrid_override_pattern":
        pattern = config.get_str(name) or ""
    else:
        pattern = "".join(
            _NEMOTRON_BLOCKS[kind] for kind in config.get_choice_list(name, _NEMOTRON_BLOCKS)
        )
    if not 1 <= len(pattern) <= MAX_LAYERS or set(pattern) - set("M*-E"):
        config.raise_error(name, f"must give from 1 to {MAX_LAYERS} layers, each as M, *, - or E")
    heads = config.get_int("mamba_num_heads")
    mamba = Mamba(
        inner=heads * config.get_int("mamba_head_dim"),
        state=config.get_int("ssm_state_size"),
        groups=config.get_int("n_groups"),
        heads=heads,
        conv_kernel=config.get_int("conv_kernel"),
    )
    blocks = {
        "M": Layer(mixer=mamba, mlp=None),
        "*": Layer(mixer=_read_attention(config), mlp=None),
        "-": Layer(mixer=None, mlp=_read_dense_mlp("nemotron_h", config)),
    }
    if "E" in pattern:
        blocks["E"] = Layer(mixer=None, mlp=_read_experts("nemotron_h", config))
    return [blocks[symbol] for symbol in pattern]


def _read_gpt2_layers(config: ArgumentReader) -> list[Layer]:
    hidden, heads = config.get_int("n_embd"), config.get_int("n_head")
    layer = Layer(
        mixer=Attention(heads=heads, kv_heads=heads, head_size=hidden // heads),
        mlp=Mlp(ffn=config.get_int("n_inner", 4 * hidden), gated=False),
    )
    return [layer] * config.get_int("n_layer", maximum=MAX_LAYERS)


def _read_t5_layers(config: ArgumentReader) -> list[Layer]:
    heads = config.get_int("num_heads")
    layer_count = config.get_int("num_layers", maximum=MAX_LAYERS)
    causal = Attention(heads=heads, kv_heads=heads, head_size=config.get_int("d_kv"))
    bidirectional = replace(causal, causal=False)
    gated = (config.get_str("feed_forward_proj") or "").startswith("gated")
    mlp = Mlp(ffn=config.get_int("d_ff"), gated=gated)
    encoder = [Layer(mixer=bidirectional, mlp=mlp)] * layer_count
    decoder = Layer(mixer=causal, mlp=mlp, cross_attention=bidirectional)
    decoder_count = config.get_int("num_decoder_layers", layer_count, maximum=MAX_LAYERS)
    return encoder + [decoder] * decoder_count
