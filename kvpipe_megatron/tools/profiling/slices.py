"""Measures what a stage boundary inside a block costs, against a boundary at the block's end."""

from itertools import pairwise
from typing import Any

import torch

from kvpipe_megatron.planning.partition import Stage, StageBoundary
from kvpipe_megatron.tools.profiling.markers import IGNORED, Label, PartRecorder
from kvpipe_megatron.tools.profiling.stages import StageBuilder

_COLUMN_MULTIPLE = 128  # other matmul sizes are slower on a GPU


class SliceBenchmark:
    """Runs each block of one layer over two stages: cut in its middle, and uncut on the first."""

    def __init__(self, builder: StageBuilder) -> None:
        self._builder = builder
        self._models: dict[Label, list[Any]] = {}
        columns = builder.config.ffn_hidden_size // 2
        offsets = (
            builder.config.num_query_groups // 2,
            columns - columns % _COLUMN_MULTIPLE or columns,
        )
        for sublayer, offset in enumerate(offsets):
            if offset:  # an attention with one KV group on each rank cannot be cut
                start, stop = StageBoundary(sublayer), StageBoundary(sublayer + 1)
                self._build_stages(f"cut {start.block}", start, start._replace(offset=offset), stop)
                self._build_stages(f"uncut {start.block}", start, stop, stop)

    def _build_stages(self, name: str, *boundaries: StageBoundary) -> None:
        stages = (
            Stage(rank=0, virtual_stage=0, start=start, stop=stop)
            for start, stop in pairwise(boundaries)
        )
        self._models[Label(name)] = [self._builder.build_stage(stage) for stage in stages]

    def run_parts(self, recorder: PartRecorder) -> None:
        """Run every block forward and backward once, as parts of `recorder`."""
        for label, models in self._models.items():
            recorder.start_part(IGNORED)
            output = self._builder.create_hidden_states()
            output_grad = torch.ones_like(output)
            recorder.start_part(label)
            for model in models:
                output = self._builder.run_forward(model, output)
            recorder.start_part(label._replace(backward=True))
            output.backward(output_grad)
        recorder.start_part(IGNORED)
