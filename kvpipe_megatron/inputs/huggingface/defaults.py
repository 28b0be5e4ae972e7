"""The supported model families, and transformers' default for each of their config keys.

None marks a size that transformers derives from the others.
"""

from typing import Any


def _make_dense_defaults(
    layers: int,
    hidden: int,
    ffn: int,
    heads: int,
    kv_heads: int | None,
    vocab: int,
    **other_keys: Any,
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "head_dim": None,
        "tie_word_embeddings": False,
        **other_keys,
    }


def _make_moe_defaults(
    num_experts: int, top_k: int | None, ffn: int | None = None
) -> dict[str, Any]:
    ffn_keys = {} if ffn is None else {"moe_intermediate_size": ffn}
    return {"num_experts": num_experts, "num_experts_per_tok": top_k, **ffn_keys}


_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_MLA = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _make_dense_defaults(32, 4096, 11008, 32, None, 32000),
    "granite": _make_dense_defaults(32, 4096, 11008, 32, None, 32000),
    "olmo2": _make_dense_defaults(32, 4096, 11008, 32, None, 50304),
    "glm4": _make_dense_defaults(40, 4096, 13696, 32, 2, 151552, head_dim=128),
    "nemotron": _make_dense_defaults(32, 6144, 24576, 48, None, 256000),
    "gpt_neox": _make_dense_defaults(44, 6144, 24576, 64, None, 50432),
    "phi3": _make_dense_defaults(32, 3072, 8192, 32, None, 32064, sliding_window=None),
    "mistral": _make_dense_defaults(32, 4096, 14336, 32, 8, 32000, sliding_window=4096),
    "mixtral": _make_dense_defaults(32, 4096, 14336, 32, 8, 32000, sliding_window=None)
    | _make_moe_defaults(8, 2),
    "olmoe": _make_dense_defaults(16, 2048, 2048, 16, None, 50304) | _make_moe_defaults(64, 8),
    "qwen2": _make_dense_defaults(32, 4096, 22016, 32, 32, 151936, **_QWEN),
    "qwen3": _make_dense_defaults(32, 4096, 22016, 32, 32, 151936, head_dim=128, **_QWEN),
    "qwen2_moe": _make_dense_defaults(24, 2048, 5632, 16, 16, 151936, **_QWEN)
    | _make_moe_defaults(60, 4, 1408)
    | {"decoder_sparse_step": 1, "shared_expert_intermediate_size": 5632},
    "qwen3_moe": _make_dense_defaults(24, 2048, 6144, 32, 4, 151936)
    | _make_moe_defaults(128, 8, 768)
    | {"decoder_sparse_step": 1, "use_sliding_window": False, "sliding_window": 4096},
    "gemma": _make_dense_defaults(28, 3072, 24576, 16, 16, 256000, **_GEMMA),
    "gemma2": _make_dense_defaults(26, 2304, 9216, 8, 4, 256000, sliding_window=4096, **_GEMMA),
    "gemma3_text": _make_dense_defaults(
        26, 2304, 9216, 8, 4, 262208, sliding_window=4096, **_GEMMA
    ),
    "gpt_oss": _make_dense_defaults(36, 2880, 2880, 64, 8, 201088, head_dim=64, sliding_window=128)
    | _make_moe_defaults(128, 4),
    "glm4_moe": _make_dense_defaults(46, 4096, 10944, 96, 8, 151552)
    | _make_moe_defaults(128, 8, 1408)
    | {"n_shared_experts": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    "deepseek_v2": _make_dense_defaults(32, 4096, 11008, 32, None, 102400, **_MLA)
    | _make_moe_defaults(64, None, 1407)
    | {"n_shared_experts": 2, "first_k_dense_replace": 0},
    "deepseek_v3": _make_dense_defaults(61, 7168, 18432, 128, 128, 129280, **_MLA)
    | _make_moe_defaults(256, 8, 2048)
    | {"n_shared_experts": 1, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1},
    "jamba": _make_dense_defaults(32, 4096, 14336, 32, 8, 65536)
    | _make_moe_defaults(16, 2)
    | {"attn_layer_period": 8, "attn_layer_offset": 4}
    | {"expert_layer_period": 2, "expert_layer_offset": 1}
    | {"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_dt_rank": "auto"},
    "nemotron_h": {
        **_make_dense_defaults(0, 4096, 21504, 32, 8, 131072, head_dim=128),
        **_make_moe_defaults(8, 2, 7688),
        "num_hidden_layers": None,
        "moe_shared_expert_intermediate_size": 7688,
        "ssm_state_size": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "conv_kernel": 4,
    },
    "gpt2": {
        "n_layer": 12,
        "n_embd": 768,
        "n_inner": None,
        "n_head": 12,
        "vocab_size": 50257,
        "tie_word_embeddings": True,
    },
    "t5": {
        "num_layers": 6,
        "num_decoder_layers": None,
        "d_model": 512,
        "d_ff": 2048,
        "d_kv": 64,
        "num_heads": 8,
        "feed_forward_proj": "relu",
        "vocab_size": 32128,
        "tie_word_embeddings": True,
    },
}
FAMILY_ALIASES = {"gemma3": "gemma3_text", "kimi_k2": "deepseek_v3"}
UNGATED_FAMILIES = ("nemotron", "gpt_neox", "nemotron_h")

# An alias applies only in the families that have its key.
KEY_ALIASES = {
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("experts_per_token",),
    "num_nextn_predict_layers": ("num_mtp_layers",),
    "head_dim": ("attention_head_dim",),
    "n_groups": ("mamba_n_groups",),
    "conv_kernel": ("mamba_d_conv",),
    "n_layer": ("num_hidden_layers",),
    "n_embd": ("hidden_size",),
    "n_head": ("num_attention_heads",),
    "num_layers": ("num_hidden_layers",),
    "d_model": ("hidden_size",),
    "num_heads": ("num_attention_heads",),
    "d_kv": ("head_dim",),
}
