"""Measurements of `compute_causal_attention` on any device. They run inside a rank."""

import random

import torch
from torch.profiler import ProfilerActivity, profile

from kvpipe_megatron.runtime import fused_attention
from kvpipe_megatron.runtime.fused_attention import compute_causal_attention

HEAD_SIZE = 16


def create_qkv(query_count, key_count, batch_size=1, group_count=1, **tensor_options):
    shapes = [(query_count, 2 * group_count), *[(key_count, group_count)] * 2]
    return [
        torch.randn(tokens, batch_size, heads, HEAD_SIZE, requires_grad=True, **tensor_options)
        for tokens, heads in shapes
    ]


def compute_reference(query, key, value, excluded):
    key, value = (part.repeat_interleave(2, dim=2) for part in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) / HEAD_SIZE**0.5
    probabilities = scores.masked_fill(excluded, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,kbhd->qbhd", probabilities, value).flatten(2)


def measure_random_cases(device, dtype_name, case_count=150):
    """Return each case's largest relative error of the output and gradients, against float64."""
    generator, errors = random.Random(0), {}
    torch.manual_seed(0)
    for _ in range(case_count):
        key_count = generator.randint(1, 70)
        query_count = generator.choice([key_count, generator.randint(1, key_count)])
        window = generator.choice([None, *[(generator.randint(0, 40), 0)] * 2, (5, 2)])
        batch_size, group_count = generator.randint(1, 2), generator.randint(1, 2)
        mask_count = generator.choice([0, 0, 1, batch_size])
        block_size = fused_attention._QUERY_BLOCK_SIZE = generator.choice([3, 16, 2048])

        distance = torch.arange(key_count)[-query_count:, None] - torch.arange(key_count)
        left, right = window or (key_count, 0)
        excluded, mask = (distance > left) | (distance < -right), None
        if mask_count:
            dropped = torch.rand(mask_count, 1, query_count, key_count) < 0.3
            mask = (distance < 0) | (dropped & (distance > 0))
            excluded, mask = excluded | mask, mask.to(device)

        sizes = (query_count, key_count, batch_size, group_count)
        qkv = create_qkv(*sizes, device=device, dtype=getattr(torch, dtype_name))
        reference_qkv = [part.detach().cpu().double().requires_grad_() for part in qkv]
        output = compute_causal_attention(*qkv, mask, window=window)
        expected_output = compute_reference(*reference_qkv, excluded)
        gradient = torch.randn_like(output)
        actual = [output, *torch.autograd.grad(output, qkv, gradient)]
        expected_gradients = torch.autograd.grad(
            expected_output, reference_qkv, gradient.cpu().double()
        )
        errors[(*sizes, window, mask_count, block_size)] = max(
            ((tensor.cpu() - expected).abs().max() / expected.abs().max().clamp(min=1))
            .nan_to_num(torch.inf)
            .item()
            for tensor, expected in zip(actual, [expected_output, *expected_gradients], strict=True)
        )
    return errors


def measure_largest_host_allocation(function):
    """In bytes. The profiler also counts pages that are reserved and never written."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    return max((event.cpu_memory_usage for event in profiler.events()), default=0)


def measure_saved_mask_bytes(device, key_count, window, has_mask, layer_count=3):
    """Return the bytes of all mask storages that `layer_count` calls save for the backward pass."""
    qkv = create_qkv(key_count // 2, key_count, batch_size=2, group_count=2, device=device)
    mask = torch.zeros(2, 1, key_count // 2, key_count, dtype=torch.bool, device=device)
    storages = {}

    def record_mask(tensor):
        if tensor.is_floating_point() and tensor.numel() and tensor.max() == 0:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_mask, lambda tensor: tensor):
        outputs = [
            compute_causal_attention(*qkv, mask if has_mask else None, window=window)
            for _ in range(layer_count)
        ]
    sum(outputs).sum().backward()
    return sum(storages.values())
