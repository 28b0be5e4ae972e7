"""Models that can be planned by name: those that the method was published with."""

from kvpipe_megatron.planning.model import Attention, Layer, Mlp, ModelShape


def build_dense_model(
    name: str, *, layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, vocab: int
) -> ModelShape:
    """Return a Llama-style model of these sizes, with gated MLPs and untied embeddings."""
    layer = Layer(
        mixer=Attention(heads=heads, kv_heads=kv_heads, head_size=hidden // heads),
        mlp=Mlp(ffn=ffn, gated=True),
    )
    return ModelShape(name=name, hidden=hidden, vocab=vocab, layers=(layer,) * layers)


PRESETS = {
    name: build_dense_model(
        name, layers=layers, hidden=hidden, ffn=ffn, heads=heads, kv_heads=kv_heads, vocab=vocab
    )
    for name, layers, hidden, ffn, heads, kv_heads, vocab in [
        ("llama2-7b", 32, 4096, 11008, 32, 32, 32000),
        ("llama2-13b", 40, 5120, 13824, 40, 40, 32000),
        ("llama3-8b", 32, 4096, 14336, 32, 8, 128256),
        ("qwen2.5-14b", 48, 5120, 13824, 40, 8, 152064),
    ]
}
