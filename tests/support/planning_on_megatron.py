"""What real megatron-core computes and executes. Everything here runs inside a rank."""

import torch
from megatron.core import parallel_state as mpu
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch.utils.flop_counter import FlopCounterMode

import kvpipe_megatron


def _initialize_parallel_state(pp=1, virtual_stages=1):
    torch.distributed.init_process_group("gloo")
    mpu.initialize_model_parallel(
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=virtual_stages if virtual_stages > 1 else None,
    )
    model_parallel_cuda_manual_seed(1)


def count_flops(cases, sequence, vocab):
    _initialize_parallel_state()
    return {name: _count_model_flops(*case, sequence, vocab) for name, case in cases.items()}


def _count_model_flops(settings, shared, sequence, vocab):
    """The unfused kernel multiplies whole squares, so also count the scores that it keeps."""
    config = TransformerConfig(
        use_cpu_initialization=True,
        add_bias_linear=False,
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        attention_dropout=0.0,
        moe_token_dispatcher_type="alltoall",
        **settings,
    )
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    if shared:
        kvpipe_megatron.apply(config, shared)
    model = GPTModel(config, spec, vocab, sequence, position_embedding_type="rope")
    kept = []
    for layer in model.decoder.layers:
        softmax = layer.self_attention.core_attention.scale_mask_softmax
        softmax.register_forward_hook(lambda _, __, scores: kept.append(scores[0, 0] > 0))
    tokens = torch.arange(sequence)[None]
    with FlopCounterMode(display=False) as forward:
        logits = model(tokens, tokens, None)
    with FlopCounterMode(display=False) as backward:
        logits.sum().backward()
    by_module = forward.get_flop_counts()
    return {
        "forward": forward.get_total_flops(),
        "backward": backward.get_total_flops(),
        "squares": sum(
            sum(flops.values())
            for name, flops in by_module.items()
            if name.endswith("core_attention")
        ),
        "kept": [(int(mask.sum()), int(mask[-1].sum())) for mask in kept],
        "weights": sum(weight.numel() for weight in model.parameters() if weight.dim() > 1),
    }


class _Stage(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, vp_stage):
        super().__init__()
        self.config, self.vp_stage = config, vp_stage
        self.weight = torch.nn.Parameter(torch.ones(2, 1, config.hidden_size))

    def set_input_tensor(self, tensors):
        self.received = tensors[0]


def record_action_orders(pp, virtual_stages, steps):
    """Return this rank's actions for each (micro-batches, group) of `steps`."""
    _initialize_parallel_state(pp, virtual_stages)
    return [_record_action_order(pp, virtual_stages, *step) for step in steps]


def _record_action_order(pp, virtual_stages, microbatches, group):
    config = TransformerConfig(
        num_layers=pp * virtual_stages,
        hidden_size=4,
        num_attention_heads=1,
        pipeline_dtype=torch.float32,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=virtual_stages if virtual_stages > 1 else None,
        microbatch_group_size_per_vp_stage=group,
    )
    order = []

    def forward_step(batches, model):
        position = model.vp_stage * pp + mpu.get_pipeline_model_parallel_rank(), next(batches)
        order.append((*position, False))
        output = model.weight * (2 if model.received is None else model.received)
        output.register_hook(lambda _: order.append((*position, True)))
        return output, lambda output: (output.sum(), {})

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(range(microbatches)) for _ in range(virtual_stages)],
        model=[_Stage(config, vp_stage) for vp_stage in range(virtual_stages)],
        num_microbatches=microbatches,
        seq_length=2,
        micro_batch_size=1,
    )
    return order


def read_layouts(layouts):
    """The layers of each stage in model order, by Megatron's parser."""
    from megatron.core.transformer.pipeline_parallel_layer_layout import (
        PipelineParallelLayerLayout,
    )

    results = []
    for text, pp, layers in layouts:
        layout = PipelineParallelLayerLayout(text, pp)
        layout.validate_layer_layout(layers, None)
        stages = [stage for vp_stage in zip(*layout.layout, strict=True) for stage in vp_stage]
        results.append([sum(kind.name == "decoder" for kind in stage) for stage in stages])
    return results
