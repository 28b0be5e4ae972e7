"""Balance Megatron pipeline stages by sharing keys and values between layers."""

from collections.abc import Iterable
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.version import __version__

__all__ = ["KVPipeError", "__version__", "apply", "install"]


def apply(
    config: Any,
    shared_layers: Iterable[int],
    *,
    chunk_lengths: Iterable[int] = (),
    stage_halves: Iterable[int] = (),
    slice_offsets: Iterable[int] = (),
    attention: str = "auto",
    drop_kv_weights: bool = False,
) -> None:
    """Make every GPTModel that is built from `config` follow a plan. See docs/python-api.md.

    Call it on every rank, before the model is built. Copies of `config` keep the plan.

    Args:
        config: A TransformerConfig, a GPTModelConfig or a config container.
        shared_layers: The layers, counted from 1, that reuse an earlier layer's K/V.
        chunk_lengths: The number of tokens in each sequence chunk. It selects Seq1F1B.
        stage_halves: The number of sublayers on each stage, if stages end inside layers.
        slice_offsets: For each boundary between stages, how many KV groups or FFN columns of the
            next sublayer the earlier stage also computes.
        attention: The kernel without Transformer Engine: "auto", "fused" or "stock".
        drop_kv_weights: Allow loading a checkpoint that has K/V weights for `shared_layers`.
    """
    from kvpipe_megatron.hosts.detection import get_host
    from kvpipe_megatron.hosts.mcore import gpt_model
    from kvpipe_megatron.runtime.config import KVPipeConfig

    kv_pipe_config = KVPipeConfig(
        shared_layers=tuple(sorted(set(shared_layers))),
        chunk_lengths=tuple(chunk_lengths),
        stage_sublayers=tuple(stage_halves),
        slice_offsets=tuple(slice_offsets),
        attention=attention,
        drop_kv_weights=drop_kv_weights,
    )
    gpt_model.attach_kv_pipe_config(config, kv_pipe_config, get_host())


def install() -> None:
    """Add the --kv-pipe flags to this process's Megatron, before it parses its arguments."""
    from kvpipe_megatron.hosts import bootstrap

    bootstrap.install_launch_hooks()
