"""The settings that prevent the self-test, all reported in one error."""

from collections.abc import Mapping
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.capabilities import (
    Capability,
    UnsupportedFeature,
    select_blocking_features,
)

_REFERENCE_POSITION_EMBEDDINGS = ("rope", "learned_absolute", "none")


def validate_self_test(
    settings: Mapping[str, Any], features: tuple[UnsupportedFeature, ...], world_size: int
) -> None:
    """`features` are the feature table's entries for `settings`, which are Megatron's arguments."""
    required = Capability.SHARE
    if settings.get("kv_pipe_schedule") == "seq1f1b":
        required |= Capability.SEQ1F1B
    causes = [f"{feature}." for feature in select_blocking_features(features, required)]
    causes += [
        f"{name} is {settings[name]!r}, which the self-test's reference cannot check."
        for name in _find_unverifiable_settings(settings, world_size)
    ]
    if causes:
        raise KVPipeError("\n".join([*causes, "Run `kvpipe doctor` without those settings."]))


def _find_unverifiable_settings(settings: Mapping[str, Any], world_size: int) -> list[str]:
    tp, pp, cp = (
        settings.get(f"{kind}_parallel_size") or 1
        for kind in ("tensor_model", "pipeline_model", "context")
    )
    conditions = {
        "context_parallel_size": cp != 1,
        "use_distributed_optimizer": world_size > tp * pp * cp,
        "overlap_grad_reduce": True,
        "tensor_model_parallel_size": tp > settings["num_query_groups"],
        "position_embedding_type": (
            settings["position_embedding_type"] not in _REFERENCE_POSITION_EMBEDDINGS
        ),
    }
    return [name for name, applies in conditions.items() if applies and settings.get(name)]
