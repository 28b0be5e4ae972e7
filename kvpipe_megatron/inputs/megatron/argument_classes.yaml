# The effect of each saved argument on the model's function. `kvpipe export` reads this allowlist.
# It covers Megatron-LM 0.12 to main, TransformerConfig's fields, and MindSpeed-LLM 26.0 to master.
# Names are argparse destinations. Read the host's source before you add one to `ignored`.

# Translated into config.json, or validated, by the config adapters in model_io/.
mapped: >
  num_layers encoder_num_layers hidden_size ffn_hidden_size num_attention_heads
  group_query_attention num_query_groups kv_channels max_position_embeddings normalization swiglu
  gated_linear_unit norm_epsilon layernorm_epsilon qk_layernorm add_bias_linear add_qkv_bias
  untie_embeddings_and_output_weights window_size window_attn_skip_freq pre_tockens
  position_embedding_type rotary_base use_rope_scaling rope_scaling_factor
  rotary_seq_len_interpolation_factor rotary_scaling_factor mscale mscale_all_dim
  yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
  yarn_correction_range_round_to_int rope_scaling_type low_freq_factor high_freq_factor
  original_max_position_embeddings vocab_size padded_vocab_size make_vocab_size_divisible_by

# By feature: each argument, and its values besides None and False that leave the feature off.
unsupported:
  mixture-of-experts layers:
    num_experts: [0]
    num_moe_experts: []
    moe_shortcut_connection: []
  multi-token prediction:
    mtp_num_layers: [0]
  another attention variant:
    attention_output_gate: []
    multi_latent_attention: []
    multi_head_latent_attention: []
    deprecated_multi_head_latent_attention: []
    experimental_attention_variant: []
    full_attention_interval: [0]
    enable_dsa_indexer: []
    kv_compress: []
    use_moba_attn: []
    softmax_type: [vanilla]
    next_tockens: [0]
  MindSpeed's sliding window:
    sliding_window: []
    interleave_sliding_window: []
  MindSpeed's K/V sharing:
    share_kvstates: []
    cla_share_factor: [1]
  another layer structure:
    spec: [[local], [mindspeed_llm.tasks.models.spec.qwen3_spec, layer_spec]]
    use_legacy_models: []
    is_hybrid_model: []
    hybrid_layer_pattern: []
    hybrid_override_pattern: []
    hybrid_attention_ratio: [0]
    hybrid_mlp_ratio: [0]
    heterogeneous_layers_config_path: []
    heterogeneous_layers_config_encoded_json: []
    heterogeneous_block_specs: []
    enable_mhc_connections: []
    enable_mhc: []
    wide_residual: []
    wide_residual_num_streams: []
    noop_layers: ['']
    decoder_num_layers: []
    retro_add_retriever: []
    retro_project_dir: []
    vision_pretraining: []
    add_dense_bias: []
    add_output_layer_bias: []
    enable_gpt_oss: []
    stage: [sft, dpo, ray_ppo, ray_online_dpo, ray_grpo]
  a model config outside the saved arguments:
    yaml_cfg: []
    additional_config: []
    modelopt_enabled: []
    export_model_type: [GPTModel]
    export_offline_model: []
  adapters:
    lora_target_modules: [[]]
    lora_load: []
    qlora: []
    lu_lora_final_layer_index: []
  quantization-aware training:
    qat_scheme: []
    qad_enable: []
    export_quant_cfg: []
    export_kv_cache_quant: [none]
    export_real_quant_cfg: ['None']
  another activation:
    activation_func: []
    squared_relu: []
    quick_geglu: []
    geglu: []
    gelu_tanh: []
    openai_gelu: []
    glu_linear_offset: [0]
    swiglu_limit: [0]
    activation_func_clamp_value: []
    activation_func_tanh_clamp_scale: []
    activation_func_tanh_clamp_scale_linear: []
  another normalization:
    apply_layernorm_1p: []
    layernorm_zero_centered_gamma: []
    add_rmsnorm_offset: []
    apply_residual_connection_post_layernorm: []
    post_norm: []
    no_post_layer_norm: []
    embed_layernorm: []
    qk_l2_norm: []
    export_qk_l2_norm: []
  another rotary embedding:
    rotary_interleaved: []
    no_rope_freq: [0]
    use_glm_rope: []
    rotary_percent: [1]
    partial_rotary_factor: [0, 1]
    dynamic_factor: [1]
    yarn_scaling_factor: [1]
  scaled or capped activations:
    use_mup: []
    mup_embedding_mult: [1]
    mup_output_mult: [1]
    softmax_scale: []
    query_pre_attn_scalar: []
    input_embeds_norm: []
    attn_logit_softcapping: []
    output_logit_softcapping: []
    final_logit_softcapping: []
    scale_emb: []
    scale_depth: []
    dim_model_base: []
    output_multiplier_scale: []
    embedding_multiplier_scale: [1]
  another weight layout:
    schedules_method: []
    tp_2d: []
    use_nd_matmul: []
    unaligned_linear: []
    fc_type: []
    no_enable_linear_qkv: []
    mlp_glu_interleave_size: []
    layerzero: []
    enable_zero3: []
    dist_train: []
    layerwise_disaggregated_training: []
    encoder_pipeline_model_parallel_size: [0]
    pipeline_model_parallel_split_rank: []
    ai_framework: [pytorch]

