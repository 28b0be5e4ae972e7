import json
import subprocess
import sys

import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job
from kvpipe_megatron.inputs.megatron.job import read_job
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import Attention, Experts, Layer, Mlp, ModelShape
from kvpipe_megatron.planning.partition import Partition

LAYER = Layer(mixer=Attention(heads=8, kv_heads=2, head_size=8), mlp=Mlp(ffn=96, gated=True))
JOB = Job(
    model=ModelShape(name="model", hidden=64, vocab=1000, layers=(LAYER,) * 8),
    workload=Workload(seq_length=32, microbatches=12, micro_batch_size=2),
    partition=Partition.from_layer_counts(4, [3, 2, 2, 1]),
)
LINE = """--num-layers 8 --hidden-size 64 --ffn-hidden-size=96 --num-attention-heads 8 --swiglu
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights --bf16
    --vocab-size 1000 --seq-length 32 --micro-batch-size 2 --global-batch-size 24 --lr 1e-4
    --hidden-dropout 0 --pipeline-model-parallel-size 4 --data-path 0.5 $DATA 0.5 b --save ${OUT}"""
UNEVEN = "--decoder-first-pipeline-num-layers 3 --decoder-last-pipeline-num-layers 1"
FLAT = """
num_layers: 8
hidden-size: 64
ffn_hidden_size: "96"
hidden_dropout: 0
num_attention_heads: 8
group_query_attention: yes
num_query_groups: 2
swiglu: true
untie_embeddings_and_output_weights: true
bf16: true
vocab_size: 1_000
seq_length: 32
micro_batch_size: 2
global_batch_size: 24
pipeline_model_parallel_size: 4
pipeline_model_parallel_layout: Et*3|(tt|)*2tL
"""
FUNCTIONAL_TEST = r"""
ENV_VARS: {NCCL_ALGO: Ring}
MODEL_ARGS:
  --num-layers: 8
  --hidden-size: 64
  --ffn-hidden-size: 96
  --hidden-dropout: 0.0
  --num-attention-heads: 8
  --group-query-attention: true
  --num-query-groups: 2
  --swiglu: true
  --fp16: false
  --bf16: true
  --untie-embeddings-and-output-weights: true
  --vocab-size: 1000
  --seq-length: ${KVPIPE_TEST_SEQ}
  --micro-batch-size: 2
  --global-batch-size: 24
  --pipeline-model-parallel-size: 4
  --pipeline-model-parallel-layout: Et*3\\|\\(tt\\|\\)*2tL
  --save: ${KVPIPE_TEST_UNSET}
TEST_TYPE: regular
"""
YAML_CFG = """
language_model:
  num_layers: 8
  hidden_size: 64
  ffn_hidden_size: 96
  hidden_dropout: 0.0
  num_attention_heads: 8
  num_query_groups: 2
  kv_channels: null
  gated_linear_unit: False
  activation_func: swiglu
  num_moe_experts: null
  num_layers_in_first_pipeline_stage: 3
  num_layers_in_last_pipeline_stage: 1
model_parallel:
  pipeline_model_parallel_size: 4
  virtual_pipeline_model_parallel_size: null
  bf16: True
group_query_attention: False
untie_embeddings_and_output_weights: True
vocab_size: 1000
seq_length: 32
micro_batch_size: 2
global_batch_size: 24
"""
BRIDGE = """
_target_: os.abort
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func: {_call_: false, _target_: torch.nn.functional.silu}
  params_dtype: {_call_: false, _target_: torch.bfloat16}
  num_layers: 8
  hidden_size: 64
  ffn_hidden_size: 96
  hidden_dropout: 0.0
  num_attention_heads: 8
  num_query_groups: 2
  gated_linear_unit: true
  share_embeddings_and_output_weights: false
  recompute_modules: [core_attn]
  seq_length: 32
  vocab_size: null
  pipeline_model_parallel_size: 4
  pipeline_model_parallel_layout:
  - [embedding, decoder, decoder, decoder]
  - [decoder, decoder]
  - [decoder, decoder]
  - [decoder, loss]
tokenizer: {vocab_size: 1000}
train: {micro_batch_size: 2, global_batch_size: 24}
"""


