"""The layer assignment that Megatron-LM or MindSpeed-LLM builds from its flags."""

from kvpipe_megatron.formats.argument_reader import ArgumentReader
from kvpipe_megatron.inputs.megatron.layout import parse_layout
from kvpipe_megatron.inputs.megatron.model import read_hybrid_pattern
from kvpipe_megatron.planning.limits import MAX_STAGES
from kvpipe_megatron.planning.partition import Partition

LAYOUT_ARGUMENT = "pipeline_model_parallel_layout"
FIRST_STAGE_LAYERS = "decoder_first_pipeline_num_layers"
LAST_STAGE_LAYERS = "decoder_last_pipeline_num_layers"
ACCOUNT_FOR_EMBEDDING = "account_for_embedding_in_pipeline_split"
ACCOUNT_FOR_LOSS = "account_for_loss_in_pipeline_split"
LAYERS_PER_VP_STAGE = "num_layers_per_virtual_pipeline_stage"
VP_STAGES_PER_RANK = "num_virtual_stages_per_pipeline_rank"
_VP_SIZE = "virtual_pipeline_model_parallel_size"
_LAYER_LIST, _NESTED_LAYER_LIST = "num_layer_list", "pipeline_num_transformer_layers"

MINDSPEED_STAGE_ARGUMENTS = (_LAYER_LIST, _NESTED_LAYER_LIST)
STAGE_LIST_ARGUMENTS = (LAYOUT_ARGUMENT, *MINDSPEED_STAGE_ARGUMENTS)
_END_STAGE_ARGUMENTS = (FIRST_STAGE_LAYERS, LAST_STAGE_LAYERS)
_ACCOUNT_ARGUMENTS = (ACCOUNT_FOR_EMBEDDING, ACCOUNT_FOR_LOSS)
_VP_FLAGS = (LAYERS_PER_VP_STAGE, VP_STAGES_PER_RANK)
VP_ARGUMENTS = (*_VP_FLAGS, _VP_SIZE)
ASSIGNMENT_NAMES = STAGE_LIST_ARGUMENTS + _END_STAGE_ARGUMENTS + _ACCOUNT_ARGUMENTS + VP_ARGUMENTS
_CONFLICTS = {
    LAYOUT_ARGUMENT: MINDSPEED_STAGE_ARGUMENTS
    + _END_STAGE_ARGUMENTS
    + _ACCOUNT_ARGUMENTS
    + _VP_FLAGS,
    _LAYER_LIST: (_NESTED_LAYER_LIST, *_VP_FLAGS, "noop_layers"),
    LAYERS_PER_VP_STAGE: (VP_STAGES_PER_RANK, *_END_STAGE_ARGUMENTS),
    **dict.fromkeys(_END_STAGE_ARGUMENTS, _ACCOUNT_ARGUMENTS),
}


def read_partition(reader: ArgumentReader, layer_count: int) -> Partition:
    """Return the host's partition of `layer_count` layers under the arguments in `reader`."""
    pp = reader.get_int("pipeline_model_parallel_size", 1, maximum=MAX_STAGES)
    _validate_no_conflicts(reader)
    if layout := reader.get_str(LAYOUT_ARGUMENT):
        return parse_layout(layout, pp)
    if "|" in (pattern := read_hybrid_pattern(reader) or ""):
        return Partition.from_layer_counts(pp, [len(stage) for stage in pattern.split("|")])
    if any(map(reader.is_set, MINDSPEED_STAGE_ARGUMENTS)):
        return Partition.from_layer_counts(pp, _read_mindspeed_layer_counts(reader, pp))
    vp_size = _read_vp_size(reader, layer_count, pp)
    if any(map(reader.is_set, _END_STAGE_ARGUMENTS)):
        first, last = map(reader.get_optional_int, _END_STAGE_ARGUMENTS)
        return Partition.from_first_and_last(layer_count, pp, vp_size, first=first, last=last)
    has_embedding, has_loss = map(reader.get_bool, _ACCOUNT_ARGUMENTS)
    return Partition.even(
        layer_count, pp, vp_size, account_for_embedding=has_embedding, account_for_loss=has_loss
    )


def _validate_no_conflicts(reader: ArgumentReader) -> None:
    set_names = [
        name
        for name in (*ASSIGNMENT_NAMES, "noop_layers")
        if (reader.get_bool(name) if name in _ACCOUNT_ARGUMENTS else reader.is_set(name))
    ]
    for name in set_names:
        for other in _CONFLICTS.get(name, ()):
            if other in set_names:
                reader.raise_error(
                    name, f"{reader.format_name(other)} is set too; keep one of them"
                )


def _read_vp_size(reader: ArgumentReader, layer_count: int, pp: int) -> int:
    if not reader.is_set(LAYERS_PER_VP_STAGE):
        return reader.get_int(VP_STAGES_PER_RANK, reader.get_int(_VP_SIZE, 1))
    layer_count += sum(map(reader.get_bool, _ACCOUNT_ARGUMENTS))
    vp_size, remainder = divmod(layer_count, pp * reader.get_int(LAYERS_PER_VP_STAGE))
    if remainder:
        rule = f"that times PP {pp} must divide the {layer_count} layers"
        reader.raise_error(LAYERS_PER_VP_STAGE, rule)
    return vp_size


def _read_mindspeed_layer_counts(reader: ArgumentReader, pp: int) -> list[int]:
    """Return the layer count of each stage in model order."""
    if reader.is_set(_LAYER_LIST):
        counts = reader.get_int_list(_LAYER_LIST)
        if len(counts) != pp:
            reader.raise_error(_LAYER_LIST, f"it needs one count for each of the {pp} ranks")
        return counts
    counts = reader.get_int_list(_NESTED_LAYER_LIST)  # by rank, then by virtual stage
    vp_size, remainder = divmod(len(counts), pp)
    if remainder or not vp_size:
        reader.raise_error(_NESTED_LAYER_LIST, f"it needs {pp} lists of equal length")
    return [count for vp_stage in range(vp_size) for count in counts[vp_stage::vp_size]]
