"""The YAML config that continues the training of an imported model."""

import itertools
from math import gcd
from pathlib import Path
from typing import Any

import yaml
from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import has_shell_variable
from kvpipe_megatron.formats.model_directory import HUGGINGFACE_DIRECTORY
from kvpipe_megatron.hf_config import get_shared_layers
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.report.formatting import escape_unprintable

Sections = dict[str, dict[str, Any]]  # settings, under the comment that introduces them

_HEADER = """\
# Written by `kvpipe import`. The keys are Megatron's arguments, and flags override them.
#   kvpipe train THIS_FILE --data-path DATA
#   torchrun ... -m kvpipe_megatron pretrain_gpt.py --kv-pipe-config THIS_FILE --data-path DATA
"""
_TYPICAL_MAX_TP = 8
_MAX_SEQ_LENGTH = 2048
_TRAINING_DEFAULTS = {
    "pipeline_model_parallel_size": 1,
    "tensor_model_parallel_size": 1,
    "micro_batch_size": 1,
    "global_batch_size": 8,
    "split": "95,5,0",
    "train_iters": 1000,
    "lr": 3e-5,
    "min_lr": 0.0,
    "lr_decay_style": "cosine",
    "lr_warmup_fraction": 0.05,
    "override_opt_param_scheduler": True,  # a resumed run may choose its own --train-iters
    "adam_beta2": 0.95,
    "log_interval": 1,
    "eval_interval": 500,
    "eval_iters": 2,
    "save_interval": 500,
}


def build_sections(
    config: PreTrainedConfig,
    architecture: dict[str, Any],
    *,
    token_count: int | None,
    precision: str | None,
    checkpoint: Path,
    save_directory: Path,
) -> Sections:
    """Return the settings that train `config`, whose Megatron arguments are `architecture`."""
    if has_shell_variable(str(checkpoint)):
        raise KVPipeError(
            f"--out is {checkpoint}, and a config would expand its $ as a variable. "
            "Pass a path without $."
        )
    model = dict(architecture)
    if shared := get_shared_layers(config):
        model = {"kv_pipe": True, "kv_pipe_layers": format_layers(shared), **model}
    tokenizer = {"tokenizer_type": "NullTokenizer"}
    if token_count is not None:
        directory = str(checkpoint / HUGGINGFACE_DIRECTORY)
        tokenizer = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": directory}
    row_count = config.vocab_size
    return {
        "The model. These must match the weights.": model,
        f"With this multiple, Megatron pads the tokenizer's size to the {row_count} rows.": {
            **tokenizer,
            "vocab_size": row_count,
            "make_vocab_size_divisible_by": compute_vocab_multiple(
                row_count, token_count or row_count
            ),
        },
        "The first run starts from the import. It saves elsewhere, and later runs resume there.": {
            "pretrained_checkpoint": str(checkpoint),
            "load": str(save_directory),
            "save": str(save_directory),
            "ckpt_format": "torch_dist",
        },
        "A starting point, not tuned for this model.": {
            **({precision: True} if precision in ("bf16", "fp16") else {}),
            "seq_length": min(config.max_position_embeddings, _MAX_SEQ_LENGTH),
            "attention_dropout": float(config.attention_dropout or 0),
            "hidden_dropout": 0.0,
            **_TRAINING_DEFAULTS,
        },
    }


def format_sections(sections: Sections, notes: list[str]) -> str:
    header = _HEADER + "".join(f"# {escape_unprintable(note)}\n" for note in notes)
    return header + "".join(
        f"\n# {comment}\n{yaml.safe_dump(settings, sort_keys=False, width=float('inf'))}"
        for comment, settings in sections.items()
    )


def compute_vocab_multiple(row_count: int, token_count: int) -> int:
    """Return a multiple that pads `token_count` to exactly `row_count`, at TP 1 to 8 if possible.

    Megatron's default of 128 would truncate Qwen's embedding, and add rows to other models'.
    """
    unused_count = max(row_count - token_count, 0)
    candidates = (
        size
        for dividend in (row_count // gcd(row_count, _TYPICAL_MAX_TP), row_count)
        for size in range(unused_count + 1, dividend + 1)
        if dividend % size == 0
    )
    return next(candidates)


def find_unused_save_directory(checkpoint: Path) -> Path:
    """Return a new path next to `checkpoint`. A run would resume from an existing directory."""
    suffixes = itertools.chain(["-trained"], (f"-trained-{n}" for n in itertools.count(2)))
    paths = (checkpoint.with_name(checkpoint.name + suffix) for suffix in suffixes)
    return next(path for path in paths if not path.exists())
