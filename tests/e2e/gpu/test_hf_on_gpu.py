"""Serving, converting and evaluating on a GPU, against the same on the CPU."""

import json

import pytest
import torch
from click.testing import CliRunner

from kvpipe_megatron.cli.main import main
from kvpipe_megatron.tools.train.text_data import load_sample_text
from tests.support.tiny_models import (
    VARIANTS,
    build_shared_model,
    build_unshared_model,
    generate_tokens,
    register_sharing_hooks,
    save_with_tokenizer,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize("variant", VARIANTS)
def test_generate_with_padding_matches_reference(variant):
    unshared, layers = build_unshared_model(variant), [2, 5, 6]
    model = build_shared_model(unshared, layers).cuda()
    tokens = generate_tokens()
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected = register_sharing_hooks(unshared, layers).generate(
        tokens, attention_mask=mask, **settings
    )
    actual = model.generate(tokens.cuda(), attention_mask=mask.cuda(), **settings)
    torch.testing.assert_close(
        actual.logits, expected.logits, atol=1e-4, rtol=1e-4, check_device=False
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_conversion_perplexities_match_cpu(dtype, tmp_path, monkeypatch):
    def invoke_json(line):
        result = CliRunner().invoke(main, f"{line} --json", catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(build_unshared_model("llama"), tmp_path / "stock")
    (tmp_path / "text.txt").write_text(load_sample_text()[:2000].strip(), encoding="utf-8")
    convert = "convert stock --layers 5-6 --calibration text.txt --seq-length 64 --distil-steps 2"
    convert += " --calibration-tokens 1024"
    on_gpu = invoke_json(f"{convert} --dtype {dtype} --out gpu")["steps"]
    on_cpu = invoke_json(f"{convert} --device cpu --out cpu")["steps"]
    assert list(on_gpu) == list(on_cpu)
    for name, step in on_gpu.items():
        assert step["perplexity"] == pytest.approx(on_cpu[name]["perplexity"], rel=0.03)

    evaluate = "eval gpu --text text.txt --seq-length 64 --passkey 400 --trials 2"
    measured, expected = invoke_json(evaluate), invoke_json(f"{evaluate} --device cpu")
    assert measured["perplexity"] == pytest.approx(expected["perplexity"], rel=0.03)
