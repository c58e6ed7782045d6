"""The language model of examples/distilgpt2_int4.py computes what it says."""

import runpy

import pytest

from support.paths import ROOT


@pytest.mark.slow
def test_the_swapped_model_equals_float32_on_the_same_4_bit_values():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples/distilgpt2_int4.py"))
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 48, "n_head": 2, "vocab_size": 101}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(101, (1, 20))
    int4, rounded = (
        example["swapped"](model, example[layer], 32, with_head=True)
        for layer in ("Int4Linear", "rounded_linear")
    )
    assert sum(isinstance(layer, example["Int4Linear"]) for layer in int4.modules()) == 9
    torch.testing.assert_close(int4(tokens).logits, rounded(tokens).logits, atol=1e-4, rtol=0)
    perplexities = [example["perplexity"](variant, tokens) for variant in (int4, model)]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=0.05)
    assert example["tokens_per_second"](int4, tokens) > 0