@pytest.fixture
def write_config(tmp_path):
    def write_file(text, name="model.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_file


def load_launch_line(extra="", launcher="", **overrides):
    return load_job(None, f"{launcher} {LINE} {extra}".split(), JobOverrides(**overrides))


@pytest.mark.parametrize(
    "text", [FLAT, FUNCTIONAL_TEST, YAML_CFG, BRIDGE], ids=["flat", "test", "yaml-cfg", "bridge"]
)
def test_yaml_formats_give_same_job(write_config, monkeypatch, text):
    monkeypatch.setenv("KVPIPE_TEST_SEQ", "32")
    loaded = load_job(write_config(text))
    assert loaded.job == JOB
    assert loaded.input_paths == (write_config(text),)


@pytest.mark.parametrize(
    "launcher",
    [
        "",
        "pretrain_gpt.py",
        "A=1 python -u -m torch.distributed.run --nproc_per_node 4 --nnodes=1 /x/pretrain_gpt.py",
        "torchrun --nproc-per-node 4 -m kvpipe_megatron pretrain_gpt.py",
        "mpirun -np 8 python pretrain_gpt.py",
        "torchrun $DISTRIBUTED_ARGS pretrain_gpt.py",
        "srun -N 2 -l --ntasks-per-node 8 python pretrain_gpt.py",
    ],
)
def test_launch_line_gives_same_job_for_each_launcher(launcher):
    assert load_launch_line(f"{UNEVEN} 2>&1 | tee --append log", launcher).job == JOB


def test_launch_line_as_single_argument():
    assert load_job(launch_line=[f"{LINE} {UNEVEN}".replace("\n", " \\\r\n")]).job == JOB


def test_several_flags_in_one_token_raise():
    with pytest.raises(KVPipeError, match="Several flags are in one token"):
        load_job(launch_line=[*LINE.split(), "--num-experts 8 --moe-router-topk 1"])


def test_data_parallel_size_from_launcher_or_default():
    def load_batch_settings(**overrides):
        loaded = load_launch_line(
            launcher="torchrun --nnodes 3 --nproc-per-node 4 run.py", **overrides
        )
        return loaded.job.workload.dp, loaded.job.workload.microbatches, loaded.notes

    assert load_batch_settings() == (3, 4, ())
    assert load_batch_settings(pp=2) == (6, 2, ())  # the world size is kept
    assert load_batch_settings(pp=8) == (3, 4, ())  # PP 8 does not divide 12 devices, so DP is kept
    assert load_batch_settings(dp=2) == (2, 6, ())
    assert load_batch_settings(microbatches=7) == (3, 7, ())
    assert "DP 1 is assumed" in load_launch_line().notes[0]


def test_precedence_of_options_flags_and_file(write_config):
    config = write_config(
        f"{FLAT}kv_pipe_epsilon: 0.1\nkv_pipe_max_shared: 1\nkv_pipe_strategy: tail"
    )
    flags = [
        "--seq-length",
        "64",
        "--fp16",
        "--kv-pipe-max-shared",
        "2",
        "--kv-pipe-epsilon",
        "0.2",
    ]
    texts = {"epsilon": "0.3", "strategy": None}
    for model, line in [(config, flags), (None, [*flags, f"--kv-pipe-config={config}"])]:
        loaded = load_job(model, line, JobOverrides(tp=2), texts)
        assert (loaded.job.workload.seq_length, loaded.job.workload.tp) == (64, 2)
        options = loaded.options
        assert (options.strategy, options.max_shared, options.epsilon) == ("tail", 2, 0.3)


def test_pp_override_keeps_vp_flag_and_drops_layout(write_config):
    by_rule = load_launch_line("--num-layers-per-virtual-pipeline-stage 1", pp=2)
    assert by_rule.job.partition == Partition.even(8, 2, 4)
    by_list = load_job(write_config(FLAT), overrides=JobOverrides(pp=2))
    assert by_list.job.partition == Partition.even(8, 2)
    assert any("is not used" in note for note in by_list.notes)


def test_indivisible_layer_count_uses_nearly_even_split():
    loaded = load_job("LLaMA2-7B", overrides=JobOverrides(pp=6, seq_length=8))
    assert loaded.job.partition == Partition.from_layer_counts(6, [6, 6, 5, 5, 5, 5])
    assert "nearest split" in loaded.notes[0]


def test_model_directory_with_job_flags(write_config, tmp_path):
    write_config(json.dumps({"model_type": "llama", "num_hidden_layers": 6}), "config.json")
    flags = "--pipeline-model-parallel-size 4 --seq-length 8 --recompute-activations"
    accounting_flags = (
        "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
    )
    job = load_job(tmp_path, f"{flags} {accounting_flags}".split()).job
    assert job.model.name == tmp_path.name
    assert job.workload == Workload(seq_length=8, recompute="selective")
    assert job.partition == Partition.from_layer_counts(4, [1, 2, 2, 1])


def test_mindspeed_model_flags():
    model = load_launch_line(
        "--num-experts 4 --moe-layer-freq 1 --first-k-dense-replace 1 --n-shared-experts 2 "
        "--moe-ffn-hidden-size 16 --noop-layers 7 --interleave-sliding-window 8 --use-fused-swiglu"
    ).job.model
    experts = Experts(count=4, top_k=2, ffn=16, gated=True, shared_ffn=32)
    assert [layer.mlp for layer in model.layers] == [LAYER.mlp, *[experts] * 6, None]
    assert [layer.mixer.window for layer in model.layers[:4]] == [8, None, 8, None]


def test_bridge_gemma_sliding_window_pattern(write_config):
    gemma = BRIDGE.replace(
        "  seq_length", "  window_size: 9\n  interleaved_attn_pattern: [3, 1]\n  seq_length"
    )
    windows = [layer.mixer.window for layer in load_job(write_config(gemma)).job.model.layers]
    assert windows == [9, 9, 9, None] * 2


@pytest.mark.parametrize(
    ("vocab_arguments", "vocab", "multiple"),
    [
        ({"vocab_size": 1000, "padded_vocab_size": 1024}, 1000, 128),
        ({"vocab_size": 1024, "padded_vocab_size": 1152}, 1152, 128),  # old tokenizers add a token
        ({"padded_vocab_size": 1001}, 1001, 1),
    ],
)
def test_padded_vocab_size_takes_precedence(vocab_arguments, vocab, multiple):
    sizes = {"num_layers": 8, "hidden_size": 8, "num_attention_heads": 1, "seq_length": 8}
    job = read_job(sizes | vocab_arguments, JOB.partition)
    assert (job.model.vocab, job.workload.vocab_multiple) == (vocab, multiple)
    assert job.partition == JOB.partition


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--num-query-group 4", "Did you mean --num-query-groups"),
        ("--kv-pipe-max-share 4", "Did you mean --kv-pipe-max-shared"),
        ("--strategy tail", "Did you mean --kv-pipe-strategy"),
        ("--json", "before the --"),
        ("--use-flash-attn $MOE_ARGS", "was not expanded"),
        ("--num-experts ${E}", "was not expanded"),
        ("\N{EN DASH}swiglu", "typographic dash"),
        ("-num-experts 4", "has one dash"),
        ("--seq-length", "--seq-length has no value"),
        ("--num-layers 7", "7 layers do not divide evenly over 4"),
        ("--num-layers 1000000000", "from 1 to 4096"),
        ("--global-batch-size 1000000", "from 1 to 16384"),
        ("--global-batch-size 25", "multiple of micro-batch size x DP"),
        ("--recompute-granularity full", "--recompute-method is missing"),
        ("--num-experts 2 --moe-layer-freq [1]*99999*99999", "must be a period"),
        ("--num-experts 2 --moe-layer-freq [exit(0)]", "must be a period"),
        ("--no-rope-freq [0,1]", "covers 2 layers and the model has 8"),
        ("--experimental-attention-variant dsa", "no costs for linear and sparse"),
        ("--hybrid-layer-pattern MG*-", "not for G"),
        ("--hybrid-attention-ratio 0.1", "--hybrid-override-pattern is missing"),
        ("--bert-no-binary-head", "BERT"),
        (f"{UNEVEN} --account-for-loss-in-pipeline-split", "keep one"),
    ],
)
def test_invalid_launch_line_error_names_cause(extra, message):
    with pytest.raises(KVPipeError, match=message):
        load_launch_line(extra)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden-size", "hiden_size", "Did you mean hidden_size"),
        ("num_query_groups", "num_key_value_heads", "Did you mean num_query_groups"),
        ("bf16: true", "lr_decay_stlye: cosine", "Did you mean lr_decay_style"),
        ("bf16: true", "training: {bf16: true}", "training is a section"),
        ("vocab_size: 1_000", "", "vocab_size in .*model.yaml is missing.*--vocab-size"),
        ("seq_length: 32", "seq_length: 8k", "seq_length in .* is '8k'"),
    ],
)
def test_invalid_config_error_names_cause(write_config, old, new, message):
    with pytest.raises(KVPipeError, match=message):
        load_job(write_config(FLAT.replace(old, new)))


