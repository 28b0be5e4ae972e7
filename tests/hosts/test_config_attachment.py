"""A plan reaches the model through every copy and container of its config, or there is an error."""

import argparse
import copy
import dataclasses
import pickle

import pytest

import kvpipe_megatron
from kvpipe_megatron import KVPipeError
from kvpipe_megatron.formats.checkpoint_record import RECORD_ARGUMENT
from kvpipe_megatron.formats.plan_options import add_launch_arguments
from tests.support.forked_ranks import get_megatron_series, run_on_ranks
from tests.support.parity import compare_with_reference, select_mismatches
from tests.support.parity_case import ParityCase

pytestmark = pytest.mark.core
CASE = ParityCase(pp=1, microbatches=1)
COPY_FUNCTIONS = {
    "replace": lambda config: dataclasses.replace(config, hidden_dropout=0.0),
    "replace init_method": lambda config: dataclasses.replace(
        config, init_method=None, output_layer_init_method=None
    ),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda config: pickle.loads(pickle.dumps(config)),
    "own class from fields": lambda config: type(config)(**get_init_fields(config)),
    "deepcopy of replace": lambda config: copy.deepcopy(dataclasses.replace(config)),
}


def get_init_fields(config):
    fields = dataclasses.fields(config)
    return {field.name: getattr(config, field.name) for field in fields if field.init}


def create_config(case=CASE):
    from tests.support import megatron_model

    if not megatron_model.mpu.model_parallel_is_initialized():
        megatron_model.initialize_parallel_state(case)
    return megatron_model.make_config(case)


def create_applied_config(case=CASE):
    config = create_config(case)
    kvpipe_megatron.apply(config, case.shared_layers, chunk_lengths=case.chunk_lengths)
    return config


def build_model(config, case=CASE):
    from tests.support import megatron_model

    return megatron_model.build_model(case, config, megatron_model.make_spec(case))


def get_shared_layers(model):
    """From the weights: a shared layer's `linear_qkv` has only the query rows."""
    return tuple(
        layer.layer_number
        for layer in model.decoder.layers
        if len(layer.self_attention.linear_qkv.weight) == CASE.num_heads * CASE.head_size
    )


def compare_copies(case):
    from tests.support import megatron_model

    config, results = create_applied_config(case), {}
    for name, copy_config in COPY_FUNCTIONS.items():
        models = [build_model(copy_config(config), case)]
        megatron_model.set_weights(case, models)
        results[name] = compare_with_reference(
            case, models, megatron_model.wrap_with_ddp(case, models)
        )
    return results


def test_copies_match_shared_reference():
    case = ParityCase(microbatches=2, chunk_lengths=(9, 7))
    results = run_on_ranks(case.world_size, compare_copies, case)
    for name in COPY_FUNCTIONS:
        assert select_mismatches(case, [result[name] for result in results]) == {}, name


def pickle_applied_config():
    return pickle.dumps(create_applied_config())


def build_from_pickle(pickled_config):
    create_config()
    return get_shared_layers(build_model(pickle.loads(pickled_config)))


def test_unpickled_config_builds_shared_model():
    (pickled_config,) = run_on_ranks(1, pickle_applied_config)
    assert run_on_ranks(1, build_from_pickle, pickled_config) == [CASE.shared_layers]


def build_from_related_configs():
    config = create_applied_config()
    replanned, cleared = dataclasses.replace(config), dataclasses.replace(config)
    kvpipe_megatron.apply(replanned, [2])
    kvpipe_megatron.apply(cleared, [])
    configs = (create_config(), config, dataclasses.replace(replanned), cleared)
    return [
        get_shared_layers(build_model(each)) for each in (*configs, dataclasses.replace(cleared))
    ]


def test_apply_isolation_between_configs():
    assert run_on_ranks(1, build_from_related_configs) == [[(), CASE.shared_layers, (2,), (), ()]]


