"""PyTorch's CUDA attention kernels with bottom-right, sliding-window and explicit masks."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.devices import skip_without_gpu

pytestmark = pytest.mark.gpu
QUERY_COUNT, KEY_COUNT = 32768, 131072


@pytest.fixture(scope="module")
def run_on_gpu():
    """A spawned process, which keeps CUDA out of the test process."""
    skip_without_gpu()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        yield lambda *call: executor.submit(*call).result()


def measure_errors(dtype_name):
    from tests.support import attention_checks

    default_block_size = attention_checks.fused_attention._QUERY_BLOCK_SIZE
    errors = attention_checks.measure_random_cases("cuda", dtype_name)
    attention_checks.fused_attention._QUERY_BLOCK_SIZE = default_block_size
    return errors


@pytest.mark.parametrize(("dtype_name", "tolerance"), [("float32", 1e-3), ("bfloat16", 5e-2)])
def test_random_shapes_windows_and_masks_match_reference(run_on_gpu, dtype_name, tolerance):
    errors = run_on_gpu(measure_errors, dtype_name)
    assert {case: error for case, error in errors.items() if error > tolerance} == {}


def measure_peak_bytes(dtype_name, window):
    import torch

    from tests.support import attention_checks

    dtype = getattr(torch, dtype_name)
    qkv = attention_checks.create_qkv(QUERY_COUNT, KEY_COUNT, device="cuda", dtype=dtype)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    host_bytes = attention_checks.measure_largest_host_allocation(
        lambda: attention_checks.compute_causal_attention(*qkv, window=window).sum().backward()
    )
    assert all(part.grad.isfinite().all() for part in qkv)
    return host_bytes, torch.cuda.max_memory_allocated() - initial_bytes


@pytest.mark.parametrize("window", [None, (4095, 0)])
@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
def test_long_chunk_allocates_no_query_by_key_tensor(run_on_gpu, dtype_name, window):
    host_bytes, device_bytes = run_on_gpu(measure_peak_bytes, dtype_name, window)
    print(f"largest host allocation: {host_bytes} bytes; device peak: {device_bytes} bytes")
    assert host_bytes < 2**20
    assert device_bytes < QUERY_COUNT * KEY_COUNT // 4