# By category: no value changes the function of the saved weights.
ignored:
  aliases that validation resolves into an argument above: >
    add_position_embedding use_rotary_position_embeddings
  checkpointing: >
    async_ckpt_cpu_priority async_ckpt_io_priority async_ckpt_use_cpu_shm async_save async_strategy
    async_write_results_mp_mode auto_detect_ckpt_format ckpt_assume_constant_structure
    ckpt_convert_format ckpt_convert_save ckpt_convert_update_legacy_dist_opt_format
    ckpt_drop_redundant_extra_state ckpt_format ckpt_fully_parallel_load
    ckpt_fully_parallel_load_exchange_algo ckpt_fully_parallel_load_per_rank_objects
    ckpt_fully_parallel_load_process_group ckpt_fully_parallel_save
    ckpt_fully_parallel_save_deprecated ckpt_fully_parallel_save_process_group
    ckpt_load_validate_sharding_integrity ckpt_pg_tensors_cache_create ckpt_pg_tensors_cache_path
    ckpt_step custom_manager_class disable_msc_deprecated dist_ckpt_format_deprecated
    dist_ckpt_optim_fully_reshardable dist_ckpt_save_pre_mcore_014 dist_ckpt_strictness
    dist_ckpt_workers distrib_optim_fully_reshardable_mem_efficient enable_msc
    exit_on_missing_checkpoint finetune load load_main_params_from_ckpt load_model_opt_format
    no_load_optim no_load_rng no_save_optim no_save_rng non_persistent_ckpt_type
    non_persistent_global_ckpt_dir non_persistent_local_ckpt_algo non_persistent_local_ckpt_dir
    non_persistent_save_interval override_ckpt_iteration pretrained_checkpoint replication
    replication_factor replication_jump save save_activations_interval save_dgrads_interval
    save_interval save_params_interval save_retain_interval save_rng_state_per_dp_rank
    save_tokenizer_assets save_tokens_per_expert_interval save_wgrads_interval stream_ckpt_dequant
    strict_fsdp_dtensor_load use_checkpoint_args use_dist_ckpt_deprecated
    use_mp_args_from_checkpoint_args use_persistent_ckpt_worker
    use_tokenizer_model_from_checkpoint_args verify_integrity
  data and tokenizer: >
    allow_ambiguous_pad_tokens chat_template create_attention_mask_in_dataloader data_args_path
    data_cache_path data_path data_sharding dataloader_defer_npy_index_mmap
    dataloader_fast_cache_load dataloader_inter_document_masking dataloader_load dataloader_save
    dataloader_type decoder_seq_length encoder_seq_length eod_mask_loss fim_data fim_eod_token
    fim_fragment_rate fim_middle_token fim_no_prefix fim_pad_token fim_prefix_token fim_rate
    fim_split_sample fim_spm_rate fim_suffix_token legacy_tokenizer mask_prob merge_file
    metadata_path mid_level_dataset_surplus mmap_bin_files mock_data multiprocessing_context
    null_tokenizer_eod_id null_tokenizer_pad_id num_dataset_builder_threads num_val_workers
    num_workers object_storage_cache_path pad_vocab_size per_dataset_sequences_path
    per_split_data_args_path persistent_workers pin_memory prefetch_factor reset_attention_mask
    reset_position_ids retriever_seq_length s3_cache_path sample_rate seq_length sft
    sft_loss_log_mode sft_mock_dataset_config_json sft_tokenizer_prompt_format short_seq_prob
    special_tokens split strict_dataloader_state_load test_data_path tiktoken_num_special_tokens
    tiktoken_pattern tiktoken_special_tokens tokenizer_hf_include_special_tokens
    tokenizer_hf_no_include_special_tokens tokenizer_hf_no_use_fast tokenizer_hf_use_fast
    tokenizer_metadata tokenizer_model tokenizer_sentencepiece_ignore_extra_whitespaces
    tokenizer_sentencepiece_legacy tokenizer_special_tokens tokenizer_type train_data_path
    trust_remote_class trust_remote_code use_gigatoken use_varlen_dataset valid_data_path
    varlen_mock_dataset_config_json varlen_sbhd_validation vocab_extra_ids vocab_file
  fault tolerance: >
    adlr_autoresume adlr_autoresume_interval calc_ft_timeouts check_for_spiky_loss enable_ft_package
    error_injection_rate error_injection_type fault_injector_delay_start_iteration
    fault_injector_fault_delay fault_injector_fault_probabilities fault_injector_fault_types
    fault_injector_mtti_seconds fault_injector_num_ranks fault_injector_offset_seconds
    fault_injector_ranks fault_injector_seed ft_num_warmup_iters inprocess_active_world_size
    inprocess_barrier_timeout inprocess_completion_timeout inprocess_empty_cuda_cache
    inprocess_granularity inprocess_hard_timeout inprocess_heartbeat_interval
    inprocess_heartbeat_timeout inprocess_last_call_wait inprocess_max_iterations
    inprocess_monitor_process_interval inprocess_monitor_thread_interval
    inprocess_progress_watchdog_interval inprocess_restart inprocess_soft_timeout
    inprocess_termination_grace_time rerun_mode result_rejected_tracker_filename spiky_loss_factor
  inference, distillation and reinforcement learning: >
    bert_embedder_type coordinator_host cuda_graph_modules cuda_graph_scope
    cuda_graph_scope_deprecated decode_only_cuda_graphs disable_chunked_prefill
    disagg_kv_transfer_fabric_memory disagg_kv_transport_backend enable_chunked_prefill
    grpo_clamp_eps_lower grpo_clamp_eps_upper grpo_default_temperature grpo_default_top_p
    grpo_entropy_term_weight grpo_filter_groups_with_same_reward grpo_group_size grpo_iterations
    grpo_kl_beta grpo_prompts_per_step host inference_batch_times_seqlen_threshold
    inference_coordinator_port inference_cuda_graph_all_prefills inference_cuda_graph_max_tokens
    inference_disable_ep_consensus inference_dynamic_batching
    inference_dynamic_batching_allow_stale_multimodal_embeddings
    inference_dynamic_batching_async_sched_mode inference_dynamic_batching_block_size
    inference_dynamic_batching_buffer_guaranteed_fraction
    inference_dynamic_batching_buffer_overflow_factor inference_dynamic_batching_buffer_size_gb
    inference_dynamic_batching_chunk_size inference_dynamic_batching_cuda_graph_max_tokens
    inference_dynamic_batching_cuda_graph_mixed_prefill_count
    inference_dynamic_batching_cuda_graph_sizing_distribution inference_dynamic_batching_dsa_backend
    inference_dynamic_batching_enable_prefix_caching inference_dynamic_batching_logprobs_mode
    inference_dynamic_batching_mamba_memory_ratio inference_dynamic_batching_max_requests
    inference_dynamic_batching_max_requests_override inference_dynamic_batching_max_tokens
    inference_dynamic_batching_max_tokens_override
    inference_dynamic_batching_media_cache_coordinator_policy
    inference_dynamic_batching_media_cache_routing_weight inference_dynamic_batching_num_cuda_graphs
    inference_dynamic_batching_paused_buffer_size_gb
    inference_dynamic_batching_prefix_cache_ttl_seconds
    inference_dynamic_batching_prefix_caching_coordinator_policy
    inference_dynamic_batching_prefix_caching_eviction_policy
    inference_dynamic_batching_prefix_caching_mamba_gb
    inference_dynamic_batching_prefix_caching_routing_alpha
    inference_dynamic_batching_sampling_backend
    inference_dynamic_batching_track_generated_token_events
    inference_dynamic_batching_track_paused_request_events
    inference_dynamic_batching_unified_memory_level
    inference_dynamic_batching_vision_embedding_cache_max_bytes inference_gc_mode
    inference_logging_step_interval inference_max_batch_size inference_max_requests
    inference_max_seq_length inference_shards inference_shortcut_moe_overlap
    inference_text_gen_server_logging inference_use_synchronous_zmq_collectives
    inference_wandb_logging kv_cache_management_mode langrl_env_config langrl_external_server
    langrl_inference_server_conversation_template langrl_inference_server_type
    logits_load_decode_threads logits_load_dir logits_load_directory logits_load_ignore_errors
    logits_load_ignore_hash logits_load_kd_loss_alpha logits_load_loss_alpha
    logits_load_msc_prefetch_depth logits_load_prefetch_factor logits_save_dir logits_save_directory
    logits_save_dtype logits_save_min_k logits_save_top_k logits_save_top_p logits_save_top_p_min_k
    mamba_inference_conv_states_dtype mamba_inference_ssm_states_dtype mamba_replay_buffer_len
    mamba_replay_ssm max_tokens_to_oom num_speculative_tokens offset_sampling_seed_by_dp_rank
    output_bert_embeddings perform_rl_step refit_execution_batch_bytes refit_method
    require_gpu_local_cpu_affinity rl_calculate_intra_group_similarity rl_consumption_granularity
    rl_default_temperature rl_default_top_k rl_default_top_p rl_durable_rollout_bank
    rl_generation_batch_size rl_generation_lag rl_importance_sampling_truncation_coef
    rl_inference_expert_model_parallel_size rl_inference_expert_tensor_model_parallel_size
    rl_inference_logprobs_is_correction rl_inference_model_unified_memory_level rl_inference_parsers
    rl_inference_pipeline_model_parallel_size rl_inference_tensor_model_parallel_size
    rl_kv_cache_management_mode rl_max_inflight_requests rl_num_parallel_generation_batches
    rl_num_parallel_generations rl_offload_inference_model_weights
    rl_offload_inference_model_weights_when_idle rl_offload_kv_cache_during_training
    rl_offload_optimizer_during_inference rl_parallel_generation_tasks rl_partial_rollouts
    rl_persist_cuda_graphs rl_profile rl_profile_dir rl_prompts_per_eval
    rl_remove_kv_cache_during_training rl_reset_cuda_graphs rl_rollout_bank_dir
    rl_rollout_bank_max_bytes rl_rollout_only rl_sequence_packing_algo rl_sequence_packing_bin_size
    rl_sequence_packing_max_sequences_per_bin rl_skip_bos_token rl_skip_optimizer
    rl_skip_trainer_logprobs rl_submission_granularity rl_training_cuda_graphs
    rl_use_sequence_packing rl_verify_model_weights_swap static_kv_memory_pointers
    teacher_model_config use_legacy_static_engine
  logging and profiling: >
    app_tag_run_name app_tag_run_version disable_straggler_on_startup dump_param_to_param_group_map
    enable_one_logger log_device_memory_used log_energy log_interval log_loss_scale_to_tensorboard
    log_memory_interval log_memory_to_tensorboard log_params_norm log_progress log_straggler
    log_throughput log_timers_to_tensorboard log_validation_ppl_to_tensorboard
    log_world_size_to_tensorboard logging_level memory_snapshot_path
    moe_routing_trace_capture_hidden_states moe_routing_trace_capture_logits
    moe_routing_trace_dump_weights moe_routing_trace_max_training_iters moe_routing_trace_path
    nvtx_ranges one_logger_async one_logger_project one_logger_run_name otel_enabled
    otel_service_name otel_span_groups profile profile_ranks profile_step_end profile_step_start
    pytorch_profiler_collect_callstack pytorch_profiler_collect_chakra
    pytorch_profiler_collect_shapes record_memory_history record_shapes
    run_workload_inspector_server straggler_ctrlr_port straggler_minmax_count tensor_metrics
    tensorboard_dir tensorboard_log_interval tensorboard_queue_size timing_log_level
    timing_log_option use_pytorch_profiler wandb_entity wandb_exp_name wandb_project wandb_run_id
    wandb_save_dir
  MindSpeed's data, training, kernel and parallelism settings: >
    adaptive_cp_dynamic_attn_mask adaptive_cp_manually_set_mask_list adaptive_cp_only_reschedule
    adaptive_cp_without_coarse adaptive_memory_optimization adaptive_recompute_device_size
    adaptive_recompute_device_swap adaptive_recompute_profiling_step add_eos_token aiqos
    aiqos_enable_roce aiqos_mode aiqos_schedule alternative_prompt ampipe_degree
    ampipe_tp_sp_comm_overlap append_eod apply_rope_in_complex async_log_allreduce
    attention_mask_on_cpu attention_mask_type auto_settings auto_settings_log_level
    auto_settings_ranks auto_settings_type auto_settings_work_dir automated_pipeline
    automated_pipeline_perf broadcast cache_dir cache_get_batch_config chain_of_thought
    coc_fused_kernel coc_mode coc_parallel_num compress_activation compress_dense compress_optimizer
    context_parallel_algo context_parallel_cache_interval context_parallel_kv_cache_policy
    cp_window_size cut_max_seqlen dataset_additional_keys dataset_dir dataset_impl datasets
    defer_p2p_send_wait deprecated_cp_attention_mask_type deprecated_n_group
    deprecated_qk_nope_head_dim deprecated_qk_rope_head_dim deprecated_rope_scaling_beta_fast
    deprecated_rope_scaling_beta_slow deprecated_routed_scaling_factor deprecated_use_deter_comp
    deprecated_use_mc2 disable_gloo_group distributed_optimizer_no_replica dpo_beta
    dpo_label_smoothing dpo_loss_type drop_thinking dualpipev_dw_detach ema_decay enable_a2avc
    enable_backward_overlap_ag_with_matmul enable_elastic_training enable_hbmfault_repair
    enable_hf2mg_convert enable_high_availability enable_mg2hf_convert enable_overlap_ag_with_matmul
    enable_overlap_matmul_with_rs enable_recompute_layers_per_pp_rank enable_seq1f1b
    enable_share_memory enable_thinking enable_token_rearrange_opt enable_worker_reboot
    eval_language evaluation_batch_size fix_sub_seq_length fp8_reuse_quantized_weight
    fsdp2_config_path full_shuffle_instruction_dataset greedy handler_name
    hccl_ep_group_buffer_adaptive_factor hccl_group_buffer hccl_group_buffer_adaptive hccl_op_mode
    hccl_slice_size hf_cfg_dir hf_chat_template hf_datasets_params hf_save_dir
    hif8_amax_collect_interval hif8_amax_history_len hif8_grad_margin hif8_input_margin
    hif8_scale_update_interval hif8_weight_margin history_turns input_jitter input_layernorm_in_fp32
    instruction_template interleave_probs is_instruction_dataset is_pairwise_dataset jit_compile
    json_keys keep_newlines kv_head_repeat_before_uly_alltoall layerzero_config
    load_checkpoint_loosely loss_chunk_size loss_compute_mode map_keys master_addr master_port
    max_eval_samples max_length max_new_tokens max_samples mbs_idx megatron_cp_in_bnsd
    merge_group_keys mg_save_dir mix_strategy model_io_trace model_io_trace_config_path
    model_io_trace_output_path model_type_hf msprobe msprobe_config_path mxfp8_2d_quantization
    mxfp8_defer_backward_quant n_subs nd1_dim1_size nd2_dim1_size neat_pack nnodes no_chat_template
    no_cut_token no_hif8_step_recovery no_pad_to_seq_lengths no_shared_storage no_shuffle node_rank
    noisy_gate_policy nproc_per_node npu_datadump npu_deterministic num_layer_list o2_gradient
    o2_optimizer only_convert_last_checkpoint op_cal_tflops optimization_level
    optimize_send_recv_comm optimize_vpp_send_recv_comm optimized_mbs_list optimized_mbs_mode
    optimizer_selection origin_postprocess output_layer_slice_num output_prefix overwrite_cache pack
    pad_to_multiple_of pad_vocab_size_to padded_samples param_and_grad_buffer_pad
    pipeline_num_transformer_layers pp_schedule_list pref_ftx prof_file profile_data_simplification
    profile_export_type profile_level profile_record_shapes profile_save_path profile_with_cpu
    profile_with_memory profile_with_stack prompt_type prompt_type_path quant_grads quant_states
    reasoning_effort recompute_activation_function recompute_activation_function_num_layers
    recompute_in_advance recompute_in_bubble recompute_module_list recompute_norm
    recompute_norm_num_layers recompute_type ref_model refer_model_iter reset_bucket_group_order
    reuse_fp32_param reward_tokens rmsnorm_weight_in_fp32 save_layer_by_layer save_memory_ratio
    script_data_dir seq1f1b_balance_method seq1f1b_splits shape_order skip_bias_add smart_swap
    sparse_mode split_sentences streaming swap_attention swap_layer_input swap_modules
    swap_optimizer swap_optimizer_times target_nnodes task task_data_path te_comparison_with_bf16
    te_comparison_with_cpu te_gmm_mode temperature tokenizer_name_or_path tokenizer_not_use_fast
    tokenizer_padding_side top_k top_p tp_x tp_y ttp_dump_dir ttp_dump_timeout_seconds ttp_enabled
    ttp_heartbeat_interval_ms ttp_heartbeat_timeout_ms ttp_max_dump_ckpt_to_keep
    ttp_max_missed_count ttp_save_optimizer ttp_save_rng ttp_server_ip ttp_server_port
    ttp_wait_dump_file_timeout ulysses_degree_in_cp use_ascend_coc use_ascend_mc2
    use_cp_send_recv_overlap use_ema use_fused_ring_attention_update use_fused_rmsnorm
    use_fused_rotary_pos_emb use_fused_sparse_flash_attention use_fused_swiglu use_fusion_attn_v2
    use_gmm_fp8 use_kv_cache use_multiparameter_pipeline_model_parallel use_nanopipe
    use_nanopipe_swap use_rts use_triton_swiglu_limit use_ulysses_allgather_kv use_wandb
    variable_seq_lengths virtual_optimizer workers
  optimizer, loss and initialization: >
    adam_beta1 adam_beta2 adam_eps apply_wd_to_qk_layernorm attention_dropout clip_grad
    data_parallel_random_init decoupled_lr decoupled_min_lr embedding_init_method_std
    embedding_min_norm end_weight_decay hidden_dropout inference_rng_tracker init_method_std
    init_method_xavier_uniform lion_beta1 lion_beta2 log_num_zeros_in_grad lr lr_decay_iters
    lr_decay_samples lr_decay_style lr_warmup_fraction lr_warmup_init lr_warmup_iters
    lr_warmup_samples lr_wsd_decay_iters lr_wsd_decay_samples lr_wsd_decay_style max_steps min_lr
    muon_coefficient_type muon_concurrent_groups muon_expert_tp_mode muon_extra_scale_factor
    muon_fp32_matmul_prec muon_h_eps muon_h_radius muon_momentum muon_nesterov muon_ns_batch_size
    muon_num_ns_steps muon_scalar_optimizer muon_scale_mode muon_split_mla_qkv muon_split_qkv
    muon_split_qkv_per_head muon_tp_mode muon_use_nesterov muon_use_syrk no_weight_decay_cond_type
    override_opt_param_scheduler perform_initialization qk_clip qk_clip_alpha qk_clip_threshold
    rmsnorm_weight_decay_mult seed sgd_momentum start_weight_decay step_lr_rescale_schedule
    step_lr_rescale_warmup_samples te_rng_tracker use_checkpoint_opt_param_scheduler warmup
    weight_decay weight_decay_incr_style
  parameters of a feature that an argument above enables: >
    alibi_diagonal_opposite alibi_fusion_attn_type apply_rope_no_in_complex
    attention_latent_norm_epsilon balanced_moe_experts balanced_moe_hot_expert_num bert_binary_head
    bert_load beta_fast beta_slow biencoder_projection_dim biencoder_shared_query_context_model
    block_data_path cache_mla_latents classes_fraction compress_ratios compress_rope_theta
    csa_compress_ratios csa_compress_rotary_base csa_dense_mode csa_window_size
    cuda_graph_warmup_steps data_per_class_fraction deprecated_moe_intermediate_size
    deprecated_topk_group dino_bottleneck_size dino_freeze_last_layer dino_head_hidden_size
    dino_local_crops_number dino_local_img_size dino_norm_last_layer dino_teacher_temp
    dino_warmup_teacher_temp dino_warmup_teacher_temp_epochs disable_fb_overlap_linear_dw_detach
    disable_mamba_mem_eff_path dsa_fwd_use_dense_attn dsa_indexer_head_dim
    dsa_indexer_k_norm_epsilon dsa_indexer_k_norm_fp32 dsa_indexer_kpool
    dsa_indexer_kpool_always_select_tail dsa_indexer_kpool_use_quantization dsa_indexer_loss_coeff
    dsa_indexer_mode dsa_indexer_n_heads dsa_indexer_qk_proj_use_quantization
    dsa_indexer_rope_interleaved dsa_indexer_rotate_activation dsa_indexer_scoring_relu
    dsa_indexer_skip_topk_offset dsa_indexer_topk dsa_indexer_topk_freq dsa_indexer_use_sparse_loss
    dsa_indexer_weights_proj_output_dtype dsa_indexer_weights_proj_use_quantization
    dsa_kernel_backend dsa_reset_indexer_on_load embedding_path enable_expert_placement
    enable_fine_grained_expert_placement enable_mla_absorb enable_mla_scale_kv_lora
    enable_mla_scale_q_lora evidence_data_path expert_data_parallel_sharding_strategy
    expert_interval expert_model_parallel_size expert_num_distributed_optimizer_instances
    expert_outer_dp_sharding_strategy expert_placement_freq expert_tensor_parallel_num_weight_shards
    expert_tensor_parallel_size export_default_te_spec export_force_local_attention export_kd_cfg
    export_kd_teacher_ckpt_format export_kd_teacher_load export_kd_teacher_model_config
    export_legacy_megatron export_moe_apply_probs_on_input export_te_mcore_model fill_neg_inf
    fine_grained_expert_placement_thre finetune_data_files finetune_data_split finetune_hf_dataset
    first_k_dense_replace fix_router freeze_base_for_mtp gdn_conv_pad_alignment
    gdn_gated_output_norm_fusion gdn_kernel_backend gdn_pre_gated_delta_rule_fusion gdp_backend
    gdp_batch_invariant_block_size gdp_checkpoint_every_n_tokens gdp_cutedsl_kernel
    gdp_g_clamp_value gdp_num_chunk_states_to_recompute gdp_num_householder
    gemm_gradient_accumulation_fusion gtp_expert_remat_nccl_ub hc_eps hc_mult hc_sinkhorn_iters
    head_lr_mult ict_head_size ict_load img_h img_w index_head_dim index_n_heads
    index_share_for_mtp_iteration index_skip_topk_offset index_topk index_topk_freq
    index_topk_pattern indexer_batch_size indexer_log_interval indexer_loss_coeff
    indexer_qk_quant_scheme inference_moe_disable_fused_quant_kernels inference_moe_nvfp4_recipe
    inference_moe_router_backend inference_moe_token_dispatcher_type init_norm_weight_in_fp32
    iter_per_epoch keep_mtp_in_bf16 kl_loss_reduction kl_loss_weight kl_temperature kv_lora_rank
    linear_attention_cp_layout linear_attention_freq linear_conv_kernel_dim linear_cp_layout
    linear_cp_mode linear_key_head_dim linear_num_key_heads linear_num_value_heads
    linear_value_head_dim long_factor long_mscale longrope_freqs_type lora_alpha lora_ckpt_filter
    lora_fusion lora_modules_to_save lora_r lora_register_forward_hook lsq_scale_lr lu_lora_lr
    lu_lora_lr_ratio mamba_chunk_size mamba_d_conv mamba_d_ssm mamba_expand mamba_head_dim
    mamba_kernel_backend mamba_num_groups mamba_num_heads mamba_state_dim
    mamba_training_ssm_states_dtype mask_factor mask_type max_batch_size mhc_fused_backend
    mhc_init_gating_factor mhc_keep_mappings_in_fp32 mhc_learned_output_contract
    mhc_norm_eps_inside_sqrt mhc_num_residual_streams mhc_recompute
    mhc_recompute_attn_cuda_graph_split mhc_recompute_layer_num mhc_sinkhorn_iterations
    mla_down_proj_fusion mla_fa_divide_qk mla_fa_without_pad mla_mm_split mla_mm_split_no_fp8
    mla_swap_core_attn_out mla_up_proj_tp_overlap mla_zero_memory moba_calc_method moba_chunk_size
    moba_topk moe_adaptive_recompute_activation moe_adaptive_recompute_activation_scale
    moe_allgather_overlap_comm moe_alltoall_mc2 moe_alltoall_overlap_comm moe_apply_probs_on_input
    moe_aux_loss_coeff moe_bmm_mc2 moe_combine_bwd_dtype moe_comm_aux_loss_coeff moe_deepep_num_sms
    moe_deepep_v2_max_tokens_per_rank moe_device_level_aux_loss_coeff moe_dispatch_fwd_dtype
    moe_dynamic_padding moe_enable_deepep moe_enable_routing_replay moe_ep_invariant_combine
    moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_extended_tp moe_fb_overlap
    moe_ffn_hidden_size moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_fuse_input_grad
    moe_grouped_gemm moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute
    moe_hybridep_num_sms moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs
    moe_hybridep_routing_map_mode moe_input_jitter_eps moe_latent_size moe_layer_freq
    moe_layer_recompute moe_megakernel_backend moe_megakernel_backend_config
    moe_mlp_glu_interleave_size moe_model_type moe_ncclep_static_shape moe_ncclep_zero_copy
    moe_no_drop moe_npu_fast_ops moe_num_hash_layers moe_pad_expert_input_to_capacity
    moe_pad_experts_for_cuda_graph_inference moe_paged_stash moe_paged_stash_buffer_size_factor_cpu
    moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_copy moe_paged_stash_page_size
    moe_per_layer_logging moe_permutation_async_comm moe_permute_fusion
    moe_permute_fusion_into_hybridep moe_revert_type_after_topk moe_router_aux_loss_fusion
    moe_router_bias_update_rate moe_router_dtype moe_router_enable_expert_bias
    moe_router_force_biased moe_router_force_load_balancing moe_router_fused_aux_scores
    moe_router_fusion moe_router_group_topk moe_router_load_balancing_type moe_router_num_groups
    moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_router_pre_softmax
    moe_router_qb_bias_space moe_router_qb_logit_initial_bound moe_router_qb_num_bins
    moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
    moe_router_score_function moe_router_score_reuse moe_router_skip_muon moe_router_topk
    moe_router_topk_scaling_factor moe_shared_expert_gate moe_shared_expert_glu_interleave_size
    moe_shared_expert_intermediate_size moe_shared_expert_overlap moe_shortcut_disable_mtp
    moe_shortcut_parallel moe_shortcut_post_norm moe_shortcut_wide_residual_norm_fusion
    moe_single_grouped_bias moe_single_grouped_weight moe_token_dispatcher_type
    moe_token_drop_policy moe_tp_extend_ep moe_train_capacity_factor moe_training_matches_inference
    moe_unperm2_mem_optim_swap moe_upcycling_granularity moe_use_grouped_tensor
    moe_use_legacy_grouped_gemm moe_use_norm_before_up_proj moe_use_sinkhorn moe_use_upcycling
    moe_virtual_expert_load_balance moe_z_loss_coeff moe_zero_memory moe_zero_memory_num_layers
    moonep_activation_zero_copy mrope_section mtp_ce_loss_weight mtp_detach_heads mtp_hsm
    mtp_hybrid_override_pattern mtp_kd_logit_temperature mtp_kd_loss_scale mtp_kl_loss_weight
    mtp_loss_early_backward mtp_loss_scaling_factor mtp_mem_efficient_logits
    mtp_normalize_loss_by_main_tokens mtp_spec mtp_standalone mtp_use_repeated_layer
    mup_attn_scale_power mup_base_head_dim mup_base_hidden_size mup_width_mult n_hash_layers
    n_shared_experts no_use_sparse_c8_indexer norm_topk_prob num_channels num_classes
    num_zero_experts o_groups o_lora_rank onnx_safe original_seq_len output_projection_groups
    output_projection_lora_rank overlap_dispatch_backward_with_experts_wgrad
    overlap_moe_expert_parallel_comm overlap_p2p_comm_warmup_flush padded_base_length patch_dim
    pipe_experts_multi_data pipe_experts_multi_stream print_expert_load q_lora_rank qad_teacher_load
    qad_train_target qat_quant_block_size qat_scope qk_head_dim qk_nope_head_dim qk_pos_emb_head_dim
    qk_rope_head_dim qlora_save_dequantize query_in_block_prob recompute_csa_attention
    recompute_dense_mlp recompute_mla_up_proj relative_attention_max_distance
    relative_attention_num_buckets retriever_report_topk_accuracies retriever_score_scaling
    retro_attention_gate retro_cyclic_train_iters retro_encoder_attention_dropout
    retro_encoder_hidden_dropout retro_encoder_layers retro_num_neighbors retro_num_retrieved_chunks
    retro_verify_neighbor_count rope_factor rope_scaling_beta_fast rope_scaling_beta_slow
    rope_scaling_mscale rope_scaling_mscale_all_dim rope_scaling_original_max_position_embeddings
    rope_theta router_gating_in_fp32 save_lora_to_hf scale_fmt seq_aux shared_expert_gate
    shared_expert_gate_output_dimension short_factor short_mscale sliding_window_size
    square_alibi_mask swap_dense_mlp swin_backbone_type titles_data_path topk_softmax_in_fp32
    trans_hot_expert_group_num use_dsa_absorb use_fused_compressor use_fused_lightning_indexer
    use_fused_lightning_indexer_kl_loss use_fused_lightning_indexer_loss use_fused_mhc
    use_fused_moe_token_permute_and_unpermute use_global_aux_loss use_grouped_gemm_for_shared_expert
    use_mamba_mem_eff_path use_one_sent_docs use_pipe_experts use_sparse_flash_attn use_triton_gdn
    use_triton_mhc v_head_dim vision_backbone_type vision_pretraining_type
    wide_residual_learned_retention wide_residual_retention_init wide_residual_retention_max_forget
    wide_residual_streamwise_sigmoid_init_scale
  precision, kernels, memory and parallelism: >
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
    accumulate_allreduce_grads_in_fp32 activation_offload_fraction align_grad_reduce
    align_param_gather apply_query_key_layer_scaling async_tensor_model_parallel_allreduce
    attention_backend attention_cp_layout attention_softmax_in_fp32 barrier_with_L1_time
    batch_invariant_backend batch_invariant_collective batch_invariant_mode
    batch_invariant_peer_tp_size bf16 bind_to_gpu_numa_node calculate_per_token_loss
    clone_scatter_output_in_embedding config_logger_dir context_parallel_size cp_comm_type
    cp_partition_mode cpu_offloading_num_layers cpu_offloading_retain_pinned_cpu_buffers
    create_all_gather_group create_separate_param_all_gather_groups cross_entropy_fusion_impl
    cross_entropy_loss_fusion cross_entropy_mxfp8_grad cuda_graph_batched_input_staging
    cuda_graph_capture_eval cuda_graph_impl cuda_graph_pair_hybrid_layers
    cuda_graph_thd_max_packed_sequences custom_recipe data_parallel_sharding_strategy
    ddp_average_in_collective ddp_bucket_size ddp_num_buckets ddp_pad_buckets_for_high_nccl_busbw
    ddp_param_name_patterns_for_fp32_local_accumulation ddp_reduce_scatter_with_fp32_accumulation
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers defer_embedding_wgrad_compute
    delay_offload_until_cuda_graph delay_wgrad_compute delta_offload_bytes_across_pp_ranks
    deterministic_mode disable_bf16_reduced_precision_matmul disable_jit_fuser
    disable_symmetric_registration distribute_saved_activations distributed_backend
    distributed_timeout_minutes distributed_timeout_seconds_after_init dynamic_context_parallel
    enable_cuda_graph enable_experimental enable_full_sharding_in_hsdp
    encoder_tensor_model_parallel_size ep_overlap_early_attn_memory_release
    ep_overlap_unpaired_layer_post_process exp_avg_dtype exp_avg_sq_dtype external_cuda_graph
    external_gpu_device_mapping fake_process_group fine_grained_activation_offloading
    fine_grained_offloading_buffer_size_gib fine_grained_offloading_max_inflight_offloads
    first_last_layers_bf16 flash_attention_version flash_decode flight_recorder_dump_on_timeout
    flight_recorder_dump_path flight_recorder_extra_dump_on_exec flight_recorder_include_only_active
    flight_recorder_include_stack_trace flight_recorder_trace_buffer_size fp16 fp16_lm_cross_entropy
    fp32_residual_connection fp4 fp4_param fp4_param_gather fp4_quantizer_factory fp4_recipe fp8
    fp8_amax_compute_algo fp8_amax_history_len fp8_dot_product_attention fp8_interval fp8_margin
    fp8_multi_head_attention fp8_output_proj fp8_param_gather fp8_quantizer_factory fp8_recipe
    fp8_wgrad freeze_base_model_for_mtp fsdp_db_use_persist_buf_on_alloc_fail fsdp_double_buffer
    fsdp_manual_registration fused_residual_rmsnorm global_cp_layout grad_reduce_in_bf16
    gradient_reduce_div_fusion gtp_remat_nccl_ub gtp_remat_opt_in_modules
    gtp_remat_reduce_scatter_with_fp32_accumulation gtp_storage_placement hfsdp_param_gather_overlap
    hierarchical_context_parallel_sizes high_priority_a2a_comm_stream high_priority_stream_groups
    hybrid_context_parallel hysteresis inference_cuda_graph_scope
    inference_disable_triton_nvls_kernels inference_flashinfer_backend
    inference_flashinfer_mxfp8_token_capacity inference_fuse_tp_communication
    inference_grouped_gemm_backend init_model_with_meta_device initial_loss_scale
    keep_fp8_transpose_cache keep_fp8_transpose_cache_when_using_custom_fsdp
    kitchen_attention_backend kitchen_config_file kitchen_recipe_number layer_wise_param_layout
    lazy_mpu_init local_rank log_max_attention_logit logit_dtype loss_scale loss_scale_window
    main_grads_dtype main_params_dtype max_seq_length_per_sample max_seqlen_per_dp_cp_rank
    megatron_fsdp_enable_fine_grained_param_gather megatron_fsdp_grad_comm_dtype
    megatron_fsdp_main_grads_dtype megatron_fsdp_main_params_dtype
    megatron_fsdp_max_pool_double_buffer megatron_fsdp_padded_shards megatron_fsdp_version
    microbatch_group_size_per_vp_stage min_dynamic_context_parallel_size min_loss_scale
    min_offloaded_tensor_size mlp_chunks_for_prefill mlp_chunks_for_training model_parallel_size
    nccl_all_reduce_for_prefill nccl_communicator_config_path nccl_ub
    num_distributed_optimizer_instances num_layers_at_end_in_bf16 num_layers_at_start_in_bf16
    num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank offload_modules
    outer_dp_sharding_strategy overlap_grad_reduce overlap_outer_communication overlap_p2p_comm
    overlap_param_gather overlap_param_gather_with_optimizer_step pad_packed_seq_alignment
    param_gather_in_forward_order pipeline_model_parallel_comm_backend
    pipeline_model_parallel_layout pipeline_model_parallel_size recompute_granularity
    recompute_method recompute_modules recompute_num_layers residual_stream_recompute_num_layers
    reuse_grad_buf_for_mxfp8_param_ag rmsnorm_impl scatter_gather_tensors_in_pipeline
    sequence_packing_scheduler sequence_parallel shard_embedding_grad_allreduce sharp_enabled_group
    suggested_communication_unit_size symmetric_ar_type te_precision_config_file
    tensor_model_parallel_size tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards
    test_mode torch_fsdp2_reshard_after_forward tp_comm_bootstrap_backend tp_comm_bulk_dgrad
    tp_comm_bulk_wgrad tp_comm_overlap tp_comm_overlap_ag tp_comm_overlap_rs
    tp_comm_overlap_rs_dgrad tp_comm_split_ag tp_comm_split_rs transformer_impl
    triton_autotune_block_sizes triton_autotune_chaos triton_autotune_config_invariant
    triton_autotune_enumerate_autotuners triton_autotune_mode triton_autotune_modules
    triton_autotune_on_miss triton_autotune_record_path triton_autotune_table_path
    triton_autotune_verify_every triton_autotune_verify_strict use_cpu_initialization
    use_custom_fsdp use_distributed_optimizer use_fused_weighted_squared_relu
    use_gloo_process_groups use_grouped_gemm_for_dense_mlp use_kitchen_attention
    use_layer_wise_param_layout use_megatron_fsdp use_precision_aware_optimizer
    use_ring_exchange_p2p use_sharp use_te_activation_func use_torch_fsdp2 use_tp_pp_dp_mapping
    use_transformer_engine_op_fuser wgrad_deferral_limit
  run-time state and derived values: >
    _is_global_batch_size_explicitly_specified _vtp_orig_world_size batch_parallel_size
    consumed_train_bins consumed_train_samples consumed_valid_samples cpu_offloading curr_iteration
    data_parallel_size do_test do_train do_valid dualpipev_first_chunk eod_id eos_id
    expert_gtp_weight_remat_size global_context grpo_samples_per_iteration
    gtp_remat_num_sequence_shards gtp_weight_remat_size hash_moe_vocab_size hf_save_dir_base
    iteration model model_type num_floating_point_operations_so_far params_dtype
    pipeline_tensor_shapes quant_grads_dtype quant_states_enabled rank
    reduce_recompute_for_last_chunk retro_bert_tokenizer_type retro_bert_vocab_file retro_block_size
    retro_chunk_length retro_neighbor_dirs retro_split_preprocessing return_document_ids ring_degree
    rl_enforce_generation_order skipped_train_samples span_info to_test total_tflops
    transformer_pipeline_model_parallel_size use_dist_ckpt use_fused_mlp
    use_layer_wise_distributed_optimizer use_mcore_models use_quant_optimizer virtual_allocator
    virtual_pipeline_model_parallel_size world_size
  training loop: >
    apply_rope_fusion batch_size bias_dropout_fusion bias_gelu_fusion bias_swiglu_fusion
    check_for_large_grads check_for_nan_in_loss_and_grad check_optimizer_step_success
    check_weight_hash_across_dp_replicas_interval checkpoint_activations
    decrease_batch_size_if_needed deprecated_use_mcore_models empty_unused_memory_level
    enable_gloo_process_groups eval_empty_cuda_cache eval_global_batch_size eval_interval eval_iters
    eval_micro_batch_size exit_duration_in_mins exit_interval exit_signal exit_signal_handler
    exit_signal_handler_for_dataloader exit_signal_handler_for_training freeze_all_layers
    full_validation fused_main_grad_copy global_batch_size gpu_sniff_test_interval
    gradient_accumulation_fusion iterations_to_skip main_params_rounding main_params_rounding_seed
    manual_gc manual_gc_eval manual_gc_interval masked_softmax_fusion micro_batch_size
    multiple_validation_sets no_persist_layer_norm optimizer optimizer_cpu_offload
    optimizer_cuda_graph optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d
    phase_transition_iterations pin_cpu_grads pin_cpu_params rampup_batch_size recompute_activations
    rope_type skip_sync_grad_norm_across_mp skip_train start_eval_at_iter step_batch_size_schedule
    tp_comm_overlap_cfg train_full_dataset train_iters train_samples train_sync_interval
    use_flash_attn use_torch_optimizer_for_cpu_offload validation_set_names
  TransformerConfig fields that have no argument: >
    _cpu_offloading_context activation_func_fp8_input_store autocast_dtype batch_p2p_comm
    batch_p2p_sync bias_activation_fusion cpu_offloading_activations cpu_offloading_double_buffering
    cpu_offloading_weights cuda_graph_retain_backward_graph cuda_graph_use_single_mempool
    deallocate_pipeline_outputs disable_parameter_transpose_cache embedding_init_method
    enable_autocast experimental_attention_variant_loss_scale_func finalize_model_grads_func
    fp4_recipe_attrs fp8_param fp8_recipe_attrs fused_single_qkv_rope grad_scale_func grad_sync_func
    hetereogenous_dist_checkpoint inference_sampling_seed init_method memory_efficient_layer_norm
    moe_grad_scale_func moe_router_topk_limited_devices moe_token_dropping mtp_grad_scale_func
    no_sync_func num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
    num_microbatches_with_partial_activation_checkpoints output_layer_init_method param_sync_func
    persist_layer_norm pipeline_dtype quant_recipe timers tp_comm_atomic_ag tp_comm_atomic_rs
    tp_comm_overlap_disable_fc1 tp_comm_overlap_disable_qkv tp_only_amax_red
    use_inference_optimized_layers use_kitchen use_te_rng_tracker
