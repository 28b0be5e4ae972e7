"""A partition written as the hosts' own flags."""

import json
from itertools import pairwise

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.model import (
    Attention,
    Experts,
    LatentAttention,
    Mamba,
    Mlp,
    ModelShape,
)
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.restrictions import is_hybrid_model

_HYBRID_SYMBOLS = {Mamba: "M", Attention: "*", LatentAttention: "+", Mlp: "-", Experts: "E"}


def format_pipeline_layout(partition: Partition, mtp_layers: int = 0) -> str:
    """Return --pipeline-model-parallel-layout for `partition`, with `mtp_layers` at the end."""
    stages = ["t" * count if count < 3 else f"t*{count}" for count in _get_layer_counts(partition)]
    return "E" + "|".join(stages) + "m" * mtp_layers + "L"


def build_megatron_layer_flags(model: ModelShape, partition: Partition) -> list[str]:
    """Return the flags with which Megatron-LM assigns the layers of `model` as in `partition`."""
    if not is_hybrid_model(model):
        layout = format_pipeline_layout(partition, model.mtp_layers)
        return ["--pipeline-model-parallel-layout", layout]
    # Megatron rejects a layout for a hybrid model: its pattern holds the stage boundaries.
    sublayers = [sublayer for layer in model.layers for sublayer in (layer.mixer, layer.mlp)]
    symbols = [_HYBRID_SYMBOLS.get(type(sublayer), "") for sublayer in sublayers]
    pattern = "|".join("".join(symbols[start:end]) for start, end in pairwise(partition.cuts))
    return [f"--hybrid-layer-pattern={pattern}"]


def build_mindspeed_layer_flags(partition: Partition) -> list[str]:
    """Return the flags with which MindSpeed-LLM assigns the layers as in `partition`."""
    counts, pp = _get_layer_counts(partition), partition.pp
    if partition.virtual_stages == 1:
        return ["--num-layer-list", ",".join(map(str, counts))]
    by_rank = json.dumps([counts[rank::pp] for rank in range(pp)], separators=(",", ":"))
    virtual_stages = ["--num-virtual-stages-per-pipeline-rank", str(partition.virtual_stages)]
    return ["--pipeline-num-transformer-layers", by_rank, *virtual_stages]


def _get_layer_counts(partition: Partition) -> list[int]:
    if not partition.has_whole_layers:
        raise KVPipeError(
            f"The layers per stage are [{partition.layer_counts_text}], but the hosts' flags "
            "assign only whole layers. Plan with --repartition layers."
        )
    return [count // 2 for count in partition.sublayer_counts]
