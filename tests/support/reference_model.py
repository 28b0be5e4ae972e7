"""The reference: a GPT with shared K/V in float64, written without Megatron or KV-Pipe."""

import torch
from torch.nn import functional

EPSILON = 1e-5


def make_weights(case):
    """Return distinct weights by name, each exactly representable in `case.dtype`."""
    hidden_size, queries, keys = (
        case.hidden_size,
        case.num_heads * case.head_size,
        case.num_query_groups * case.head_size,
    )
    shapes = {"tokens": (case.vocab_size, hidden_size)}

    def add_shape(name, shape, bias):
        shapes[name] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    add_shape("final_norm", (hidden_size,), case.gpt2)
    if case.gpt2:
        shapes["positions"] = (case.seq_length, hidden_size)
    if not case.tied_embeddings:
        shapes["head"] = (case.vocab_size, hidden_size)
    for layer in range(1, case.num_layers + 1):
        owns_kv = layer not in case.shared_layers
        rows = {
            "q": queries,
            "gate": case.output_gate * queries,
            "k": owns_kv * keys,
            "v": owns_kv * keys,
        }
        for name in filter(rows.get, rows):
            add_shape(f"{layer}.{name}", (rows[name], hidden_size), case.gpt2 or case.qkv_bias)
        for name in ["q_norm", "k_norm"][: case.qk_norm * (1 + owns_kv)]:
            add_shape(f"{layer}.{name}", (case.head_size,), case.gpt2)
        add_shape(f"{layer}.out", (hidden_size, queries), case.gpt2)
        add_shape(f"{layer}.attention_norm", (hidden_size,), case.gpt2)
        add_shape(f"{layer}.mlp_norm", (hidden_size,), case.gpt2)
        if expert_count := case.count_experts(layer):
            shapes[f"{layer}.router"] = (case.num_experts, hidden_size)
        for prefix in [f"{layer}.{expert}" for expert in range(expert_count)] or [f"{layer}"]:
            add_shape(f"{prefix}.up", (case.ffn_hidden_size, hidden_size), case.gpt2)
            add_shape(f"{prefix}.down", (hidden_size, case.ffn_hidden_size), case.gpt2)
            if not case.gpt2:
                shapes[f"{prefix}.swish"] = (case.ffn_hidden_size, hidden_size)

    weights = {}
    for name, shape in shapes.items():
        # Seeded by name, so that a weight does not depend on which layers are shared.
        generator = torch.Generator().manual_seed(
            int.from_bytes(name.encode(), "big") % (2**31 - 1)
        )
        values = 0.15 * torch.randn(shape, generator=generator) + name.endswith("norm")
        weights[name] = values.to(getattr(torch, case.dtype)).double().requires_grad_()
    return weights


def make_batches(case):
    """Return (tokens, labels) for every micro-batch of every data-parallel rank."""
    generator = torch.Generator().manual_seed(1)
    batches = []
    for index in range(case.microbatches * case.dp):
        length = case.seq_length - case.variable_lengths * 4 * (index % 3)
        shape = (2, 1 if case.documents else case.micro_batch_size, length)
        batches.append(tuple(torch.randint(case.vocab_size, shape, generator=generator)))
    return batches


def build_visibility_mask(case, layer, length):
    """Return a `[length, length]` mask that is True where a query of `layer` attends to a key."""
    index = torch.arange(length)
    document = torch.repeat_interleave(
        torch.tensor(case.documents or case.masked_documents or (length,))
    )
    distance = index[:, None] - index
    is_in_window = distance < (case.get_window(layer) or length)
    return (distance >= 0) & is_in_window & (document[:, None] == document)


def compute_loss(case, weights, tokens, labels, *, cut_kv_gradient=False):
    def apply_linear(x, name):
        return functional.linear(x, weights[name], weights.get(f"{name}.bias"))

    def apply_norm(x, name):
        if name not in weights:
            return x
        x = x - x.mean(-1, keepdim=True) if case.gpt2 else x
        x = x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
        return x * weights[name] + weights.get(f"{name}.bias", 0)

    def project_heads(x, name):
        return apply_linear(x, name).unflatten(-1, (-1, case.head_size)).transpose(1, 2)

    def apply_rope(x, layer):
        if case.gpt2 or layer in case.no_rope_layers:
            return x
        angle = positions[:, None] * 10000 ** -(torch.arange(0, case.head_size, 2) / case.head_size)
        cos, sin = angle.double().cos(), angle.double().sin()
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def apply_mlp(x, name):
        up = apply_linear(x, f"{name}.up")
        if case.gpt2:
            return apply_linear(functional.gelu(up), f"{name}.down")
        return apply_linear(functional.silu(apply_linear(x, f"{name}.swish")) * up, f"{name}.down")

    def apply_experts(x, layer):
        scores, selected = apply_linear(x, f"{layer}.router").topk(2)
        routing_weights = (
            functional.one_hot(selected, case.num_experts) * scores.softmax(-1)[..., None]
        ).sum(-2)
        return sum(
            routing_weights[..., [n]] * apply_mlp(x, f"{layer}.{n}")
            for n in range(case.num_experts)
        )

    length = tokens.shape[1]
    positions = torch.cat([torch.arange(size) for size in case.documents or (length,)])
    hidden = weights["tokens"][tokens] + (weights["positions"][positions] if case.gpt2 else 0)
    for layer in range(1, case.num_layers + 1):
        x = apply_norm(hidden, f"{layer}.attention_norm")
        query = apply_rope(apply_norm(project_heads(x, f"{layer}.q"), f"{layer}.q_norm"), layer)
        if layer not in case.shared_layers:
            key = apply_rope(apply_norm(project_heads(x, f"{layer}.k"), f"{layer}.k_norm"), layer)
            value = project_heads(x, f"{layer}.v")
        elif cut_kv_gradient:
            key, value = key.detach(), value.detach()
        group = torch.arange(case.num_heads) // (case.num_heads // case.num_query_groups)
        scores = query @ key[:, group].mT / case.head_size**0.5
        attention = scores.masked_fill(
            ~build_visibility_mask(case, layer, length), -torch.inf
        ).softmax(-1)
        attn_output = (attention @ value[:, group]).transpose(1, 2).flatten(2)
        if case.output_gate:
            attn_output = attn_output * apply_linear(x, f"{layer}.gate").sigmoid()
        hidden = hidden + apply_linear(attn_output, f"{layer}.out")
        x = apply_norm(hidden, f"{layer}.mlp_norm")
        hidden = hidden + (
            apply_experts(x, layer) if case.count_experts(layer) else apply_mlp(x, layer)
        )
    logits = apply_linear(
        apply_norm(hidden, "final_norm"), "tokens" if case.tied_embeddings else "head"
    )
    return functional.cross_entropy(logits.mT, labels, reduction="none")[
        build_loss_mask(case, labels)
    ].mean()


def build_loss_mask(case, labels):
    """With `case.loss_mask`, select few of the early `labels` and most of the late ones."""
    length = labels.shape[1]
    return labels % length <= (torch.arange(length) if case.loss_mask else length)


def compute_loss_and_gradients(case, **options):
    weights, batches = make_weights(case), make_batches(case)
    mean = sum(compute_loss(case, weights, *batch, **options) for batch in batches) / len(batches)
    gradients = torch.autograd.grad(mean, list(weights.values()), materialize_grads=True)
    return mean.item(), dict(zip(weights, gradients, strict=True))
