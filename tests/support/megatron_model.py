"""Builds and steps a case on real megatron-core. Everything here runs inside a rank."""

import inspect
import re
from dataclasses import replace

import torch
import torch.distributed.nn.functional as differentiable
from megatron.core import parallel_state as mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.spec_utils import ModuleSpec

import kvpipe_megatron
from tests.support import reference_model

HAS_VP_STAGE = "vp_stage" in inspect.signature(GPTModel.__init__).parameters
HAS_LOCAL_WINDOW = hasattr(TransformerConfig, "window_attn_skip_freq")


def initialize_parallel_state(case):
    torch.distributed.init_process_group("gloo")
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=case.tp,
        pipeline_model_parallel_size=case.pp,
        virtual_pipeline_model_parallel_size=case.virtual_stages
        if case.virtual_stages > 1
        else None,
        context_parallel_size=case.cp,
        expert_model_parallel_size=case.ep,
    )
    model_parallel_cuda_manual_seed(7)


def make_config(case):
    dtype = getattr(torch, case.dtype)
    optional = {
        "attention_output_gate": case.output_gate,
        "window_size": case.window and (case.window - 1, 0),
        "window_attn_skip_freq": case.full_attention_every,
        "no_rope_freq": case.no_rope_layers
        and [int(layer in case.no_rope_layers) for layer in range(1, case.num_layers + 1)],
        "num_moe_experts": case.num_experts,
        "moe_layer_freq": case.dense_layers
        and [int(layer not in case.dense_layers) for layer in range(1, case.num_layers + 1)],
        "virtual_pipeline_model_parallel_size": case.virtual_stages > 1 and case.virtual_stages,
        "pipeline_model_parallel_layout": case.stage_layers
        and "E" + "|".join("t" * count for count in case.stage_layers) + "L",
    }
    fields = {
        "num_layers": case.num_layers,
        "hidden_size": case.hidden_size,
        "num_attention_heads": case.num_heads,
        "num_query_groups": case.num_query_groups,
        "kv_channels": case.head_size,
        "ffn_hidden_size": case.ffn_hidden_size,
        "normalization": "LayerNorm" if case.gpt2 else "RMSNorm",
        "layernorm_epsilon": reference_model.EPSILON,
        "gated_linear_unit": not case.gpt2,
        "activation_func": torch.nn.functional.gelu if case.gpt2 else torch.nn.functional.silu,
        "add_bias_linear": case.gpt2,
        "add_qkv_bias": case.qkv_bias,
        "qk_layernorm": case.qk_norm,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "tensor_model_parallel_size": case.tp,
        "pipeline_model_parallel_size": case.pp,
        "context_parallel_size": case.cp,
        "expert_model_parallel_size": case.ep,
        "sequence_parallel": case.sequence_parallel,
        "variable_seq_lengths": case.variable_lengths,
        "deallocate_pipeline_outputs": True,
        "finalize_model_grads_func": finalize_model_grads,
    }
    fields |= {name: value for name, value in optional.items() if value}
    return TransformerConfig(**fields | dict(case.config_overrides))


def make_spec(case):
    spec = get_gpt_layer_local_spec(
        num_experts=case.num_experts or None,
        qk_layernorm=case.qk_norm,
        normalization="LayerNorm" if case.gpt2 else "RMSNorm",
    )
    if case.cp > 1 or case.documents or (case.window and not HAS_LOCAL_WINDOW):
        kernel = ModuleSpec(module=ReferenceAttention, params={"case": case})
        spec.submodules.self_attention.submodules.core_attention = kernel
    return spec


def build_model(case, config, spec, vp_stage=0):
    stage = vp_stage * case.pp + mpu.get_pipeline_model_parallel_rank()
    stage_kwargs = {}
    if case.virtual_stages > 1 and HAS_VP_STAGE:
        stage_kwargs["vp_stage"] = vp_stage
    elif case.virtual_stages > 1:
        mpu.set_virtual_pipeline_model_parallel_rank(vp_stage)
    model = GPTModel(
        config,
        spec,
        vocab_size=case.vocab_size,
        max_sequence_length=case.seq_length,
        pre_process=stage == 0,
        post_process=stage == case.pp * case.virtual_stages - 1,
        share_embeddings_and_output_weights=case.tied_embeddings,
        position_embedding_type="learned_absolute" if case.gpt2 else "rope",
        **stage_kwargs,
    )
    model.model_type = ModelType.encoder_or_decoder
    return model


