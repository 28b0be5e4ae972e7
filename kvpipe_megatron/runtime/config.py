"""The runtime's only input: how a plan changes a GPT model and its schedule."""

from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

from megatron.core.transformer import utils

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.formats.plan_options import ATTENTION_KERNELS
from kvpipe_megatron.planning.capabilities import NONE, Capability
from kvpipe_megatron.planning.cost.chunk_lengths import compute_chunk_lengths
from kvpipe_megatron.planning.model import Attention, Layer, ModelShape
from kvpipe_megatron.planning.options import format_layers
from kvpipe_megatron.planning.partition import BlockName, Partition, StageBoundary
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.planning.sharing import Sharing, build_sharing
from kvpipe_megatron.runtime.fused_attention import find_unfusable_setting


@dataclass(frozen=True, kw_only=True)
class KVPipeConfig:
    """Is attached to a TransformerConfig, which the methods take as `config`."""

    shared_layers: tuple[int, ...] = ()
    stage_sublayers: tuple[int, ...] = ()  # empty unless a stage ends inside a layer
    slice_offsets: tuple[int, ...] = ()  # as in Partition
    chunk_lengths: tuple[int, ...] = ()  # empty unless the schedule is Seq1F1B
    no_op_layers: tuple[int, ...] = ()  # MindSpeed-LLM's identity layers
    attention: str = "auto"
    drop_kv_weights: bool = False

    @classmethod
    def from_plan(cls, plan: Plan, *, drop_kv_weights: bool) -> "KVPipeConfig":
        partition = plan.partition
        return cls(
            shared_layers=plan.sharing.layers,
            stage_sublayers=() if partition.has_whole_layers else partition.sublayer_counts,
            slice_offsets=partition.slice_offsets,
            chunk_lengths=compute_chunk_lengths(plan.job, plan.options),
            drop_kv_weights=drop_kv_weights,
        )

    @property
    def required_capabilities(self) -> Capability:
        return (
            (Capability.SHARE if self.shared_layers else NONE)
            | (Capability.CUT if self.stage_sublayers or self.sliced_blocks else NONE)
            | (Capability.SLICE_ATTENTION if "attention" in self.sliced_blocks else NONE)
            | (Capability.SLICE_MLP if "mlp" in self.sliced_blocks else NONE)
            | (Capability.SEQ1F1B if self.chunk_lengths else NONE)
        )

    @property
    def changes_training(self) -> bool:
        return bool(self.required_capabilities)

    @property
    def sliced_blocks(self) -> set[BlockName]:
        """Without `stage_sublayers`, every boundary lies in the attention of a layer."""
        cuts = accumulate(self.stage_sublayers) if self.stage_sublayers else count(0, 2)
        boundaries = map(StageBoundary, cuts, self.slice_offsets)
        return {boundary.block for boundary in boundaries if boundary.offset}

    @property
    def kv_routes(self) -> Sharing:
        """The shared layers, and the no-op layers between them and their sources."""
        layers = set(self.shared_layers)
        for layer_number in sorted(self.no_op_layers, reverse=True):
            if layer_number + 1 in layers:
                layers.add(layer_number)
        return Sharing.from_layers(layers)

    def uses_fused_attention(self, config: Any) -> bool:
        """With `auto`, a run that KV-Pipe does not change stays bit-identical to Megatron's."""
        if self.attention == "auto":
            return self.changes_training and not find_unfusable_setting(config)
        return self.attention == "fused"

    def resolve_partition(self, assigned: Partition) -> Partition:
        """`assigned` is Megatron's assignment, which must put each layer on its MLP's stage."""
        counts = self.stage_sublayers or assigned.sublayer_counts
        partition = Partition(
            pp=assigned.pp, sublayer_counts=counts, slice_offsets=self.slice_offsets
        )
        if (expected := partition.round_to_layers()) != assigned:
            raise KVPipeError(
                f"With stage_halves={list(self.stage_sublayers)}, Megatron must assign the stages "
                f"[{expected.layer_counts_text}] layers, one for each MLP, but it assigns "
                f"[{assigned.layer_counts_text}]. Set its pipeline layout to match."
            )
        return partition

    def describe_plan(self, partition: Partition) -> str:
        chunks = f", in chunks of {list(self.chunk_lengths)} tokens" if self.chunk_lengths else ""
        shared = format_layers(self.shared_layers)
        stages = f"stages of [{partition.layer_counts_text}] layers"
        slices = f" with slice_offsets {list(self.slice_offsets)}" if partition.has_slices else ""
        return f"shared layers {shared} on {stages}{slices}{chunks}"

    def validate_slices(self, partition: Partition, config: Any) -> None:
        """Raise unless every offset of `partition` divides its block on each TP rank."""
        tp, widths = config.tensor_model_parallel_size, get_sublayer_widths(config)
        for boundary in (each for each in partition.boundaries if each.offset):
            name = (
                f"the {'MLP' if boundary.block == 'mlp' else 'attention'} of layer {boundary.layer}"
            )
            if boundary.layer in self.no_op_layers:
                raise KVPipeError(f"slice_offsets divides {name}, a no-op layer. Give 0 there.")
            if boundary.offset % tp or boundary.offset >= widths[boundary.sublayer]:
                field = "ffn_hidden_size" if boundary.block == "mlp" else "num_query_groups"
                raise KVPipeError(
                    f"slice_offsets has {boundary.offset} for {name}. Give a multiple of "
                    f"tensor_model_parallel_size={tp} below {field}={widths[boundary.sublayer]}."
                )

    def validate_model_config(self, config: Any) -> None:
        if self.attention not in ATTENTION_KERNELS:
            kernels = ", ".join(ATTENTION_KERNELS)
            raise KVPipeError(f"attention is {self.attention!r}. Use one of {kernels}.")
        if self.attention == "fused" and (setting := find_unfusable_setting(config)):
            raise KVPipeError(
                f"{setting} is {getattr(config, setting)!r}, which PyTorch's fused attention "
                "cannot compute. Leave the attention kernel on auto."
            )
        multiple = config.tensor_model_parallel_size if config.sequence_parallel else 1
        if any(length < 1 or length % multiple for length in self.chunk_lengths):
            raise KVPipeError(
                f"Invalid chunk_lengths={list(self.chunk_lengths)}: each must be a positive "
                f"multiple of {multiple} (tensor_model_parallel_size if sequence_parallel is set)."
            )
        if self.shared_layers:
            build_sharing(_build_attention_model(config, self.no_op_layers), self.shared_layers)


def get_sublayer_widths(config: Any) -> tuple[int, ...]:
    """Return the KV groups or FFN columns of each sublayer under the TransformerConfig."""
    return (config.num_query_groups, config.ffn_hidden_size) * config.num_layers


def _build_attention_model(config: Any, no_op_layers: tuple[int, ...]) -> ModelShape:
    """Return the part of the model's shape that determines which layers can share K/V."""
    layers = tuple(
        Layer(mixer=None if number in no_op_layers else _build_attention(config, number), mlp=None)
        for number in range(1, config.num_layers + 1)
    )
    return ModelShape(name="attention", hidden=config.hidden_size, vocab=1, layers=layers)


def _build_attention(config: Any, layer_number: int) -> Attention:
    skip_freq = getattr(config, "window_attn_skip_freq", None)
    has_window = config.window_size and (
        skip_freq is None
        or utils.is_layer_window_attention(config.window_size, skip_freq, layer_number)
    )
    no_rope_freq = getattr(config, "no_rope_freq", None)
    return Attention(
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_size=config.kv_channels,
        window=max(1, config.window_size[0] + 1) if has_window else None,
        rope="none" if no_rope_freq and no_rope_freq[layer_number - 1] else "default",
    )
