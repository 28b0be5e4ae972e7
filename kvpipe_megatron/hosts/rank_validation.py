"""Start-up checks that fail on every rank together, so that no rank blocks in a collective."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from kvpipe_megatron.errors import KVPipeError

Result = TypeVar("Result")


def validate_across_ranks(validate: Callable[[], tuple[Result, str]], group: Any = None) -> Result:
    """Return the result of `validate()`, which returns a result and its description.

    Raise on every rank of `group` if any rank raises a KVPipeError or has another description.
    """
    if not torch.distributed.is_initialized():
        return validate()[0]
    try:
        result, description = validate()
        status = ("", description)
    except KVPipeError as error:
        status = (str(error), "")

    group = group or torch.distributed.group.WORLD
    ranks = torch.distributed.get_process_group_ranks(group)
    statuses = [status] * len(ranks)
    if len(ranks) > 1:
        torch.distributed.all_gather_object(statuses, status, group=group)
    errors, descriptions = zip(*statuses, strict=True)
    if message := next(filter(None, errors), None):
        raise KVPipeError(message)
    for rank, description in zip(ranks, descriptions, strict=True):
        if description != descriptions[0]:
            raise KVPipeError(
                f"Rank {ranks[0]} has {descriptions[0]}, but rank {rank} has {description}. Every "
                "rank must have the same plan: give all nodes the same flags, files and KV-Pipe "
                "version and, if their devices differ, --kv-pipe-hardware and "
                "--kv-pipe-device-memory."
            )
    return result
