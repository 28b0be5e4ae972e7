"""Measures the fixed cost of one more pass through a layer, which each Seq1F1B chunk pays.

Several short inputs run one by one, and then as one batch. Both do the same FLOPs, in the core
attention too, so they differ by the Python calls, weight reads and gradient accumulations.
"""

import torch

from kvpipe_megatron.planning.partition import Stage, StageBoundary
from kvpipe_megatron.tools.profiling.markers import IGNORED, Label, PartRecorder
from kvpipe_megatron.tools.profiling.stages import StageBuilder

CHUNK_COUNT = 4


class ChunkBenchmark:
    """Runs one layer, as the parts "separate chunks" and "batched chunks"."""

    def __init__(self, builder: StageBuilder) -> None:
        self._builder = builder
        stage = Stage(rank=0, virtual_stage=0, start=StageBoundary(0), stop=StageBoundary(2))
        self._model = builder.build_stage(stage)

    def run_parts(self, recorder: PartRecorder) -> None:
        """Run both variants forward and backward once, as parts of `recorder`."""
        recorder.start_part(IGNORED)
        model, hidden = self._model.module, self._builder.create_hidden_states().detach()
        chunk = hidden[: max(1, len(hidden) // CHUNK_COUNT)]
        has_rope = model.position_embedding_type == "rope"
        layer_arguments = {
            "attention_mask": None,
            "rotary_pos_emb": model.rotary_pos_emb(len(chunk)) if has_rope else None,
        }
        for name, call_count in (("separate chunks", CHUNK_COUNT), ("batched chunks", 1)):
            batch = chunk.repeat(1, CHUNK_COUNT // call_count, 1)
            inputs = [batch.clone().requires_grad_() for _ in range(call_count)]
            recorder.start_part(Label(name))
            outputs = [model.decoder.layers[0](each, **layer_arguments)[0] for each in inputs]
            recorder.start_part(Label(name, backward=True))
            for output in outputs:
                torch.autograd.backward(output, batch)
            recorder.start_part(IGNORED)
