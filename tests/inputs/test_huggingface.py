import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.huggingface.config import read_huggingface_model
from kvpipe_megatron.planning.cost.flops import compute_sublayer_costs
from kvpipe_megatron.planning.estimate import estimate
from kvpipe_megatron.planning.hardware import parse_hardware
from kvpipe_megatron.planning.job import Job, Workload
from kvpipe_megatron.planning.model import Attention, Experts, LatentAttention, Mamba, Mlp
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.planner import make_plan
from kvpipe_megatron.planning.presets import PRESETS
from kvpipe_megatron.planning.sharing import find_unshareable_layers


def read_model(model_type, **keys):
    return read_huggingface_model({"model_type": model_type, **keys}, "llama2-7b")[0]


def read_windows(model_type, **keys):
    return [
        layer.mixer.window for layer in read_model(model_type, num_hidden_layers=6, **keys).layers
    ]


def read_moe_layer_numbers(model_type, **keys):
    layers = read_model(model_type, num_hidden_layers=6, **keys).layers
    return [number for number, layer in enumerate(layers, 1) if isinstance(layer.mlp, Experts)]


# The weights in matrices of the model that transformers 5.27 builds from its default config.
@pytest.mark.parametrize(
    ("model_type", "weights"),
    [
        ("llama", 6_738_149_376),
        ("granite", 6_738_149_376),
        ("olmo2", 6_888_095_744),
        ("glm4", 9_399_435_264),
        ("gpt_neox", 20_551_041_024),
        ("phi3", 3_820_879_872),
        ("mistral", 7_241_465_856),
        ("mixtral", 46_702_526_464),
        ("olmoe", 13_361_479_680),
        ("qwen2", 12_049_186_816),
        ("qwen3", 12_049_186_816),
        ("qwen3_moe", 15_350_628_352),
        ("gemma", 8_537_505_792),
        ("gemma2", 2_614_099_968),
        ("gemma3_text", 2_628_403_200),
        ("gpt_oss", 116_788_838_400),
        ("glm4_moe", 103_480_819_712),
        ("deepseek_v3", 671_025_397_760),
        ("jamba", 51_565_690_880),
        ("gpt2", 123_532_032),
        ("t5", 60_489_728),
    ],
)
def test_missing_sizes_use_transformers_defaults(model_type, weights):
    model = read_model(model_type)
    sublayers = [
        sublayer
        for layer in model.layers
        for sublayer in compute_sublayer_costs(layer, model.hidden, 1)
    ]
    embedding_weights = model.hidden * model.vocab * (1 if model.tied_embeddings else 2)
    assert (
        embedding_weights
        + sum(sublayer.weights + sublayer.expert_weights for sublayer in sublayers)
        == weights
    )


def test_llama_defaults_match_preset():
    assert read_model("llama", architectures=["LlamaForCausalLM"]) == PRESETS["llama2-7b"]


def test_nested_text_config_uses_defaults_with_note():
    text = {"hidden_size": 640, "num_hidden_layers": 12, "sliding_window": 64}
    document = {"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 1}}
    model, notes = read_huggingface_model(document, "gemma")
    assert (model.hidden, model.vocab, model.tied_embeddings) == (640, 262208, True)
    assert model.layers[5].mixer == Attention(heads=8, kv_heads=4, head_size=256)
    assert sorted(find_unshareable_layers(model)) == [1, 6, 7, 12]
    assert "num_attention_heads 8" in notes[1]


@pytest.mark.parametrize(
    "architecture", ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
)
@pytest.mark.parametrize("labels", [{}, {"num_labels": 5}, {"id2label": {"0": "score"}}])
def test_classifier_width_matches_transformers(architecture, labels):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 8, "vocab_size": 8}
    config = transformers.LlamaConfig(**sizes, **labels)
    *_, head = getattr(transformers, f"Llama{architecture}")(config).children()
    model = read_model("llama", architectures=[f"Llama{architecture}"], **labels)
    assert model.num_labels == head.out_features


@pytest.mark.parametrize(
    ("model_type", "architecture", "text_architecture", "num_labels"),
    [
        ("gpt2", "GPT2LMHeadModel", None, None),
        ("t5", "T5WithLMHeadModel", None, None),
        ("qwen2", "Qwen2Model", None, 0),
        ("qwen2", "Qwen2ForRewardModel", None, 1),
        ("gemma3_text", "Gemma3TextModel", None, 0),
        ("gemma3_text", "Gemma3ForSequenceClassification", "Gemma3ForCausalLM", 2),
        ("qwen2", "LlavaForConditionalGeneration", "Qwen2Model", None),
        ("qwen2", "CustomChatModel", "Qwen2ForCausalLM", None),
    ],
)
def test_architecture_selects_head(model_type, architecture, text_architecture, num_labels):
    text_config = text_architecture and {"architectures": [text_architecture]}
    model = read_model(model_type, architectures=[architecture], text_config=text_config)
    assert model.num_labels == num_labels


