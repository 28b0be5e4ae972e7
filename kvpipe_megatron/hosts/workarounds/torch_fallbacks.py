"""Workarounds for the plain-torch code that Megatron uses without Transformer Engine or Apex.

The bugs are the same on every device. patches.yaml describes each.
"""

import copy
import functools
import importlib
from argparse import ArgumentParser
from typing import Any

import torch

from kvpipe_megatron.hosts.patch_registry import apply_patch, define_missing_target
from kvpipe_megatron.hosts.patching import Function

# Megatron's defaults require both libraries. These arguments select equivalent torch code.
WITHOUT_TRANSFORMER_ENGINE = {"transformer_impl": "local", "apply_rope_fusion": False}
WITHOUT_APEX = {
    "no_persist_layer_norm": True,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
}
_GROUP_KEYS = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")


def patch_torch_fallbacks() -> None:
    apply_lazily = functools.partial(apply_patch, lazy=True)
    apply_lazily("te_version_check", _wrap_version_check)
    apply_lazily("empty_fp8_cast", _wrap_fp8_cast, condition=lambda module: not module.HAVE_TE)
    define_missing_target("router_gemm", None)
    apply_lazily("param_group_order", _wrap_optimizer_init)
    apply_lazily("sequence_parallel_norm", _wrap_norm_new, condition=_defines_norm)
    apply_lazily("adam_initial_state", _wrap_state_dict, condition=_uses_torch_adam)
    apply_lazily("adam_step_tensors", _wrap_load_state_dict, condition=_uses_torch_adam)
    apply_lazily("adam_get_states", _wrap_get_states, condition=_uses_torch_adam)
    apply_lazily("adam_set_states", _wrap_set_states, condition=_uses_torch_adam)


def patch_argument_defaults() -> None:
    """Default to the plain-torch modules if Megatron found neither Transformer Engine nor Apex."""
    apply_patch("argument_defaults", _wrap_add_arguments)


def _defines_norm(module: Any) -> bool:
    return "WrappedTorchNorm" in vars(module)  # from 0.21, the old module only forwards the name


def _uses_torch_adam(distrib_optimizer: Any) -> bool:
    return not distrib_optimizer.HAVE_APEX_OR_TE


def _wrap_add_arguments(original: Function) -> Function:
    def add_arguments_and_defaults(parser: ArgumentParser) -> Any:
        result = original(parser)
        if _uses_torch_adam(importlib.import_module("megatron.core.optimizer.distrib_optimizer")):
            parser.set_defaults(**WITHOUT_TRANSFORMER_ENGINE, **WITHOUT_APEX)
        return result

    return add_arguments_and_defaults


def _wrap_version_check(original: Function) -> Function:
    def is_te_min_version(*args: Any, **kwargs: Any) -> bool:
        try:
            return original(*args, **kwargs)
        except ImportError:
            return False

    return is_te_min_version


def _wrap_fp8_cast(original: Function) -> Function:
    return lambda params, *args, **kwargs: original(params, *args, **kwargs) if params else None


def _wrap_optimizer_init(original: Function) -> Function:
    def init_optimizer_with_load_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.optimizer is not None:
            self.optimizer.register_load_state_dict_pre_hook(_reorder_saved_groups)

    return init_optimizer_with_load_hook


def _reorder_saved_groups(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Match groups by `_GROUP_KEYS`: with torch's norms, their order differs between stages."""
    saved_groups = state_dict["param_groups"]
    by_key = {tuple(map(group.get, _GROUP_KEYS)): group for group in saved_groups}
    if len(by_key) == len(saved_groups) == len(optimizer.param_groups):
        state_dict["param_groups"] = [
            {**by_key.get(tuple(map(group.get, _GROUP_KEYS)), saved), "params": saved["params"]}
            for group, saved in zip(optimizer.param_groups, saved_groups, strict=True)
        ]


def _wrap_norm_new(original: Function) -> Function:
    def create_norm(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        norm_config = copy.copy(config)
        norm_config.sequence_parallel = False
        norm = original(cls, norm_config, *args, **kwargs)
        # Each rank has a part of the sequence. This attribute makes Megatron sum the gradients.
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    return create_norm


def _list_adam_parameters(optimizer: Any) -> list[tuple[dict[str, Any], Any]]:
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return []
    return [(group, parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _wrap_state_dict(original: Function) -> Function:
    def get_initialized_state(self: Any) -> Any:
        for _, parameter in _list_adam_parameters(self.optimizer):
            if not self.optimizer.state[parameter]:
                self.optimizer.state[parameter] = {
                    "step": torch.tensor(0.0),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return original(self)

    return get_initialized_state


def _wrap_load_state_dict(original: Function) -> Function:
    def load_state_with_separate_steps(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for group, parameter in _list_adam_parameters(self.optimizer):
            self.optimizer.state[parameter]["step"] = torch.tensor(float(group["step"]))

    return load_state_with_separate_steps


def _wrap_get_states(original: Function) -> Function:
    def get_moments(self: Any, parameter: Any) -> dict[str, Any]:
        return {key: state for key, state in original(self, parameter).items() if key != "step"}

    return get_moments


def _wrap_set_states(original: Function) -> Function:
    def set_moments(self: Any, parameter: Any, saved_states: dict[str, Any]) -> None:
        group_index, _ = self.model_param_group_index_map[parameter]
        group = self.optimizer.param_groups[group_index]
        step = {"step": torch.tensor(group["step"])} if "step" in group else {}
        with torch.no_grad():  # in fp32, the main parameter is a view of the model's parameter
            original(self, parameter, {**saved_states, **step})

    return set_moments
