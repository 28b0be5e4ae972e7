"""Megatron-LM as a host. hosts/host.py documents the methods."""

import contextlib
import importlib
import sys
from argparse import Namespace
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from kvpipe_megatron.hosts.mcore import compat, gpt_model
from kvpipe_megatron.hosts.mcore.config_fields import find_unclassified_features
from kvpipe_megatron.hosts.megatron_lm.script_model import find_script_model
from kvpipe_megatron.inputs.megatron.partition import ASSIGNMENT_NAMES, LAYOUT_ARGUMENT
from kvpipe_megatron.inputs.megatron.settings import has_modelopt_state
from kvpipe_megatron.planning.capabilities import UnsupportedFeature
from kvpipe_megatron.planning.features import table
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.report.layout_flags import format_pipeline_layout
from kvpipe_megatron.runtime.config import KVPipeConfig


@dataclass(frozen=True)
class MegatronLM:
    def get_name(self) -> str:
        # MindSpeed's own adaptor runs Megatron-LM's scripts, with other patches than MindSpeed-LLM.
        has_adaptor = "mindspeed.megatron_adaptor" in sys.modules
        return table.MINDSPEED if has_adaptor else table.MEGATRON_LM

    def select_pending_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def find_unsupported_features(self, settings: Any) -> tuple[UnsupportedFeature, ...]:
        environment: dict[str, Any] = {
            "host": self.get_name(),
            "megatron_core_series": compat.SERIES,
            "incompatible_hooks": compat.find_incompatibilities(),
        }
        if isinstance(settings, Namespace):
            environment["script_model"] = find_script_model()
            environment["modelopt_enabled"] = has_modelopt_state(vars(settings))
        classified = table.find_unsupported_features(
            lambda name: environment.get(name) or getattr(settings, name, None)
        )
        return (*classified, *find_unclassified_features(settings))

    def enter_planning(self, args: Namespace) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def move_layers(self, args: Namespace, partition: Partition, mtp_layer_count: int) -> None:
        for name in ASSIGNMENT_NAMES:
            if getattr(args, name, None) and name != "virtual_pipeline_model_parallel_size":
                setattr(args, name, False if getattr(args, name) is True else None)
        setattr(args, LAYOUT_ARGUMENT, format_pipeline_layout(partition, mtp_layer_count))

    def install_model_hooks(self) -> None:
        gpt_model.patch_megatron_core(self)

    def adapt_kv_pipe_config(self, kv_pipe_config: KVPipeConfig, settings: Any) -> KVPipeConfig:
        return kv_pipe_config

    def supports_bottom_right_mask(self, kernel: Any) -> bool:
        return compat.supports_bottom_right_mask(kernel)

    def align_mask_bottom_right(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return compat.align_mask_bottom_right(kwargs)

    def get_training_module(self) -> ModuleType:
        return importlib.import_module("megatron.training.training")
