# Every patch on the host. A target is `module:attribute` or `module:Class.attribute`, with commas
# between the attributes of one owner. The registry applies a patch only to the megatron-core series
# in `series`. `versions` documents a patch that detects its condition, or is harmless elsewhere.

# hosts/mcore
gpt_model:
  targets: megatron.core.models.gpt:GPTModel.__init__
  reason: Builds the stage from converted layer specs if the config has a `KVPipeConfig`.
gpt_model_stage:
  targets: megatron.core.models.gpt:GPTModel.kv_pipe_stage
  reason: Declares the attribute that marks a converted model and holds its checkpoint record.
module_guard:
  targets: megatron.core.models.common.language_module.language_module:LanguageModule.__init__
    megatron.core.transformer.transformer_block:TransformerBlock.__init__
  reason: Rejects a model other than `GPTModel` whose config has a plan.
schedule_guard:
  targets: megatron.core.pipeline_parallel.schedules:forward_backward_no_pipelining,forward_backward_pipelining_without_interleaving,forward_backward_pipelining_with_interleaving
  reason: Rejects a step on a model that was not built from the plan.
seq1f1b:
  targets: megatron.core.pipeline_parallel.schedules:forward_backward_no_pipelining,forward_backward_pipelining_without_interleaving
  reason: Runs Seq1F1B if the plan has sequence chunks.
p2p_receive_order:
  targets: megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_with_interleaving
  reason: Computes the order in which the virtual stages receive their tensors.
p2p_communicate:
  targets: megatron.core.pipeline_parallel.p2p_communication:P2PCommunicator._communicate
  reason: Computes the shape of a received tensor that carries more than the hidden states.
  versions: all; a module function before 0.14
p2p_shapes:
  targets: megatron.core.pipeline_parallel.p2p_communication:P2PCommunicator._communicate_shapes
  reason: Returns that shape without an exchange between ranks.
  versions: all; a module function before 0.14
sharded_state_dict:
  targets: megatron.core.models.gpt:GPTModel.sharded_state_dict
  reason: Adds the checkpoint record to the state of a converted model.
dist_save_preprocess:
  targets: megatron.core.dist_checkpointing.serialization:save_preprocess
  reason: Stores the record and the load guard in the common state.
dist_save:
  targets: megatron.core.dist_checkpointing.serialization:save
  reason: Writes `kv_pipe.json` beside a `torch_dist` checkpoint.
dist_load:
  targets: megatron.core.dist_checkpointing.serialization:merge
  reason: Validates the model against the stored record, and removes the load guard.
layout_parser:
  targets: megatron.core.transformer.pipeline_parallel_layer_layout:PipelineParallelLayerLayout.from_str
  reason: It logs on rank 0, which fails before the process groups exist.
  series: ["0.13", "0.13"]

# hosts/megatron_lm
parse_args:
  targets: megatron.training.arguments:parse_args
  reason: Adds the `--kv-pipe` flags and the settings of `--kv-pipe-config`.
validate_args:
  targets: megatron.training.arguments:validate_args
  reason: Plans the launch from the validated arguments.
config_from_args:
  targets: megatron.training.argument_utils:core_transformer_config_from_args
  reason: Attaches the launch's `KVPipeConfig` to each config.
  versions: all; in `megatron.training.arguments` before 0.18
initialize_megatron:
  targets: megatron.training.initialize:initialize_megatron
  reason: Validates that all ranks have the same plan, and logs it.
model_check:
  targets: megatron.training.training:setup_model_and_optimizer
  reason: Compares the built model with the plan.
flop_count:
  targets: megatron.training.training:num_floating_point_operations
  reason: Subtracts the K/V projections of shared layers from the logged FLOPs.
  versions: all; on MindSpeed-LLM, in its own training module
startup_summary:
  targets: megatron.training.training:train
  reason: Prints the start-up summary.
  versions: all; on MindSpeed-LLM, in its own training module
resume_check:
  targets: megatron.training.training:setup_model_and_optimizer
  reason: Validates that all ranks resume from the same iteration in `--save`.
layout_guard:
  targets: megatron.training.checkpointing:generate_state_dict
  reason: Makes a repartitioned legacy checkpoint unloadable under another partition.
save_checkpoint:
  targets: megatron.training.training:save_checkpoint
  reason: Archives an iteration that the save would overwrite, and writes `kv_pipe.json`.
load_checkpoint:
  targets: megatron.training.training:load_checkpoint
  reason: Loads a `torch_dist` checkpoint in a run that saves the legacy format.
capture_checkpoint:
  targets: megatron.training.checkpointing:_load_base_checkpoint
  reason: During planning only, captures the iteration that Megatron selects.
mmap_checkpoint:
  targets: torch:load
  reason: During planning only, leaves the weights of a legacy checkpoint on disk.

