"""The description of the plan that rank 0 logs after initialisation."""

import contextlib
from argparse import Namespace
from dataclasses import replace

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.hosts.plan_resolution import Launch
from kvpipe_megatron.planning.comparisons import compute_drift
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.report.tables import format_plan
from kvpipe_megatron.runtime.config import KVPipeConfig


def format_plan_log(launch: Launch, kv_pipe_config: KVPipeConfig, args: Namespace) -> str:
    plan = launch.plan
    lines = [format_plan(plan)]
    if launch.origin and plan.sharing.layers:
        lines.append(f"KV-Pipe took the shared layers from {launch.origin}.")
        with contextlib.suppress(KVPipeError):  # a failed comparison must not stop a resume
            options = replace(plan.options, layers=None)
            drift = compute_drift(plan, plan.job, options, at_launch=True)
            if drift.best.plan.sharing != plan.sharing:
                best_layers = format_layers(drift.best.plan.sharing.layers)
                lines.append(
                    f"Drift: a new plan would share {best_layers}. "
                    f"Against it, the simulated step time of this one is {drift.regret:+.1%}."
                )
    if args.transformer_impl == "local" and kv_pipe_config.uses_fused_attention(args):
        lines.append(
            "KV-Pipe uses PyTorch's fused attention in place of Megatron's unfused kernel. "
            "For a fair baseline, give that run --kv-pipe-attention fused."
        )
    if kv_pipe_config.drop_kv_weights:
        lines.append("KV-Pipe drops the checkpoint's K/V weights of the newly shared layers.")
    return "\n".join(lines)
