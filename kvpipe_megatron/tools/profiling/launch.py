"""Runs a few layers of a job's model through Megatron's own training loop, on one device."""

import json
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import ArgumentReader
from kvpipe_megatron.formats.cleanup import create_temporary_directory
from kvpipe_megatron.hosts import cpu
from kvpipe_megatron.hosts.patch_registry import apply_patch
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.planning.profile import OptimizerProfile, PartProfile, ProfiledSizes
from kvpipe_megatron.tools.host_output import suppress_host_output
from kvpipe_megatron.tools.train.launch import (
    ENTRY_SCRIPT,
    build_rank_environment,
    validate_training_wheel,
)
from kvpipe_megatron.tools.train.ranks import start_rendezvous_store

if TYPE_CHECKING:
    from kvpipe_megatron.tools.profiling.stages import StageBuilder

MICROBATCHES = 4  # in each step
_BENCHMARK_REPEATS = 2  # of the slices and the sequence chunks, after each step

# Megatron's arguments that change what a part computes or which kernel does it, and not its size.
_FORWARDED_ARGUMENTS = re.compile(
    r"normalization|squared_relu|quick_geglu|openai_gelu|(disable|add)_bias_linear|add_qkv_bias"
    r"|qk_layernorm|qk_l2_norm|(attention|hidden)_dropout|position_embedding_type"
    r"|use_rotary_position_embeddings|rotary_(percent|interleaved)|attn_logit_softcapping"
    r"|transformer_impl|attention_backend|use_flash_attn|kv_pipe_attention|\w+_fusion"
    r"|cross_entropy_fusion_impl|no_persist_layer_norm|attention_softmax_in_fp32"
    r"|fp32_residual_connection|fp16_lm_cross_entropy|grad_reduce_in_bf16|optimizer|clip_grad"
    r"|recompute_modules|reset_attention_mask|num_workers|no_check_for_nan_in_loss_and_grad"
)
# For a preset or a config.json, which give only sizes.
_LLAMA_STYLE = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "disable_bias_linear": True,
    "attention_dropout": 0,
    "hidden_dropout": 0,
}
_FIXED_ARGUMENTS = {
    "kv_pipe": True,
    "kv_pipe_repartition": "off",
    "untie_embeddings_and_output_weights": True,
    "tokenizer_type": "NullTokenizer",
    "make_vocab_size_divisible_by": 1,
    "mock_data": True,
    "split": "100,0,0",
    "lr": 1e-5,
    "eval_iters": 0,
    "eval_interval": 10**6,
    "log_interval": 10**6,
}

_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}


class Measurement(NamedTuple):
    device: str
    software: str
    parts: dict[tuple[str, int], PartProfile]  # by name and layer, which is 0 outside the layers
    update: OptimizerProfile
    stage_builder: "StageBuilder"  # usable after `stages.reinitialize_parallel_state`


