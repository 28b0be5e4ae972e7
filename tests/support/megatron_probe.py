"""Pass launch lines to the Megatron on the import path, and report what it parses and builds.

It runs in its own process, because the CPU backend patches torch. It reads the cases from standard
input as JSON, and writes the results to the path in `sys.argv[1]`.
"""

import argparse
import inspect
import json
import os
import sys
from pathlib import Path

from kvpipe_megatron.hosts import cpu

cpu.install()

import torch  # noqa: E402
from megatron.core import num_microbatches_calculator as batches  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.transformer import utils  # noqa: E402
from megatron.core.transformer.identity_op import IdentityOp  # noqa: E402
from megatron.core.transformer.transformer_block import TransformerBlock  # noqa: E402
from megatron.training import arguments  # noqa: E402

from kvpipe_megatron.formats.plan_options import add_launch_arguments  # noqa: E402
from kvpipe_megatron.hosts.mcore import compat  # noqa: E402
from kvpipe_megatron.inputs.megatron.job import read_job  # noqa: E402
from kvpipe_megatron.inputs.megatron.yaml_config import (  # noqa: E402
    apply_config,
    read_config,
)

CPU_FLAGS = [
    *("--transformer-impl", "local", "--no-persist-layer-norm", "--no-rope-fusion"),
    *("--no-gradient-accumulation-fusion", "--no-masked-softmax-fusion"),
    "--use-cpu-initialization",
]


def get_final_num_microbatches(args):
    """Return the micro-batch count after any batch-size ramp-up in `args`."""
    parameters = inspect.signature(batches.init_num_microbatches_calculator).parameters
    batches.destroy_num_microbatches_calculator()
    batches.init_num_microbatches_calculator(
        **{name: value for name, value in vars(args).items() if name in parameters}
    )
    batches.update_num_microbatches(10**9, consistency_check=False)
    return batches.get_num_microbatches()


def build_layer_summaries(config):
    spec = get_gpt_decoder_block_spec(config, False)
    for layer in spec.layer_specs:  # it has no weights, and MLA's needs Transformer Engine
        layer.submodules.self_attention.submodules.core_attention = IdentityOp
    block = TransformerBlock(config, spec)
    has_window = getattr(utils, "is_layer_window_attention", lambda *_: False)
    skip_freq = getattr(config, "window_attn_skip_freq", None)
    no_rope = getattr(config, "no_rope_freq", None) or [0] * config.num_layers
    return [
        {
            "weights": sum(weight.numel() for weight in layer.parameters() if weight.dim() > 1),
            "has_window": bool(has_window(config.window_size, skip_freq, number)),
            "has_rope": not no_rope[number - 1],
        }
        for number, layer in enumerate(block.layers, 1)
    ]


def run_case(parser, case):
    argv = case["argv"]
    if "config" in case:
        argv = apply_config(read_config(case["config"]), parser, argv)
    args, unknown = parser.parse_known_args([*CPU_FLAGS, *argv])
    if unknown:
        return {"unsupported": unknown}
    args.rank, args.world_size = 0, case["world_size"]
    try:
        arguments.validate_args(args)
        config = compat.get_config_builder_module().core_transformer_config_from_args(args)
        partition = compat.get_layer_assignment(config)
    except (AssertionError, ValueError) as error:
        return {"error": repr(error)}
    except ZeroDivisionError:
        return {"unsupported": ["first and last counts at PP 2"]}  # 0.12
    result = {"sublayer_counts": partition.sublayer_counts}
    if sum(partition.sublayer_counts) != 2 * config.num_layers:
        return {"error": f"Megatron would build {result}"}
    if case.get("report_job"):
        result |= {
            "job": repr(read_job(vars(args))),
            "microbatches": get_final_num_microbatches(args),
        }
        result["arguments"] = {name: str(value) for name, value in vars(args).items()}
    if case.get("build"):
        if args.multi_latent_attention and compat.SERIES == (0, 16):
            return {"unsupported": ["MLA without Transformer Engine"]}
        result["layers"] = build_layer_summaries(config)
    return result


def main():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_launch_arguments(arguments.add_megatron_arguments(parser))
    results = {name: run_case(parser, case) for name, case in json.load(sys.stdin).items()}
    results["flags"] = [flag for action in parser._actions for flag in action.option_strings]
    Path(sys.argv[1]).write_text(json.dumps(results))
    os._exit(0)  # gloo's threads can block a normal exit


if __name__ == "__main__":
    main()
