"""Which layers stay dense or share a scale, and what `convert` says of loaders, without torch."""

import fnmatch
import json
import re

import numpy as np
import pytest

from blockquant.checkpoints import convert, inspect
from blockquant.checkpoints.loaders import outline
from support import models
from support.models import command
from support.paths import run_python


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.setattr(outline, "find_spec", lambda _: None)


def saved(tmp_path, modules, config=None, shape=(32, 32)):
    """Each matrix is twice as large as the one before."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32) / 64
    tensors = {f"{name}.weight": (x * 2**n).astype(models.BF16) for n, name in enumerate(modules)}
    return models.save(tmp_path / "source", tensors, config, shards=min(len(modules), 2))


@pytest.mark.parametrize(
    "siblings",
    [
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "wq_a wkv",
        "wq_a wkv_a_with_mqa",
        "q_a_proj kv_proj",
        "wkv wgate",
        "key_proj value_proj",
        "fc1 fc3",
        "add_q_proj add_k_proj add_v_proj",
        "wq_a wkv wgate",  # wkv is in two groups
        "b_proj forget_gate.f_a_proj g_proj",
    ],
)
def test_siblings_that_a_server_joins_share_a_scale(tmp_path, siblings):
    joined = [f"layers.0.block.{name}" for name in siblings.split()]
    others = ["layers.0.block.o_proj", f"layers.1.block.{siblings.split()[0]}"]
    convert(saved(tmp_path, joined + others), tmp_path / "q")
    tensors = models.load(tmp_path / "q")
    scales = [tensors[f"{module}.weight_global_scale"].item() for module in joined + others]
    assert len(set(scales[:-2])) == 1 and scales[-3] == 2 * scales[-2] == 4 * scales[-1]

    tensors[f"{joined[0]}.weight_global_scale"] *= 2
    altered = models.save(tmp_path / "altered", tensors, models.config_of(tmp_path / "q"))
    assert [finding.kind for finding in inspect(altered).findings] == ["fused_scales_differ"]


SPARED = {
    "vision_tower.encoder.layers.0.mlp.fc1": "tower",
    "model.visual.blocks.0.attn.qkv": "tower",
    "model.audio_tower.layers.0.fc2": "tower",
    "multi_modal_projector.linear_1": "tower",
    "mtp.layers.0.self_attn.o_proj": "prediction layer",
    "model.layers.2.mlp.down_proj": "prediction layer",
    "model.layers.0.patch_merger.merging_layer": "servers keep it dense",
    "model.layers.1.eh_proj": "servers keep it dense",
    "model.layers.0.self_attn.indexer.weights_proj": "servers keep it dense",
}
HEADS = ["lm_head", "model.layers.1.shared_head.head"]


def test_towers_predictors_and_heads_stay_dense_unless_they_are_asked_for(tmp_path):
    config = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "tie_word_embeddings": False}
    source = saved(tmp_path, ["model.layers.0.mlp.down_proj", *SPARED, *HEADS], config)
    result = convert(source, tmp_path / "q")
    assert result.layers == ["model.layers.0.mlp.down_proj"]
    for module, reason in (SPARED | dict.fromkeys(HEADS, "output head")).items():
        assert reason in result.skipped[f"{module}.weight"]
        assert module in models.config_of(tmp_path / "q")["quantization_config"]["ignore"]
    assert set(convert(source, tmp_path / "all", include=["*"]).layers) == {*result.layers, *SPARED}
    assert set(convert(source, tmp_path / "heads", quantize_head=True).layers) > set(HEADS)


def test_a_model_that_is_only_a_vision_encoder_is_quantized(tmp_path):
    modules = ["vision_model.encoder.layers.0.mlp.fc1", "vision_model.encoder.layers.0.mlp.fc2"]
    assert sorted(convert(saved(tmp_path, modules), tmp_path / "q").layers) == modules


@pytest.mark.parametrize("name", ["re:.*", "l[0]*", "l(0|1)?"])
@pytest.mark.parametrize("to", ["compressed-tensors", "modelopt", "fp8"])
def test_an_ignored_name_stands_only_for_itself(tmp_path, name, to):
    source = saved(tmp_path, [name, "l0"], shape=(128, 128))
    convert(source, tmp_path / "q", to=to, include=["l0"])
    section = models.config_of(tmp_path / "q")["quantization_config"]

    def matches(module, entry):
        if to == "modelopt":
            return fnmatch.fnmatchcase(module, entry)
        if to == "fp8" or entry.startswith("re:"):
            return re.match(entry if to == "fp8" else entry[3:], module)
        return module == entry

    entries = section.get("ignore") or section["modules_to_not_convert"]
    assert [m for m in (name, "l0") if any(matches(m, entry) for entry in entries)] == [name]


def test_the_command_ends_with_a_call_that_loads_the_result(capsys, tmp_path):
    source, out = models.save(tmp_path / "source", *models.llama(layers=1)), tmp_path / "it's"
    lines = command(capsys, "convert", source, out, "--recipe=mxfp4")[1].splitlines()
    assert lines[-2].startswith("Wrote ") and not [line for line in lines if "Note" in line]
    assert lines[-1] == f'Load it with transformers.AutoModelForCausalLM.from_pretrained("{out}")'


@pytest.mark.parametrize(
    ("options", "refusing"),
    [
        ({"recipe": "mxfp4"}, []),
        ({"recipe": "nvfp4"}, ["TensorRT-LLM"]),
        ({"recipe": "mxfp8"}, ["TensorRT-LLM", "SGLang"]),
        ({"recipe": "mxfp6_e2m3"}, ["TensorRT-LLM", "SGLang"]),
        ({"recipe": "mxfp8", "activations": "dynamic"}, []),
        ({"recipe": "mxfp6_e2m3", "activations": "dynamic"}, ["SGLang", "vLLM"]),
        ({"to": "modelopt"}, ["transformers"]),
    ],
)
def test_loaders_that_refuse_a_result_are_named(tmp_path, options, refusing):
    source = models.save(tmp_path / "source", *models.llama(layers=1))
    loading = convert(source, tmp_path / "q", **options).loading
    assert [remark.split()[0] for remark in loading.remarks] == refusing
    assert (loading.call is None) == ("transformers" in refusing)


@pytest.mark.parametrize(("stem", "end"), [("model.fp16", "variant='fp16')"), ("consolidated", "")])
def test_the_call_finds_the_files(tmp_path, stem, end):
    source = models.save(tmp_path / "source", *models.llama(layers=1))
    (source / "model.safetensors").rename(source / f"{stem}.safetensors")
    call = convert(source, tmp_path / "q").loading.call
    assert call.endswith(end) if end else call is None


def test_without_torch_what_names_show_is_still_said(tmp_path, no_torch):
    modules = [f"layers.0.mlp.experts.{n}.down_proj" for n in range(2)] + ["layers.0.o_proj"]
    source = saved(tmp_path, modules, {"model_type": "qwen3_moe", "dtype": "float32"})
    unchecked, warning = convert(source, tmp_path / "nvfp4").notes
    assert "not both installed" in unchecked and "not checked" in unchecked
    assert "tensor scale of nvfp4 experts" in warning and "`--recipe mxfp4`" in warning
    assert "dtype='bfloat16'" in convert(source, tmp_path / "mxfp4", recipe="mxfp4").loading.call


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    source = saved(tmp_path, ["layers.0.o_proj"], config)
    (source / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "has no model 'novel'" in convert(source, tmp_path / "q").notes[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_transformers_is_asked_in_another_process(tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "falcon", "hidden_size": 32, "num_attention_heads": 1}
    source = saved(tmp_path, ["transformer.h.0.self_attention.dense"], config)
    program = (
        "import json, sys; from blockquant.checkpoints import convert;"
        "print(json.dumps([convert(*sys.argv[1:]).loading.call, 'torch' in sys.modules]))"
    )
    call, has_torch = json.loads(run_python("-c", program, source, tmp_path / "q").stdout)
    assert "dequantize=True" in call and not has_torch
