"""Stages send the same messages as without sharing, wider only where K/V cross."""

from dataclasses import replace
from unittest import mock

import pytest

from tests.support.forked_ranks import run_on_ranks
from tests.support.parity_case import ParityCase
from tests.support.slice_cases import make_case, skip_without_slices

pytestmark = pytest.mark.core


def record_sent_widths(case):
    """Return the width of each tensor sent in a step, handshakes included, and the sync count."""
    import torch

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    ddp_models = megatron_model.wrap_with_ddp(case, megatron_model.build_models(case))
    send, widths = torch.distributed.ProcessGroup.send, []

    def record_send(group, tensors, *args):
        widths.append(tensors[0].shape[-1])
        return send(group, tensors, *args)

    with (
        mock.patch.object(torch.distributed.ProcessGroup, "send", record_send),
        mock.patch.object(torch.cuda, "synchronize") as synchronize,
    ):
        megatron_model.run_step(case, ddp_models)
    return widths, synchronize.call_count


HIDDEN, PACKED = 32, 32 + 2 * 2 * 12


@pytest.mark.parametrize(
    ("case", "widened"),
    [
        (ParityCase(pp=3, num_layers=6, shared_layers=(2, 5, 6), microbatches=3), [0, 3, 3]),
        (
            ParityCase(pp=3, virtual_stages=2, num_layers=6, shared_layers=(4, 6), microbatches=3),
            [3, 3, 6],
        ),
    ],
)
def test_transfer_bytes_and_count_with_kv(case, widened):
    baseline = run_on_ranks(3, record_sent_widths, replace(case, shared_layers=()))
    shared = run_on_ranks(3, record_sent_widths, case)
    for (widths, syncs), (baseline_widths, baseline_syncs) in zip(shared, baseline, strict=True):
        assert set(baseline_widths) == {HIDDEN}
        assert set(widths) <= {HIDDEN, PACKED}
        assert (len(widths), syncs) == (len(baseline_widths), baseline_syncs)
    assert [widths.count(PACKED) for widths, _ in shared] == widened


def test_transfer_bytes_and_count_with_slices():
    """After 3 of 4 groups of a shared layer: one group, both tensors and 6 Q-norm weights."""
    skip_without_slices()
    case = make_case([(3, 16), (6, 3)], shared_layers=(4,), qk_norm=True)
    widths = [widths for widths, _ in run_on_ranks(3, record_sent_widths, case)]
    mlp_width, attention_width = 2 * HIDDEN, 2 * 6 + 2 * HIDDEN + 1
    assert widths[0] == [mlp_width] * case.microbatches
    assert widths[2] == [attention_width] * case.microbatches
