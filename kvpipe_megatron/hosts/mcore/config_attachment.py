"""Attaches a KVPipeConfig to a TransformerConfig, so that copies keep it and no model ignores it.

It is not a dataclass field, because Megatron writes every field to run_config.yaml, which must load
without this plugin. It is an attribute of a subclass that has the name of the config's class:
`dataclasses.replace` and `copy` preserve the class, and the serialised `_target_` is unchanged.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import transformer_config
from megatron.core.utils import get_model_config

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.host import Host
from kvpipe_megatron.hosts.mcore.dist_checkpointing import get_converted_stage
from kvpipe_megatron.hosts.mcore.p2p import P2PShapes
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function
from kvpipe_megatron.runtime.config import KVPipeConfig


class ConfigWithPlan:
    """The attributes that KV-Pipe adds to a TransformerConfig.

    None may have the name of an argument: MindSpeed-LLM copies all arguments to every config.
    """

    __slots__ = ()  # or `config.__class__` could not be assigned
    kv_pipe_base_class: ClassVar[type]
    kv_pipe_runtime_config: KVPipeConfig | None
    kv_pipe_p2p_shapes: P2PShapes | None  # of this rank, once its model is built


@dataclass
class _BuildState:
    """Detects a plan that no model of this process follows."""

    has_plan: bool = False  # a plan that changes training is attached to some config
    has_started_build: bool = False  # of any GPTModel with a plan
    is_building: bool = False


_build_state = _BuildState()


def find_transformer_config(container: Any) -> Any:
    """`container` is a TransformerConfig, a GPTModelConfig, or has either one as `model`."""
    model = getattr(container, "model", container)
    for candidate in (container, model, getattr(model, "transformer", None)):
        if isinstance(candidate, transformer_config.TransformerConfig):
            return candidate
    raise KVPipeError(
        f"Invalid config of type {type(container).__name__}: expected a TransformerConfig, or an "
        "object that has one as `transformer`, `model` or `model.transformer`. Pass the "
        "TransformerConfig that GPTModel will receive."
    )


def is_finalized(config: Any) -> bool:
    """Megatron-Bridge's providers defer `__post_init__`, which derives this field and others."""
    return config.output_layer_init_method is not None


def set_kv_pipe_config(config: Any, kv_pipe_config: KVPipeConfig | None, host: Host) -> None:
    """Attach `kv_pipe_config` to `config` and install the hooks of `host`. None detaches it."""
    base_class: Any = getattr(type(config), "kv_pipe_base_class", type(config))
    changes_training = bool(kv_pipe_config and kv_pipe_config.changes_training)
    if kv_pipe_config is None:
        if getattr(config, "kv_pipe_runtime_config", None):
            _build_state.has_plan = False
        config.__class__ = base_class
    else:
        config.__class__ = _create_config_class(base_class, kv_pipe_config, host)
        _build_state.has_plan |= changes_training
    config.kv_pipe_runtime_config = kv_pipe_config  # for copies of `__dict__` to another class
    _flag_init_method(config, changes_training)


def _flag_init_method(config: Any, has_plan: bool) -> None:
    """A config that is constructed from the fields of `config` lacks the plan, but has the flag."""
    method = config.output_layer_init_method
    if isinstance(method, functools.partial) and has_plan != _has_plan_flag(config):
        # Megatron serialises a partial without its attributes.
        copied: Any = functools.partial(method.func, *method.args, **method.keywords)
        copied.kv_pipe_applied = has_plan
        config.output_layer_init_method = copied


def _has_plan_flag(config: Any) -> bool:
    return getattr(getattr(config, "output_layer_init_method", None), "kv_pipe_applied", False)


def get_kv_pipe_config(config: Any) -> KVPipeConfig | None:
    """Return what is attached to `config`. Raise if `config` is a copy that has lost its plan."""
    if not hasattr(config, "kv_pipe_runtime_config") and _has_plan_flag(config):
        raise KVPipeError(
            f"This {type(config).__name__} has no plan, but was constructed from the fields of a "
            "config that has one. Call kvpipe_megatron.apply on it, with shared_layers=[] for an "
            "unshared model, or copy the config with dataclasses.replace."
        )
    return getattr(config, "kv_pipe_runtime_config", None)


@functools.cache
def _create_config_class(base_class: type, kv_pipe_config: KVPipeConfig, host: Host) -> type:
    def reduce_config(config: Any, protocol: int) -> tuple[Any, ...]:
        state = object.__reduce_ex__(config, max(protocol, 2))[2]
        return _create_empty_config, (base_class, kv_pipe_config, host), state

    host.install_model_hooks()  # here, so that a process that only unpickles a config has them
    namespace = {
        "__module__": base_class.__module__,
        "__qualname__": base_class.__qualname__,
        "__reduce_ex__": reduce_config,
        "kv_pipe_base_class": base_class,
        "kv_pipe_runtime_config": kv_pipe_config,
    }
    return type(base_class.__name__, (base_class, ConfigWithPlan), namespace)


def _create_empty_config(base_class: Any, kv_pipe_config: KVPipeConfig, host: Host) -> Any:
    return object.__new__(_create_config_class(base_class, kv_pipe_config, host))


@contextlib.contextmanager
def track_model_build() -> Iterator[None]:
    """Enclose the construction of a GPTModel that follows its config's plan."""
    _build_state.has_started_build = _build_state.is_building = True
    try:
        yield
    finally:
        _build_state.is_building = False


def install_guards() -> None:
    apply_patch("module_guard", _wrap_module_init)
    apply_patch("schedule_guard", _wrap_schedule)


def _wrap_module_init(original: Function) -> Function:
    @functools.wraps(original)
    def init_module(module: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        # A vision tower's block may have a copy of the language model's config.
        is_auxiliary = _build_state.has_started_build and not isinstance(module, LanguageModule)
        is_exempt = _build_state.is_building or is_auxiliary
        kv_pipe_config = None if is_exempt else get_kv_pipe_config(config)
        if kv_pipe_config and kv_pipe_config.changes_training:
            raise KVPipeError(
                f"{type(module).__name__} was given a config with a plan (shared_layers="
                f"{list(kv_pipe_config.shared_layers)}), but KV-Pipe converts only a model that "
                "calls GPTModel.__init__. Build a GPTModel, or build this model without KV-Pipe."
            )
        original(module, config, *args, **kwargs)

    return init_module


def _was_built_before_apply(model: Any) -> bool:
    kv_pipe_config = get_kv_pipe_config(get_model_config(model))
    has_plan = bool(kv_pipe_config and kv_pipe_config.changes_training)
    return has_plan and not any(map(get_converted_stage, model.modules()))


def _wrap_schedule(original: Function) -> Function:
    @functools.wraps(original)
    def run_schedule(**kwargs: Any) -> Any:
        model = kwargs["model"][0] if isinstance(kwargs["model"], list) else kwargs["model"]
        is_plan_unused = _build_state.has_plan and not _build_state.has_started_build
        if (is_plan_unused and not kwargs.get("forward_only")) or _was_built_before_apply(model):
            raise KVPipeError(
                "A step started, but the model was not built from the plan that was passed to "
                "kvpipe_megatron.apply. Call apply before the model is built, on the config that "
                "it receives, and again after loading a config from a file."
            )
        return original(**kwargs)

    return run_schedule
