"""The fused kernel's results and the memory of its masks. tests/e2e/gpu repeats these on CUDA."""

import warnings
from types import SimpleNamespace

from tests.support.forked_ranks import run_on_ranks


def run_check(name, *args):
    from tests.support import attention_checks

    return getattr(attention_checks, name)(*args)


def test_random_shapes_windows_and_masks_match_reference():
    (errors,) = run_on_ranks(1, run_check, "measure_random_cases", "cpu", "float32")
    assert {case: error for case, error in errors.items() if error > 1e-5} == {}


def measure_cuda_causal_mask():
    import torch
    from torch.nn.attention.bias import causal_lower_right

    from kvpipe_megatron.runtime.attention_masks import get_causal_arguments
    from tests.support import attention_checks

    class CudaSequence(SimpleNamespace):
        is_cuda = True

        def __len__(self):
            return self.length

    def create_mask(query_count, key_count):
        sequences = CudaSequence(length=query_count), CudaSequence(length=key_count)
        return get_causal_arguments(*sequences)["attn_mask"]

    qkv = [torch.randn(1, 1, tokens, 8) for tokens in (3, 7, 7)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # on CPU, PyTorch materialises the bias
        actual, expected = (
            torch.nn.functional.scaled_dot_product_attention(*qkv, mask)
            for mask in (create_mask(3, 7), torch.ones(3, 7, dtype=torch.bool).tril(4))
        )
    torch.testing.assert_close(actual, expected)
    measure = attention_checks.measure_largest_host_allocation
    return measure(lambda: create_mask(32768, 131072)), measure(lambda: causal_lower_right(64, 256))


def test_cuda_causal_mask_allocates_no_host_memory():
    ((allocated_bytes, control_bytes),) = run_on_ranks(1, measure_cuda_causal_mask)
    assert allocated_bytes == 0
    assert control_bytes == 8 * 64 * 256, "if PyTorch is fixed, remove _EmptyCausalBias"


def test_window_mask_size_is_independent_of_sequence_length():
    short, long = (
        run_on_ranks(1, run_check, "measure_saved_mask_bytes", "cpu", key_count, (30, 0), False)[0]
        for key_count in (4096, 12288)
    )
    assert short == long == 4 * 2048 * 2080


def test_explicit_mask_saved_bytes():
    (saved_bytes,) = run_on_ranks(1, run_check, "measure_saved_mask_bytes", "cpu", 64, None, True)
    assert saved_bytes == 4 * 2 * 32 * 64


def compute_biases_around_mutation():
    import torch

    from kvpipe_megatron.runtime import attention_masks

    mask = torch.zeros(1, 1, 2, 2, dtype=torch.bool)
    before = attention_masks.get_attention_bias(mask, None, torch.float32)
    after = attention_masks.get_attention_bias(mask.fill_(True), None, torch.float32)
    counts = [before.count_nonzero().item(), after.count_nonzero().item()]
    del before, after
    return counts, len(attention_masks._attention_biases)


def test_bias_cache_after_mask_mutation():
    assert run_on_ranks(1, compute_biases_around_mutation) == [([0, 4], 0)]
