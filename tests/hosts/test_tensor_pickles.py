import io
import pickle

import pytest

from tests.support.forked_ranks import get_megatron_series, run_on_ranks


def broadcast_tensors():
    import torch

    torch.distributed.init_process_group("gloo")
    tensors = [torch.arange(6).to(dtype)[1:] for dtype in (torch.bfloat16, torch.int64)]
    received = [tensors if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(received)
    return [(str(tensor.dtype), tensor.tolist()) for tensor in received[0]]


@pytest.mark.core
def test_broadcast_of_objects_preserves_tensors():
    values = [1, 2, 3, 4, 5]
    assert run_on_ranks(2, broadcast_tensors)[1] == [
        ("torch.bfloat16", values),
        ("torch.int64", values),
    ]


def load_function_as_storage():
    import torch

    saved = io.BytesIO()
    torch.save(print, saved)
    with pytest.raises(pickle.UnpicklingError):
        torch.storage._load_from_bytes(saved.getvalue())


def test_megatron_loader_weights_only_mode():
    if get_megatron_series() < (0, 17):
        pytest.skip("older versions unpickle anything")
    run_on_ranks(1, load_function_as_storage)
