"""The rules for the host, its version and its checkpoint formats."""

from kvpipe_megatron.planning.capabilities import ALL, NONE, RUNTIME, Capability
from kvpipe_megatron.planning.features.rule import (
    MEGATRON_LM,
    MINDSPEED,
    Condition,
    GetSetting,
    Rule,
    is_series_before,
    match_series_before,
    match_value,
    match_values_except,
)

_REPARTITION = Capability.MOVE | Capability.CUT
_EMPTY_CAPTURE = "this megatron-core fails on a rank that has no layer to capture"


def _can_misplace_tied_embedding(uses_distributed_optimizer: bool, get_setting: GetSetting) -> bool:
    is_tied = get_setting("untie_embeddings_and_output_weights") is False
    return uses_distributed_optimizer and is_tied and is_series_before((0, 13), get_setting)


def _has_layout_conflict(restores_sizes: bool, get_setting: GetSetting) -> bool:
    names = (
        *("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"),
        *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
        *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    )
    restores_layout = (get_setting("megatron_core_series") or (0, 0)) >= (0, 22)
    return restores_sizes and restores_layout and any(map(get_setting, names))


def _has_multi_layer_segments(layer_count: int, get_setting: GetSetting) -> bool:
    return layer_count != 1 and get_setting("recompute_method") == "uniform"


HOST_RULES = (
    Rule(
        "host",
        ALL,
        "it is verified only through MindSpeed-LLM",
        match_value(MINDSPEED)._replace(text="MindSpeed without MindSpeed-LLM"),
    ),
    Rule(
        "megatron_core_series",
        _REPARTITION,
        "it has no pipeline layouts",
        match_series_before(13)._replace(text="0.12"),
        host=MEGATRON_LM,
    ),
    Rule(
        "use_distributed_optimizer",
        _REPARTITION | Capability.SHARE,
        "other weights on the first stage can put part of the tied embedding outside its "
        "gradient bucket",
        Condition("with tied embeddings on 0.12", _can_misplace_tied_embedding),
        is_search_only=True,
    ),
    # It blocks nothing by itself: restrictions.py validates each plan's stages against it.
    Rule(
        "recompute_num_layers",
        NONE,
        "this megatron-core needs each stage's layer count to be a multiple of it",
        match_series_before(17, Condition("uniform", _has_multi_layer_segments)),
    ),
    Rule(
        "cuda_graph_impl",
        ALL,
        _EMPTY_CAPTURE,
        match_series_before(17, match_value("transformer_engine")),
    ),
    Rule("external_cuda_graph", ALL, _EMPTY_CAPTURE, match_series_before(17)),
    Rule(
        "use_mp_args_from_checkpoint_args",
        _REPARTITION,
        "a resume would restore the planned layout, which Megatron rejects beside the flag that "
        "assigns the layers",
        Condition("with a flag that assigns layers, from 0.22", _has_layout_conflict),
    ),
    Rule(
        "incompatible_hooks",
        RUNTIME,
        "this megatron-core has changed what KV-Pipe patches, so upgrade KV-Pipe",
    ),
    Rule("yaml_cfg", ALL, "Megatron then skips the step in which KV-Pipe plans"),
    Rule(
        "ckpt_format ckpt_convert_format",
        Capability.CUT,
        "that format numbers layers within a stage, so it cannot hold a layer that is cut",
        match_value("torch"),
    ),
    Rule(
        "ckpt_format",
        ALL,
        "saving and resuming have not been verified in that format",
        match_values_except("torch", "torch_dist"),
    ),
    Rule(
        "non_persistent_ckpt_type",
        ALL,
        "a local checkpoint's plan cannot be read before the model is built",
        match_value("local"),
    ),
)
