"""lm-evaluation-harness evaluates a shared model on a small local task."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support.tiny_models import (
    build_byte_tokenizer,
    build_shared_model,
    build_unshared_model,
    save_with_tokenizer,
)

QUESTIONS = [
    {"question": "The sky is", "choices": ["blue", "seven"], "answer": 0},
    {"question": "Two and two make", "choices": ["bread", "four"], "answer": 1},
]


@pytest.mark.skipif(find_spec("lm_eval") is None, reason="needs the harness extra")
def test_harness_log_likelihoods_match_model(tmp_path):
    model = build_shared_model(build_unshared_model("llama"), [2, 5, 6])
    save_with_tokenizer(model, tmp_path / "model")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    arguments = (
        "run --model hf --model_args pretrained=model,backend=causal --tasks local.yaml "
        "--device cpu --batch_size 2 --log_samples --output_path results"
    )
    subprocess.run(
        [sys.executable, "-m", "kvpipe_megatron.hf.harness", *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"},
        check=True,
    )

    def compute_log_likelihood(question, choice):
        tokens = build_byte_tokenizer()(f"{question} {choice}", return_tensors="pt").input_ids
        with torch.no_grad():
            log_probs = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
        return log_probs[len(question) - 1 :].sum().item()

    (samples,) = tmp_path.glob("results/*/samples_local_*.jsonl")
    for sample, item in zip(samples.read_text().splitlines(), QUESTIONS, strict=True):
        reported = [float(response[0]) for response in json.loads(sample)["filtered_resps"]]
        expected = [compute_log_likelihood(item["question"], choice) for choice in item["choices"]]
        assert reported == pytest.approx(expected, abs=1e-3)
