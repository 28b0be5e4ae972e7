"""Moves one checkpoint through several partitions. Everything here runs inside a rank."""

import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import fully_parallel
from megatron.core.dist_checkpointing.strategies import torch as torch_strategies
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

import kvpipe_megatron
from tests.support import megatron_model, reference_model


def set_parallel_sizes(case):
    """Replace the model-parallel groups with those of `case`, on the same ranks."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        case.tp, case.pp, case.virtual_stages if case.virtual_stages > 1 else None
    )
    megatron_model.model_parallel_cuda_manual_seed(7)


def get_model_state(models, metadata=None):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"dp_cp_group": group, **(metadata or {})}
    return {f"model{i}": m.sharded_state_dict(metadata=metadata) for i, m in enumerate(models)}


def save_state(state, directory, is_fully_parallel=False):
    directory.mkdir(exist_ok=True)
    torch.distributed.barrier()
    strategy = torch_strategies.TorchDistSaveShardedStrategy("torch_dist", 1)
    if is_fully_parallel:
        group = parallel_state.get_data_parallel_group()
        strategy = fully_parallel.FullyParallelSaveStrategyWrapper(strategy, group)
    dist_checkpointing.save(state, str(directory), strategy)


def load_state(state, directory, models, is_fully_parallel=False):
    strategy = torch_strategies.TorchDistLoadShardedStrategy()
    if is_fully_parallel:
        group = parallel_state.get_data_parallel_group()
        strategy = fully_parallel.FullyParallelLoadStrategyWrapper(strategy, group)
    loaded = dist_checkpointing.load(state, str(directory), strategy)
    for index, model in enumerate(models):
        model.load_state_dict(loaded[f"model{index}"], strict=True)
    return loaded


@torch.no_grad()
def set_weights_to_nan(models):
    for model in models:
        for parameter in model.parameters():
            parameter.fill_(torch.nan)


def find_misloaded_weights(case, directory):
    """Load the reference's weights from `directory`, and return the names of those that differ."""
    models = megatron_model.build_models(case)
    set_weights_to_nan(models)
    load_state(get_model_state(models), directory, models)
    pairs = megatron_model.pair_parameters(case, models, reference_model.make_weights(case))
    return [name for name, parameter, value in pairs if not parameter.double().equal(value)]


def read_entries(directory):
    """Read every entry with torch's loader: a tensor's dtype, shape and bytes, or else None."""
    entries = dcp.FileSystemReader(directory).read_metadata().state_dict_metadata
    tensors = {
        key: torch.zeros(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(tensors, checkpoint_id=directory, no_dist=True)
    return dict.fromkeys(entries) | {
        key: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for key, tensor in tensors.items()
    }


def find_different_entries(first_directory, second_directory):
    first, second = read_entries(first_directory), read_entries(second_directory)
    return sorted(key for key in first | second if first.get(key, ...) != second.get(key, ...))


def reshard_checkpoint(case, source, target, metadata):
    """Load `source`, save it as `target`, and return the losses of the next two steps.

    Without `source`, `case` must have only data parallelism. It then starts from random weights
    and trains before it saves, so that no two elements of the weights or moments are equal.
    """
    set_parallel_sizes(case)
    config, spec = megatron_model.make_config(case), megatron_model.make_spec(case)
    config.batch_p2p_comm = False  # older series mix up batched transfers when interleaving at PP 2
    if case.shared_layers or case.stage_halves:
        cuts = {"stage_halves": case.stage_halves, "slice_offsets": case.slice_offsets}
        kvpipe_megatron.apply(config, case.shared_layers, **cuts)
    torch.manual_seed(0)
    models = [megatron_model.build_model(case, config, spec, i) for i in range(case.virtual_stages)]
    if source:
        set_weights_to_nan(models)
    else:
        for parameter in models[0].parameters():
            parameter.data.add_(0.15 * torch.randn(parameter.shape))
    ddp_models = megatron_model.wrap_with_ddp(case, models)
    optimizer_config = OptimizerConfig(
        lr=0.01,
        use_distributed_optimizer=case.distributed_optimizer,
        params_dtype=config.params_dtype,
        bf16=config.bf16,
    )
    optimizer = get_megatron_optimizer(optimizer_config, ddp_models)

    def run_step():
        optimizer.zero_grad()
        loss = megatron_model.run_step(case, ddp_models)
        optimizer.step()
        return loss

    def get_state(is_loading):
        state = get_model_state(models, metadata)
        options = {"is_loading": is_loading, "metadata": metadata}
        return state | {"optimizer": optimizer.sharded_state_dict(state, **options)}

    if source:
        loaded = load_state(get_state(True), source, models, is_fully_parallel=case.dp > 1)
        optimizer.load_state_dict(loaded["optimizer"])
    else:
        run_step(), run_step()
    save_state(get_state(False), target, is_fully_parallel=bool(source) and case.dp > 1)
    return [run_step(), run_step()]
