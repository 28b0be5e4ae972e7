"""Compare our call of PyTorch's fused attention with its native grouped-query and cuDNN paths.

    python scripts/benchmark_attention.py                   # one GPU, bf16, sequence length 8192
    python scripts/benchmark_attention.py --seq-length 64   # any CPU, fp32

The error is that of the output and the gradients of the first KV group, against fp32.
"""

import argparse
import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from common import print_table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvpipe_megatron.runtime.attention_masks import get_causal_arguments
from kvpipe_megatron.runtime.fused_attention import compute_causal_attention

HEAD_SIZE = 128
WARMUP_COUNT = 3
AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class AttentionShape(NamedTuple):
    head_count: int
    group_count: int
    sequence_chunk_count: int = 1  # the queries are the last chunk, as under Seq1F1B


SHAPES = {
    "LLaMA2-7B": AttentionShape(32, 32),
    "LLaMA3-8B": AttentionShape(32, 8),
    "LLaMA3-8B, slice of 1 group": AttentionShape(4, 1),
    "LLaMA3-70B at TP 4": AttentionShape(16, 2),
    "LLaMA3-8B, last of 4 chunks": AttentionShape(32, 8, 4),
}


def compute_native_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Like `compute_causal_attention`, but PyTorch maps the heads to their KV groups."""
    inputs = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    output = scaled_dot_product_attention(
        *inputs, **get_causal_arguments(query, key), enable_gqa=query.shape[2] != key.shape[2]
    )
    return output.permute(2, 0, 1, 3).flatten(2)


CALLS: dict[str, AttentionFunction] = {
    "KV-Pipe": compute_causal_attention,
    "`enable_gqa`": compute_native_attention,
}
BACKENDS = {
    "default": None,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def create_inputs(shape: AttentionShape, seq_length: int, device: str) -> list[Tensor]:
    """Return the query, key, value and output gradient, with the strides that Megatron gives."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    query_count = seq_length // shape.sequence_chunk_count

    def create_tensor(*sizes: int) -> Tensor:
        return torch.randn(sizes[0], 1, *sizes[1:], dtype=dtype, device=device)

    # RoPE makes the query and key contiguous. The value stays a view of the QKV projection.
    group_width = (shape.head_count // shape.group_count + 2) * HEAD_SIZE
    return [
        create_tensor(query_count, shape.head_count, HEAD_SIZE),
        create_tensor(seq_length, shape.group_count, HEAD_SIZE),
        create_tensor(seq_length, shape.group_count, group_width)[..., -HEAD_SIZE:],
        create_tensor(query_count, shape.head_count * HEAD_SIZE),
    ]


def run_passes(
    function: AttentionFunction, inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Any]]:
    """Return the output and the gradients, and the timestamps around the two passes."""

    def record_timestamp() -> Any:
        if not inputs[0].is_cuda:
            return time.process_time()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    start = record_timestamp()
    output = function(*leaves)
    middle = record_timestamp()
    gradients = torch.autograd.grad(output, leaves, inputs[3])
    return [output.detach(), *gradients], [start, middle, record_timestamp()]


def select_first_group(tensors: Sequence[Tensor], shape: AttentionShape) -> list[Tensor]:
    return [tensor.chunk(shape.group_count, dim=2)[0].float() for tensor in tensors]


def measure_milliseconds(
    function: AttentionFunction, inputs: Sequence[Tensor], repeat_count: int
) -> tuple[float, ...]:
    """Return the median times of the forward and the backward pass."""
    runs = [run_passes(function, inputs)[1] for _ in range(WARMUP_COUNT + repeat_count)]
    if on_gpu := inputs[0].is_cuda:
        torch.cuda.synchronize()
    times = [
        [start.elapsed_time(end) if on_gpu else 1e3 * (end - start) for start, end in pairwise(run)]
        for run in runs[WARMUP_COUNT:]
    ]
    return tuple(map(statistics.median, zip(*times, strict=True)))


def measure_peak_memory(function: AttentionFunction, inputs: Sequence[Tensor]) -> str:
    if not inputs[0].is_cuda:
        return ""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    run_passes(function, inputs)
    return f"{(torch.cuda.max_memory_allocated() - initial_bytes) / 2**20:.0f}"


def generate_rows(name: str, seq_length: int, repeat_count: int) -> Iterator[list[str]]:
    shape = SHAPES[name]
    inputs = create_inputs(shape, seq_length, "cuda" if torch.cuda.is_available() else "cpu")
    with sdpa_kernel(SDPBackend.MATH):
        expected, _ = run_passes(compute_native_attention, select_first_group(inputs, shape))
    for (call_name, function), (backend_name, backend) in product(CALLS.items(), BACKENDS.items()):
        try:
            with sdpa_kernel(backend) if backend else contextlib.nullcontext():
                actual = select_first_group(run_passes(function, inputs)[0], shape)
                forward, backward = measure_milliseconds(function, inputs, repeat_count)
                memory = measure_peak_memory(function, inputs)
        except RuntimeError as error:  # the backend has no kernel for these inputs
            yield [name, call_name, backend_name, "", "", "", "", str(error).splitlines()[0][:60]]
            continue
        max_error = max((a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True))
        times = (f"{value:.3f}" for value in (forward, backward, forward + backward))
        yield [name, call_name, backend_name, *times, memory, f"{max_error:.1e}"]


def print_comparison(seq_length: int, repeat_count: int) -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"Causal attention at sequence length {seq_length}, {device}, torch {torch.__version__}.")
    print()
    print_table(
        "shape|call|backend|forward, ms|backward, ms|total, ms|peak memory, MiB|relative error",
        (row for name in SHAPES for row in generate_rows(name, seq_length, repeat_count)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seq-length", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=20, help="timed runs of each call")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # a backend warns once for each reason that it cannot run
    print_comparison(args.seq_length, args.repeats)
