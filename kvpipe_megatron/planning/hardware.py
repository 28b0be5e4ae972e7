"""Devices: peak throughput, memory and link bandwidth."""

from dataclasses import dataclass, fields, replace
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.limits import validate_int, validate_number

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """`str()` gives the text that `parse_hardware` reads back."""

    name: str = "custom"
    tflops: float  # the dense half-precision peak
    memory: float | None = None  # GiB per device
    link: float | None = None  # GB/s inside a node, both directions summed; None is free
    inter_node: float | None = None  # GB/s per device between nodes; None is the same as `link`
    devices_per_node: int = 8
    efficiency: float = 0.65  # the fraction of the peak that a busy device sustains

    def __post_init__(self) -> None:
        validate_number("hardware tflops", self.tflops, minimum=1e-6, maximum=1e9)
        validate_number("hardware efficiency", self.efficiency, minimum=0.001, maximum=1)
        validate_int("hardware devices-per-node", self.devices_per_node)
        optional = {"memory": self.memory, "link": self.link, "inter-node": self.inter_node}
        for key, value in optional.items():
            if value is not None:
                validate_number(f"hardware {key}", value, minimum=1e-6, maximum=1e9)

    @property
    def flops_per_second(self) -> float:
        return self.tflops * 1e12 * self.efficiency

    def __str__(self) -> str:
        device = DEVICES.get(self.name)
        parts = [self.name] if device else []
        for key, name in _KEYS.items():
            value = getattr(self, name)
            if value != getattr(device or Hardware, name, None):
                parts.append(f"{key}={value}")
        return ",".join(parts)


_KEYS = {item.name.replace("_", "-"): item.name for item in fields(Hardware)[1:]}

DEVICES = {
    name: Hardware(name=name, tflops=tflops, memory=memory, link=link)
    for name, tflops, memory, link in [
        ("910b1", 364, 64, 56),
        ("910b2", 354, 64, 56),
        ("910b3", 295, 64, 56),
        ("v100-16gb", 125, 16, 300),
        ("v100-32gb", 125, 32, 300),
        ("a100-40gb", 312, 40, 600),
        ("a100-80gb", 312, 80, 600),
        ("h100", 989, 80, 900),
        ("h200", 989, 141, 900),
    ]
}
_ALIASES = {"910b": "910b2", "v100": "v100-32gb", "a100": "a100-80gb", "h100-80gb": "h100"}


def parse_hardware(text: str) -> Hardware:
    """Parse `text` such as `h100`, `h100,inter-node=50` or `tflops=200,memory=48,link=64`."""
    parts = [part.strip().lower() for part in text.split(",")]
    device = None if "=" in parts[0] else _get_device(parts.pop(0))
    settings = dict(_parse_setting(part) for part in parts)
    if device:
        return replace(device, **settings)
    if "tflops" not in settings:
        raise KVPipeError(
            f"hardware {text!r} has no peak TFLOP/s. Start with a device name, or add tflops=X."
        )
    return Hardware(**settings)


def _get_device(name: str) -> Hardware:
    key = name.removeprefix("ascend").lstrip("-_ ")
    device = DEVICES.get(_ALIASES.get(key, key))
    if device is None:
        raise KVPipeError(
            f"hardware {name!r} is not a known device. Choose from {', '.join(DEVICES)}, "
            "or give your own numbers, such as tflops=200,memory=48,link=64."
        )
    return device


def _parse_setting(part: str) -> tuple[str, Any]:
    key, _, value = part.partition("=")
    try:
        name = _KEYS[key.strip().replace("_", "-")]
        return name, int(value) if name == "devices_per_node" else float(value)
    except (KeyError, ValueError):
        raise KVPipeError(
            f"hardware setting {part!r} is not KEY=NUMBER. Use the keys {', '.join(_KEYS)}."
        ) from None
