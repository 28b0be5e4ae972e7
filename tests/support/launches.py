"""Runs `python -m kvpipe_megatron SCRIPT FLAGS` on forked ranks, through Megatron's `pretrain`."""

import functools
import os
import re
import shlex
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from kvpipe_megatron.tools.train.launch import ENTRY_SCRIPT
from tests.support.forked_ranks import CHECKOUT, run_on_ranks
from tests.support.hub_files import download_files

SCRIPT = CHECKOUT / "pretrain_gpt.py" if CHECKOUT else ENTRY_SCRIPT
# The same model as parity_case.Case(layers=8), with a larger vocabulary.
MODEL = """
    --num-layers 8 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --kv-channels 12
    --group-query-attention --num-query-groups 2 --position-embedding-type rope --swiglu
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --seq-length 16 --max-position-embeddings 16 --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 250 --mock-data --split 90,10,0
    --micro-batch-size 2 --global-batch-size 8 --lr 0.01 --train-iters 4 --log-interval 1
    --eval-iters 1 --eval-interval 100 --save-interval 2 --distributed-backend gloo
    --pipeline-model-parallel-size 2
"""
PLANNED_LAYERS = "7-8"  # what the planner chooses for MODEL


@functools.cache
def download_tokenizer():
    """Return the directory of SmolLM2's tokenizer, which has 49,152 tokens."""
    patterns = ["config.json", "tokenizer*", "special_tokens_map.json"]
    return download_files("HuggingFaceTB/SmolLM2-135M", patterns)


def get_tokenizer_flags():
    directory = shlex.quote(str(download_tokenizer()))
    return f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {directory}"


def get_model_with_tokenizer():
    """Return MODEL with a real tokenizer and without --vocab-size."""
    return MODEL.replace("--tokenizer-type NullTokenizer --vocab-size 250", get_tokenizer_flags())


@dataclass
class LaunchResult:
    exit_statuses: list
    logs: list

    @property
    def log(self):
        return "".join(self.logs)

    @property
    def losses(self):
        """The logged loss and gradient norm of each iteration."""
        assert self.exit_statuses == [0] * len(self.exit_statuses), self.log_tail
        return parse_logged_steps(self.log)

    @property
    def error_message(self):
        """The message with which every rank exited, before any of them built a model."""
        assert self.exit_statuses == [2] * len(self.exit_statuses), self.log_tail
        assert "number of parameters" not in self.log
        assert "Traceback" not in self.log
        (message,) = {log.rpartition("KV-Pipe: ")[2] for log in self.logs}
        return message

    @property
    def log_tail(self):
        return "\n".join(line for line in self.log.splitlines() if " ...." not in line)[-4000:]


def parse_logged_steps(log):
    matches = re.findall(r"iteration +(\d+)/.*lm loss: (\S+) .*grad norm: (\S+)", log)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in matches}


def build_argv(*flags):
    """Split the strings in `flags` as a shell does. A path is one token."""
    token_lists = (shlex.split(part) if isinstance(part, str) else [str(part)] for part in flags)
    return [token for part in token_lists for token in part]


def run_launch(*flags, world_size=2, model=MODEL, prepare=None):
    """`prepare()` runs on each rank first, and may change `sys.argv`."""
    with tempfile.TemporaryDirectory() as directory:
        exit_statuses = run_on_ranks(
            world_size, run_launcher, build_argv(model, *flags), directory, prepare
        )
        return LaunchResult(
            exit_statuses,
            [Path(directory, f"{rank}.log").read_text() for rank in range(world_size)],
        )


def record_launches():
    """Return a list that receives the result of each `resolve_launch` call, or its exception."""
    from kvpipe_megatron.hosts import plan_resolution

    results, resolve_launch = [], plan_resolution.resolve_launch

    def record_resolved_launch(*args):
        try:
            results.append(resolve_launch(*args))
        except Exception as error:
            results.append(error)
            raise
        return results[-1]

    plan_resolution.resolve_launch = record_resolved_launch
    return results


def force_partition(sublayer_counts, slice_offsets=()):
    """Make the launch's search return this partition."""
    from kvpipe_megatron.hosts import plan_resolution

    make_plan = plan_resolution.make_plan

    def make_forced_plan(job, options, **kwargs):
        partition = replace(
            job.partition, sublayer_counts=sublayer_counts, slice_offsets=slice_offsets
        )
        return replace(make_plan(job, options, **kwargs), partition=partition)

    plan_resolution.make_plan = make_forced_plan


def run_launcher(flags, directory, prepare):
    from megatron.core import package_info
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    from kvpipe_megatron.__main__ import main

    MockGPTLowLevelDataset.size = 200  # documents; indexing its 100,000 takes most of a launch
    if package_info.MINOR < 16:  # its mock tokens count up to this, whatever the vocabulary
        MockGPTLowLevelDataset.max_sequence_length = 100
    descriptor = os.open(Path(directory, f"{os.environ['RANK']}.log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["kvpipe_megatron", str(SCRIPT), *flags]
    try:
        if prepare:
            prepare()
        main()
    except SystemExit as exit_request:
        return exit_request.code or 0
    finally:
        sys.stdout.flush()
    return 0
