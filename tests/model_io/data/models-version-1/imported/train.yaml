# Written by `kvpipe import`. The keys are Megatron's arguments, and flags override them.
#   kvpipe train THIS_FILE --data-path DATA
#   torchrun ... -m kvpipe_megatron pretrain_gpt.py --kv-pipe-config THIS_FILE --data-path DATA

# The model. These must match the weights.
kv_pipe: true
kv_pipe_layers: '3'
num_layers: 3
hidden_size: 8
ffn_hidden_size: 12
num_attention_heads: 2
max_position_embeddings: 64
group_query_attention: true
num_query_groups: 1
kv_channels: 8
position_embedding_type: rope
normalization: RMSNorm
swiglu: true
norm_epsilon: 1.0e-06
qk_layernorm: false
add_bias_linear: false
add_qkv_bias: false
untie_embeddings_and_output_weights: false
rotary_base: 500

# Megatron pads the tokenizer's size, and with this multiple arrives at the 32 rows.
tokenizer_type: HuggingFaceTokenizer
tokenizer_model: /tmp/fixture/imported/huggingface
vocab_size: 32
make_vocab_size_divisible_by: 1

# The first run starts from the import. It saves elsewhere, and later runs resume there.
pretrained_checkpoint: /tmp/fixture/imported
load: /tmp/fixture/imported-trained
save: /tmp/fixture/imported-trained
ckpt_format: torch_dist

# A starting point, not tuned for this model.
seq_length: 64
attention_dropout: 0.0
hidden_dropout: 0.0
pipeline_model_parallel_size: 1
tensor_model_parallel_size: 1
micro_batch_size: 1
global_batch_size: 8
split: 95,5,0
train_iters: 1000
lr: 3.0e-05
min_lr: 0.0
lr_decay_style: cosine
lr_warmup_fraction: 0.05
override_opt_param_scheduler: true
adam_beta2: 0.95
log_interval: 1
eval_interval: 500
eval_iters: 2
save_interval: 500
