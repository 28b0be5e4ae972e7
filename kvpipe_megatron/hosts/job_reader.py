"""Reads the Job of a launch from the host's validated arguments."""

import contextlib
import copy
import io
from argparse import Namespace
from dataclasses import replace

from kvpipe_megatron.hosts.host import Host
from kvpipe_megatron.hosts.mcore import compat
from kvpipe_megatron.hosts.mcore.config_fields import find_unclassified_features
from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.planning.capabilities import (
    UnsupportedFeature,
    get_allowed_capabilities,
    select_blocking_features,
)
from kvpipe_megatron.planning.job import Job


def read_launch_job(args: Namespace, host: Host, parsed_args: Namespace) -> Job:
    """Return the Job of `args`, with the layer assignment and the restrictions of `host`.

    `parsed_args` are the same arguments before the host's validation.
    """
    args_copy = copy.copy(args)
    # The plan depends on the size of the LM head, and Megatron has not built its tokenizer yet.
    with contextlib.redirect_stdout(io.StringIO()):
        compat.build_tokenizer(args_copy)
    config = compat.get_config_builder_module().core_transformer_config_from_args(args_copy)
    job = read_job(vars(args_copy), compat.get_layer_assignment(config))
    settings = copy.copy(args)
    # Validation clears `overlap_p2p_comm` in a launch without virtual stages.
    settings.no_overlap_p2p_communication = not parsed_args.overlap_p2p_comm
    # A config repeats most arguments, so its features are listed only if they block more.
    in_args, in_config = map(host.find_unsupported_features, (settings, config))
    additional = select_blocking_features(in_config, get_allowed_capabilities(in_args))
    unclassified = find_unclassified_features(config)
    names = {feature.name for feature in unclassified}
    classified = (feature for feature in additional if feature.name not in names)
    return add_restrictions(job, *in_args, *classified, *unclassified)


def add_restrictions(job: Job, *features: UnsupportedFeature) -> Job:
    return replace(job, unsupported_features=(*job.unsupported_features, *features))
