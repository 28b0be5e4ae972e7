"""A MindSpeed-LLM checkpoint passes the export allowlist, and its export has the run's logits.

The host's transformers is older than export needs, so that runs in this repository's .venv.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvpipe_megatron.inputs.megatron.argument_classes import load_argument_classes
from tests.support.checkpoint_runs import disable_plugin
from tests.support.mindspeed_runs import NEEDS_CHECKOUT, get_host_process

pytestmark = NEEDS_CHECKOUT

KVPIPE = Path(__file__).parents[3] / ".venv/bin/kvpipe"
TRAINING = (
    "--pipeline-model-parallel-size 1 --train-iters 2 --init-method-std 0.2 --rotary-base 50000"
)
LLAMA3_SCALING = """
    --rope-scaling-type llama3 --rope-scaling-factor 32 --low-freq-factor 2 --high-freq-factor 8
    --original-max-position-embeddings 64
"""


def record_last_batch(path):
    import torch

    disable_plugin()

    def save_batch(module, args, output):
        if type(module).__name__ == "VocabParallelEmbedding":
            batch["tokens"] = args[0]
        elif getattr(module, "output_size", None) == 256:  # the output layer
            torch.save(batch | {"logits": output[0].detach().transpose(0, 1)}, path)

    batch = {}
    torch.nn.modules.module.register_module_forward_hook(save_batch)


@pytest.mark.parametrize("flags", [LLAMA3_SCALING, "--use-rope-scaling"], ids=["own", "ignored"])
def test_export_matches_trained_logits(tmp_path, flags):
    prepare = functools.partial(record_last_batch, tmp_path / "batch.pt")
    launcher = get_host_process(TRAINING, flags, plugin=False)
    assert launcher.run_launch("--save", tmp_path / "run", world_size=1, prepare=prepare).losses
    (names,) = launcher.run_on_ranks(1, get_saved_argument_names, tmp_path / "run")
    assert not [name for name in names if not load_argument_classes().is_classified(name)]

    if not KVPIPE.exists():
        pytest.skip("export needs the .venv of scripts/setup.sh")
    subprocess.run([KVPIPE, "export", tmp_path / "run", "--out", tmp_path / "hf"], check=True)
    program = """
import sys, torch, transformers
batch = torch.load(sys.argv[1] + "/batch.pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/hf")
logits = model(batch["tokens"]).logits
print((logits - batch["logits"]).abs().max().item())
"""
    environment = os.environ | {"PYTHONPATH": ""}
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], env=environment)
    assert float(printed) < 1e-4


def get_saved_argument_names(checkpoint):
    import torch

    path = next(checkpoint.rglob("model_optim_rng.pt"))
    return list(vars(torch.load(path, weights_only=False)["args"]))
