"""The record in checkpoints of a host that saves no arguments, as with `apply`."""

import json
from dataclasses import replace

import pytest

from tests.support.forked_ranks import run_on_ranks
from tests.support.parity_case import ParityCase

SAVED = ParityCase(num_layers=8, shared_layers=(6, 8), pp=1)


def save_model(case, directory):
    from megatron.core import dist_checkpointing

    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(case)
    (model,) = megatron_model.build_models(case)
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(directory))


def load_models(directory, variants):
    """Return the error of each `(case, allowed changes)`, or the keys that it loaded."""
    from megatron.core import dist_checkpointing

    import kvpipe_megatron
    from tests.support import megatron_model

    megatron_model.initialize_parallel_state(SAVED)
    results = []
    for case, allowed_changes in variants:
        config = megatron_model.make_config(case)
        config.kv_pipe_allow_model_change = allowed_changes
        if case.shared_layers:
            kvpipe_megatron.apply(config, case.shared_layers)
        model = megatron_model.build_model(case, config, megatron_model.make_spec(case))
        try:
            loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(directory))
            model.load_state_dict(loaded["model"], strict=True)
            results.append(list(loaded))
        except (kvpipe_megatron.KVPipeError, ValueError) as error:
            results.append(str(error)[:500])
    return results


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    run_on_ranks(2, save_model, replace(SAVED, pp=2), path)
    return path


@pytest.mark.core
def test_load_validates_model_against_record(directory):
    other_epsilon = replace(SAVED, config_overrides=(("layernorm_epsilon", 0.5),))
    variants = [
        (SAVED, []),
        (replace(SAVED, shared_layers=()), []),
        (replace(SAVED, shared_layers=(8,)), []),
        (other_epsilon, []),
        (other_epsilon, ["layernorm_epsilon"]),
    ]
    ((same, unshared, fewer, changed, allowed),) = run_on_ranks(1, load_models, directory, variants)
    assert same == allowed == ["model"]
    assert "no K/V weights for layers 6,8, which KV-Pipe shares" in unshared
    assert "no K/V weights for layers 6, which this model does not share" in fewer
    assert "norm_epsilon=0.5" in changed
    assert json.loads((directory / "kv_pipe.json").read_text())["shared_layers"] == [6, 8]


def test_export_without_saved_arguments(directory, tmp_path):
    from safetensors.torch import load_file

    from kvpipe_megatron.hf import get_shared_layers
    from kvpipe_megatron.model_io.exporter import export_model
    from tests.support import reference_model

    config = export_model(directory, tmp_path / "model").config
    assert list(get_shared_layers(config)) == [6, 8]
    assert (config.rms_norm_eps, config.num_key_value_heads) == (
        reference_model.EPSILON,
        SAVED.num_query_groups,
    )
    embedding = load_file(tmp_path / "model" / "model.safetensors")["model.embed_tokens.weight"]
    assert embedding.shape == (SAVED.vocab_size, SAVED.hidden_size)
