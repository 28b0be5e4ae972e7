"""Convert between transformers' `rope_parameters` and Megatron's arguments."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from kvpipe_megatron.errors import KVPipeError

# Megatron has no arguments for these. MindSpeed-LLM has arguments of the same names.
LLAMA3_BOUNDS = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# For each key of `rope_parameters`: Megatron's argument and its default.
_YARN_ARGUMENTS = {
    "factor": ("rotary_scaling_factor", 1.0),
    "original_max_position_embeddings": ("yarn_original_max_position_embeddings", 4096),
    "beta_fast": ("yarn_beta_fast", 32.0),
    "beta_slow": ("yarn_beta_slow", 1.0),
    "truncate": ("yarn_correction_range_round_to_int", True),
}
_LINEAR_FACTOR = "rotary_seq_len_interpolation_factor"


def make_import_error(name: str, value: object, rule: str) -> KVPipeError:
    return KVPipeError(
        f"The model's {name} is {value!r}, but {rule}. Import a variant of the model without it."
    )


def get_rope_arguments(config: PreTrainedConfig) -> dict[str, Any]:
    rope = config.rope_parameters
    rope_type, theta = rope.get("rope_type"), rope.get("rope_theta")
    if rope_type not in ("default", "linear", "llama3", "yarn"):
        raise make_import_error("rope_type", rope_type, "Megatron has linear, llama3 and yarn only")
    if not float(theta).is_integer():
        raise make_import_error("rope_theta", theta, "Megatron's --rotary-base is an integer")
    if (partial_factor := rope.get("partial_rotary_factor")) not in (None, 1):
        raise make_import_error("partial_rotary_factor", partial_factor, "only 1 is supported")
    arguments = {"position_embedding_type": "rope", "rotary_base": int(theta)}
    if rope_type == "yarn":
        return arguments | _get_yarn_arguments(rope, config.max_position_embeddings)
    if rope_type == "linear" and (factor := rope["factor"]) != 1:
        if not float(factor).is_integer():
            raise make_import_error("RoPE factor", factor, f"{_LINEAR_FACTOR} is an integer")
        return arguments | {_LINEAR_FACTOR: int(factor)}
    if rope_type == "llama3":
        for name, expected in LLAMA3_BOUNDS.items():
            if rope.get(name) != expected:
                rule = f"Megatron's Llama 3 scaling always uses {expected}"
                raise make_import_error(f"RoPE {name}", rope.get(name), rule)
        return arguments | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    return arguments


def _get_yarn_arguments(rope: Mapping[str, Any], max_positions: int) -> dict[str, Any]:
    factor = rope.get("factor") or max_positions / rope["original_max_position_embeddings"]
    attention_factor = rope.get("attention_factor")
    if attention_factor is None:
        # transformers reads `mscale` only together with a non-zero `mscale_all_dim`.
        mscales = (rope.get("mscale"), rope.get("mscale_all_dim"))
        attention_factor = _compute_attention_factor(factor, *(mscales if all(mscales) else ()))
    if factor <= 1 and attention_factor != 1:
        rule = "Megatron scales attention only when the YaRN factor exceeds 1"
        raise make_import_error("RoPE attention_factor", attention_factor, rule)
    mscale = (attention_factor - 1) / (0.1 * math.log(factor)) if factor > 1 else 1.0
    return {
        "position_embedding_type": "yarn",
        **{name: rope.get(key) or default for key, (name, default) in _YARN_ARGUMENTS.items()},
        "rotary_scaling_factor": factor,
        "yarn_correction_range_round_to_int": bool(rope.get("truncate", True)),
        "mscale": round(mscale, 10),
        "mscale_all_dim": 0.0,
    }


def _compute_attention_factor(factor: float, mscale: float = 1, mscale_all_dim: float = 0) -> float:
    slope = 0.1 * math.log(max(factor, 1))
    return (1 + slope * mscale) / (1 + slope * mscale_all_dim)


def get_rope_parameters(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `rope_parameters` for saved arguments that `get_rope_overrides` has corrected."""
    embedding_type = arguments.get("position_embedding_type")
    mindspeed_type = arguments.get("rope_scaling_type")
    for name, value, supported_values in (
        ("position_embedding_type", embedding_type, ("rope", "yarn")),
        ("rope_scaling_type", mindspeed_type, (None, "llama3")),
    ):
        if value not in supported_values:
            raise KVPipeError(
                f"The checkpoint's {name} is {value!r}, but export supports only "
                f"{supported_values}. Export a model that was trained with one of those."
            )
    scalings: list[dict[str, Any]] = []
    if embedding_type == "yarn":  # YarnRotaryEmbedding applies no other scaling
        scalings.append(_get_yarn_parameters(arguments))
    else:
        llama3 = {"rope_type": "llama3", "factor": arguments.get("rope_scaling_factor")}
        if arguments.get("use_rope_scaling"):
            scalings.append(llama3 | LLAMA3_BOUNDS)
        if mindspeed_type:
            scalings.append(llama3 | {name: arguments[name] for name in LLAMA3_BOUNDS})
        if (factor := arguments.get(_LINEAR_FACTOR)) not in (None, 1):
            scalings.append({"rope_type": "linear", "factor": float(factor)})
    if len(scalings) > 1:
        raise KVPipeError(
            f"The checkpoint combines {_LINEAR_FACTOR}={arguments.get(_LINEAR_FACTOR)} with Llama "
            "3 scaling, but transformers applies one RoPE scaling. Export a model that has one."
        )
    theta = float(arguments.get("rotary_base") or 10000)
    return {"rope_type": "default", "rope_theta": theta, **next(iter(scalings), {})}


def _get_yarn_parameters(arguments: Mapping[str, Any]) -> dict[str, Any]:
    def get_argument(name: str, default: Any) -> Any:
        return default if arguments.get(name) is None else arguments[name]

    rope = {key: get_argument(*argument) for key, argument in _YARN_ARGUMENTS.items()}
    mscales = get_argument("mscale", 1), get_argument("mscale_all_dim", 0)
    if mscales != (1, 0):
        rope["attention_factor"] = _compute_attention_factor(rope["factor"], *mscales)
    return {"rope_type": "yarn", **rope}
