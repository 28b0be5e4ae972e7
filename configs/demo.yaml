# A small Llama-style model for two CPU cores:  kvpipe train configs/demo.yaml
# The keys are Megatron's arguments, and flags after the file name override them.
kv_pipe: true

num_layers: 8
hidden_size: 256
ffn_hidden_size: 688
num_attention_heads: 4
seq_length: 128
max_position_embeddings: 128
position_embedding_type: rope
normalization: RMSNorm
swiglu: true
disable_bias_linear: true
untie_embeddings_and_output_weights: true
attention_dropout: 0.0
hidden_dropout: 0.0

pipeline_model_parallel_size: 2
micro_batch_size: 2
global_batch_size: 16

# With no --data-path or --mock-data, `kvpipe train` reads the language reference that comes with
# Python, one token per byte. The larger vocabulary gives the LM head a realistic share of the FLOPs.
tokenizer_type: NullTokenizer
vocab_size: 4096
split: "90,10,0"

train_iters: 60
lr: 0.001
lr_decay_style: constant
override_opt_param_scheduler: true  # lets a resumed run choose its own --train-iters
log_interval: 1
eval_interval: 1000
eval_iters: 2
save_interval: 1000  # only with --save
