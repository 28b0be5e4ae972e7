"""The model, plan, parallelism and batches of one parity test."""

from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True, kw_only=True)
class ParityCase:
    shared_layers: tuple = (3, 4)
    num_layers: int = 4
    hidden_size: int = 32
    num_heads: int = 4
    num_query_groups: int = 2
    head_size: int = 12  # not hidden / heads
    ffn_hidden_size: int = 48
    vocab_size: int = 64
    gpt2: bool = False  # learned positions, LayerNorm, GELU and biases
    qkv_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    tied_embeddings: bool = False
    window: int | None = None
    full_attention_every: int | None = None
    no_rope_layers: tuple = ()
    num_experts: int = 0
    dense_layers: tuple = ()  # in a model with experts

    pp: int = 2
    virtual_stages: int = 1
    tp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    distributed_optimizer: bool = False
    bucket_size: int = 4000
    layout: tuple | None = None  # layers per stage
    stage_halves: tuple = ()  # sublayers per stage, instead of a layout
    slice_offsets: tuple = ()  # KV groups or FFN columns before each inner boundary
    chunk_lengths: tuple = ()  # Seq1F1B
    attention: str = "auto"
    dtype: str = "float32"
    config_overrides: tuple = ()  # (name, value) pairs for TransformerConfig

    microbatches: int = 4
    seq_length: int = 16
    micro_batch_size: int = 2
    variable_lengths: bool = False
    documents: tuple | None = None  # their lengths in a packed sequence
    masked_documents: tuple | None = None  # the same, expressed as an attention mask
    loss_mask: bool = False
    forward_only: bool = False

    @property
    def world_size(self):
        return self.pp * self.tp * self.dp * self.cp

    @property
    def stage_layers(self):
        """Megatron's layout, which counts a layer on the stage of its MLP."""
        ends = [total // 2 for total in accumulate(self.stage_halves, initial=0)]
        return self.layout or tuple(end - start for start, end in pairwise(ends))

    def count_experts(self, layer):
        return 0 if layer in self.dense_layers else self.num_experts

    def get_window(self, layer):
        period = self.full_attention_every
        return None if period and layer % period == 0 else self.window
