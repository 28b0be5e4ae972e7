"""Everything about a training job that its costs depend on."""

from dataclasses import dataclass, replace
from typing import Literal

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.capabilities import UnsupportedFeature
from kvpipe_megatron.planning.limits import MAX_MICROBATCHES, MAX_STAGE_MICROBATCHES, validate_int
from kvpipe_megatron.planning.model import Attention, LatentAttention, ModelShape
from kvpipe_megatron.planning.partition import Partition


@dataclass(frozen=True, kw_only=True)
class Workload:
    seq_length: int
    microbatches: int = 64
    micro_batch_size: int = 1
    microbatch_group: int | None = None  # per virtual stage; None is Megatron's default, pp
    tp: int = 1
    cp: int = 1
    ep: int = 1
    dp: int = 1
    sequence_parallel: bool = False
    vocab_multiple: int = 128  # the vocabulary is padded to this times tp
    recompute: Literal["none", "selective", "uniform", "block"] = "none"
    recompute_layers: int = 1  # per checkpoint (uniform) or per stage (block)
    recompute_period: int | None = None  # block recompute restarts after this many layers
    value_bytes: int = 2
    distributed_optimizer: bool = False

    def __post_init__(self) -> None:
        validate_int("The number of micro-batches", self.microbatches, maximum=MAX_MICROBATCHES)
        for name, size in vars(self).items():
            if not isinstance(size, bool | str | None):
                validate_int(name.replace("_", "-"), size)
        if self.recompute not in ("none", "selective", "uniform", "block"):
            raise KVPipeError(
                f"recompute is {self.recompute!r}. Use none, selective, uniform or block."
            )


@dataclass(frozen=True, kw_only=True)
class Job:
    model: ModelShape
    workload: Workload
    partition: Partition  # the host's own assignment, which is the baseline
    unsupported_features: tuple[UnsupportedFeature, ...] = ()  # among the host's settings

    def __post_init__(self) -> None:
        self.partition.validate_layer_count(len(self.model.layers))
        tp = self.workload.tp
        if self.partition.has_slices:
            raise KVPipeError(
                f"The job's own partition has slice_offsets={list(self.partition.slice_offsets)}, "
                "but the host never cuts inside a block. Give the slices to the plan instead."
            )
        for layer in self.model.layers if tp > 1 else ():
            if isinstance(layer.mixer, Attention | LatentAttention) and layer.mixer.heads % tp:
                raise KVPipeError(
                    f"TP is {tp}, but Megatron needs it to divide the model's "
                    f"{layer.mixer.heads} attention heads. Give a TP that does."
                )
        stages, microbatches = len(self.partition.sublayer_counts), self.workload.microbatches
        if stages * microbatches > MAX_STAGE_MICROBATCHES:
            raise KVPipeError(
                f"{stages} stages x {microbatches} micro-batches is past the planner's limit of "
                f"{MAX_STAGE_MICROBATCHES}. Plan with fewer micro-batches."
            )
        pp, group = self.partition.pp, self.microbatch_group
        if self.partition.virtual_stages > 1 and (
            not pp <= group <= microbatches or 0 < microbatches % group < pp
        ):
            raise KVPipeError(
                f"Megatron cannot interleave {microbatches} micro-batches in groups of {group} at "
                f"PP {pp}: every group needs at least {pp}, and the first must be full. "
                f"Use a multiple of {max(pp, group)} micro-batches, in groups of at least {pp}."
            )

    def with_virtual_stages(self, count: int) -> "Job":
        """Return this job with `count` virtual stages: its own, or a nearly even split."""
        if count == self.partition.virtual_stages:
            return self
        layer_count, workload, pp = len(self.model.layers), self.workload, self.partition.pp
        # Uniform recompute runs its layers in segments, which a stage must not split.
        is_segmented = (
            workload.recompute == "uniform" and layer_count % workload.recompute_layers == 0
        )
        size = workload.recompute_layers if is_segmented else 1
        segments = Partition.from_nearly_even_split(layer_count // size, pp, count)
        counts = tuple(size * each for each in segments.sublayer_counts)
        return replace(self, partition=Partition(pp=pp, sublayer_counts=counts))

    @property
    def padded_vocab_size(self) -> int:
        multiple = self.workload.vocab_multiple * self.workload.tp
        return -(-self.model.vocab // multiple) * multiple

    @property
    def microbatch_group(self) -> int:
        return self.workload.microbatch_group or self.partition.pp
