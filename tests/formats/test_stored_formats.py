"""The files in data/ were written by the release of their version. Never regenerate them."""

import inspect
import json
from dataclasses import replace
from pathlib import Path

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats import job_schema, plan_file, profile_file, versioning
from kvpipe_megatron.formats.checkpoint_record import (
    CheckpointRecord,
    parse_record,
    serialize_record,
)
from kvpipe_megatron.formats.plan_file import decode_plan, encode_plan, read_plan
from kvpipe_megatron.formats.profile_file import encode_profile, read_profile
from kvpipe_megatron.formats.schema import Schema
from kvpipe_megatron.formats.versioning import MIGRATIONS, get_current_version, migrate_document
from kvpipe_megatron.planning.capabilities import Capability, UnsupportedFeature
from kvpipe_megatron.planning.hardware import Hardware
from kvpipe_megatron.planning.job import Workload
from kvpipe_megatron.planning.model import Experts, LatentAttention, Layer, Mamba, Mlp
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.presets import PRESETS
from kvpipe_megatron.planning.profile import OptimizerProfile, PartProfile, Profile, ProfiledSizes

DATA_DIRECTORY = Path(__file__).parent / "data"
PART_NAMES = "embedding attention shared_attention mlp head packing transfer overhead".split()  # noqa: SIM905
EXPECTED_PROFILE = Profile(
    device="device name",
    software="software versions",
    sizes=ProfiledSizes(
        hidden=32,
        heads=8,
        kv_heads=4,
        head_size=6,
        window=16,
        output_gate=True,
        ffn=48,
        gated=False,
        padded_vocab=1024,
        seq_length=64,
        micro_batch_size=3,
        tp=2,
        value_bytes=1,
        selective_recompute=True,
    ),
    update=OptimizerProfile(ns=91, parameters=92, transient_bytes=93),
    **{
        name: PartProfile(
            forward_ns=n + 1, backward_ns=n + 2, kept_bytes=n + 3, transient_bytes=n + 4
        )
        for name, n in zip(PART_NAMES, range(10, 90, 10), strict=True)
    },
)
EXPECTED_RECORD = CheckpointRecord(
    shared_layers=(5, 7, 8),
    partition=Partition(pp=2, sublayer_counts=(5, 4, 4, 3)),
    replaced_partition=Partition.even(8, 2, 2),
    arguments={"num_layers": 8, "rotary_base": 500000, "window_size": [7, 0], "swiglu": True},
)
each_format = pytest.mark.parametrize("stored_format", MIGRATIONS, ids=lambda item: item.name)


def load_fixture(name):
    return json.loads((DATA_DIRECTORY / name).read_text())


@each_format
def test_migrations_run_in_order_from_stored_version(stored_format, monkeypatch):
    migrations = tuple(lambda document, n=n: document["log"].append(n) for n in (2, 3))
    monkeypatch.setitem(MIGRATIONS, stored_format, migrations)
    key = stored_format.version_key
    for version, expected_log in [(1, [2, 3]), (2, [3]), (3, [])]:
        document = {key: version, "log": []}
        assert migrate_document(stored_format, document) == {key: 3, "log": expected_log}
        assert document == {key: version, "log": []}


@each_format
def test_newer_or_invalid_version_raises(stored_format):
    current_version = get_current_version(stored_format)
    message = f"version is {current_version + 1}, .* up to {current_version}. Upgrade"
    with pytest.raises(KVPipeError, match=message):
        migrate_document(stored_format, {stored_format.version_key: current_version + 1})
    for version in (0, True, "1", 1.5, None):
        with pytest.raises(KVPipeError, match="integer of at least 1"):
            migrate_document(stored_format, {stored_format.version_key: version})


def test_schemas_cover_every_dataclass_field():
    values = [*vars(job_schema).values(), *vars(plan_file).values(), *vars(profile_file).values()]
    schemas = {value for value in values if isinstance(value, Schema)}
    schemas.add(job_schema._make_model_schema([]))
    assert len(schemas) >= 16
    for schema in schemas:
        stored_attributes = {field.attribute for field in schema.fields.values()}
        assert stored_attributes == set(inspect.signature(schema.constructor).parameters)


def test_stored_names_cover_capabilities():
    assert set(job_schema._CAPABILITIES.values()) == set(Capability)


def test_version_2_plan_values():
    plan = read_plan(DATA_DIRECTORY / "plan-version-2.json")
    assert (plan.options.repartition, plan.options.min_move_gain) == ("auto", 0.01)
    assert (plan.options.interleave, plan.partition.slice_offsets) == ("keep", ())
    assert plan.job.workload.recompute_period == 3
    assert plan.job.unsupported_features == (
        UnsupportedFeature("first", "1", "a reason", Capability.CUT | Capability.SEQ1F1B),
        UnsupportedFeature("second", "2", "another", Capability.MOVE | Capability.SHARE, True),
    )