# hosts/mindspeed
mindspeed_features:
  targets: mindspeed_llm.training.arguments:MindSpeedFeaturesManager.apply_features_patches
  reason: Converts the config file to flags before the host's patches, and installs KV-Pipe's after.
  versions: MindSpeed-LLM
mindspeed_layer_count:
  targets: megatron.core.transformer.transformer_block:get_num_layers_to_build
  reason: Enables the host's uneven stages, which its adaptor saw no flag for.
  versions: MindSpeed-LLM
mindspeed_layer_list:
  targets: megatron.training.arguments:core_transformer_config_from_args
  reason: Enables the host's reader of `num_layer_list`, likewise.
  versions: MindSpeed-LLM
mindspeed_layer_offset:
  targets: megatron.core.transformer.transformer_layer:get_transformer_layer_offset
  reason: The host numbers layers as if the stages were even.
  versions: MindSpeed-LLM
mindspeed_build_layers:
  targets: megatron.core.transformer.transformer_block:TransformerBlock._build_layers
  reason: Records the offset of each stage, and enables `mindspeed_block_offset`.
  versions: MindSpeed-LLM
mindspeed_block_offset:
  targets: mindspeed_llm.core.transformer.transformer_block:_get_layer_offset
  reason: While a stage is built, selects no-op and dense layers by their global numbers.
  versions: MindSpeed-LLM
mindspeed_recompute:
  targets: mindspeed.core.memory.recompute.recompute_common:get_recompute_priority
  reason: Selects recomputed layers by their index in the stage.
  versions: MindSpeed 26.2 and later
mindspeed_legacy_recompute:
  targets: mindspeed.core.memory.recompute.recompute_common:should_recompute
    mindspeed.model.transformer:should_recompute
    mindspeed.core.transformer.moe.moe_utils:only_recompute_activation
    mindspeed.core.transformer.moe.moe_feature.overlap.moe_common:only_recompute_activation
  reason: Selects recomputed layers by their index in the stage.
  versions: MindSpeed before 26.2
mindspeed_rope:
  targets: mindspeed_llm.core.transformer.attention:apply_rotary_pos_emb
  reason: Shared keys are already rotated, and the host's packed attention accepts no `None` for that.
  versions: MindSpeed-LLM

# hosts/workarounds
tied_embedding_bucket:
  targets: megatron.core.distributed:DistributedDataParallel.__init__
  reason: Rejects a tied embedding that starts in the padding of the previous gradient bucket.
  series: ["0.12", "0.12"]
optimizer_state_offsets:
  targets: megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_param_state_fully_reshardable
  reason: It slices unpadded state at padded offsets, and so saves other parameters' values.
  versions: 0.15 to 0.19
checkpoint_metadata:
  targets: torch.distributed.checkpoint.filesystem:dataclasses
  reason: torch 2.10 drops `mcore_data` on save, so the distributed optimizer's state cannot be loaded.
  series: ["0.12", "0.12"]
tensor_pickling:
  targets: torch:TypedStorage
  reason: Registers a zip-format pickler, the only format that Megatron's weights-only loader reads.
  versions: 0.17 and later, with torch 2.16 and later
dataset_helpers:
  targets: megatron.core.datasets.utils:compile_helpers
  reason: It runs `make` even if a wheel has the built extension.
  versions: all, on CPU and in `kvpipe train`
te_version_check:
  targets: megatron.core.utils:is_te_min_version
  reason: It raises if Transformer Engine is not installed.
  versions: "0.12"
empty_fp8_cast:
  targets: megatron.core.fp8_utils:quantize_param_shard
  reason: It requires Transformer Engine even for an empty list.
  versions: "0.12"
router_gemm:
  targets: megatron.core.transformer.moe.moe_utils:te_general_gemm
  reason: The router reads this name, which is undefined without Transformer Engine.
  versions: "0.16"
param_group_order:
  targets: megatron.core.optimizer.optimizer:MegatronOptimizer.__init__
  reason: A load assigns rank 0's parameter groups by position, which moves weight decay to the norms.
  series: ["0.12", "0.13"]
sequence_parallel_norm:
  targets: megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__
    megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__
  reason: It rejects sequence parallelism.
adam_initial_state:
  targets: megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.state_dict
  reason: It reads the step count from AdamW's state, which is empty before the first step.
  versions: all, without Transformer Engine and Apex
adam_step_tensors:
  targets: megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.load_state_dict
  reason: It gives all parameters one step tensor, which AdamW increments once for each.
  versions: all, without Transformer Engine and Apex
adam_get_states:
  targets: megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._get_main_param_and_optimizer_states
  reason: It shards the step count like a parameter, although the parameter groups store it.
  versions: all, without Transformer Engine and Apex
