"""The device and the nodes of a launch, from which the planner computes transfer times.

Planning precedes the process groups, so each value comes from a source that all ranks share.
"""

import contextlib
import json
import os
import re
import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from kvpipe_megatron.planning.hardware import DEVICES, GIB, Hardware

# Conservative defaults in GB/s, both directions summed: PCIe 4.0 x16, and 100 Gb/s per device.
PCIE_LINK, INTER_NODE_LINK = 64, 25
UNKNOWN_DEVICE = Hardware(tflops=400, link=PCIE_LINK)
_NODE_COUNT_VARIABLES = ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES")  # torchrun, srun
_STORE_TIMEOUT = timedelta(minutes=2)  # for the ranks that start later


def detect_accelerator(local_rank: int, world_size: int) -> tuple[Hardware, int] | None:
    """Return the hardware of the launch and its smallest device's GiB, or None on CPU."""
    if not torch.cuda.is_available():  # torch_npu redirects torch.cuda to the NPU
        return None
    device = local_rank % torch.cuda.device_count()
    torch.cuda.set_device(device)  # or the query would create a context on device 0
    properties = torch.cuda.get_device_properties(device)
    # Rounded down, because devices of one kind can differ by a few MiB.
    local_gib = properties.total_memory // GIB
    device_gib, name = _find_smallest_device(local_gib, properties.name, world_size)
    hardware = replace(get_device_hardware(name), devices_per_node=get_devices_per_node(world_size))
    return hardware, min(device_gib, local_gib)


def get_device_hardware(device_name: str) -> Hardware:
    """Return the peak and the links of `device_name`, as the driver reports it. No link is free."""
    name = device_name.lower()
    words = re.findall(r"[a-z0-9]+", name.replace("ascend", " "))
    matches = [device for key, device in DEVICES.items() if key.partition("-")[0] in words]
    device = next(
        (match for match in matches if set(match.name.split("-")) <= set(words)),
        matches[0] if matches else UNKNOWN_DEVICE,
    )
    # The table has the SXM boards. The others have no NVSwitch.
    link = PCIE_LINK if "pcie" in words or "nvl" in words else device.link
    return replace(device, link=link, inter_node=INTER_NODE_LINK)


def get_devices_per_node(world_size: int) -> int:
    """Use the node count, not LOCAL_WORLD_SIZE, which differs between nodes of unequal size."""
    counts = (os.environ.get(name, "") for name in _NODE_COUNT_VARIABLES)
    node_count = next((int(count) for count in counts if count.isdecimal() and int(count)), None)
    if node_count is None:
        return Hardware.devices_per_node
    return 1 if world_size % node_count else world_size // node_count


def _find_smallest_device(device_gib: int, name: str, world_size: int) -> tuple[int, str]:
    """Return the GiB and the name of the smallest device, so that a mixed cluster gets one plan.

    The last rank to report stores the result. After a timeout, a waiting rank stores it from the
    reports so far, so a rank that never plans does not block the others.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # no store exists yet
        return device_gib, name
    prefix = f"kv_pipe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    try:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # Any: the type stub of TCPStore lacks `append`.
        store: Any = torch.distributed.TCPStore(address, port, timeout=_STORE_TIMEOUT)
        store.append(f"{prefix}/devices", json.dumps([device_gib, name]) + "\n")
        if store.add(f"{prefix}/count", 1) < world_size:
            with contextlib.suppress(RuntimeError):  # the timeout
                return tuple(json.loads(store.get(f"{prefix}/smallest")))
        smallest = min(store.get(f"{prefix}/devices").decode().splitlines(), key=json.loads)
        return tuple(json.loads(store.compare_set(f"{prefix}/smallest", "", smallest)))
    except (KeyError, ValueError, RuntimeError):  # the host's own rendezvous reports it
        return device_gib, name


def describe_hardware(hardware: Hardware | None) -> list[str]:
    """Return a note if `hardware` was detected. It gathers hostnames, so all ranks must call it."""
    hostnames = [""] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(hostnames, socket.gethostname())
    return [format_hardware_note(hardware, hostnames)] if hardware else []


def format_hardware_note(hardware: Hardware, hostnames: list[str]) -> str:
    """`hostnames` has an entry for each rank."""
    is_known, node_size = hardware.name in DEVICES, hardware.devices_per_node
    sentences = [f"The plan assumes the hardware {hardware}."]
    if not is_known:
        sentences.append("The device is unknown, so its peak and link are conservative defaults.")
    if len(hostnames) > node_size:
        sentences.append("The inter-node bandwidth is a conservative default.")
    nodes = {(rank // node_size, hostname) for rank, hostname in enumerate(hostnames)}
    if not len(nodes) == len(set(hostnames)) == -(-len(hostnames) // node_size):
        sentences.append(
            f"The ranks are on {len(set(hostnames))} hostnames, and not {node_size} to a node "
            "in order, so the predicted gain may be wrong."
        )
    return " ".join([*sentences, "To change this, give --kv-pipe-hardware."])
