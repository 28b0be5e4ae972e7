"""Compare the shared model with an unshared one whose K and V are replaced by hooks."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache, pipeline

from kvpipe_megatron import KVPipeError
from kvpipe_megatron.hf import get_shared_layers, shared_config
from kvpipe_megatron.hf_config import build_unshared_config
from tests.support.tiny_models import (
    VARIANTS,
    build_shared_model,
    build_tiny_config,
    build_unshared_model,
    generate_tokens,
    register_sharing_hooks,
    save_with_tokenizer,
)

LAYERS = [2, 5, 6]
parametrize_variants = pytest.mark.parametrize("variant", VARIANTS)


def assert_tensors_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def build_model_pair(variant, layers=LAYERS, attention="sdpa"):
    unshared = build_unshared_model(variant)
    unshared.set_attn_implementation(attention)
    return build_shared_model(unshared, layers, attention), register_sharing_hooks(unshared, layers)


def build_left_padded_inputs():
    tokens = generate_tokens()
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    return {"input_ids": tokens, "attention_mask": mask}


@parametrize_variants
@pytest.mark.parametrize("layers", [[], [3], LAYERS, [2, 3, 5]])
@torch.no_grad()
def test_cached_and_uncached_logits_match_reference(variant, layers):
    model, reference = build_model_pair(variant, layers)
    tokens = generate_tokens()
    expected = reference(tokens).logits
    assert_tensors_close(model(tokens, use_cache=False).logits, expected)
    assert_tensors_close(model(tokens, use_cache=True).logits, expected)
    for chunk in (1, 5):
        cache = DynamicCache(config=model.config)
        steps = [model(part, cache=cache).logits for part in tokens.split(chunk, dim=1)]
        assert_tensors_close(torch.cat(steps, dim=1), expected)


@parametrize_variants
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_logits_to_keep_matches_reference(variant, attention):
    model, reference = build_model_pair(variant, attention=attention)
    for inputs in ({"input_ids": generate_tokens()}, build_left_padded_inputs()):
        expected = reference(**inputs).logits
        for keep in (1, 3, 40):
            assert_tensors_close(model(**inputs, logits_to_keep=keep).logits, expected[:, -keep:])
        indices = torch.tensor([7, 5, -1])
        assert_tensors_close(model(**inputs, logits_to_keep=indices).logits, expected[:, indices])


@parametrize_variants
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_logits_to_keep_caches_all_positions(variant, static):
    model, reference = build_model_pair(variant)
    tokens = generate_tokens()
    expected = reference(tokens).logits
    cache = StaticCache(model.config, 20) if static else DynamicCache(config=model.config)
    for start, end in [(0, 4), (4, 11), (11, 12)]:
        logits = model(tokens[:, start:end], cache=cache, logits_to_keep=1).logits
        assert_tensors_close(logits[:, 0], expected[:, end - 1])


@torch.no_grad()
def test_prefill_skips_trailing_shared_layers():
    def count_flops(model):
        with FlopCounterMode(display=False) as counter:
            model.generate(generate_tokens(1, 100), max_new_tokens=1)
        return counter.get_total_flops()

    model, reference = build_model_pair("llama", [4, 5, 6])
    assert count_flops(model) < 0.4 * count_flops(reference)


@torch.no_grad()
def test_hidden_states_and_attentions_cover_all_positions():
    model, reference = build_model_pair("llama", attention="eager")
    tokens = generate_tokens()
    output = model(tokens, logits_to_keep=1, output_hidden_states=True, output_attentions=True)
    assert_tensors_close(
        output.hidden_states, reference(tokens, output_hidden_states=True).hidden_states
    )
    assert [weights.shape for weights in output.attentions] == [(2, 4, 12, 12)] * 6


@parametrize_variants
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate_with_padding_matches_reference(variant, options):
    model, reference = build_model_pair(variant)
    settings = build_left_padded_inputs() | options | {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(**settings), reference.generate(**settings))


def test_speculative_decoding_matches_reference():
    model, reference = build_model_pair("llama")
    tokens = generate_tokens(1, 4).repeat(1, 3)
    speculative = model.generate(tokens, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert torch.equal(speculative, reference.generate(tokens, max_new_tokens=8))


@parametrize_variants
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_with_overlapping_forwards_match_reference(variant, reentrant):
    model, reference = build_model_pair(variant)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for candidate in (model, reference):
        candidate.train()
        losses = [candidate(row, labels=row).loss for row in generate_tokens().split(1)]
        for loss in losses:
            loss.backward()
    expected = dict(reference.named_parameters())
    for name, weight in model.named_parameters():
        assert_tensors_close(weight.grad, expected[name].grad)


@torch.no_grad()
def test_cache_size_with_half_of_layers_shared():
    def count_cache_bytes(model):
        output = model.generate(generate_tokens(), max_new_tokens=2, return_dict_in_generate=True)
        cache_values = [value for layer in output.cache.layers for value in vars(layer).values()]
        return sum(
            value.untyped_storage().nbytes() for value in cache_values if torch.is_tensor(value)
        )

    model, reference = build_model_pair("llama", [2, 4, 6])
    assert 2 * count_cache_bytes(model) == count_cache_bytes(reference) > 0


@parametrize_variants
@torch.no_grad()
def test_save_and_load_round_trip(variant, tmp_path):
    model, _ = build_model_pair(variant)
    save_with_tokenizer(model, tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    names = {name for name, w in weights.items() if w.numel() and ("k_" in name or "v_" in name)}
    assert {int(name.split(".")[2]) + 1 for name in names} == {1, 3, 4}
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.kv_source_layers == [0, 0, 2, 3, 3, 3]
    tokens = generate_tokens()
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert_tensors_close(AutoModel.from_pretrained(tmp_path)(tokens)[0], model.model(tokens)[0])


@parametrize_variants
@pytest.mark.parametrize("is_base_model", [False, True])
def test_original_class_rejects_shared_weights(variant, is_base_model, tmp_path):
    model, reference = build_model_pair(variant)
    if is_base_model:
        model, reference = model.model, reference.model
    model.save_pretrained(tmp_path, max_shard_size=50_000)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(reference).from_pretrained(tmp_path)
    assert not any(type(model).from_pretrained(tmp_path, output_loading_info=True)[1].values())


def test_text_generation_pipeline_matches_unshared(tmp_path):
    def generate_text(model, name):
        generator = pipeline(
            "text-generation", str(save_with_tokenizer(model, tmp_path / name)), device="cpu"
        )
        return generator(["One", "And two"], max_new_tokens=4, do_sample=False, batch_size=2)

    unshared = build_unshared_model("llama")
    for layer in unshared.model.layers[4:]:  # so that sharing these layers changes nothing
        layer.self_attn.o_proj.weight.data.zero_()
    assert generate_text(build_shared_model(unshared, [5, 6]), "shared") == generate_text(
        unshared, "stock"
    )


def test_config_import_without_scipy_and_models():
    program = "import sys, kvpipe_megatron.hf_config; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"scipy", "kvpipe_megatron.hf", "transformers.modeling_utils"} & set(modules)


@parametrize_variants
def test_shared_config_round_trip(variant):
    config = build_tiny_config(variant)
    shared = shared_config(config, [6, 2])
    assert (get_shared_layers(shared), get_shared_layers(config)) == ((2, 6), ())
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    assert build_unshared_config(shared).to_dict() == config.to_dict()


@pytest.mark.parametrize(
    ("layers", "cause"),
    [([1], "no attention layer comes"), ([7], "1 to 6"), ([4], "window"), (["5"], "layer numbers")],
)
def test_shared_config_rejects_invalid_layers(layers, cause):
    with pytest.raises(KVPipeError, match=cause):
        shared_config(build_tiny_config("qwen2"), layers)
