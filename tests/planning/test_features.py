"""The feature table on settings that no installed host has to provide."""

import shlex
import sys
import types
from dataclasses import replace

import pytest
from generate_support_tables import PAGE, update_tables

from kvpipe_megatron.hosts.megatron_lm.script_model import find_script_model
from kvpipe_megatron.inputs.job_loader import load_job
from kvpipe_megatron.inputs.megatron.bridge_settings import read_bridge_settings
from kvpipe_megatron.inputs.megatron.settings import read_settings
from kvpipe_megatron.planning.capabilities import (
    ALL,
    NONE,
    RUNTIME,
    SLICES,
    Capability,
    get_allowed_capabilities,
)
from kvpipe_megatron.planning.features.table import MINDSPEED_LLM, find_unsupported_features
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.restrictions import find_plan_blockers

MODEL = """
    --num-layers 8 --hidden-size 256 --num-attention-heads 8 --seq-length 512 --vocab-size 16000
    --pipeline-model-parallel-size 2
"""
MINDSPEED = "--use-fused-rmsnorm"
MOVE, CUT, SHARE, SEQ1F1B, SLICE_ATTENTION, SLICE_MLP, INTERLEAVE = Capability


def load_job_from_flags(flags):
    return load_job(None, shlex.split(f"{MODEL} {flags}")).job


def test_compatibility_page_matches_rules():
    page = PAGE.read_text(encoding="utf-8")
    assert update_tables(page) == page, "Run scripts/generate_support_tables.py."
    assert update_tables(page.replace("`qk_clip`", "`other`")) == page


@pytest.mark.parametrize(
    ("settings", "series", "blocked"),
    [
        ({"mtp_num_layers": 1}, (0, 13), ALL),
        ({"mtp_num_layers": 1}, (0, 14), RUNTIME),
        ({"cuda_graph_impl": "transformer_engine"}, (0, 16), ALL),
        ({"cuda_graph_impl": "transformer_engine"}, (0, 17), ALL & ~MOVE),
        ({"cuda_graph_impl": "local"}, (0, 16), ALL & ~MOVE),
        ({"hidden_dropout": 0.1}, (0, 21), SLICES),
        ({"hidden_dropout": 0.0, "attention_dropout": 0.1, "optimizer": "lion"}, (0, 21), NONE),
        ({"optimizer": "soap"}, (0, 21), SLICES),
        ({"num_moe_experts": 4}, (0, 21), SLICE_MLP),
        ({"cp_comm_type": ["p2p", "a2a+p2p"]}, (0, 21), SLICE_ATTENTION),
        ({"ckpt_format": "torch"}, (0, 21), CUT | SLICES),
        ({}, (0, 12), MOVE | CUT | SLICES | INTERLEAVE),
        ({"global_batch_size": 8, "eval_global_batch_size": 8}, (0, 21), NONE),
        ({"global_batch_size": 8, "eval_global_batch_size": 2}, (0, 21), INTERLEAVE),
        ({"softmax_type": "learnable", "transformer_impl": "local"}, (0, 21), SEQ1F1B),
        ({"softmax_type": "learnable", "transformer_impl": "transformer_engine"}, (0, 21), NONE),
    ],
)
def test_blocked_capabilities_by_series(settings, series, blocked):
    features = find_unsupported_features((settings | {"megatron_core_series": series}).get)
    assert get_allowed_capabilities(features) == ALL & ~blocked


def test_tied_embedding_search_limit_on_0_12():
    job = load_job_from_flags(f"{MINDSPEED} --use-distributed-optimizer")
    assert (make_plan(job).partition, make_plan(job).sharing.layers) == (job.partition, ())
    assert find_plan_blockers(make_plan(job, PlanOptions(layers=(8,)))) == ()
    untied = load_job_from_flags(
        f"{MINDSPEED} --use-distributed-optimizer --untie-embeddings-and-output-weights"
    )
    assert make_plan(untied).partition != untied.partition


@pytest.mark.parametrize(
    ("host_flag", "layer_counts", "causes"),
    [(MINDSPEED, [5, 3], ["recompute_num_layers"]), (MINDSPEED, [6, 2], []), ("", [5, 3], [])],
)
def test_stored_partition_under_uniform_recompute(host_flag, layer_counts, causes):
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2"
    plan = make_plan(load_job_from_flags(f"{host_flag} {recompute}"), PlanOptions(layers=()))
    stored = replace(plan, partition=Partition.from_layer_counts(2, layer_counts))
    assert [feature.name for feature in find_plan_blockers(stored)] == causes


@pytest.mark.parametrize(("moe_layer_freq", "moves"), [(1, True), (2, False)])
def test_mtp_after_dense_last_layer_keeps_partition(moe_layer_freq, moves):
    job = load_job_from_flags(
        f"--mtp-num-layers 1 --num-experts 4 --moe-layer-freq {moe_layer_freq}"
    )
    assert (make_plan(job).partition != job.partition) == moves


@pytest.mark.parametrize(
    ("arguments", "is_mindspeed"),
    [
        ({"swap_attention": True}, True),
        ({"spec": ["mindspeed_llm.tasks.models.spec.qwen3_spec", "layer_spec"]}, True),
        ({"use_flash_attn": True, "reset_attention_mask": True, "stage": None}, False),
    ],
)
def test_mindspeed_detection(arguments, is_mindspeed):
    assert (read_settings(arguments).get("host") == MINDSPEED_LLM) == is_mindspeed


TP2 = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
OVERLAP = {"comm_overlap": {"tp_comm_overlap": True}}


@pytest.mark.parametrize(
    ("model", "sections", "causes"),
    [
        ({}, {"mixed_precision": {"fp8": "hybrid", "fp4": None}}, {"fp8"}),
        ({}, {"mixed_precision": "bf16_with_nvfp4_mixed"}, {"fp4"}),
        ({}, {"mixed_precision": "bf16_mixed", "comm_overlap": None}, set()),
        (TP2, OVERLAP, {"tp_comm_overlap"}),
        ({}, OVERLAP, set()),
        (
            {},
            {"ddp": {"use_megatron_fsdp": True}, "dist": {"use_megatron_fsdp": False}},
            {"use_megatron_fsdp", "use_custom_fsdp"},
        ),
        (
            {},
            {"checkpoint": {"ckpt_format": "torch"}, "optimizer": {"optimizer": "muon"}},
            {"ckpt_format", "optimizer"},
        ),
        ({"transformer_layer_spec": {"_target_": "plugins.build_spec"}}, {}, {"spec"}),
    ],
)
def test_rules_with_bridge_sections(model, sections, causes):
    document = {"model": {"num_layers": 8, **model}, **sections}
    settings = read_settings(read_bridge_settings(document) | {"hidden_dropout": 0})
    assert {feature.name for feature in find_unsupported_features(settings.get)} == causes


@pytest.mark.parametrize(
    ("modules_by_name", "expected"),
    [
        ({"BertModel": "bert.bert_model"}, "BertModel"),
        ({"BertModel": "bert.bert_model", "GPTModel": "gpt.gpt_model"}, None),
        ({"Symbols": "hybrid.hybrid_layer_allocation"}, None),
    ],
)
def test_script_model_detection(monkeypatch, modules_by_name, expected):
    script = types.ModuleType("__main__")
    for name, module in modules_by_name.items():
        setattr(script, name, type(name, (), {"__module__": f"megatron.core.models.{module}"}))
    monkeypatch.setitem(sys.modules, "__main__", script)
    assert find_script_model() == expected
