"""Megatron's --yaml-cfg files and Megatron-Bridge's run_config.yaml, as Megatron's arguments.

Both use TransformerConfig's names, whose defaults differ from the flags'. `_target_` is not run.
"""

import re
from collections.abc import Mapping
from typing import Any

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.argument_reader import ArgumentReader, parse_int
from kvpipe_megatron.inputs.megatron.yaml_config import normalize_arguments

ARGUMENTS_BY_CONFIG_FIELD = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
# The arguments that are read from Megatron-Bridge's other sections, if unset in `model`.
_BRIDGE_SECTIONS = {
    "train": ("micro_batch_size", "global_batch_size", "decrease_batch_size_if_needed"),
    "optimizer": ("use_distributed_optimizer",),
    "tokenizer": ("vocab_size",),
    "dataset": ("seq_length",),
}
_TIED = "share_embeddings_and_output_weights"
_MLA_CONFIG_DEFAULTS = {"q_lora_rank": 512, "kv_lora_rank": 512}
_LAYOUT_SYMBOLS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def read_sectioned_config(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sections of `document` as one mapping of Megatron's arguments."""
    is_bridge = not isinstance(document.get("language_model"), dict)
    fields = _read_bridge_fields(document) if is_bridge else _read_yaml_cfg_fields(document)
    arguments = {ARGUMENTS_BY_CONFIG_FIELD.get(name, name): value for name, value in fields.items()}
    reader = ArgumentReader(arguments)
    arguments["group_query_attention"] = reader.is_set("num_query_groups")
    if reader.get_bool("multi_latent_attention"):
        arguments = _MLA_CONFIG_DEFAULTS | arguments
    if isinstance(layout := arguments.get("pipeline_model_parallel_layout"), list):
        arguments["pipeline_model_parallel_layout"] = "|".join(map(_format_layout_stage, layout))
    return arguments


def _read_section(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name)
    return normalize_arguments(section) if isinstance(section, dict) else {}


def _read_yaml_cfg_fields(document: Mapping[str, Any]) -> dict[str, Any]:
    top_level = {key: value for key, value in document.items() if not isinstance(value, dict)}
    fields = normalize_arguments(top_level)
    for section in ("language_model", "model_parallel"):
        section_values = _read_section(document, section).items()
        fields |= {name: value for name, value in section_values if value is not None}
    if fields.get("activation_func") is not None:
        fields["swiglu"] = fields["activation_func"] == "swiglu"
    return fields


def _read_bridge_fields(document: Mapping[str, Any]) -> dict[str, Any]:
    model = _read_section(document, "model")
    fields = _read_section(model, "transformer") | model  # builder configs nest a TransformerConfig
    fields |= {key: value for key, value in document.items() if str(key).startswith("kv_pipe")}
    for section, names in _BRIDGE_SECTIONS.items():
        section_values = _read_section(document, section)
        fields |= {
            name: section_values[name]
            for name in names
            if fields.get(name) is None and name in section_values
        }
    reader, target = (
        ArgumentReader(fields),
        str(fields.get("_target_", "")).rpartition(".")[2].lower(),
    )
    if any(substring in target for substring in ("t5", "bert", "vl")):
        reader.raise_error(
            "_target_", "only a decoder-only language model is read from this format"
        )
    if "mamba" in target or "hybrid" in target:
        fields["is_hybrid_model"] = True
    fields["untie_embeddings_and_output_weights"] = not reader.get_bool(_TIED, True)
    fields.pop(_TIED, None)
    recipe = _read_section(document, "mixed_precision").get(
        "params_dtype", document.get("mixed_precision")
    )
    precision = f"{fields.get('params_dtype')} {recipe}"
    fields["bf16"] = reader.get_bool("bf16") or bool(re.search(r"(float|bf|fp)16", precision))
    return fields | _read_gemma_windows(reader, target)


def _read_gemma_windows(reader: ArgumentReader, target: str) -> dict[str, Any]:
    """Gemma's providers keep their pattern of sliding layers outside Megatron's own fields."""
    if "gemma2" in target:
        return {"window_attn_skip_freq": 2}
    if not (pattern := reader.get_int_list("interleaved_attn_pattern")):
        return {}
    window = parse_int(reader.get_value("window_size"))
    sides = reader.get_value("window_size") if window is None else [window - 1, 0]
    return {"window_attn_skip_freq": sum(pattern), "window_size": sides}


def _format_layout_stage(stage: object) -> str:
    if not isinstance(stage, list) or any(str(name) not in _LAYOUT_SYMBOLS for name in stage):
        raise KVPipeError(
            "pipeline_model_parallel_layout has a stage that is not a list of "
            f"{', '.join(_LAYOUT_SYMBOLS)}. Write such a list, or a layout string."
        )
    return "".join(_LAYOUT_SYMBOLS[name] for name in stage)
