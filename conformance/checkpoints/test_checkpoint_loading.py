"""Other tools load what `convert` writes, and see the values of our `dequantize`."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.checkpoints import convert
from support import models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

FORMATS = ("nvfp4", "mxfp4", "mxfp8")
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [[1, 5, 9, 42, 7, 100]]


def loaded(folder, kind=transformers.AutoModelForCausalLM, **options):
    model, problems = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values()), problems
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads wait by spinning, which is very slow beside other test processes."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def assert_weights_are_ours(model, tensors, name):
    weights = model.state_dict()
    recipe = f"{name}:compressed-tensors"
    for key, x in tensors.items():
        if key.endswith("_proj.weight"):
            x = bq.dequantize(
                models.expected(tensors, key.removesuffix(".weight"), recipe), x.dtype
            )
        assert np.array_equal(weights[key].float().numpy(), x.astype(np.float32)), key


@pytest.mark.parametrize("name", [*FORMATS, "mxfp6_e2m3"])
@pytest.mark.parametrize(("shards", "tied"), [(1, True), (3, False)])
def test_transformers_loads_a_small_llama(tmp_path, name, shards, tied):
    tensors, config = models.llama(tied=tied)
    convert(models.save(tmp_path / "source", tensors, config, shards), tmp_path / "q", recipe=name)
    convert(tmp_path / "q", tmp_path / "dense", to="dense")
    at_once = transformers.CompressedTensorsConfig(dequantize=True)
    assert_weights_are_ours(loaded(tmp_path / "q", quantization_config=at_once), tensors, name)

    lazy = loaded(tmp_path / "q")
    assert torch.equal(logits(lazy), logits(loaded(tmp_path / "dense")))
    assert_weights_are_ours(lazy, tensors, name)


@pytest.mark.parametrize("options", [{"quantize_head": True}, {"exclude": ["layers.0.mlp"]}])
def test_transformers_follows_the_choice_of_layers(tmp_path, options):
    convert(models.save(tmp_path / "source", *models.llama()), tmp_path / "q", **options)
    assert_loads_like_its_decoding(tmp_path / "q")


def tiny_model(folder, model_type, kind, **sizes):
    sizes |= {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 128, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def assert_loads_like_its_decoding(folder, kind=transformers.AutoModelForCausalLM):
    convert(folder, folder.parent / "dense", to="dense")
    assert torch.equal(logits(loaded(folder, kind)), logits(loaded(folder.parent / "dense", kind)))


@pytest.mark.parametrize(
    ("model_type", "task"),
    [
        *((name, "MaskedLM") for name in ("bert", "roberta", "distilbert", "albert", "electra")),
        *((name, "CausalLM") for name in ("gpt_neox", "starcoder2", "opt", "phi3", "qwen3")),
    ],
)
def test_transformers_loads_other_families(tmp_path, model_type, task):
    kind = getattr(transformers, f"AutoModelFor{task}")
    convert(tiny_model(tmp_path / "source", model_type, kind), tmp_path / "q")
    assert_loads_like_its_decoding(tmp_path / "q", kind)


def test_experts_load_in_the_format_that_the_note_advises(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    source = tiny_model(tmp_path / "s", "qwen3_moe", transformers.AutoModelForCausalLM, **sizes)
    assert "convert with `--recipe mxfp4`" in convert(source, tmp_path / "noted").notes[0]
    assert convert(source, tmp_path / "q", recipe="mxfp4").notes == []
    assert_loads_like_its_decoding(tmp_path / "q")


def test_compressed_tensors_repacks_our_modelopt_output_as_we_do(tmp_path):
    from compressed_tensors.entrypoints.convert import ModelOptConverter, convert_checkpoint

    source = models.save(tmp_path / "source", *models.llama())
    convert(source, tmp_path / "modelopt", to="modelopt")
    convert(tmp_path / "modelopt", tmp_path / "ours")
    converter = ModelOptConverter.from_pretrained(str(tmp_path / "modelopt"))
    convert_checkpoint(str(tmp_path / "modelopt"), tmp_path / "theirs", converter, max_workers=1)
    ours, theirs = (
        {name: x.tobytes() for name, x in models.load(tmp_path / whose).items()}
        for whose in ("ours", "theirs")
    )
    assert ours == theirs
    assert logits(loaded(tmp_path / "ours")).isfinite().all()


def test_gpt_oss_decodes_as_in_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    q = spec.quantize(np.random.default_rng(0).standard_normal((2, 48, 64), np.float32), "mxfp4")
    blocks, scales = q.data.reshape(2, 48, 2, 16), q.scales.reshape(2, 48, 2)
    stored = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    convert(models.save(tmp_path / "source", stored), tmp_path / "dense", to="dense")
    theirs = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales))
    ours = models.load(tmp_path / "dense")["experts.down_proj"]
    assert np.array_equal(theirs.float().numpy(), ours.astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_transformers_loads_a_hub_model(tmp_path, name):
    from blockquant.checkpoints.sources import open_checkpoint

    convert(HUB_MODEL, tmp_path / "q", recipe=name)
    model, tokenizer = (
        loaded(tmp_path / "q"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "q"),
    )
    with torch.no_grad():
        scores = model(**tokenizer("One, two, three, four,", return_tensors="pt")).logits
    assert tokenizer.decode(scores[0, -1].argmax()) == " five"
    assert_weights_are_ours(model, models.load(open_checkpoint(HUB_MODEL).path), name)
