"""`bt.load` and `bt.quantize_model`, on transformers' models."""

import functools
import importlib.util
import json
import shutil
import warnings

import numpy as np
import pytest

import blockquant as bq
from blockquant.checkpoints import CheckpointError, convert

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

import blockquant.torch as bt  # noqa: E402
from blockquant.checkpoints.dialects import QuantizedLayer  # noqa: E402
from blockquant.torch.layers.packed import PackedMatrix  # noqa: E402
from support import architectures  # noqa: E402
from support.dialects import gptq  # noqa: E402
from support.paths import run_python  # noqa: E402

QUICK = ["llama", "mixtral", "gpt_oss", "t5"]


def swept(names):
    """Each name, on the CPU and on a GPU. Only a few are not slow tests."""
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        return architectures.save(name, tmp_path_factory.mktemp(name))

    with architectures.one_thread():
        yield save


@pytest.fixture
def converted(saved, tmp_path):
    def converted(name, **options):
        convert(saved(name), tmp_path / "q", **options)
        return tmp_path / "q"

    return converted


def logits(model):
    inputs = {key: value.to(model.device) for key, value in architectures.inputs(model).items()}
    with torch.no_grad():
        return model(**inputs).logits.float().cpu()


def decoded(name, folder):
    """The checkpoint's model, dense and in float32, as transformers alone loads it."""
    convert(folder, folder.with_name("dense"), to="dense", dtype="float32", force=True)
    loader = architectures.model_class(name)
    return loader.from_pretrained(folder.with_name("dense"), dtype=torch.float32)


def assert_near(got, want, is_rounded_to_16_bits):
    error = float((got - want).norm() / want.norm())
    assert error < (0.05 if is_rounded_to_16_bits else 0.001)


def packed_bytes(model):
    return sum(m.packed.nbytes for m in model.modules() if isinstance(m, PackedMatrix))


def loaded_without_decoding(folder, monkeypatch, *arguments):
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        kinds = [QuantizedLayer]
        for kind in kinds:
            kinds += kind.__subclasses__()
            patch.setattr(kind, "values", None)
        return bt.load(folder, *arguments)


def assert_loads(name, folder, device, monkeypatch):
    model = loaded_without_decoding(folder, monkeypatch, device.name, "float32")
    assert packed_bytes(model) and not model.training
    if device.name == "cpu":
        return assert_near(logits(model), logits(decoded(name, folder)), False)
    # A GPU rounds x to 16 bits, which can send a token to another expert than the dense model does.
    # So its reference is the CPU's model, which is checked above, with the GPU's arithmetic.
    got, matmul, recipe = logits(model), bq.matmul, bq.matmul_recipe(device.put([1.0]))

    def with_recipe(x, w, bias=None, dtype=None, _=None, *rest):
        return matmul(x, w, bias, dtype, recipe, *rest)

    monkeypatch.setattr(bq, "matmul", with_recipe)
    assert_near(got, logits(bt.load(folder, "cpu", "float32")), True)