def build_models(case, **options):
    """Build this rank's GPTModels with the reference's weights. `options` go to `apply`."""
    config, spec = make_config(case), make_spec(case)
    options |= {"chunk_lengths": case.chunk_lengths, "attention": case.attention}
    options |= {"slice_offsets": case.slice_offsets}
    kvpipe_megatron.apply(config, case.shared_layers, stage_halves=case.stage_halves, **options)
    models = [build_model(case, config, spec, index) for index in range(case.virtual_stages)]
    set_weights(case, models)
    return models


@torch.no_grad()
def set_weights(case, models):
    for _, parameter, value in pair_parameters(case, models, reference_model.make_weights(case)):
        parameter.copy_(value)


def wrap_with_ddp(case, models):
    config = models[0].config
    overlapped = case.distributed_optimizer
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=case.distributed_optimizer,
        overlap_grad_reduce=overlapped,
        bucket_size=case.bucket_size if overlapped else None,
    )
    if case.dtype != "float32":
        models = [Float16Module(config, model) for model in models]
    ddp_models = [DistributedDataParallel(config, ddp_config, model) for model in models]
    if overlapped:
        no_sync = [ddp_model.no_sync for ddp_model in ddp_models]
        config.no_sync_func = no_sync if case.virtual_stages > 1 else no_sync[0]
    return ddp_models


def run_step(case, ddp_models):
    """Run Megatron's schedule once, and return the mean loss on every rank."""
    batches = reference_model.make_batches(case)[mpu.get_data_parallel_rank() :: case.dp]

    def forward_step(iterator, model):
        tokens, labels = next(iterator)
        length, loss_mask = tokens.shape[1], reference_model.build_loss_mask(case, labels)
        mask = ~reference_model.build_visibility_mask(case, 1, length).expand(
            len(tokens), 1, -1, -1
        )
        local_indices = get_cp_token_indices(case, length, mpu.get_context_parallel_rank())
        positions = torch.cat([torch.arange(size) for size in case.documents or (length,)])
        losses = model(
            tokens[:, local_indices],
            positions[local_indices].expand(len(tokens), -1),
            mask if case.masked_documents else None,
            labels=labels[:, local_indices],
            packed_seq_params=_create_packed_seq_params(case),
        )

        def compute_mean_loss(losses):
            total, count = (
                (losses.float() * loss_mask[:, local_indices]).sum(),
                loss_mask.sum().int(),
            )
            entry = {"loss": total.item() / count.item()}
            return (total, count, entry) if case.loss_mask else (total / count, entry)

        return losses, compute_mean_loss

    for ddp_model in ddp_models:
        ddp_model.zero_grad_buffer()
        ddp_model.train(not case.forward_only)
    iterators = [iter(batches) for _ in ddp_models]
    with torch.set_grad_enabled(not case.forward_only):
        forward_data_store = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iterators,
            model=ddp_models,
            num_microbatches=case.microbatches,
            seq_length=case.seq_length,
            micro_batch_size=len(batches[0][0]),
            forward_only=case.forward_only,
        )
    total = torch.tensor(sum(entry["loss"] for entry in forward_data_store), dtype=torch.float64)
    torch.distributed.all_reduce(total)
    return total.item() / (case.microbatches * case.dp * case.tp)


def gather_gradients(case, ddp_models):
    """The distributed optimizer leaves each rank with only its shard of each bucket."""
    group = mpu.get_data_parallel_group(with_context_parallel=True)
    if case.distributed_optimizer:
        for bucket in (
            b for ddp_model in ddp_models for buffer in ddp_model.buffers for b in buffer.buckets
        ):
            parts = list(bucket.grad_data.chunk(group.size()))
            torch.distributed.all_gather(parts, parts[group.rank()].clone(), group=group)


_REFERENCE_NAMES = {
    "embedding.word_embeddings": "tokens",
    "embedding.position_embeddings": "positions",
    "decoder.final_layernorm": "final_norm",
    "output_layer": "head",
    "input_layernorm": "attention_norm",
    "self_attention.linear_qkv": "q",
    "self_attention.q_layernorm": "q_norm",
    "self_attention.k_layernorm": "k_norm",
    "self_attention.linear_proj": "out",
    "pre_mlp_layernorm": "mlp_norm",
    "mlp.router": "router",
    "mlp.linear_fc1": "up",
    "mlp.linear_fc2": "down",
}


