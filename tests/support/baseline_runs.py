"""Launches with nothing shared, of a tiny model that has Megatron's default dropout."""

import os
import tempfile
from functools import partial

from kvpipe_megatron.tools.train.ranks import SCRATCH_VARIABLE
from tests.support.launches import run_launch

# Before 0.19, mock data needs this large a vocabulary. It pads alike at TP 1 and 2, even where
# the tokenizer adds a token.
VOCAB_SIZE = 4300
TINY_MODEL = f"""
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --position-embedding-type rope --micro-batch-size 2
    --global-batch-size 8 --tokenizer-type NullTokenizer --vocab-size {VOCAB_SIZE} --lr 0.01
    --train-iters 6 --log-interval 1 --eval-iters 1 --eval-interval 100 --split 90,10,0
    --save-interval 3 --distributed-backend gloo
"""


def run_baseline(world_size, *flags):
    with tempfile.TemporaryDirectory() as directory:
        return run_launch(
            *flags,
            world_size=world_size,
            model=TINY_MODEL,
            prepare=partial(_set_scratch_directory, directory),
        )


def _set_scratch_directory(directory):
    os.environ[SCRATCH_VARIABLE] = directory
