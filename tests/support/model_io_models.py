"""Tiny random Hugging Face models, and the logits of a real launch for comparison."""

import functools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from kvpipe_megatron.tools.train.ranks import SCRATCH_VARIABLE
from tests.support.launches import run_launch

TOLERANCE = 1e-4
TOKEN_COUNT = 90
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "vocab_size": 96,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 0.01,  # large enough to show in the logits
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 64.0,
    "original_max_position_embeddings": 256,
}
CUSTOM_YARN_ROPE = YARN_ROPE | {
    "attention_factor": 1.3,
    "beta_fast": 16.0,
    "beta_slow": 2.0,
    "truncate": False,
}
SHORT_RUN = """
    --seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 2
    --lr 0.01 --lr-decay-style constant --eval-iters 1 --num-workers 0 --distributed-backend gloo
    --transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-rope-fusion
"""


def save_model(
    directory, family="llama", shared=(), dtype=torch.float32, tokenizer=True, **settings
):
    """Save a model with random weights, norms and biases too, so that any permutation shows."""
    # Imported late: the ranks import this module too.
    from transformers import AutoConfig, AutoModelForCausalLM

    from kvpipe_megatron.hf import shared_config

    config = AutoConfig.for_model(family, **{**SIZES, **settings})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(shared_config(config, shared) if shared else config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.generation_config.update(do_sample=True, temperature=0.6)
    model.to(dtype).save_pretrained(directory)
    if tokenizer:
        save_tokenizer(directory)
    return directory


def save_tokenizer(directory, size=TOKEN_COUNT):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"w{n}": n for n in range(size)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="w0"))
    special = {"unk_token": "w0", "bos_token": "w1", "eos_token": "w2", "pad_token": "w3"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(directory)


def load_model(directory):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_tensors(directory):
    return {n: t for path in directory.glob("*.safetensors") for n, t in load_file(path).items()}


def read_tensor_bytes(directory):
    tensors = load_tensors(directory).items()
    return {name: (t.dtype, t.shape, t.view(torch.uint8).numpy().tobytes()) for name, t in tensors}


def read_files(directory):
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()
    }


@torch.no_grad()
def compute_cache_error(model, tokens, prompt_length=8):
    """Return the largest error of cached and token-by-token logits against uncached ones."""
    output = model(tokens[:, :prompt_length], use_cache=True)
    steps = [output.logits]
    for token in tokens[:, prompt_length:].split(1, dim=1):
        output = model(token, cache=output.cache)
        steps.append(output.logits)
    cached_logits = torch.stack([model(tokens, use_cache=True).logits, torch.cat(steps, dim=1)])
    return (cached_logits - model(tokens, use_cache=False).logits).abs().max().item()


@dataclass
class Batch:
    tokens: torch.Tensor
    logits: torch.Tensor  # Megatron's

    def compute_error(self, model):
        with torch.no_grad():
            logits = model(self.tokens).logits
        return (logits - self.logits[..., : logits.shape[-1]]).abs().max().item()


@dataclass
class TrainingResult:
    log: str
    first: Batch  # under the weights that were loaded
    last: Batch  # of the closing evaluation, under the weights that were saved


def run_training(config_path, *flags, pp=1, tp=1, data=("--mock-data",)):
    sizes = f"--pipeline-model-parallel-size {pp} --tensor-model-parallel-size {tp}"
    with tempfile.TemporaryDirectory() as directory:
        prepare = functools.partial(record_batches, Path(directory))
        argv = ("--kv-pipe-config", config_path, sizes, *data, *flags)
        result = run_launch(*argv, world_size=pp * tp, model=SHORT_RUN, prepare=prepare)
        assert result.losses
        tokens = torch.load(Path(directory, "tokens-0"))
        last_stage = range((pp - 1) * tp, pp * tp)
        logits = [torch.load(Path(directory, f"logits-{rank}")) for rank in last_stage]
    first, last = (
        Batch(tokens[index], torch.cat([part[index] for part in logits], -1).transpose(0, 1))
        for index in (0, -1)
    )
    return TrainingResult(result.log, first, last)


def record_batches(directory):
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel import VocabParallelEmbedding

    os.environ[SCRATCH_VARIABLE] = str(directory)  # where `kvpipe train` would index a text
    # Megatron 0.12's mock tokens run up to 4095, whatever the vocabulary.
    get_document = MockGPTLowLevelDataset.__getitem__
    MockGPTLowLevelDataset.__getitem__ = lambda self, index: get_document(self, index) % TOKEN_COUNT

    def record_last_argument(owner, method, name):
        original, recorded = getattr(owner, method), []

        def call_recorded_method(self, *args, **kwargs):
            recorded.append(args[-1].detach().clone())
            torch.save(recorded, directory / f"{name}-{os.environ['RANK']}")
            return original(self, *args, **kwargs)

        setattr(owner, method, call_recorded_method)

    record_last_argument(VocabParallelEmbedding, "forward", "tokens")
    record_last_argument(GPTModel, "compute_language_model_loss", "logits")