def build_profile_arguments(
    sizes: ProfiledSizes,
    arguments: Mapping[str, Any],
    num_layers: int,
    shared_layers: Sequence[int],
) -> dict[str, Any]:
    """Return the user's `arguments` for one TP rank's shard of `num_layers` layers of `sizes`."""
    forwarded = {
        name: value for name, value in arguments.items() if _FORWARDED_ARGUMENTS.fullmatch(name)
    }
    reader, is_16_bit = ArgumentReader(arguments), sizes.value_bytes == 2
    return {
        **({} if "hidden_size" in arguments else _LLAMA_STYLE),
        **forwarded,
        **_FIXED_ARGUMENTS,
        "num_layers": num_layers,
        "kv_pipe_layers": format_layers(shared_layers),
        "hidden_size": sizes.hidden,
        "num_attention_heads": sizes.heads // sizes.tp,
        "group_query_attention": True,
        "num_query_groups": max(1, sizes.kv_heads // sizes.tp),
        "kv_channels": sizes.head_size,
        **({"window_size": f"{sizes.window - 1},0"} if sizes.window else {}),
        **({"attention_output_gate": True} if sizes.output_gate else {}),
        "ffn_hidden_size": sizes.ffn // sizes.tp,
        "swiglu": sizes.gated and not reader.get_bool("quick_geglu"),
        "vocab_size": sizes.padded_vocab // sizes.tp,
        "seq_length": sizes.seq_length,
        "max_position_embeddings": sizes.seq_length,
        "micro_batch_size": sizes.micro_batch_size,
        "global_batch_size": MICROBATCHES * sizes.micro_batch_size,
        "fp16" if reader.get_bool("fp16") else "bf16": is_16_bit,
        "recompute_activations": sizes.selective_recompute,
    }


def measure_parts(settings: Mapping[str, Any], steps: int) -> Measurement:
    """Time `steps` steps under Megatron's `settings`, once per process, as its state is global."""
    validate_training_wheel("profile")
    os.environ.update(_QUIET_PROFILER | os.environ)
    import torch

    on_gpu = torch.cuda.is_available()
    if cpu.count_accelerators() and not on_gpu:
        raise KVPipeError(
            "This machine has Ascend devices, but `kvpipe profile` times CUDA GPUs and CPUs only. "
            "Plan with --hardware 910b."
        )
    os.environ.update(build_rank_environment(1, on_gpu), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.set_num_threads(1)
    cpu.install()
    backend = "nccl" if on_gpu else "gloo"
    settings = {**settings, "train_iters": steps + 2, "distributed_backend": backend}
    with (
        create_temporary_directory() as directory,
        start_rendezvous_store() as rendezvous_env,
        suppress_host_output(),
    ):
        os.environ.update(rendezvous_env)
        config_path = Path(directory, "settings.json")
        config_path.write_text(json.dumps(settings, default=str))
        try:
            return _run_training(config_path, steps)
        except torch.OutOfMemoryError as error:
            raise KVPipeError(
                f"{settings['num_layers']} layers with the embedding and the head do not fit on "
                "this device. Raise --tp, or lower --micro-batch-size."
            ) from error


def _run_training(config_path: Path, steps: int) -> Measurement:
    import torch
    from megatron.core import package_info
    from megatron.training import training

    from kvpipe_megatron import __main__ as launcher
    from kvpipe_megatron.hosts.mcore.schedules import unwrap_model
    from kvpipe_megatron.tools.profiling.markers import UPDATE, Label, PartRecorder
    from kvpipe_megatron.tools.profiling.sequence_chunks import ChunkBenchmark
    from kvpipe_megatron.tools.profiling.slices import SliceBenchmark
    from kvpipe_megatron.tools.profiling.stages import StageBuilder

    recorder = PartRecorder()
    model: Any = None
    builder: Any = None
    benchmarks: list[ChunkBenchmark | SliceBenchmark] = []
    # The first step allocates the optimizer's state and selects kernels, so it is not recorded.
    modes: Any = iter([nullcontext, *[recorder.record_times] * steps, recorder.record_memory])

    def set_up_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal model, builder
        result, run_args = original(*args, **kwargs), training.get_args()
        model = unwrap_model(result[0][0])
        recorder.register_hooks(model)
        grad_reduce_in_fp32 = run_args.accumulate_allreduce_grads_in_fp32
        builder = StageBuilder(model, run_args.micro_batch_size, grad_reduce_in_fp32)
        benchmarks.extend([SliceBenchmark(builder), ChunkBenchmark(builder)])
        return result

    def record_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with next(modes)():
            recorder.start_part(UPDATE)
            result, run_args = original(*args, **kwargs), training.get_args()
            recorder.run_boundary(model.config, run_args.seq_length, run_args.micro_batch_size)
            for benchmark in benchmarks * _BENCHMARK_REPEATS:
                benchmark.run_parts(recorder)
        return result

    forward_labels = Label("overhead"), Label("overhead", backward=True)
    backward_labels = Label("head", backward=True), UPDATE
    apply_patch("profile_setup", lambda original: partial(set_up_model, original))
    apply_patch("profile_train_step", lambda original: partial(record_step, original))
    apply_patch("profile_forward_step", partial(recorder.wrap_with_labels, *forward_labels))
    apply_patch("profile_backward_step", partial(recorder.wrap_with_labels, *backward_labels))
    sys.argv = ["kvpipe_megatron", str(ENTRY_SCRIPT), "--kv-pipe-config", str(config_path)]
    launcher.main()

    kernel = type(model.decoder.layers[0].self_attention.core_attention).__name__
    on_gpu, (ns, transient) = torch.cuda.is_available(), recorder.get_update_cost()
    parameters = sum(weight.numel() for weight in model.parameters())
    return Measurement(
        device=torch.cuda.get_device_name() if on_gpu else f"one {platform.machine()} CPU thread",
        software=f"megatron-core {package_info.__version__}, torch {torch.__version__}, {kernel}",
        parts=recorder.get_parts(),
        update=OptimizerProfile(ns=ns, parameters=parameters, transient_bytes=transient),
        stage_builder=builder,
    )
