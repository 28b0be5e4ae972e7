"""Model arguments that a host parses and saves, but does not pass to the model."""

from argparse import Namespace

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import format_flag
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.inputs.megatron.ignored_rope import get_effective_rope_values

_FIXES = {
    "rotary_seq_len_interpolation_factor": "Use Megatron-LM 0.19 or later, or remove the flag.",
    "rope_scaling_factor": "Use megatron-core 0.20 or later, or give 8 if that is intended.",
    "use_rope_scaling": "Replace it with --rope-scaling-type llama3 --low-freq-factor 1 "
    "--high-freq-factor 4 --original-max-position-embeddings 8192, and give --rope-scaling-factor.",
}


def correct_ignored_arguments(args: Namespace) -> list[str]:
    """Set each one in `args` to the value that takes effect, so that checkpoints record it.

    Return a message for each. Raise instead under --kv-pipe-config: a config file, such as an
    imported model's, needs the values that it gives.
    """
    effective_values = get_effective_rope_values(vars(args), compat.SERIES)
    messages = [
        f"{format_flag(name)} is {getattr(args, name)}, but this host would ignore it and use "
        f"{value}. {_FIXES[name]}"
        for name, value in effective_values.items()
    ]
    if messages and args.kv_pipe_config:
        raise KVPipeError("\n".join(messages))
    vars(args).update(effective_values)
    return messages
