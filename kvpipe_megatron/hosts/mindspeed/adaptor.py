"""Orders KV-Pipe around MindSpeed-LLM's adaptor, which selects its patches from `sys.argv`.

The config file must become flags before that, and KV-Pipe's patches must wrap the adaptor's.
"""

import functools
import importlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from types import ModuleType

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import normalize_argument_name
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.hosts.patching import Function, register_post_import_hook
from kvpipe_megatron.hosts.startup import exit_on_error, read_launch_config
from kvpipe_megatron.inputs.megatron.yaml_config import apply_config

_ARGUMENTS_MODULE = "mindspeed_llm.training.arguments"  # imported just before the adaptor parses


@functools.cache
def register_post_adaptor_hook(hook: Callable[[], None]) -> None:
    """Call `hook` once MindSpeed-LLM has patched Megatron, if this process imports it."""
    if _ARGUMENTS_MODULE in sys.modules:
        raise KVPipeError(
            "KV-Pipe was installed after MindSpeed-LLM had read the flags. Use the launcher or "
            "patches/mindspeed-llm.patch, or call install() before importing mindspeed_llm."
        )
    register_post_import_hook(_ARGUMENTS_MODULE, functools.partial(_patch_adaptor, hook))


def is_kv_pipe_setting(key: str) -> bool:
    """Such a setting selects none of the host's patches, so only Megatron's parser gets it."""
    return "kv_pipe" in key


@exit_on_error()
def _patch_adaptor(hook: Callable[[], None], arguments: ModuleType) -> None:
    argv, config = sys.argv[1:], read_launch_config()
    settings = {key: value for key, value in config.items() if not is_kv_pipe_setting(key)}
    # Megatron cannot be imported before the first patches, which read only the host's own flags.
    parser = arguments.process_args_v2(ArgumentParser(allow_abbrev=False))
    flags = (flag for action in parser._actions for flag in action.option_strings)
    host_names = set(map(normalize_argument_name, flags))
    host_settings = {key: value for key, value in settings.items() if key in host_names}
    sys.argv[1:] = apply_config(host_settings, parser, argv)

    def wrap_apply_patches(original: Function) -> Function:
        @exit_on_error()
        def apply_patches(manager: type, args: Namespace) -> None:
            if settings:
                megatron = importlib.import_module("megatron.training.arguments")
                full_parser = megatron.add_megatron_arguments(ArgumentParser(allow_abbrev=False))
                sys.argv[1:] = apply_config(settings, arguments.process_args_v2(full_parser), argv)
                adaptor = sys.modules["mindspeed_llm.tasks.megatron_adaptor_v2"].FeatureAdaptor
                args = adaptor.get_mindspeed_llm_args()
            original(manager, args)
            hook()

        return apply_patches

    apply_patch("mindspeed_features", wrap_apply_patches)