def build_from_unfinalized_provider():
    """Megatron-Bridge's providers are TransformerConfigs that defer `__post_init__` like this."""
    base_class = type(create_config())

    @dataclasses.dataclass
    class Provider(base_class):
        def __post_init__(self):
            pass

        def finalize(self):
            base_class.__post_init__(self)

    sizes = {"num_layers": 4, "num_attention_heads": CASE.num_heads, "use_cpu_initialization": True}
    provider = Provider(hidden_size=CASE.num_heads * CASE.head_size, **sizes)
    kvpipe_megatron.apply(provider, CASE.shared_layers)
    with pytest.raises(KVPipeError, match=r"Call its finalize\(\)"):
        build_model(provider)
    provider.finalize()
    with pytest.raises(KVPipeError, match="distribute_saved_activations"):
        invalid_provider = dataclasses.replace(provider, distribute_saved_activations=True)
        build_model(invalid_provider)
    return get_shared_layers(build_model(dataclasses.replace(provider)))


def test_unfinalized_provider_is_validated_at_build():
    assert run_on_ranks(1, build_from_unfinalized_provider) == [CASE.shared_layers]


def build_from_model_config():
    from types import SimpleNamespace

    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig

    from tests.support import megatron_model

    def create_model_config():
        transformer = create_config()
        transformer.transformer_impl = "local"
        return GPTModelConfig(transformer=transformer, vocab_size=CASE.vocab_size)

    def run_model_builder(model_config):
        groups = ProcessGroupCollection.use_mpu_process_groups()
        return GPTModelBuilder(model_config).build_model(groups)

    model_config, container = create_model_config(), SimpleNamespace(model=create_model_config())
    original_dict = model_config.as_dict()
    kvpipe_megatron.apply(model_config, CASE.shared_layers)
    kvpipe_megatron.apply(container, [2])
    assert model_config.as_dict() == original_dict  # what run_config.yaml stores

    loaded_model = run_model_builder(create_model_config())  # as if loaded from that file
    with pytest.raises(KVPipeError, match="again after loading a config from a file"):
        megatron_model.run_step(CASE, megatron_model.wrap_with_ddp(CASE, [loaded_model]))
    model_configs = (model_config, dataclasses.replace(model_config), container.model)
    return [get_shared_layers(run_model_builder(each)) for each in model_configs]


def test_apply_to_model_config():
    if get_megatron_series() < (0, 21):
        pytest.skip("GPTModelConfig is tested from megatron-core 0.21")
    assert run_on_ranks(1, build_from_model_config) == [
        [CASE.shared_layers, CASE.shared_layers, (2,)]
    ]


def rebuild_from_fields():
    from megatron.core.transformer import TransformerConfig

    build_model(TransformerConfig(**dataclasses.asdict(create_applied_config())))


def build_other_model_class():
    from megatron.core.models.bert.bert_model import BertModel

    from tests.support import megatron_model

    BertModel(
        create_applied_config(), 0, megatron_model.make_spec(CASE), CASE.vocab_size, CASE.seq_length
    )


def build_standalone_block():
    from megatron.core.transformer.transformer_block import TransformerBlock

    from tests.support import megatron_model

    TransformerBlock(config=create_applied_config(), spec=megatron_model.make_spec(CASE))


def apply_plan_after_build():
    from tests.support import megatron_model

    build_model(create_applied_config())
    model = build_model(create_config())
    kvpipe_megatron.apply(model.config, CASE.shared_layers)
    megatron_model.run_step(CASE, megatron_model.wrap_with_ddp(CASE, [model]))


def apply_plan_to_dict():
    kvpipe_megatron.apply(vars(create_config()), CASE.shared_layers)


def capture_error(function):
    with pytest.raises(KVPipeError) as raised:
        function()
    return str(raised.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (rebuild_from_fields, "was constructed from the fields of a config that has one"),
        (build_other_model_class, "BertModel was given a config with a plan"),
        (build_standalone_block, "TransformerBlock was given a config with a plan"),
        (apply_plan_after_build, "Call apply before the model is built"),
        (apply_plan_to_dict, "Invalid config of type dict"),
    ],
)
def test_unapplied_plan_raises(function, message):
    assert message in run_on_ranks(1, capture_error, function)[0]


def find_attributes_named_like_arguments():
    from kvpipe_megatron.hosts.mcore.config_attachment import ConfigWithPlan

    parser = argparse.ArgumentParser()
    add_launch_arguments(parser)
    names = {*vars(parser.parse_args([])), RECORD_ARGUMENT}
    assert "kv_pipe_config" in names
    return names & set(ConfigWithPlan.__annotations__)


def test_attribute_names_differ_from_arguments():
    assert run_on_ranks(1, find_attributes_named_like_arguments) == [set()]
