"""Tiny random models of each family, a tokenizer for them, and a slow reference for sharing."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvpipe_megatron.hf import shared_config

VOCAB_SIZE = 258
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": 257,
}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 3}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}


def build_tiny_config(variant, **changes):
    family, settings = VARIANTS[variant]
    return AutoConfig.for_model(family, **SIZES | settings | changes)


def build_unshared_model(variant, **changes):
    """Return a model whose weights, norms and biases are all random and affect the logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(build_tiny_config(variant, **changes)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(mean=1.0 if "norm" in name else 0.0, std=0.15)
    return model


def build_shared_model(unshared, layers, attention="sdpa"):
    config = shared_config(unshared.config, layers)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    assert not model.load_state_dict(unshared.state_dict(), strict=False).missing_keys
    return model


def register_sharing_hooks(unshared, layers):
    """Make `unshared` share `layers`, by replacing the outputs of their K and V modules."""
    latest = {}
    for number, layer in enumerate(unshared.model.layers, 1):
        for name in ("k_norm" if hasattr(layer.self_attn, "k_norm") else "k_proj", "v_proj"):

            def replace_output(module, inputs, output, name=name, is_shared=number in layers):
                if not is_shared:
                    latest[name] = output
                return latest[name]

            getattr(layer.self_attn, name).register_forward_hook(replace_output)
    return unshared


def generate_tokens(batch=2, length=12):
    return torch.randint(256, (batch, length), generator=torch.Generator().manual_seed(1))


def build_byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")


def save_with_tokenizer(model, directory):
    model.save_pretrained(directory)
    build_byte_tokenizer().save_pretrained(directory)
    return directory
