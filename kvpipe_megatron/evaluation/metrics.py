"""Perplexity and passkey retrieval, for models with and without shared layers."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.evaluation.progress import track_progress
from kvpipe_megatron.evaluation.windows import WindowTokenizer

LOGIT_ROWS = 512  # the logits of a long window would need more memory than the weights

_TASK = "A pass key is hidden in the text below. Find it and remember it.\n\n"
_FILLER = "The river is wide. The road is long. The wind is cold. We walk on and on.\n"
_NEEDLE = "\nThe pass key is {key}. Remember it: {key} is the pass key.\n"
_QUESTION = "\nWhat is the pass key? The pass key is"


@torch.no_grad()
def compute_mean_loss(model: Any, outputs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return nats per predicted token. `outputs` has each window's tokens and normed states."""
    total, count = 0.0, 0
    for tokens, states in outputs:
        targets = tokens[1:].to(states.device)
        chunks = zip(states[:-1].split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        for rows, labels in chunks:
            total += cross_entropy(model.lm_head(rows).float(), labels, reduction="sum").item()
        count += len(targets)
    return total / count


def compute_log_loss(model: Any, windows: list[Tensor]) -> float:
    """Return the mean log-loss of `model` over `windows`, each a 1-D tensor of token ids."""
    outputs = (
        (tokens, model.model(tokens[None].to(model.device), use_cache=False).last_hidden_state[0])
        for tokens in track_progress(windows, "Perplexity")
    )
    return compute_mean_loss(model, outputs)


def compute_perplexity(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()


@dataclass(frozen=True)
class PasskeyTrial:
    depth: float  # 0 is the start of the filler, and 1 its end
    prompt: list[int]
    answer: list[int]


def build_passkey_trials(windows: WindowTokenizer, length: int, count: int) -> list[PasskeyTrial]:
    """Return `count` trials at evenly spaced depths. Prompt and answer total `length` tokens."""
    generator = random.Random(0)
    task, filler = windows.prefix_ids + windows.encode_text(_TASK), windows.encode_text(_FILLER)
    question = windows.encode_text(_QUESTION)
    trials = []
    for index in range(count):
        key, depth = generator.randrange(10_000, 100_000), (index + 0.5) / count
        needle = windows.encode_text(_NEEDLE.format(key=key))
        answer = windows.encode_text(f"{_QUESTION} {key}")[len(question) :]
        filler_length = length - sum(map(len, (task, needle, question, answer)))
        if filler_length < 0:
            raise KVPipeError(
                f"--passkey is {length}, but the task alone takes {length - filler_length} "
                "tokens. Pass a greater length."
            )
        haystack = (filler * (filler_length // len(filler) + 1))[:filler_length]
        needle_index = int(depth * filler_length) // len(filler) * len(filler)
        prompt = task + haystack[:needle_index] + needle + haystack[needle_index:] + question
        trials.append(PasskeyTrial(depth, prompt, answer))
    return trials


@torch.no_grad()
def is_passkey_retrieved(model: Any, trial: PasskeyTrial) -> bool:
    """Return whether greedy decoding yields `trial.answer`, using one teacher-forced forward."""
    tokens = torch.tensor([trial.prompt + trial.answer[:-1]], device=model.device)
    logits = model(tokens, use_cache=False, logits_to_keep=len(trial.answer)).logits
    return logits[0].argmax(-1).tolist() == trial.answer