@pytest.mark.parametrize("name", swept(architectures.ARCHITECTURES))
def test_every_architecture_gives_the_decoded_models_logits(device, converted, monkeypatch, name):
    assert_loads(name, converted(name), device, monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": recipe} for recipe in ("mxfp4", "fp8", "int4")),
        {"to": "fp8"},
        {"to": "modelopt", "quantize_head": True},
        {"recipe": "mxfp4", "rules": {architectures.SECOND_LAYER: "mxfp8"}},
        {"recipe": "mxfp8", "exclude": [architectures.SECOND_LAYER]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", swept(["mixtral", "nomic_bert", "llama4_text", "qwen3_vl_moe"]))
def test_other_formats(device, converted, monkeypatch, name, options):
    assert_loads(name, converted(name, **options), device, monkeypatch)


def test_gpt_oss_in_its_own_dialect(device, converted, monkeypatch):
    assert_loads("gpt_oss", converted("gpt_oss", to="gpt-oss"), device, monkeypatch)


@pytest.mark.parametrize("dtype", [None, torch.float16, "float32"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_it_generates_in_any_dtype(device, converted, name, dtype):
    folder = converted(name)
    (folder / "generation_config.json").write_text(
        json.dumps({"max_new_tokens": 3, "min_new_tokens": 3, "decoder_start_token_id": 1})
    )
    model = bt.load(folder, device.name, dtype)
    assert str(model.dtype).removeprefix("torch.") in str(dtype or "bfloat16")
    assert_near(logits(model), logits(decoded(name, folder)), True)
    size = model.get_memory_footprint()
    tokens = model.generate(torch.tensor(architectures.TOKENS, device=device.name))
    assert tokens.shape == (1, 4 if name == "t5" else 11)
    assert model.get_memory_footprint() == size


def test_its_memory_and_its_state_dict_are_the_size_of_the_file(converted):
    folder = converted("mixtral")
    model, size = bt.load(folder), (folder / "model.safetensors").stat().st_size
    assert 0.9 * size < model.get_memory_footprint() < 1.1 * size
    save_file(model.state_dict(), folder / "state")
    assert 0.9 * size < (folder / "state").stat().st_size < 1.1 * size
    other = bt.quantize_model(architectures.model_class("mixtral").from_config(model.config))
    other.load_state_dict(load_file(folder / "state"))
    assert torch.equal(logits(other.eval()), logits(model))


def test_it_moves_to_a_gpu_and_back(gpu, converted):
    folder = converted("mixtral")
    model = bt.load(folder)
    on_cpu = logits(model)
    assert torch.equal(logits(model.to("cuda")), logits(bt.load(folder, "cuda")))
    assert torch.equal(logits(model.cpu()), on_cpu)


@pytest.mark.parametrize("name", swept(["llama", "qwen3_moe"]))
def test_it_compiles_as_one_graph(device, converted, name):
    model = bt.load(converted(name), device.name)
    want = logits(model)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_near(logits(model), want, True)


def edited(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_gptq_with_shuffled_groups(device, saved, tmp_path, monkeypatch, name):
    def quantize(tensors):
        for key in [key for key in tensors if "mlp" in key and key.endswith("weight")]:
            rows, inputs = tensors.pop(key).shape[:: -1 if name == "gpt2" else 1]
            groups = gptq.SHUFFLE(np.arange(inputs) // 48)
            case = gptq.case("", rows, groups, module=key.removesuffix(".weight"))
            tensors |= {part: torch.tensor(array) for part, array in case.tensors.items()}

    monkeypatch.setitem(architectures.ARCHITECTURES, "gpt2", (architectures.LM, {}))
    folder = edited(shutil.copytree(saved(name), tmp_path / "q"), quantize)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = gptq.SECTION | {"group_size": 48, "desc_act": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert_loads(name, folder, device, monkeypatch)
    weights = decoded(name, folder).state_dict()
    for path, layer in bt.load(folder, device.name, "float32").named_modules():
        if isinstance(layer, bt.Linear):
            assert torch.equal(layer.weight.cpu() + 0, weights[f"{path}.weight"])


def test_a_quantized_embedding_is_decoded_and_named(converted):
    def quantize_the_embedding(tensors):
        q = bq.quantize(tensors.pop("model.embed_tokens.weight"), "mxfp4")
        tensors["model.embed_tokens.weight_packed"] = q.data
        tensors["model.embed_tokens.weight_scale"] = q.scales

    folder = edited(converted("llama", recipe="mxfp4"), quantize_the_embedding)
    with pytest.warns(UserWarning, match=r"were decoded.*: model\.embed_tokens\.weight$"):
        model = bt.load(folder, dtype="float32")
    assert_near(logits(model), logits(decoded("llama", folder)), False)


def test_a_decoded_weight_that_overflows_is_refused(converted):
    def overflow_the_embedding(tensors):
        q = bq.quantize(tensors.pop("model.embed_tokens.weight") * 2.0**20, "mxfp4")
        tensors["model.embed_tokens.weight_packed"] = q.data
        tensors["model.embed_tokens.weight_scale"] = q.scales

    folder = edited(converted("llama", recipe="mxfp4"), overflow_the_embedding)
    with pytest.raises(CheckpointError, match=r"embed_tokens\S* decodes to NaN or Inf as float16"):
        bt.load(folder, dtype="float16")


def test_rwkv_keeps_dense_the_weights_that_it_rescales(converted, monkeypatch):
    sizes = {"attention_hidden_size": 128, "rescale_every": 1}
    monkeypatch.setitem(architectures.ARCHITECTURES, "rwkv", (architectures.LM, sizes))
    folder = converted("rwkv")
    with pytest.warns(UserWarning, match=r"were decoded.*blocks\.1\.feed_forward\.value\.weight"):
        loaded = bt.load(folder, dtype="float32")
    assert_near(logits(loaded), logits(decoded("rwkv", folder)), False)
    for model in loaded, bt.quantize_model(decoded("rwkv", folder)):
        block = model.rwkv.blocks[1]
        assert isinstance(block.attention.key, bt.Linear) and logits(model).isfinite().all()
        assert type(block.attention.output) is type(block.feed_forward.value) is torch.nn.Linear


def without(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def halved(part):
    def halve(tensors):
        for name in [name for name in tensors if part in name and len(tensors[name]) > 1]:
            tensors[name] = tensors[name][: len(tensors[name]) // 2].clone()

    return halve


def poison(tensors):
    tensors["model.layers.0.self_attn.q_proj.weight_scale"].view(torch.uint8)[0, 0] = 0x7F


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("model.norm"), r"lacks weights that its model needs: model\.norm\.weight"),
        (without("1.self_attn.o_proj"), r"lacks .*1\.self_attn\.o_proj\.weight"),
        (without("1.self_attn.o_proj.weight_scale"), r"1\.self_attn\.o_proj"),
        (without("0.block_sparse_moe.experts.3"), r"layers\.0\.mlp\.experts.* in shape \[3,"),
        (without("0.block_sparse_moe.experts.1"), r"lacks .*0\.block_sparse_moe\.experts\.1$"),
        (without("0.block_sparse_moe.experts.2.w3"), "could not be loaded"),
        (halved("model.norm"), r"model\.norm\.weight in shape \[64\]; its model needs \[128\]"),
        (halved("0.self_attn.o_proj"), r"o_proj\.weight in shape \[64, 128\]"),
        (poison, r"q_proj\.weight_scale has 1 of its \d+ scales NaN"),
    ],
)
def test_no_weight_is_made_up(converted, change, message):
    with pytest.raises(CheckpointError, match=message):
        bt.load(edited(converted("mixtral"), change))


def test_other_errors(converted, monkeypatch):
    folder = converted("llama")
    with pytest.raises(ValueError, match="device is 'mps'"):
        bt.load(folder, "mps")
    with pytest.raises(RuntimeError, match=r"device is 'cuda:99', but torch .* finds \d+ GPUs"):
        bt.load(folder, "cuda:99")
    with pytest.raises(TypeError, match="dtype"):
        bt.load(folder, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"save its state_dict\(\) instead"):
        bt.load(folder).save_pretrained(folder.with_name("again"))

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "alpaca"}))
    with pytest.raises(
        CheckpointError, match=r"type 'alpaca', which transformers .* does not have"
    ):
        bt.load(folder)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(folder / "config.json", folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model\.safetensors is not a safetensors file"):
        bt.load(folder)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'blockquant\[models\]'"):
        bt.load(folder)


IN_MEMORY = ["llama", "gpt_oss", "mixtral", "llama4_text", "falcon", "mamba", "llava", "gpt2"]


@pytest.fixture
def dense(saved, monkeypatch):
    monkeypatch.setitem(architectures.ARCHITECTURES, "gpt2", (architectures.LM, {}))
    return lambda name: architectures.model_class(name).from_pretrained(
        saved(name), dtype="float32"
    )


@pytest.mark.parametrize("name", swept(IN_MEMORY))
def test_a_model_in_memory(device, dense, name):
    model, rounded = bt.quantize_model(dense(name).to(device.name)), dense(name)
    kept = dict(model.named_parameters())
    gone = {key: weight for key, weight in rounded.named_parameters() if key not in kept}
    assert gone and not [key for key in gone if "head" in key or "tower" in key or "router" in key]
    for weight in gone.values():
        is_transposed = name == "gpt2" or (weight.ndim == 3 and name != "mixtral")
        values = weight.data.mT if is_transposed else weight.data
        for matrix in values if weight.ndim == 3 else [values]:
            matrix.copy_(bq.dequantize(bq.quantize(matrix, "nvfp4")))
    assert_near(logits(model), logits(rounded), device.name == "cuda")
    with pytest.raises(ValueError, match="state_dict"):
        model.save_pretrained("unused")


@pytest.mark.parametrize("name", swept(["llama", "gpt_oss", "llama4_text", "gpt2"]))
def test_training_gives_every_parameter_nearly_its_dense_gradient(device, dense, name):
    def gradients(model):
        tokens = torch.tensor(architectures.TOKENS, device=device.name)
        model.to(device.name)(tokens, labels=tokens).loss.backward()
        return {key: p.grad.flatten() for key, p in model.named_parameters() if p.ndim > 1}

    got, want = (
        gradients(bt.quantize_model(dense(name), "mxfp8", training=True)),
        gradients(dense(name)),
    )
    for key in want:
        assert 0.8 < torch.cosine_similarity(got[key], want[key], 0) < 0.99999, key


def test_a_wrapper_or_a_part_of_a_model(dense, tmp_path):
    wrapper = bt.quantize_model(torch.nn.ModuleDict({"inner": dense("llama")}))
    assert not isinstance(wrapper["inner"].lm_head, bt.Linear)
    with pytest.raises(ValueError, match="state_dict"):
        wrapper["inner"].save_pretrained(tmp_path)
    model = dense("llama")
    bt.quantize_model(model.model.layers[0])
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.slow
def test_pickled_experts_run_in_a_new_process(converted, tmp_path):
    model, tokens = bt.load(converted("mixtral")), torch.tensor(architectures.TOKENS)
    torch.save((model, tokens, model(tokens).logits.detach()), tmp_path / "model.pt")
    script = "import torch; model, tokens, want = torch.load('model.pt', weights_only=False)\n"
    script += "torch.set_num_threads(1); assert torch.equal(model(tokens).logits, want)"
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_lesser_faults_and_a_dense_checkpoint_are_warned_of(converted, saved, tmp_path):
    def invert(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight_global_scale"].reciprocal_()

    with pytest.warns(UserWarning, match=r"has 1 x \w+; see `blockquant inspect`"):
        bt.load(edited(converted("llama"), invert))
    with pytest.warns(UserWarning, match="no layer of .* is packed"):
        bt.load(saved("llama")).save_pretrained(tmp_path / "again")
