"""The entry point of the launcher and of patches/*.patch. Importing it does not import torch."""

from types import ModuleType

from kvpipe_megatron.hosts import cpu, mindspeed
from kvpipe_megatron.hosts.mindspeed import adaptor
from kvpipe_megatron.hosts.patching import register_post_import_hook
from kvpipe_megatron.hosts.startup import exit_on_error, get_early_flag, read_launch_config


@exit_on_error()
def install_launch_hooks() -> None:
    """Add the --kv-pipe flags to the host. Call it before the host parses its arguments."""
    from kvpipe_megatron.hosts.workarounds import tensor_pickles, torch_fallbacks

    configured_backend = read_launch_config().get("distributed_backend")
    if (get_early_flag("distributed_backend") or configured_backend) == "gloo":
        cpu.install()
    tensor_pickles.patch_tensor_pickling()
    torch_fallbacks.patch_torch_fallbacks()
    # Not imported here: MindSpeed-LLM must patch Megatron before anything imports it.
    register_post_import_hook("megatron.training", _patch_megatron_lm)
    adaptor.register_post_adaptor_hook(_patch_training)


def _patch_megatron_lm(_: ModuleType) -> None:
    from kvpipe_megatron.hosts.workarounds import torch_fallbacks

    if not mindspeed.is_host():
        torch_fallbacks.patch_argument_defaults()
        _patch_training()


@exit_on_error()
def _patch_training() -> None:
    from kvpipe_megatron.hosts.detection import get_host
    from kvpipe_megatron.hosts.megatron_lm.training import LaunchHooks

    LaunchHooks(get_host()).apply_patches()
