"""The settings in a Megatron-Bridge run_config.yaml that are outside its `model` section."""

from collections.abc import Mapping
from typing import Any

from kvpipe_megatron.planning.features.layer_specs import BRIDGE_SPECS

# At start-up, Bridge copies these over the model's own values.
_NAMES_BY_SECTION = {
    "mixed_precision": ("fp8", "fp4", "custom_recipe"),
    "comm_overlap": (
        *("tp_comm_overlap", "overlap_moe_expert_parallel_comm"),
        *("delay_wgrad_compute", "defer_embedding_wgrad_compute"),
    ),
    "ddp": ("use_megatron_fsdp", "use_custom_fsdp"),
    "dist": ("use_megatron_fsdp", "use_torch_fsdp2"),
    "checkpoint": (
        *("ckpt_format", "ckpt_convert_format", "non_persistent_ckpt_type"),
        *("load", "pretrained_checkpoint", "finetune"),
    ),
    "optimizer": ("optimizer",),
    "train": ("rampup_batch_size", "step_batch_size_schedule"),
}
_DEFAULT_SPECS = ("default_layer_spec", "local_layer_spec", "transformer_engine_layer_spec")


def read_bridge_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in `document` under Megatron's names. A --yaml-cfg file has none."""
    model = _get_section(document, "model")
    if not model:
        return {}
    model = _get_section(model, "transformer") | model
    settings = {
        name: value
        for section, names in _NAMES_BY_SECTION.items()
        for name in names
        # False in one section must not hide True for the same name in another.
        if (value := _get_section(document, section).get(name))
        or (value is False and section == "comm_overlap")
    }
    if isinstance(recipe := document.get("mixed_precision"), str):  # a recipe's name
        settings |= {name: recipe for name in ("fp8", "fp4") if name in recipe}
    has_tensor_parallelism = model.get("tensor_model_parallel_size") not in (None, 1)
    if "tp_comm_overlap" in settings and not (
        has_tensor_parallelism and model.get("sequence_parallel")
    ):
        settings["tp_comm_overlap"] = False  # Bridge turns it off
    return settings | _read_layer_spec(model)


def _read_layer_spec(model: Mapping[str, Any]) -> dict[str, Any]:
    target = _get_section(model, "transformer_layer_spec").get("_target_")
    if not isinstance(target, str):
        return {}
    module, _, function = target.rpartition(".")
    if module.startswith(BRIDGE_SPECS):
        return {} if function in _DEFAULT_SPECS else {"spec": [BRIDGE_SPECS, function]}
    return {"spec": [module, function]}


def _get_section(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name)
    return section if isinstance(section, dict) else {}
