"""Selects the host of this process."""

import functools

from kvpipe_megatron.hosts import mindspeed
from kvpipe_megatron.hosts.host import Host
from kvpipe_megatron.hosts.megatron_lm.host import MegatronLM


@functools.cache
def get_host() -> Host:
    if not mindspeed.is_host():
        return MegatronLM()
    # It imports megatron.training, which older megatron-core wheels lack.
    from kvpipe_megatron.hosts.mindspeed.host import MindSpeedLLM

    return MindSpeedLLM()