def get_feature_names(loaded):
    return [feature.name for feature in loaded.job.unsupported_features]


def test_hidden_dropout_default_by_model_source(write_config):
    config = write_config(FLAT.replace("hidden_dropout: 0", ""))
    assert get_feature_names(load_job(config)) == ["hidden_dropout"]
    overrides = JobOverrides(pp=2, seq_length=8)
    assert get_feature_names(load_job("llama2-7b", [], overrides)) == []
    with_dropout = load_job("llama2-7b", ["--hidden-dropout", "0.1"], overrides)
    assert get_feature_names(with_dropout) == ["hidden_dropout"]


def test_bridge_rampup_batch_size_feature(write_config):
    config = write_config(BRIDGE.replace("train: {", "train: {rampup_batch_size: [8, 8, 99], "))
    assert get_feature_names(load_job(config)) == ["rampup_batch_size"]


def test_mindspeed_checkpoint_format_sets_use_dist_ckpt():
    assert "use_dist_ckpt" not in get_feature_names(load_launch_line("--use-fused-swiglu"))
    legacy = load_launch_line("--use-fused-swiglu --ckpt-format torch")
    assert "use_dist_ckpt" in get_feature_names(legacy)


def test_slices_and_interleave_from_flags_and_yaml(write_config):
    from_flags = load_launch_line("--kv-pipe-repartition slices --kv-pipe-interleave auto")
    config = write_config(f"{FLAT}kv_pipe_repartition: slices\nkv_pipe_interleave: auto")
    assert from_flags.options == load_job(config).options
    assert (from_flags.options.repartition, from_flags.options.interleave) == ("slices", "auto")


