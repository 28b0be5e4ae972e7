"""A launch without Transformer Engine and Apex gets the workarounds without the CPU back end."""

import subprocess
import sys

PROGRAM = """
import sys
sys.modules.update(transformer_engine=None, apex=None)
import kvpipe_megatron
kvpipe_megatron.install()

from types import SimpleNamespace
import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.training import arguments

assert "kvpipe_megatron.hosts.cpu.cuda_emulation" not in sys.modules
args = arguments.parse_args()
print(args.transformer_impl, args.gradient_accumulation_fusion)

config = TransformerConfig(
    num_layers=1, hidden_size=8, num_attention_heads=2, tensor_model_parallel_size=2,
    sequence_parallel=True,
)
print(WrappedTorchNorm(config, hidden_size=8).weight.sequence_parallel)

# Before its first step, AdamW has no step count, which Megatron reads in order to save or load.
optimizer = DistributedOptimizer.__new__(DistributedOptimizer)
optimizer.optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))])
optimizer.grad_scaler, optimizer.config = None, SimpleNamespace()
print(optimizer.state_dict()["optimizer"]["param_groups"][0]["step"])
"""


def test_install_applies_torch_workarounds():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.splitlines()[-3:] == ["local False", "True", "0.0"]
