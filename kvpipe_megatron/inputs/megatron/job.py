"""Read a Job from Megatron's arguments, either unparsed or after `validate_args`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from kvpipe_megatron.formats.argument_reader import ArgumentReader, format_flag, parse_int
from kvpipe_megatron.inputs.megatron.mindspeed_recompute import adapt_block_recompute
from kvpipe_megatron.inputs.megatron.model import read_model_shape
from kvpipe_megatron.inputs.megatron.partition import read_partition
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import ModelShape
from kvpipe_megatron.planning.partition import Partition


def read_job(arguments: Mapping[str, Any], partition: Partition | None = None) -> Job:
    """Return the job of `arguments`, by argparse name. `partition` defaults to the host's."""
    reader = ArgumentReader(arguments, format_flag)
    model = read_model(reader, "model")
    workload = read_workload(reader)
    partition = partition or read_partition(reader, len(model.layers))
    return Job(
        model=model,
        workload=adapt_block_recompute(workload, reader, partition),
        partition=partition,
    )


def read_model(reader: ArgumentReader, name: str) -> ModelShape:
    # Report errors in the other sizes first, because a valid launch often has no `vocab_size`.
    model = read_model_shape(reader, name, vocab_size=1)
    return replace(model, vocab=_read_vocab_size(reader))


def read_workload(reader: ArgumentReader) -> Workload:
    tp, dp = reader.get_int("tensor_model_parallel_size", 1), read_data_parallel_size(reader)
    is_encoder = reader.is_set("encoder_seq_length") and not reader.is_set("seq_length")
    recompute = _read_recompute_mode(reader)
    is_full_recompute = recompute in ("uniform", "block")
    return Workload(
        seq_length=reader.get_int("encoder_seq_length" if is_encoder else "seq_length"),
        microbatches=reader.get_optional_int("microbatches") or _read_num_microbatches(reader, dp),
        micro_batch_size=reader.get_int("micro_batch_size", 1),
        microbatch_group=reader.get_optional_int("microbatch_group_size_per_vp_stage"),
        tp=tp,
        cp=reader.get_int("context_parallel_size", 1),
        ep=reader.get_int("expert_model_parallel_size", 1),
        dp=dp,
        sequence_parallel=reader.get_bool("sequence_parallel") and tp > 1,
        vocab_multiple=_read_vocab_multiple(reader),
        recompute=recompute,
        recompute_layers=reader.get_int("recompute_num_layers") if is_full_recompute else 1,
        value_bytes=2 if reader.get_bool("bf16") or reader.get_bool("fp16") else 4,
        distributed_optimizer=reader.get_bool("use_distributed_optimizer"),
    )


def read_data_parallel_size(reader: ArgumentReader) -> int:
    """Return the DP size in `reader`, or the smallest valid one if the world size is unknown."""
    tp = reader.get_int("tensor_model_parallel_size", 1)
    stage_size = tp * reader.get_int("context_parallel_size", 1)
    # From 0.21, ranks that shard weights also take their own micro-batches.
    for name in ("batch_parallel_size", "data_parallel_size"):
        if reader.is_set(name):
            return reader.get_int(name)
    if reader.is_set("world_size"):
        replica_size = stage_size * reader.get_int("pipeline_model_parallel_size", 1)
        dp, remainder = divmod(reader.get_int("world_size"), replica_size)
        if remainder:
            reader.raise_error(
                "world_size", f"must be a multiple of TP x CP x PP, which is {replica_size}"
            )
        return dp
    ep = reader.get_int("expert_model_parallel_size", 1)
    return -(-ep * reader.get_int("expert_tensor_parallel_size", tp) // stage_size)


def _read_num_microbatches(reader: ArgumentReader, dp: int) -> int:
    """Use the final batch size of a ramp-up or schedule, at which most steps run."""
    name, batch_size = "global_batch_size", reader.get_optional_int("global_batch_size")
    if schedule := reader.get_value("step_batch_size_schedule"):
        last_step = schedule[-1] if isinstance(schedule, list) else schedule
        name, batch_size = "step_batch_size_schedule", parse_int(str(last_step).rpartition(":")[2])
        if not batch_size:
            reader.raise_error(
                name, "must be steps of THRESHOLD:BATCH_SIZE, such as 0:768 250B:1536"
            )
    if batch_size is None:
        return Workload.microbatches
    divisor = reader.get_int("micro_batch_size", 1) * dp
    count, remainder = divmod(batch_size, divisor)
    if not count or (remainder and not reader.get_bool("decrease_batch_size_if_needed")):
        reader.raise_error(name, f"must be a multiple of micro-batch size x DP, which is {divisor}")
    return count


def _read_recompute_mode(
    reader: ArgumentReader,
) -> Literal["none", "selective", "uniform", "block"]:
    granularity = reader.get_choice("recompute_granularity", ("full", "selective"))
    if reader.get_bool("recompute_activations") or granularity == "selective":
        modules = reader.get_value("recompute_modules")
        return "selective" if modules is None or "core_attn" in str(modules) else "none"
    if granularity is None:
        return "none"
    method = reader.get_choice("recompute_method", ("uniform", "block"))
    if method is None:
        reader.raise_error("recompute_method", "full recompute needs it; add uniform or block")
    return "block" if method == "block" else "uniform"


def _read_vocab_size(reader: ArgumentReader) -> int:
    """Prefer the unpadded size, so that a launch and `kvpipe plan` agree."""
    padded_size = reader.get_optional_int("padded_vocab_size")
    vocab = reader.get_optional_int("vocab_size")
    if padded_size is None:
        if vocab is None:
            reader.raise_error(
                "vocab_size",
                "the LM head's cost depends on it; give the tokenizer's size as --vocab-size",
            )
        return vocab
    divisor = _read_vocab_multiple(reader) * reader.get_int("tensor_model_parallel_size", 1)
    return vocab if vocab and padded_size - divisor < vocab <= padded_size else padded_size


def _read_vocab_multiple(reader: ArgumentReader) -> int:
    multiple = reader.get_int("make_vocab_size_divisible_by", 128)
    padded_size = reader.get_optional_int("padded_vocab_size")
    if padded_size is None:
        # Only config containers set `should_pad_vocab`. --no-pad-vocab-size still pads the model.
        return multiple if reader.get_bool("should_pad_vocab", True) else 1
    divisor = multiple * reader.get_int("tensor_model_parallel_size", 1)
    return 1 if padded_size % divisor else multiple
