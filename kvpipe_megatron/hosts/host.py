"""The interface of a host: a training framework that is built on megatron-core."""

from argparse import Namespace
from collections.abc import Hashable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

from kvpipe_megatron.planning.capabilities import (
    Capability,
    UnsupportedFeature,
    validate_capabilities,
)
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.runtime.config import KVPipeConfig


class Host(Hashable, Protocol):
    """A host is stateless and picklable, because pickled configs refer to it."""

    def select_pending_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the config file's `settings` that are not flags yet when Megatron parses."""

    def find_unsupported_features(self, settings: Any) -> tuple[UnsupportedFeature, ...]:
        """Return the features in `settings`: the arguments, a TransformerConfig or a model."""

    def enter_planning(self, args: Namespace) -> AbstractContextManager[Any]:
        """Return a context in which the uninitialised host builds configs and reads checkpoints."""

    def move_layers(self, args: Namespace, partition: Partition, mtp_layer_count: int) -> None:
        """Change `args` so that the host assigns the whole layers of `partition`."""

    def install_model_hooks(self) -> None:
        """Patch megatron-core and the host, so that a GPTModel follows its config's plan."""

    def adapt_kv_pipe_config(self, kv_pipe_config: KVPipeConfig, settings: Any) -> KVPipeConfig:
        """Return `kv_pipe_config` completed from `settings`: the arguments or a config."""

    def supports_bottom_right_mask(self, kernel: Any) -> bool:
        """Return whether the core attention class `kernel` can align its mask to the last key."""

    def align_mask_bottom_right(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the core attention's `kwargs` with that alignment selected."""

    def get_training_module(self) -> ModuleType:
        """Return the module whose `train` and `num_floating_point_operations` the host calls."""


def validate_settings(host: Host, settings: Any, required: Capability) -> None:
    """Raise one KVPipeError with every feature in `settings` that blocks part of `required`."""
    validate_capabilities(host.find_unsupported_features(settings), required)
