# LLaMA2-7B on 8 pipeline stages, at 8K. The keys are Megatron's arguments, and flags override them.
#   kvpipe plan configs/llama2-7b.yaml
#   kvpipe train configs/llama2-7b.yaml --mock-data
kv_pipe: true

num_layers: 32
hidden_size: 4096
ffn_hidden_size: 11008
num_attention_heads: 32
seq_length: 8192
max_position_embeddings: 16384
position_embedding_type: rope
rotary_base: 10000
normalization: RMSNorm
norm_epsilon: 1.0e-5
swiglu: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
attention_dropout: 0.0
hidden_dropout: 0.0

pipeline_model_parallel_size: 8
micro_batch_size: 1
global_batch_size: 64
bf16: true

# A placeholder tokenizer. With real data, add --tokenizer-type and --tokenizer-model.
tokenizer_type: NullTokenizer
vocab_size: 32000
split: "98,2,0"

train_iters: 1000
lr: 3.0e-4
min_lr: 3.0e-5
lr_decay_style: cosine
lr_warmup_fraction: 0.01
weight_decay: 0.1
adam_beta2: 0.95
clip_grad: 1.0
log_interval: 1
eval_interval: 500
eval_iters: 10
save_interval: 500  # only with --save