@pytest.mark.parametrize("architecture", ["LlamaForSequenceClassification", "LlamaModel"])
def test_model_without_lm_head_keeps_even_partition(architecture):
    model = read_model("llama", architectures=[architecture], vocab_size=128256)
    workload = Workload(seq_length=8192, microbatches=16)
    job = Job(model=model, workload=workload, partition=Partition.even(32, 8))
    plan = make_plan(job, PlanOptions(max_shared=0, hardware=parse_hardware("h200")))
    assert plan.partition == job.partition
    assert estimate(plan).fir == pytest.approx(1, abs=1e-4)
    first, middle, *_, last = (rank.state for rank in estimate(plan).memory)
    assert first > 1.5 * middle
    assert last == pytest.approx(middle, rel=1e-4)


def test_sliding_windows_by_family():
    assert read_windows("mistral") == [4096] * 6
    assert read_windows("mistral", sliding_window=None) == [None] * 6
    assert read_windows("llama", sliding_window=8) == [None] * 6
    assert read_windows("qwen2", sliding_window=8, max_window_layers=4) == [None] * 6
    qwen = {"sliding_window": 8, "max_window_layers": 4, "use_sliding_window": True}
    assert read_windows("qwen2", **qwen) == [None] * 4 + [8] * 2
    assert read_windows("gemma2", sliding_window=8) == [8, None] * 3
    assert (
        read_windows("gemma3_text", sliding_window=8, sliding_window_pattern=3) == [8, 8, None] * 2
    )
    layer_types = ["full_attention", "sliding_attention"] * 3
    assert read_windows("gpt_oss", layer_types=layer_types) == [None, 128] * 3


def test_null_size_is_derived():
    mixer = read_model("qwen3", num_attention_heads=64, num_key_value_heads=None).layers[0].mixer
    assert mixer == Attention(heads=64, kv_heads=64, head_size=128)
    assert read_model("deepseek_v3", q_lora_rank=None).layers[0].mixer.query_rank is None


@pytest.mark.parametrize("name", ["num_experts", "num_local_experts", "n_routed_experts"])
def test_num_experts_aliases(name):
    assert read_model("mixtral", **{name: 5}).layers[0].mlp.count == 5


def test_moe_layers_by_family():
    assert read_moe_layer_numbers("deepseek_v3") == [4, 5, 6]
    assert read_moe_layer_numbers("deepseek_v3", first_k_dense_replace=1, moe_layer_freq=2) == [
        3,
        5,
    ]
    assert read_moe_layer_numbers("qwen3_moe", decoder_sparse_step=2, mlp_only_layers=[3]) == [2, 6]
    assert read_moe_layer_numbers("jamba") == [2, 4, 6]
    deepseek = read_model("deepseek_v3")
    assert isinstance(deepseek.layers[0].mixer, LatentAttention)
    assert (deepseek.mtp_layers, deepseek.layers[-1].mlp.shared_ffn) == (1, 2048)


def test_nemotron_h_single_block_layers():
    model = read_model("nemotron_h", hybrid_override_pattern="M*-E", attention_head_dim=64)
    blocks = [layer.mixer or layer.mlp for layer in model.layers]
    assert list(map(type, blocks)) == [Mamba, Attention, Mlp, Experts]
    assert (blocks[1].head_size, blocks[2].gated) == (64, False)
    layer_types = ["mamba", "attention", "mlp", "moe"]
    assert read_model("nemotron_h", layers_block_type=layer_types, head_dim=64) == model


def test_t5_encoder_precedes_decoder():
    layers = read_model(
        "t5", num_layers=2, num_decoder_layers=1, feed_forward_proj="gated-gelu"
    ).layers
    assert [layer.mixer.causal for layer in layers] == [False, False, True]
    assert [bool(layer.cross_attention) for layer in layers] == [False, False, True]
    assert layers[0].mlp.gated


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("rwkv", {"hidden_size": 8}, "'rwkv' is not supported"),
        (None, {"architectures": ["LlamaForCausalLM"]}, "model_type is missing"),
        ("llama", {"architectures": ["DeciLMForCausalLM"]}, "'DeciLMForCausalLM' is not supported"),
        ("llama", {"architectures": "LlamaForCausalLMEagle3"}, "Eagle3' is not supported"),
        ("llama", {"architectures": ["LlamaModel", "LlamaForCausalLM"]}, "different heads"),
        ("llama", {"num_local_experts": 8}, "num_local_experts is set"),
        ("llava", {"text_config": {"model_type": "rwkv"}}, "'rwkv' is not supported"),
        ("llama", {"num_hiden_layers": 8}, "Did you mean num_hidden_layers"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "4k"}, "hidden_size is '4k'"),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 4096"),
        ("llama", {"num_key_value_heads": 5}, "5 equal K/V groups"),
        ("mixtral", {"num_experts": 4, "num_local_experts": 8}, "keep one"),
        ("gemma2", {"layer_types": ["linear_attention"]}, "'linear_attention' is not supported"),
        ("gemma2", {"layer_types": ["full_attention"]}, "covers 1 layers"),
        ("deepseek_v2", {}, "num_experts_per_tok is missing"),
        ("nemotron_h", {}, "hybrid_override_pattern is missing"),
    ],
)
def test_invalid_config_error_names_key(model_type, keys, message):
    with pytest.raises(KVPipeError, match=message):
        read_model(model_type, **keys)