def pair_parameters(case, models, tensors):
    """Yield each parameter's reference name, the parameter, and its shard of `tensors`."""
    for model in models:
        for name, parameter in model.named_parameters():
            pattern = r"(?:decoder\.layers\.(\d+)\.)?(.*)\.(weight|bias)"
            index, module, kind = re.fullmatch(pattern, name).groups()
            layer = model.decoder.layers[int(index)] if index else None
            prefix = f"{layer.layer_number}." if index else ""
            if expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.*)", module):
                first = mpu.get_expert_model_parallel_rank() * case.num_experts // case.ep
                prefix, module = f"{prefix}{first + int(expert[1])}.", f"mlp.{expert[2]}"
            role = (
                "tokens"
                if case.tied_embeddings and module == "output_layer"
                else _REFERENCE_NAMES[module]
            )
            suffix = ".bias" if kind == "bias" else ""
            value = _get_local_shard(
                case, role, tensors, prefix, suffix, getattr(layer, "slices", {})
            )
            assert value.shape == parameter.shape, (name, value.shape, parameter.shape)
            yield prefix + role + suffix, parameter, value


def _get_local_shard(case, role, tensors, prefix, suffix, slices):
    def get_tensors(*roles):
        return [tensors[name] for role in roles if (name := prefix + role + suffix) in tensors]

    def get_tp_shard(tensor, axis=0):
        shard = tensor.chunk(case.tp, axis)[mpu.get_tensor_model_parallel_rank()]
        start, stop, width = slices.get("attention" if role in ("q", "out") else "mlp", (0, 1, 1))
        size = shard.shape[axis]
        return shard.narrow(axis, size * start // width, size * (stop - start) // width)

    if role == "q":
        groups = [
            part.unflatten(0, (case.num_query_groups, -1))
            for part in get_tensors("q", "gate", "k", "v")
        ]
        return get_tp_shard(torch.cat(groups, 1).flatten(0, 1))
    if role == "up":
        return torch.cat([get_tp_shard(part) for part in get_tensors("swish", "up")])
    (tensor,) = get_tensors(role)
    if role in ("out", "down") and not suffix:
        return get_tp_shard(tensor, 1)
    return get_tp_shard(tensor) if role in ("tokens", "head") else tensor


def get_cp_token_indices(case, length, rank):
    """Megatron gives each context-parallel rank one early and one late segment."""
    segments = torch.arange(length).chunk(2 * case.cp)
    return torch.cat([segments[rank], segments[-1 - rank]])


def _create_packed_seq_params(case):
    if not case.documents:
        return None
    ends = torch.tensor([0, *case.documents]).cumsum(0).int()
    longest = max(case.documents)
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=ends,
        cu_seqlens_kv=ends,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )


class ReferenceAttention(torch.nn.Module):
    """Implements context parallelism and packing, which only Transformer Engine's kernel has."""

    def __init__(self, *, case, layer_number, **_):
        super().__init__()
        # 0.12 numbers attention within its stage, but has no windows that vary by layer.
        self.case = case if HAS_VP_STAGE else replace(case, full_attention_every=None)
        self.layer = layer_number

    def forward(self, query, key, value, attention_mask, **_):
        case = self.case
        if case.documents:
            query, key, value = query[:, None], key[:, None], value[:, None]
        length = len(query) * case.cp
        indices_by_rank = [get_cp_token_indices(case, length, rank) for rank in range(case.cp)]
        if case.cp > 1:
            key, value = (self._gather_context(part) for part in (key, value))
        local_indices = indices_by_rank[mpu.get_context_parallel_rank()]
        mask = reference_model.build_visibility_mask(case, self.layer, length)[local_indices][
            :, torch.cat(indices_by_rank)
        ]
        attn_output = torch.nn.functional.scaled_dot_product_attention(
            *(part.permute(1, 2, 0, 3) for part in (query, key, value)), mask, enable_gqa=True
        )
        return attn_output.permute(2, 0, 1, 3).flatten(2)

    def _gather_context(self, tensor):
        local_indices = mpu.get_context_parallel_rank()
        zero_padded = torch.cat([tensor * (rank == local_indices) for rank in range(self.case.cp)])
        return differentiable.all_reduce(zero_padded, group=mpu.get_context_parallel_group())
