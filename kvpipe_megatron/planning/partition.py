"""The assignment of sublayers, and slices of sublayers, to pipeline stages.

Layer l (from 1) has two sublayers (from 0): its attention, 2l - 2, and its MLP, 2l - 1. The width
of a sublayer is its number of KV groups or FFN columns, over all tensor-parallel ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.limits import MAX_LAYERS, MAX_STAGES, validate_int

BlockName = Literal["attention", "mlp"]


class StageBoundary(NamedTuple):
    """A position in the model. Boundaries compare in model order."""

    sublayer: int  # the first sublayer that does not end before the boundary
    offset: int = 0  # how much of that sublayer's width lies before the boundary

    @property
    def layer(self) -> int:
        return self.sublayer // 2 + 1

    @property
    def block(self) -> BlockName:
        return "mlp" if self.sublayer % 2 else "attention"


class Slice(NamedTuple):
    """The KV groups or FFN columns `range(start, stop)` of one block."""

    layer: int
    block: BlockName
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Stage:
    rank: int
    virtual_stage: int
    start: StageBoundary
    stop: StageBoundary

    @property
    def layers(self) -> range:
        """The layers whose attention ends on this stage."""
        return get_attention_layers(self.start.sublayer, self.stop.sublayer)

    @property
    def mlp_layers(self) -> range:
        """The layers whose MLP ends on this stage."""
        return range(self.start.layer, self.stop.layer)

    @property
    def sublayers(self) -> range:
        """The sublayers of which this stage holds all or a slice."""
        return range(*get_touched_sublayers(self.start, self.stop))

    def get_slices(self, widths: Sequence[int]) -> tuple[Slice, ...]:
        """Return the partial blocks of this stage, given the `widths` of all sublayers."""
        slices = []
        for sublayer in self.sublayers:
            first = max(self.start, StageBoundary(sublayer))
            stop = self.stop.offset if sublayer == self.stop.sublayer else widths[sublayer]
            if (first.offset, stop) != (0, widths[sublayer]):
                slices.append(Slice(first.layer, first.block, first.offset, stop))
        return tuple(slices)


@dataclass(frozen=True, kw_only=True)
class Partition:
    """Stages in model order. Stage i runs on rank `i % pp`, as in Megatron's interleaving.

    The embedding is on the first stage and the LM head on the last.
    """

    pp: int
    sublayer_counts: tuple[int, ...]  # per stage, the sublayers that end on it
    slice_offsets: tuple[int, ...] = ()  # `offset` of each inner boundary; () if all are 0

    def __post_init__(self) -> None:
        stage_count, offsets = len(self.sublayer_counts), self.slice_offsets
        _validate_stage_count(self.pp, stage_count)
        for count in self.sublayer_counts:
            validate_int("A stage's number of sublayers", count, minimum=0, maximum=2 * MAX_LAYERS)
        if len(offsets) not in (0, stage_count - 1):
            raise KVPipeError(
                f"slice_offsets={list(offsets)} has {len(offsets)} entries, but {stage_count} "
                f"stages have {stage_count - 1} inner boundaries. Give one offset for each."
            )
        for offset in offsets:
            validate_int("An entry of slice_offsets", offset, minimum=0)
        object.__setattr__(self, "slice_offsets", tuple(offsets) if any(offsets) else ())
        if offsets and any(start > stop for start, stop in pairwise(self.boundaries)):
            raise KVPipeError(
                f"With sublayer counts {list(self.sublayer_counts)}, slice_offsets={list(offsets)} "
                "end a stage before its start. Inside a block, offsets must not decrease, and "
                "after the last sublayer they must be 0."
            )

    @classmethod
    def from_boundaries(cls, pp: int, boundaries: Sequence[StageBoundary]) -> "Partition":
        """Invert `boundaries`, which include the start and the end of the model."""
        counts = tuple(stop.sublayer - start.sublayer for start, stop in pairwise(boundaries))
        offsets = tuple(boundary.offset for boundary in boundaries[1:-1])
        return cls(pp=pp, sublayer_counts=counts, slice_offsets=offsets)

    @classmethod
    def from_layer_counts(cls, pp: int, counts: Sequence[int]) -> "Partition":
        """Give stage i `counts[i]` whole layers."""
        return cls(pp=pp, sublayer_counts=tuple(2 * count for count in counts))

    @classmethod
    def even(
        cls,
        layers: int,
        pp: int,
        virtual_stages: int = 1,
        *,
        account_for_embedding: bool = False,
        account_for_loss: bool = False,
    ) -> "Partition":
        """Divide `layers` over `pp * virtual_stages` stages, as Megatron does by default.

        `account_for_embedding` and `account_for_loss` each count as one more layer.
        """
        stage_count = pp * virtual_stages
        _validate_stage_count(pp, stage_count)
        validate_int("The number of layers", layers, maximum=MAX_LAYERS)
        total = layers + account_for_embedding + account_for_loss
        suffix = " (counting the embedding and the loss)" if total > layers else ""
        counts = [_divide_layer_count(total, stage_count, f"layers{suffix}")] * stage_count
        counts[0] -= account_for_embedding
        counts[-1] -= account_for_loss
        return cls.from_layer_counts(pp, counts)

    @classmethod
    def from_first_and_last(
        cls,
        layers: int,
        pp: int,
        virtual_stages: int = 1,
        *,
        first: int | None = None,
        last: int | None = None,
    ) -> "Partition":
        """Give the end ranks `first` and `last` of the `layers`, and the others equal shares."""
        _validate_stage_count(pp, pp * virtual_stages)
        given = {rank: count for rank, count in [(0, first), (pp - 1, last)] if count is not None}
        remaining, other_ranks = layers - sum(given.values()), pp - len(given)
        if remaining < 0 or (remaining and not other_ranks):
            raise KVPipeError(
                f"The first and last ranks are given {layers - remaining} layers, but the model "
                f"has {layers} over {pp} ranks. Change their counts so that the layers add up."
            )
        default = (
            _divide_layer_count(remaining, other_ranks, "remaining layers") if other_ranks else 0
        )
        counts = [
            _divide_layer_count(given.get(rank, default), virtual_stages, f"layers of rank {rank}")
            for rank in range(pp)
        ]
        return cls.from_layer_counts(pp, counts * virtual_stages)

    @classmethod
    def from_nearly_even_split(cls, layers: int, pp: int, virtual_stages: int = 1) -> "Partition":
        """Divide `layers` over `pp * virtual_stages` stages. The first ones take the remainder."""
        stage_count = pp * virtual_stages
        _validate_stage_count(pp, stage_count)
        count, remainder = divmod(layers, stage_count)
        return cls.from_layer_counts(pp, [count + (i < remainder) for i in range(stage_count)])

    @property
    def virtual_stages(self) -> int:
        return len(self.sublayer_counts) // self.pp

    @property
    def has_slices(self) -> bool:
        return bool(self.slice_offsets)

    @property
    def has_whole_layers(self) -> bool:
        return not self.has_slices and all(count % 2 == 0 for count in self.sublayer_counts)

    @property
    def cuts(self) -> tuple[int, ...]:
        """The sublayers `range(cuts[i], cuts[i + 1])` end on stage i."""
        return tuple(accumulate(self.sublayer_counts, initial=0))

    @cached_property
    def boundaries(self) -> tuple[StageBoundary, ...]:
        """Stage i lies between `boundaries[i]` and `boundaries[i + 1]`."""
        return build_boundaries(self.cuts, self.slice_offsets)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(
            Stage(rank=index % self.pp, virtual_stage=index // self.pp, start=start, stop=stop)
            for index, (start, stop) in enumerate(pairwise(self.boundaries))
        )

    @property
    def layer_counts_text(self) -> str:
        """For messages, such as `4.5, 3.5`."""
        return ", ".join(f"{count / 2:g}" for count in self.sublayer_counts)

    def validate_layer_count(self, layer_count: int) -> None:
        """Raise unless the stages hold exactly `layer_count` layers."""
        if sum(self.sublayer_counts) != 2 * layer_count:
            raise KVPipeError(
                f"The stages hold {sum(self.sublayer_counts) / 2:g} layers, but the model has "
                f"{layer_count}. Give each layer to exactly one stage."
            )

    def validate_slice_offsets(self, widths: Sequence[int], tp: int) -> None:
        """Raise unless each offset is a multiple of `tp` inside its sublayer's `widths` entry."""
        for boundary in self.boundaries:
            sublayer, offset = boundary
            if offset and (offset >= widths[sublayer] or offset % tp or widths[sublayer] % tp):
                raise KVPipeError(
                    f"The {boundary.block} of layer {boundary.layer} is cut at {offset} of "
                    f"{widths[sublayer]}, but both must be multiples of TP {tp}, and the cut must "
                    "lie inside the block. Plan again for this job."
                )

    def has_same_shape(self, other: "Partition") -> bool:
        """Return whether `other` has as many ranks, stages and layers."""
        return len({(each.pp, each.virtual_stages, each.cuts[-1]) for each in (self, other)}) == 1

    def round_to_layers(self) -> "Partition":
        """Return the whole-layer partition with each layer on the stage where its MLP ends."""
        counts = [len(stage.mlp_layers) for stage in self.stages]
        return Partition.from_layer_counts(self.pp, counts)