def test_version_1_profile_values():
    name = "profile-version-1-distinct-values.json"
    assert read_profile(DATA_DIRECTORY / name) == EXPECTED_PROFILE
    expected = migrate_document(versioning.PROFILE, load_fixture(name))
    assert encode_profile(EXPECTED_PROFILE) == expected


def test_version_1_plan_with_profile_values():
    plan = read_plan(DATA_DIRECTORY / "plan-version-1-profile.json")
    assert plan.partition == Partition(pp=2, sublayer_counts=(5, 3))
    assert plan.sharing.pairs == ((4, 3),)
    assert plan.options == PlanOptions(
        strategy="balanced",
        layers=(4,),
        repartition="halves",
        min_move_gain=0,
        schedule="seq1f1b",
        seq_chunks=8,
        profile=EXPECTED_PROFILE,
        hardware=Hardware(
            tflops=200, memory=48, link=64, inter_node=25, devices_per_node=4, efficiency=0.5
        ),
    )
    EXPECTED_PROFILE.validate_job(plan.job)


def test_version_3_plan_values():
    plan = read_plan(DATA_DIRECTORY / "plan-version-3.json")
    assert plan.partition == Partition(pp=2, sublayer_counts=(1, 3, 2, 2), slice_offsets=(16, 1, 0))
    assert plan.job.partition == Partition.even(4, 2)
    assert (plan.options.repartition, plan.options.interleave) == ("slices", "auto")
    assert plan.sharing.pairs == ((4, 3),)
    assert [feature.blocks for feature in plan.job.unsupported_features] == [
        Capability.SLICE_ATTENTION,
        Capability.SLICE_MLP,
        Capability.INTERLEAVE,
    ]


@pytest.mark.parametrize("offsets", [[48, 1, 0], [16, 2, 0], [16, 1], [-16, 1, 0], [16, 1.0, 0]])
def test_invalid_slice_offsets_raise(offsets):
    document = load_fixture("plan-version-3.json")
    document["partition"]["slice_offsets"] = offsets
    with pytest.raises(KVPipeError, match=r"offset|inside the block"):
        decode_plan(document)


def test_sliced_baseline_partition_raises():
    document = load_fixture("plan-version-3.json")
    document["job"]["partition"]["slice_offsets"] = [1]
    with pytest.raises(KVPipeError, match="slice"):
        decode_plan(document)


def test_version_2_record_values():
    assert parse_record((DATA_DIRECTORY / "record-version-2.json").read_text()) == EXPECTED_RECORD


def test_version_3_record_values():
    partition = replace(EXPECTED_RECORD.partition, slice_offsets=(128, 0, 256))
    expected = replace(EXPECTED_RECORD, partition=partition)
    assert parse_record((DATA_DIRECTORY / "record-version-3.json").read_text()) == expected
    assert parse_record(serialize_record(expected)) == expected


def test_version_2_profile_values():
    assert read_profile(DATA_DIRECTORY / "profile-version-2.json") == replace(
        EXPECTED_PROFILE,
        attention_slice=PartProfile(forward_ns=1, backward_ns=2, kept_bytes=3, transient_bytes=4),
        mlp_slice=PartProfile(forward_ns=5, backward_ns=6, kept_bytes=7, transient_bytes=8),
        sequence_chunk=PartProfile(forward_ns=9, backward_ns=10, kept_bytes=0, transient_bytes=0),
    )


def test_version_1_hybrid_plan_values():
    plan = read_plan(DATA_DIRECTORY / "plan-version-1-hybrid.json")
    latent_attention = LatentAttention(
        heads=4, query_rank=12, kv_rank=8, qk_head_size=6, rope_head_size=2, value_head_size=10
    )
    assert plan.job.model.layers == (
        Layer(mixer=Mamba(inner=64, state=16, time_step_rank=2), mlp=None),
        Layer(mixer=None, mlp=Mlp(ffn=48, gated=True)),
        Layer(mixer=None, mlp=None),
        Layer(mixer=latent_attention, mlp=Experts(count=4, top_k=2, ffn=8, gated=True)),
    )
    assert plan.job.workload == Workload(seq_length=64, recompute="uniform")
    assert plan.options == PlanOptions(layers=(), repartition="off", min_move_gain=0)


def test_version_1_absent_keys_keep_version_1_defaults():
    document = load_fixture("plan-version-1-defaults.json")
    plan = decode_plan(document)
    assert plan.job.model.layers == PRESETS["llama2-7b"].layers
    assert plan.options.repartition == "off"
    document["options"] = {}
    document["job"]["workload"] = {"seq_length": 8192}
    assert decode_plan(document) == plan


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("plan-*.json")), ids=lambda p: p.name)
def test_plan_fixture_round_trip(path):
    plan = read_plan(path)
    assert decode_plan(json.loads(json.dumps(encode_plan(plan)))) == plan
