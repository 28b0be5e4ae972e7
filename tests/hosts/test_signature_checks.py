"""`find_incompatibilities` on the real megatron-core, with one target removed or changed."""

import pkgutil
import re
from unittest import mock

import pytest

from kvpipe_megatron import KVPipeError
from tests.support.forked_ranks import get_megatron_series, has_training_package, run_on_ranks
from tests.support.launches import run_launch
from tests.support.parity_case import ParityCase

pytestmark = [pytest.mark.core, pytest.mark.each_series]


def collect_results_without_each_target():
    from kvpipe_megatron.hosts.mcore import compat
    from kvpipe_megatron.hosts.mcore.signature_checks import list_hooks

    results = {"unchanged": compat.find_incompatibilities()}
    for hook in list_hooks(compat.SERIES):
        module, _, name = hook.target.partition(":")
        class_name, _, attribute = name.rpartition(".")
        owner = pkgutil.resolve_name(f"megatron.core.{module}:{class_name}")
        # A deleted method would resolve to that of the base class.
        with mock.patch.object(owner, attribute, lambda renamed: None):
            if not class_name:
                delattr(owner, attribute)
            results[name] = compat.find_incompatibilities()
            setattr(owner, attribute, None)
    return results


def test_each_missing_target_is_reported():
    (results,) = run_on_ranks(1, collect_results_without_each_target)
    assert results.pop("unchanged") == []
    assert len(results) > 20
    for name, incompatibilities in results.items():
        assert len(incompatibilities) == 1
        assert f".{name} " in incompatibilities[0]


def collect_results_for_changed_signatures():
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.transformer.attention import SelfAttention

    from kvpipe_megatron.hosts.mcore import compat

    deallocate = (schedules, "deallocate_output_tensor")
    project = (SelfAttention, "get_query_key_value_tensors")
    changes = {
        "reordered": (*deallocate, lambda deallocate_pipeline_outputs, out: None),
        "required": (*deallocate, lambda out, deallocate_pipeline_outputs, stream: None),
        "optional": (*deallocate, lambda out, deallocate_pipeline_outputs, stream=None: None),
        "wrapped": (*deallocate, lambda *args, **kwargs: None),
        "renamed": (SelfAttention, "forward", lambda self, hidden_states, rope=None: None),
        "overridden": (*project, lambda self, hidden_states, key_value_states, scale=1: None),
    }
    results = {}
    for name, change in changes.items():
        with mock.patch.object(*change):
            results[name] = [text.partition(" ")[2] for text in compat.find_incompatibilities()]
    return results


def test_changed_signatures_are_reported():
    assert run_on_ranks(1, collect_results_for_changed_signatures)[0] == {
        "reordered": [
            "starts with (deallocate_pipeline_outputs, out), "
            "expected (out, deallocate_pipeline_outputs)"
        ],
        "required": ["requires the unknown parameter stream"],
        "optional": [],
        "wrapped": [],
        "renamed": ["has no parameter rotary_pos_emb"],
        "overridden": ["has the unknown parameter scale"],
    }


def get_build_error(series):
    from kvpipe_megatron.hosts.mcore import compat
    from tests.support import megatron_model

    compat.SERIES = series
    megatron_model.initialize_parallel_state(ParityCase(pp=1))
    try:
        megatron_model.build_models(ParityCase(pp=1))
    except KVPipeError as error:
        return str(error)


def test_older_series_is_rejected():
    assert "the oldest supported series is 0.12" in run_on_ranks(1, get_build_error, (0, 11))[0]


def test_newer_series_with_same_signatures_is_accepted():
    if get_megatron_series() < (0, 17):
        pytest.skip("a newer series is checked against the signatures of 0.17 and later")
    assert run_on_ranks(1, get_build_error, (1, 0)) == [None]


def get_schedule_error():
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from tests.support import megatron_model

    case = ParityCase(pp=1, chunk_lengths=(8, 8))
    megatron_model.initialize_parallel_state(case)
    models = megatron_model.build_models(case)
    with pytest.raises(KVPipeError) as error:
        get_forward_backward_func()(model=models, unused_option=None, new_option=3)
    return str(error.value)


def test_seq1f1b_rejects_unknown_schedule_argument():
    assert "new_option=3" in run_on_ranks(1, get_schedule_error)[0]


def rename_hook_parameters():
    from megatron.core.pipeline_parallel import schedules

    original = schedules.deallocate_output_tensor
    schedules.deallocate_output_tensor = lambda tensor, is_enabled: original(tensor, is_enabled)


def test_launch_with_signature_mismatch():
    if not has_training_package():
        pytest.skip("this wheel has no megatron.training; set MEGATRON_LM_DIR")
    bare = run_launch("--kv-pipe --train-iters 1 --vocab-size 1020", prepare=rename_hook_parameters)
    assert list(bare.losses) == [1]
    assert re.search(r"Architecture +unchanged", bare.log)
    assert "deallocate_output_tensor" in bare.log
    explicit = run_launch("--kv-pipe --kv-pipe-layers 8", prepare=rename_hook_parameters)
    assert "deallocate_output_tensor" in explicit.error_message