_get_boundary = lru_cache(maxsize=2**14)(StageBoundary)  # a look-up is faster than construction


def build_boundaries(cuts: Sequence[int], offsets: Sequence[int]) -> tuple[StageBoundary, ...]:
    """Return the boundaries of the partition with these `cuts` and slice `offsets`."""
    return tuple(map(_get_boundary, cuts, (0, *offsets, 0) if offsets else [0] * len(cuts)))


def get_touched_sublayers(start: StageBoundary, stop: StageBoundary) -> tuple[int, int]:
    """Return the range limits of the sublayers that lie at least partly in `start` to `stop`."""
    return start.sublayer, stop.sublayer + (stop.offset > 0 and start < stop)


def get_attention_layers(start: int, stop: int) -> range:
    """Return the layers whose attention is one of the sublayers `range(start, stop)`."""
    return range((start + 3) // 2, (stop + 3) // 2)


def _validate_stage_count(pp: int, stage_count: int) -> None:
    validate_int("The pipeline size", pp, maximum=MAX_STAGES)
    validate_int("The number of stages (pp x virtual stages)", stage_count, maximum=MAX_STAGES)
    if stage_count % pp:
        raise KVPipeError(
            f"{stage_count} stages do not divide over {pp} ranks. Use a multiple of pp={pp} stages."
        )
    if pp == 1 < stage_count:
        raise KVPipeError(
            f"PP 1 is given {stage_count} virtual stages, but Megatron interleaves only from PP 2. "
            "Drop the virtual stages or raise PP."
        )


def _divide_layer_count(count: int, stage_count: int, description: str) -> int:
    if count % stage_count:
        raise KVPipeError(
            f"{count} {description} do not divide evenly over {stage_count} stages, as Megatron "
            "requires. Change the number of stages, set --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers, or give a --pipeline-model-parallel-layout."
        )
    return count // stage_count