adam_set_states:
  targets: megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states
  reason: It expects a saved value for the step count.
  versions: before 0.21, without Transformer Engine and Apex
argument_defaults:
  targets: megatron.training.arguments:add_megatron_arguments
  reason: The defaults require Transformer Engine and Apex.
  versions: all, without Transformer Engine and Apex
jit_script:
  targets: torch.jit:script
  reason: Megatron reads this name on import, and torch has removed it.
  versions: before 0.21, on CPU
numpy_product:
  targets: numpy:product
  reason: Megatron's checkpoint code calls it, and NumPy has removed it.
  versions: before 0.16, on CPU
boolean_action:
  targets: argparse:BooleanOptionalAction.__init__
  reason: Megatron passes `type=bool`, which Python 3.14 rejects.
  versions: 0.15 to 0.19, on CPU
write_item:
  targets: megatron.core.dist_checkpointing.strategies.filesystem_async:_write_item
  reason: Megatron omits `serialization_format`, which torch has since added.
  series: ["0.12", "0.12"]
  versions: 0.12, on CPU

# hosts/cpu. The prefix `cpu_` adds "on CPU" to the versions. The caller names the attributes of `*`.
cpu_hidden_libraries:
  targets: sys:modules
  reason: Hides Transformer Engine and Apex, whose optimizers and norms Megatron would use.
cpu_cuda_api:
  targets: torch.cuda:* torch.cuda.random:* torch.cuda.nvtx:*
  reason: Emulates devices, streams, events, memory statistics and the RNG.
cpu_factories:
  targets: torch:arange,as_tensor,empty,eye,full,linspace,ones,tensor,zeros,rand,randint,randn,randperm
    torch:empty_like,full_like,ones_like,rand_like,randn_like,zeros_like
    torch:Tensor.new_empty,new_full,new_ones,new_tensor,new_zeros
  reason: Creates CUDA and pinned tensors on the CPU.
cpu_to:
  targets: torch:Tensor.to torch.nn:Module.to
  reason: Maps a CUDA device to the CPU.
cpu_tensor_type:
  targets: torch:Tensor.type
  reason: The optimizers and gradient clipping identify precisions by CUDA type names.
cpu_tensor_transfers:
  targets: torch:Tensor.cuda,pin_memory,record_stream
  reason: Leaves the tensor on the CPU.
cpu_rng_state:
  targets: megatron.core.tensor_parallel.random:_set_cuda_rng_state
  reason: Dropout uses the CPU generator, so the RNG tracker must fork that one.
cpu_send:
  targets: megatron.core.pipeline_parallel.p2p_communication:_p2p_ops
  reason: gloo may read a sent tensor after the schedule has deallocated it.
cpu_expert_splits:
  targets: megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu
  reason: All-to-all needs its split sizes as an array, which Megatron makes only of a CUDA tensor.
cpu_checkpoint_writers:
  targets: megatron.core.dist_checkpointing.strategies.filesystem_async:mp
  reason: Forks the writers. A spawned one would import the script without the CPU back end.
cpu_cuda_extensions:
  targets: torch.utils.cpp_extension:load_inline
  reason: Megatron compiles a CUDA allocator on import, and continues after a `RuntimeError`.
  versions: "0.15"
cpu_fused_kernels:
  targets: megatron.legacy.fused_kernels:load
  reason: It needs the CUDA compiler.
cpu_arguments:
  targets: megatron.training.arguments:validate_args
  reason: Selects the plain-torch modules, and rejects fp8 and fp4.
cpu_device_count:
  targets: megatron.training.initialize:torch
  reason: Reports one device to this module only, which otherwise creates no process groups.
cpu_data_iterators:
  targets: megatron.training.training:build_train_valid_test_data_iterators
  reason: A new data iterator draws a seed, which would change dropout after a resume.

# tools
doctor_stop_after_setup:
  targets: megatron.training.training:setup_model_and_optimizer
  reason: In `kvpipe doctor`, stops the script once it has built the model.
doctor_slices:
  targets: megatron.core.models.gpt:GPTModel.__init__
  reason: In `kvpipe doctor`, moves the self-test's stage boundaries into blocks.
profile_setup:
  targets: megatron.training.training:setup_model_and_optimizer
  reason: In `kvpipe profile`, adds timing hooks to the model.
profile_train_step:
  targets: megatron.training.training:train_step
  reason: In `kvpipe profile`, records the time or memory of each step.
profile_forward_step:
  targets: megatron.core.pipeline_parallel.schedules:forward_step
  reason: In `kvpipe profile`, marks the start and end of a forward pass.
profile_backward_step:
  targets: megatron.core.pipeline_parallel.schedules:backward_step
  reason: In `kvpipe profile`, marks the start and end of a backward pass.
