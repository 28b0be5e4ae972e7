"""The fits, on tiny models with a known optimum."""

import pytest
import torch

from kvpipe_megatron.conversion import layerwise_fit
from kvpipe_megatron.conversion.activations import ActivationBuffer
from kvpipe_megatron.conversion.distillation import distill_logits
from kvpipe_megatron.conversion.head_maps import (
    get_affine,
    pack_complex_heads,
    set_affine,
    unpack_complex_heads,
)
from kvpipe_megatron.conversion.model_converter import convert_model
from kvpipe_megatron.conversion.ridge import RidgeRegression
from kvpipe_megatron.hf import shared_config
from tests.support.tiny_models import (
    VARIANTS,
    build_shared_model,
    build_unshared_model,
    generate_tokens,
)

CALIBRATION, HELD_OUT = generate_tokens(40, 32).split([32, 8])


@torch.no_grad()
def build_converted_model(original, layers, fit=True):
    """Fit unconditionally: on random tokens, the held-out loss does not measure a fit."""
    model = build_shared_model(original, []).requires_grad_(False)
    if fit:
        sources = shared_config(model.config, layers).kv_source_layers
        layerwise_fit.fit_layers(ActivationBuffer(model, CALIBRATION), 0, sources, model.dtype)
    model.model.share_layers(layers)
    return model


@torch.no_grad()
def compute_kl_divergence(model, original):
    log_probs, target_log_probs = (
        candidate(HELD_OUT).logits.log_softmax(-1) for candidate in (model, original)
    )
    return (target_log_probs.exp() * (target_log_probs - log_probs)).sum(-1).mean().item()


@torch.no_grad()
def copy_transformed_kv(original, source, consumer):
    """Set the K/V of `consumer` to those of `source` with permuted heads and linear maps."""
    source, consumer = original.model.layers[source - 1], original.model.layers[consumer - 1]
    for weight in (*source.self_attn.o_proj.parameters(), *source.mlp.down_proj.parameters()):
        weight.zero_()  # so that both layers have the same input
    consumer.input_layernorm.weight.copy_(source.input_layernorm.weight)
    head_dim = source.self_attn.head_dim
    keys, values = (
        get_affine(linear).unflatten(1, (-1, head_dim)).roll(1, dims=1)
        for linear in (source.self_attn.k_proj, source.self_attn.v_proj)
    )
    key_factors = torch.polar(torch.tensor(1.0), 6 * torch.rand(keys.shape[1], head_dim // 2))
    if hasattr(source.self_attn, "k_norm"):
        for attention in (source.self_attn, consumer.self_attn):
            attention.k_norm.weight.fill_(1)
            attention.q_norm.weight.fill_(1.3)
    else:
        key_factors *= 0.5 + torch.rand(key_factors.shape)
    set_affine(
        consumer.self_attn.k_proj,
        unpack_complex_heads(pack_complex_heads(keys) * key_factors).flatten(1),
    )
    mixing = torch.linalg.qr(torch.randn(head_dim, head_dim))[0]
    set_affine(consumer.self_attn.v_proj, (values @ mixing).flatten(1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_fit_recovers_linearly_transformed_kv(variant):
    original = build_unshared_model(variant)
    copy_transformed_kv(original, source=5, consumer=6)
    model = build_converted_model(original, [6])
    assert compute_kl_divergence(model, original) < 0.01 * compute_kl_divergence(
        build_shared_model(original, [6]), original
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_fit_lowers_divergence_from_original(variant):
    original, layers = build_unshared_model(variant), [3, 5, 6]
    model = build_converted_model(original, layers)
    dropped = build_shared_model(original, layers)
    assert compute_kl_divergence(model, original) < 0.6 * compute_kl_divergence(dropped, original)
    before = original.state_dict()
    changed = {name for name, w in model.state_dict().items() if not torch.equal(w, before[name])}
    assert {name.split(".")[2] for name in changed} == {"1", "2", "3", "4", "5"}


def sample_windows(original):
    """Sample windows from `original`, so that a lower divergence from it means a lower loss."""
    torch.manual_seed(0)
    return original.generate(
        generate_tokens(40, 1), do_sample=True, top_k=5, min_new_tokens=23, max_new_tokens=23
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("is_harmful", [False, True])
def test_conversion_weight_selection_by_loss(variant, is_harmful, monkeypatch):
    if is_harmful:
        solve_update = RidgeRegression.solve_update
        monkeypatch.setattr(RidgeRegression, "solve_update", lambda self: -20 * solve_update(self))
    original, layers = build_unshared_model(variant), [3, 5, 6]
    calibration, held_out = sample_windows(original).split([32, 8])
    model, dropped = (
        build_shared_model(original, []).requires_grad_(False),
        build_shared_model(original, layers),
    )
    losses = convert_model(model, layers, calibration, held_out, dtype=model.dtype)
    assert losses.saved_step == ("dropped" if is_harmful else "fitted")
    expected = [
        candidate(held_out, labels=held_out).loss.item() for candidate in (original, dropped, model)
    ]
    reported = [losses.original, losses.dropped, min(losses.dropped, losses.fitted)]
    assert reported == pytest.approx(expected, rel=1e-5)
    if is_harmful:
        torch.testing.assert_close(model.state_dict(), dropped.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("fit", [False, True])
def test_distillation_lowers_divergence(fit):
    original = build_unshared_model("llama")
    model = build_converted_model(original, [5, 6], fit=fit)
    teacher = ActivationBuffer(build_shared_model(original, []).requires_grad_(False), HELD_OUT)
    for index in range(6):
        teacher.apply_layer(index)
    before = compute_kl_divergence(model, original)
    distill_logits(
        ActivationBuffer(model, HELD_OUT), 0, teacher, model.config.kv_source_layers, steps=100
    )
    assert compute_kl_divergence(model, original) < 0.9 * before


def test_distillation_with_decreased_loss():
    original = build_unshared_model("llama-biased")
    calibration, held_out = sample_windows(original).split([32, 8])
    model = build_shared_model(original, []).requires_grad_(False)
    losses = convert_model(
        model, [5, 6], calibration, held_out, dtype=model.dtype, fit=False, distil_steps=30
    )
    assert (losses.saved_step, losses.fitted) == ("distilled", None)
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(losses.distilled, rel=1e-5)


def test_distillation_with_increased_loss(monkeypatch):
    monkeypatch.setattr("kvpipe_megatron.conversion.distillation.LEARNING_RATE", 50.0)
    original = build_unshared_model("llama-biased")
    calibration, held_out = sample_windows(original)[:8].split([4, 4])
    model = build_shared_model(original, []).requires_grad_(False)
    losses = convert_model(model, [6], calibration, held_out, dtype=model.dtype, distil_steps=2)
    assert losses.saved_step == "fitted"
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(losses.fitted, rel=1e-5)


@pytest.mark.parametrize("learnable", [True, False])
def test_ridge_update_without_validation_gain(learnable):
    torch.manual_seed(0)
    expected = torch.randn(3, 5)
    ridge = RidgeRegression(expected)
    for window in range(4):
        inputs = torch.randn(200, 5)
        ridge.add_window(
            window, inputs, inputs @ expected.T * (1 if learnable or window < 3 else -1)
        )
    torch.testing.assert_close(
        ridge.solve_update(), expected * learnable, rtol=0.06, atol=0.02 * learnable
    )
