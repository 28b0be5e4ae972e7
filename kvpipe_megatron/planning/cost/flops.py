"""The FLOPs, weights and activations of each block of a model, before any parallelism.

FLOPs are those of forward matmuls over one sequence.
"""

from dataclasses import dataclass

from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.model import (
    Attention,
    Experts,
    LatentAttention,
    Layer,
    Mamba,
    Mlp,
    ModelShape,
)


@dataclass(frozen=True, kw_only=True)
class BlockCost:
    flops: int = 0
    core_flops: int = 0  # the part in attention scores, which selective recompute repeats
    weights: int = 0
    expert_weights: int = 0  # separate, because expert parallelism divides them too
    inner_values: int = 0  # saved per token for the backward pass, divided by tensor parallelism
    residuals: int = 0  # residual branches; each has a norm and a tensor-parallel reduction

    def __add__(self, other: "BlockCost") -> "BlockCost":
        return BlockCost(**{name: size + vars(other)[name] for name, size in vars(self).items()})

    def __mul__(self, factor: int) -> "BlockCost":
        return BlockCost(**{name: size * factor for name, size in vars(self).items()})


def compute_sublayer_costs(
    layer: Layer, hidden: int, seq_length: int
) -> tuple[BlockCost, BlockCost]:
    """Return the costs of `layer`'s token mixer (with any cross-attention) and of its MLP."""
    mixer = _compute_block_cost(layer.mixer, hidden, seq_length) + _compute_block_cost(
        layer.cross_attention, hidden, seq_length, True
    )
    return mixer, _compute_block_cost(layer.mlp, hidden, seq_length)


def compute_kv_projection_cost(layer: Layer, hidden: int, seq_length: int) -> BlockCost:
    """Return the cost that sharing `layer` removes."""
    if not isinstance(layer.mixer, Attention):
        return BlockCost()
    width = 2 * layer.mixer.kv_heads * layer.mixer.head_size
    return BlockCost(
        flops=2 * seq_length * hidden * width, weights=hidden * width, inner_values=width
    )


def compute_model_costs(model: ModelShape, seq_length: int) -> tuple[list[BlockCost], ...]:
    """Return the cost of each sublayer of `model`, and of each layer's K/V projections."""
    kinds, sizes = set(model.layers), (model.hidden, seq_length)
    pairs = {layer: compute_sublayer_costs(layer, *sizes) for layer in kinds}
    kv = {layer: compute_kv_projection_cost(layer, *sizes) for layer in kinds}
    return [cost for each in model.layers for cost in pairs[each]], [
        kv[each] for each in model.layers
    ]


def get_head_width(job: Job) -> int:
    """Return the number of logits per token."""
    return job.padded_vocab_size if job.model.num_labels is None else job.model.num_labels


def compute_head_flops(job: Job) -> int:
    """Return the FLOPs of `job`'s LM head, which runs once more for each MTP layer."""
    head_flops = 2 * job.workload.seq_length * job.model.hidden * get_head_width(job)
    return head_flops * (1 + job.model.mtp_layers)


def compute_mtp_cost(job: Job, seq_length: int) -> BlockCost:
    """Each MTP layer projects [hidden, embedding] down, then runs an unshared last layer."""
    hidden = job.model.hidden
    mixer, mlp = compute_sublayer_costs(job.model.layers[-1], hidden, seq_length)
    projection = BlockCost(
        flops=4 * seq_length * hidden**2, weights=2 * hidden**2, inner_values=2 * hidden
    )
    return (projection + mixer + mlp) * job.model.mtp_layers


def compute_kv_cache_size(layer: Layer, seq_length: int) -> int:
    """Return the number of values in `layer`'s KV cache after `seq_length` tokens."""
    mixer = layer.mixer
    if isinstance(mixer, LatentAttention):
        return seq_length * (mixer.kv_rank + mixer.rope_head_size)
    if isinstance(mixer, Attention) and mixer.causal:
        return min(seq_length, mixer.window or seq_length) * 2 * mixer.kv_heads * mixer.head_size
    return 0


def _compute_block_cost(
    part: Attention | LatentAttention | Mamba | Mlp | Experts | None,
    hidden: int,
    seq_length: int,
    is_cross_attention: bool = False,
) -> BlockCost:
    match part:
        case Attention():
            return _compute_attention_cost(
                part, hidden, seq_length, causal=part.causal and not is_cross_attention
            )
        case LatentAttention():
            return _compute_latent_attention_cost(part, hidden, seq_length)
        case Mamba():
            return _compute_mamba_cost(part, hidden, seq_length)
        case Mlp():
            matrices = 3 if part.gated else 2
            return _compute_dense_cost(
                seq_length, matrices * hidden * part.ffn, matrices * part.ffn
            )
        case Experts():
            return _compute_expert_cost(part, hidden, seq_length)
    return BlockCost()


def _compute_dense_cost(
    seq_length: int, weights: int, inner_values: int, core_flops: int = 0
) -> BlockCost:
    """Return the cost of a residual branch that multiplies each token by all `weights`."""
    return BlockCost(
        flops=2 * seq_length * weights + core_flops,
        core_flops=core_flops,
        weights=weights,
        inner_values=inner_values,
        residuals=1,
    )


def _compute_attention_cost(
    part: Attention, hidden: int, seq_length: int, *, causal: bool
) -> BlockCost:
    query, kv = part.heads * part.head_size, part.kv_heads * part.head_size
    width = (3 if part.output_gate else 2) * query + 2 * kv
    window = min(seq_length, part.window or seq_length)
    # Twice the area of the mask: a causal triangle, less the corner that the window cuts off.
    doubled_pairs = (
        seq_length**2 - (seq_length - window) ** 2 if causal else 2 * seq_length * window
    )
    return _compute_dense_cost(seq_length, hidden * width, width, 2 * query * doubled_pairs)


def _compute_latent_attention_cost(
    part: LatentAttention, hidden: int, seq_length: int
) -> BlockCost:
    query = part.heads * (part.qk_head_size + part.rope_head_size)
    value = part.heads * part.value_head_size
    weights = (
        (part.query_rank * (hidden + query) if part.query_rank else hidden * query)
        + hidden * (part.kv_rank + part.rope_head_size)
        + part.kv_rank * (part.heads * part.qk_head_size + value)
        + value * hidden
    )
    latents = (part.query_rank or 0) + part.kv_rank
    return _compute_dense_cost(
        seq_length, weights, 2 * (query + value + latents), seq_length**2 * (query + value)
    )


def _compute_mamba_cost(part: Mamba, hidden: int, seq_length: int) -> BlockCost:
    states = 2 * part.groups * part.state
    weights = 3 * hidden * part.inner + part.conv_kernel * part.inner
    if part.heads is None:
        weights += part.inner * (2 * part.time_step_rank + states)
    else:
        weights += hidden * (states + part.heads) + part.conv_kernel * states
    scan = BlockCost(
        flops=6 * seq_length * part.inner * part.state
    )  # decay, write and read of the state
    return _compute_dense_cost(seq_length, weights, 5 * part.inner + 2 * states) + scan


def _compute_expert_cost(part: Experts, hidden: int, seq_length: int) -> BlockCost:
    matrices = 3 if part.gated else 2
    expert = matrices * hidden * part.ffn
    routed = BlockCost(
        flops=2 * seq_length * part.top_k * expert,
        expert_weights=part.count * expert,
        inner_values=part.top_k * (matrices * part.ffn + 2 * hidden),
    )
    router_and_shared = hidden * (part.count + matrices * part.shared_ffn)
    return _compute_dense_cost(seq_length, router_and_shared, matrices * part.shared_ffn) + routed
