"""The Llama-style models that the CPU benchmarks train, and their plans."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import run_kvpipe

_PROFILE_STEPS = 25
_LLAMA_FLAGS = """
    --position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --tokenizer-type NullTokenizer --lr 0.0001 --kv-pipe-attention fused
"""


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    ffn_hidden_size: int
    head_count: int
    kv_head_count: int
    vocab_size: int
    seq_length: int
    microbatch_count: int
    micro_batch_size: int = 1
    layer_count: int = 8
    pp: int = 2

    def build_flags(self, extra_flags: str = "") -> list[str]:
        return f"""{_LLAMA_FLAGS} --num-layers {self.layer_count}
            --pipeline-model-parallel-size {self.pp} --hidden-size {self.hidden_size}
            --ffn-hidden-size {self.ffn_hidden_size} --num-attention-heads {self.head_count}
            --group-query-attention --num-query-groups {self.kv_head_count}
            --vocab-size {self.vocab_size} --seq-length {self.seq_length}
            --max-position-embeddings {self.seq_length} --micro-batch-size {self.micro_batch_size}
            --global-batch-size {self.micro_batch_size * self.microbatch_count}
            {extra_flags}""".split()


def plan_shape(shape: Shape, flags: str, plan_path: Path | None = None) -> dict[str, Any]:
    """Return `kvpipe plan --json` for `shape` with `flags`, and save the plan to `plan_path`."""
    output = ("--out", plan_path) if plan_path else ()
    return json.loads(run_kvpipe("plan", "--json", *output, "--", *shape.build_flags(flags)))


def plan_best_stock(shape: Shape, flags: str) -> dict[str, Any]:
    """Return the fastest plan of whole layers with nothing shared, at its best interleaving."""
    restrictions = "--kv-pipe-layers none --kv-pipe-repartition layers --kv-pipe-min-move-gain 0"
    return plan_shape(shape, f"{flags} {restrictions} --kv-pipe-interleave auto")


def get_layout_flags(plan: dict[str, Any]) -> str:
    """Return the flags with which stock Megatron runs the whole-layer `plan`."""
    return " ".join(shlex.split(plan["flags"]["Megatron-LM"]))


def profile_shape(shape: Shape, directory: str) -> str:
    """Return the flag that plans `shape` on a new profile in `directory`."""
    path = Path(directory, "profile.json")
    run_kvpipe("profile", "--out", path, "--steps", _PROFILE_STEPS, "--", *shape.build_flags())
    return f"--kv-pipe-profile {path}"


HEADLINE_SHAPE = Shape(512, 1376, 4, 4, 4096, 128, 16, micro_batch_size=2)
LONG_SHAPE = Shape(256, 688, 4, 4, 2048, 2048, 2)
# In each, the LM head costs about as many layers as in the model that it is named after.
# In this order, two workers that take alternate shapes never hold two long ones in memory.
PP8_SHAPES = {
    name: Shape(*sizes, microbatch_count=64, layer_count=layer_count, pp=8)
    for name, layer_count, *sizes in [
        ("Llama 2 7B, short", 32, 384, 1024, 6, 6, 2816, 128),
        ("Mistral 7B, short", 32, 384, 1344, 8, 2, 2944, 128),
        ("Gemma 7B, short", 32, 384, 1024, 6, 6, 12032, 128),
        ("Llama 2 13B, long", 40, 256, 688, 4, 4, 1664, 512),
        ("Llama 3 8B, short", 32, 384, 1344, 8, 2, 11648, 128),
        ("Llama 3 8B, long", 32, 256, 896, 4, 1, 7424, 512),
    ]
}