def test_bert_tokenizer_adds_note():
    assert "BERT" in load_launch_line("--tokenizer-type BertWordPieceCase").notes[0]


def test_unknown_bridge_key_adds_note(write_config):
    model = "num_layers: 4, hidden_size: 64, num_attention_heads: 4, vocab_size: 128, seq_length: 8"
    loaded = load_job(
        write_config(f"model: {{_target_: a.Provider, {model}, forked_gate: 2, fp8_margin: 0}}")
    )
    assert loaded.notes == ("Not Megatron's arguments, and ignored: forked_gate.",)


def test_fork_argument_adds_note(write_config):
    loaded = load_job(write_config(f"{FLAT}use_forked_kernel: true"))
    assert loaded.job == JOB
    assert "ignored: use_forked_kernel" in loaded.notes[0]


@pytest.mark.parametrize(
    ("model", "line", "overrides", "message"),
    [
        ("llama2-7", "", {}, "Did you mean llama2-7b"),
        ("x" * 5000, "", {}, "neither a file nor a preset"),
        (None, "", {}, "No model is given"),
        (__file__, "", {}, "is a script"),
        ("llama2-7b", "", {"seq_length": 8}, "Add --pp"),
        ("llama2-7b", "", {"pp": 2}, "--seq-length is missing"),
        ("llama2-7b", "", {"pp": 0, "seq_length": 8}, "is 0"),
        ("llama2-7b", "", {"pp": 64, "seq_length": 8}, "more than the model's 32 layers"),
        ("llama2-7b", "--num-layers 8", {"pp": 2}, "--num-layers describes the model"),
        (None, "pretrain_bert.py --num-layers 8", {}, "decoder-only"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_model_or_override_error_names_cause(model, line, overrides, message):
    with pytest.raises(KVPipeError, match=message):
        load_job(model, line.split(), JobOverrides(**overrides))


def test_preset_load_without_torch_and_yaml():
    code = (
        "import sys; from kvpipe_megatron.inputs.job_loader import JobOverrides, load_job;"
        "load_job('llama2-7b', overrides=JobOverrides(pp=8, seq_length=8));"
        "assert not {'torch', 'yaml', 'megatron'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
