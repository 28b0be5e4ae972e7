"""Helpers that run `kvpipe`."""

import json
import os
import shlex
import subprocess
import sys

from click.testing import CliRunner

from kvpipe_megatron.cli.main import main

JOB = "llama2-7b --pp 8 --seq-length 8192"
UNSLICED_JOB = f"{JOB} --repartition halves"  # its plan is the published one: layers 29-32
YAML = """
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 11008
num_attention_heads: 32
swiglu: true
hidden_dropout: 0
vocab_size: 32000
seq_length: 8192
pipeline_model_parallel_size: 8
"""
LAUNCH = (
    "torchrun --nproc-per-node 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096 --swiglu "
    "--ffn-hidden-size 11008 --num-attention-heads 32 --vocab-size 32000 --seq-length 8192 "
    "--pipeline-model-parallel-size 8 --hidden-dropout 0"
)


def get_output(line):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def get_json_output(line):
    command, rest = line.split(" ", 1)
    return json.loads(get_output(f"{command} --json {rest}"))


def get_error_output(line):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 2, result.output
    return result.output


def run_in_subprocess(line, *, setup_code="", stdout=subprocess.PIPE, **environment):
    """Run `kvpipe LINE` in a new process, after `setup_code`."""
    program = f"{setup_code}\nfrom kvpipe_megatron.cli.main import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", program, *shlex.split(line)],
        stdout=stdout,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
        timeout=120,
    )
