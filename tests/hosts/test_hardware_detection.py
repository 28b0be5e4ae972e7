"""A launch on an accelerator prices its links, and every rank reaches the same hardware."""

import os
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from kvpipe_megatron.hosts import hardware_detection
from kvpipe_megatron.planning.hardware import GIB, parse_hardware
from kvpipe_megatron.tools.train.ranks import start_rendezvous_store
from tests.support.launches import record_launches, run_launch


@pytest.mark.parametrize(
    ("device_name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100,link=64"),
        ("NVIDIA H200 NVL", "h200,link=64"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("Ascend910B3", "910b3"),
        ("NVIDIA GH200 480GB", "tflops=400,link=64"),
        ("NVIDIA RTX A1000", "tflops=400,link=64"),
    ],
)
def test_device_name_selects_hardware(device_name, expected):
    hardware = hardware_detection.get_device_hardware(device_name)
    assert hardware == parse_hardware(f"{expected},inter-node=25")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"GROUP_WORLD_SIZE": "1"}, 16),
        ({"GROUP_WORLD_SIZE": "4", "SLURM_STEP_NUM_NODES": "1"}, 4),
        ({"SLURM_STEP_NUM_NODES": "2"}, 8),
        ({"GROUP_WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "8"}, 1),
        ({"GROUP_WORLD_SIZE": "0"}, 8),
    ],
)
def test_node_count_gives_devices_per_node(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert hardware_detection.get_devices_per_node(16) == expected


@pytest.mark.parametrize(
    ("hostnames", "has_inter_node_link", "is_mismatch"),
    [("aa", False, False), ("aabb", True, False), ("abab", True, True), ("ab", False, True)],
)
def test_hardware_note_by_hostnames(hostnames, has_inter_node_link, is_mismatch):
    hardware = parse_hardware("h100,devices-per-node=2")
    note = hardware_detection.format_hardware_note(hardware, list(hostnames))
    assert ("inter-node bandwidth" in note) == has_inter_node_link
    assert ("may be wrong" in note) == is_mismatch


def emulate_mixed_cluster():
    """Give each rank a node with another device, and exit with the options of its plan."""
    import torch

    name, gib = (("NVIDIA H100 80GB HBM3", 80), ("NVIDIA A100-SXM4-40GB", 40))[
        int(os.environ["RANK"])
    ]
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        set_device=lambda device: None,
        get_device_properties=lambda device: SimpleNamespace(name=name, total_memory=gib * GIB),
    )
    hardware_detection.torch = SimpleNamespace(cuda=cuda, distributed=torch.distributed)
    os.environ["GROUP_WORLD_SIZE"] = "2"
    launches = record_launches()
    sys.modules["megatron.training.training"].train = lambda *args, **kwargs: sys.exit(
        launches[-1].plan.options
    )


def test_hardware_on_mixed_cluster():
    result = run_launch("--kv-pipe", prepare=emulate_mixed_cluster)
    (options,) = set(result.exit_statuses)
    hardware = options.hardware
    assert hardware.name == "a100-40gb" and 20 <= options.device_memory <= 40
    assert (hardware.devices_per_node, hardware.inter_node) == (1, 25)
    assert "The plan assumes the hardware" in result.log


def test_device_exchange_with_late_rank(monkeypatch):
    monkeypatch.setattr(hardware_detection, "_STORE_TIMEOUT", timedelta(seconds=1))
    with start_rendezvous_store() as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        first = hardware_detection._find_smallest_device(80, "first", world_size=2)
        late = hardware_detection._find_smallest_device(141, "late", world_size=2)
    assert first == late == (80, "first")
