"""Runs the host's own script with the self-test's model, and stops once that is built."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.inputs.megatron.known_flags import parse_known_flags
from kvpipe_megatron.planning.capabilities import UnsupportedFeature
from kvpipe_megatron.planning.options import format_layers

if TYPE_CHECKING:
    from kvpipe_megatron.tools.doctor.parity import ParityResult

_MAX_STAGES = 8  # further ranks are data-parallel, as rounding errors grow with depth
# Heads of 64 channels, which every fused kernel supports, and weights that make attention peaked.
_MODEL_FLAGS = """
    --hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 8 --kv-channels 64
    --group-query-attention --swiglu
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --seq-length 64 --max-position-embeddings 64 --hidden-dropout 0 --attention-dropout 0
    --init-method-std 0.08 --tokenizer-type NullTokenizer --vocab-size 500 --mock-data
    --train-iters 1 --lr 0.001 --eval-iters 0 --eval-interval 1 --no-check-for-nan-in-loss-and-grad
    --kv-pipe
"""
_DEFAULT_FLAGS = """
    --micro-batch-size 2 --distributed-timeout-minutes 3 --no-masked-softmax-fusion
    --position-embedding-type rope --kv-pipe-repartition off
"""
ASCEND_KERNEL_FLAGS = """
    --use-mcore-models --transformer-impl local --ckpt-format torch --use-flash-attn
    --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb
    --no-gradient-accumulation-fusion --attention-softmax-in-fp32
"""


@dataclass(frozen=True)
class SelfTestModel:
    world_size: int
    pp: int
    num_query_groups: int
    has_slices: bool  # where the host allows them, unless the user sets the repartition

    @classmethod
    def from_world_size(cls, world_size: int, flags: Sequence[str]) -> "SelfTestModel":
        """Choose the pipeline for `world_size` ranks, unless the user's `flags` set it."""
        sizes = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": None}
        defaults = {**sizes, "kv_pipe_schedule": None, "kv_pipe_repartition": None}
        parsed = parse_known_flags(flags, defaults, program="kvpipe doctor", int_names=sizes)
        tp, pp, schedule, repartition = (parsed[name] for name in defaults)
        max_pp = max(1, world_size // max(1, tp))
        divisors = [count for count in range(2, _MAX_STAGES + 1) if max_pp % count == 0]
        # With one KV group per rank, Megatron leaves Q a strided view beside Seq1F1B's K/V.
        group_count = max(1, tp) if schedule == "seq1f1b" else 4
        return cls(world_size, pp or max(divisors, default=max_pp), group_count, not repartition)

    @property
    def num_layers(self) -> int:
        return 2 * max(2, self.pp)

    @property
    def shared_layers(self) -> tuple[int, ...]:
        """Each later stage starts with a shared layer, and the last source has two readers."""
        return (*range(3, self.num_layers, 2), self.num_layers)

    def get_no_rope_flags(self) -> list[str]:
        """RoPE copies Q, which hides a wrong memory layout, so the first layer has none."""
        return ["--no-rope-freq", str([1] + [0] * (self.num_layers - 1)).replace(" ", "")]

    def build_argv(self, user_flags: Sequence[str]) -> list[str]:
        """The later of two flags applies, so `user_flags` override the defaults but no size."""
        sizes = {
            "--num-layers": self.num_layers,
            "--pipeline-model-parallel-size": self.pp,
            "--global-batch-size": 16 * self.world_size,
            "--kv-pipe-layers": format_layers(self.shared_layers),
        }
        size_flags = [str(token) for pair in sizes.items() for token in pair]
        defaults = [*_DEFAULT_FLAGS.split(), "--num-query-groups", str(self.num_query_groups)]
        return [*defaults, *user_flags, *_MODEL_FLAGS.split(), *size_flags]


class _ModelBuilt(BaseException):
    """Exits the host's script, and bypasses its `except Exception` handlers."""


def run_self_test(
    script: Path, model: SelfTestModel, flags: Sequence[str], features: Sequence[UnsupportedFeature]
) -> "ParityResult":
    """Build `model` through `script` with `flags` and their `features`, and check its gradients."""
    from kvpipe_megatron import __main__ as launcher
    from kvpipe_megatron.tools.doctor.parity import measure_parity
    from kvpipe_megatron.tools.doctor.slices import patch_model_boundaries

    def raise_built_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        raise _ModelBuilt(original(*args, **kwargs)[0])

    training = importlib.import_module("megatron.training.training")
    apply_patch("doctor_stop_after_setup", lambda original: partial(raise_built_model, original))
    if model.has_slices:
        patch_model_boundaries(features)
    sys.argv = ["kvpipe_megatron", str(script), *model.build_argv(flags)]
    try:
        launcher.main()
    except _ModelBuilt as built:
        models = built.args[0]
    else:
        raise KVPipeError(
            f"{script} ended without calling setup_model_and_optimizer, so there is no model to "
            "check. Give a checkout whose pretrain_gpt.py builds its model as Megatron's does."
        )
    return measure_parity(models, training.get_args(), model.shared_layers)
