"""What `convert` writes: the spec's bytes, in each dialect's layout, for the right layers."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import blockquant_spec as spec
from blockquant._arrays.torch import TorchBackend
from blockquant.checkpoints import conversion, convert
from support import models
from support.models import BF16, command, config_of, described, load, refusal
from support.paths import run_python

pytestmark = pytest.mark.usefixtures("small_bands")

CT = "compressed-tensors"
OUTPUTS = [
    (CT, "nvfp4", "nvfp4:compressed-tensors"),
    (CT, "mxfp4", "mxfp4:compressed-tensors"),
    (CT, "mxfp6_e2m3", "mxfp6_e2m3:compressed-tensors"),
    (CT, "mxfp8", "mxfp8:compressed-tensors"),
    (CT, "mxfp4:ocp", "mxfp4:ocp"),
    (CT, "nvfp4:nvfuser", "nvfp4:nvfuser"),
    ("modelopt", "nvfp4", "nvfp4:modelopt"),
    ("modelopt", "nvfp4:torchao", "nvfp4:torchao"),
]


def converted(tmp_path, tensors, config=None, shards=1, **options):
    source = models.save(tmp_path / "source", tensors, config, shards)
    return convert(source, tmp_path / "out", **options), tmp_path / "out"


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize(("dialect", "name", "recipe"), OUTPUTS)
def test_quantizing_gives_the_specs_bytes(tmp_path, device, dialect, name, recipe, dtype):
    tensors, config = models.llama(dtype=dtype)
    result, out = converted(
        tmp_path, tensors, config, 3, to=dialect, recipe=name, device=device.name
    )
    assert described(load(out)) == described(models.quantized(tensors, recipe, dialect))
    assert (result.recipe, len(result.layers)) == (recipe, 14)

    index = config_of(out, "model.safetensors.index.json")
    actual = {key: file.name for file in out.glob("*.safetensors") for key in load(file)}
    assert index["weight_map"] == actual
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in load(out).values())


@pytest.mark.parametrize(("dialect", "_", "recipe"), OUTPUTS[:4] + OUTPUTS[6:7])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_decoding_gives_the_specs_values(tmp_path, device, dialect, _, recipe, dtype):
    tensors, config = models.llama(dtype=np.float16)
    declared = config | {"quantization_config": {"quant_method": dialect}}
    stored = models.quantized(tensors, recipe, dialect)
    result, out = converted(
        tmp_path, stored, declared, 3, to="dense", dtype=dtype, device=device.name
    )
    decoded = {
        f"{module}.weight": spec.dequantize(
            models.expected(tensors, module, recipe), dtype or "float16"
        )
        for module in models.projections(tensors)
    }
    assert described(load(out)) == described(tensors | decoded)
    assert (config_of(out), result.notes) == (config | {"dtype": dtype or "float16"}, [])


def test_cupy_gives_the_same_files(tmp_path, gpu):
    pytest.importorskip("cupy", reason="this GPU test needs cupy")
    source = models.save(tmp_path / "source", *models.llama())
    for device, framework in (("cpu", None), ("cuda", "cupy")):
        options = {"device": device, "framework": framework}
        convert(source, tmp_path / device / "nvfp4", **options)
        convert(tmp_path / device / "nvfp4", tmp_path / device / "dense", to="dense", **options)
    assert models.files_in(tmp_path / "cuda") == models.files_in(tmp_path / "cpu")


@pytest.mark.filterwarnings("error")
def test_torch_carries_every_kind_of_array(tmp_path, monkeypatch):
    """The path that a GPU takes, but with torch's CPU tensors."""
    pytest.importorskip("torch")
    source = models.save(tmp_path / "source", *models.llama())
    for name in ("numpy", "torch"):
        if name == "torch":
            monkeypatch.setattr(conversion, "open_device", lambda *_: TorchBackend())
        convert(source, tmp_path / name / "nvfp4")
        convert(tmp_path / name / "nvfp4", tmp_path / name / "dense", to="dense")
    assert models.files_in(tmp_path / "torch") == models.files_in(tmp_path / "numpy")


def test_a_lone_stack_is_only_decoded(tmp_path, device, without_transformers):
    x = np.random.default_rng(1).standard_normal((3, 40, 64), np.float32)
    q, name = spec.quantize(x, "mxfp4"), "model.layers.0.mlp.experts.gate_up_proj"
    stored = {f"{name}_blocks": q.data.reshape(3, 40, 2, 16), f"{name}_bias": x[:, :, 0].copy()}
    stored[f"{name}_scales"] = q.scales.reshape(3, 40, 2)
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    _, out = converted(tmp_path, stored, config, 2, to="dense", device=device.name)
    dense = {name: spec.dequantize(q, BF16).transpose(0, 2, 1), f"{name}_bias": x[:, :, 0]}
    assert described(load(out)) == described(dense)
    with pytest.raises(ValueError, match="gpt-oss mxfp4, for which compressed-tensors has no"):
        convert(tmp_path / "source", tmp_path / "other")


@pytest.mark.parametrize(("factor", "note"), [(2688.0, "was inexact"), (2048.0, "exactly")])
def test_repacking_inverts_the_tensor_scale_and_nothing_else(tmp_path, factor, note):
    codes, scales = np.full((2, 8), 0x77, np.uint8), np.full((2, 1), 448, models.F8)
    divisor = np.array([factor], np.float32)
    stored = {"a.weight_packed": codes, "a.weight_scale": scales, "a.weight_global_scale": divisor}
    result, out = converted(tmp_path, stored, to="modelopt")
    repacked = {"a.weight": codes, "a.weight_scale": scales, "a.weight_scale_2": 1 / divisor[0]}
    assert described(load(out)) == described(repacked)
    assert note in result.notes[0]

    convert(out, tmp_path / "back", to=CT)
    assert described(load(tmp_path / "back")) == described(
        stored | {"a.weight_global_scale": 1 / (1 / divisor)}
    )
    for name in ("source", "out"):
        convert(tmp_path / name, tmp_path / f"dense-{name}", to="dense", dtype="float32")
        values = load(tmp_path / f"dense-{name}")["a.weight"]
        np.testing.assert_allclose(values, 2688 / factor, rtol=2**-23)


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4"])
def test_input_and_cache_scales_follow_a_repack(tmp_path, algorithm):
    tensors, config = models.llama(layers=1)
    stored = models.quantized(tensors, "nvfp4:modelopt", "modelopt")
    stored |= {f"{module}.input_scale": np.float32(0.25) for module in models.projections(tensors)}
    attention = "model.layers.0.self_attn"
    stored |= {f"{attention}.{x}_proj.{x}_scale": np.float32(0.5) for x in "kv"}
    source = models.save(tmp_path / "source", stored, config)
    declared = {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
    (source / "hf_quant_config.json").write_text(json.dumps(declared))

    convert(source, tmp_path / "ct")
    section, repacked = config_of(tmp_path / "ct")["quantization_config"], load(tmp_path / "ct")
    assert repacked[f"{attention}.k_scale"] == 0.5 and section["kv_cache_scheme"]["num_bits"] == 8
    inputs = section["config_groups"]["group_0"]["input_activations"]
    input_scale = repacked.get(f"{attention}.q_proj.input_global_scale")
    if algorithm == "NVFP4":
        assert (input_scale.tolist(), inputs["dynamic"]) == ([4], "local")
    else:
        assert input_scale is inputs is None
    assert not (tmp_path / "ct" / "hf_quant_config.json").exists()

    convert(tmp_path / "ct", tmp_path / "back", to="modelopt")
    back = config_of(tmp_path / "back", "hf_quant_config.json")["quantization"]
    assert back.items() >= declared["quantization"].items()
    assert load(tmp_path / "back")[f"{attention}.v_proj.v_scale"] == 0.5

    assert "dropped 9" in convert(source, tmp_path / "dense", to="dense").notes[0]
    assert load(tmp_path / "dense").keys() == tensors.keys()


@pytest.mark.parametrize("dialect", [CT, "modelopt"])
def test_zero_weights_decode_to_zeros(tmp_path, dialect):
    x = np.array([[0] * 16, [0.01] * 16], BF16)
    _, out = converted(tmp_path, {"a.weight": x, "b.weight": x * BF16(0)}, to=dialect)
    assert convert(out, tmp_path / "dense", to="dense").notes == []
    dense = load(tmp_path / "dense")
    assert not dense["b.weight"].any() and not dense["a.weight"][0].any()
    np.testing.assert_allclose(dense["a.weight"][1].astype("f4"), 0.01, rtol=0.01)


ROLES = {
    "model.layers.0.mlp.experts.3.gate_proj.weight": ((32, 32), None),
    "model.layers.0.mlp.c_fc.weight": ((64, 32), None),
    "encoder.layer.0.attention.output.dense.weight": ((32, 32), None),
    "model.layers.0.mlp.up_proj.weight": ((100, 32), None),
    "model.embed_tokens.weight": ((32, 32), "embedding"),
    "bert.embeddings.token_type_embeddings.weight": ((2, 32), "embedding"),
    "encoder.block.0.relative_attention_bias.weight": ((32, 32), "embedding"),
    "model.tokens.weight": ((100, 32), "embedding"),
    "model.layers.0.self_attn.q_norm.weight": ((4, 32), "norm"),
    "model.layers.0.mlp.gate.weight": ((8, 32), "router"),
    "model.layers.0.mlp.router.weight": ((8, 32), "router"),
    "model.layers.0.mlp.shared_expert_gate.weight": ((1, 32), "router"),
    "model.layers.0.mlp.experts.down_proj": ((2, 32, 32), "not a matrix"),
    "model.layers.0.mixer.A_log": ((32, 32), "not named"),
    "model.layers.0.narrow.weight": ((32, 24), "not a multiple of 16"),
    "model.layers.0.turned.weight": ((32, 64), "transposed"),
    "model.layers.0.turned.bias": ((64,), "bias"),
    "model.layers.0.nothing.weight": ((0, 32), "not a matrix"),
    "lm_head.weight": ((100, 32), "tied"),
}


def test_only_linear_weights_are_quantized(tmp_path):
    tensors = {name: np.ones(shape, BF16) for name, (shape, _) in ROLES.items()}
    result, out = converted(tmp_path, tensors, {"vocab_size": 100}, quantize_head=True)
    written, ignore = load(out), config_of(out)["quantization_config"]["ignore"]
    for name, (shape, reason) in ROLES.items():
        if reason is None:
            assert f"{name}_packed" in written and name not in result.skipped
        else:
            assert reason in result.skipped[name] and (written[name] == tensors[name]).all()
        is_ignored = reason is not None and len(shape) == 2 and name.endswith(".weight")
        assert (name.removesuffix(".weight") in ignore) == is_ignored


@pytest.mark.parametrize("config", [None, {"model_type": "gpt2"}])
def test_conv1d_weights_are_left_alone(capsys, tmp_path, without_transformers, config):
    shapes = {"h.0.attn.c_proj.weight": (32, 32)}
    shapes |= {} if config else {"h.0.attn.c_attn.weight": (32, 96)}
    tensors = {name: np.ones(shape, BF16) for name, shape in shapes.items()}
    source = models.save(tmp_path / "source", tensors, config)
    message = refusal(capsys, "convert", source, tmp_path / "out")
    assert f"no linear weight to quantize: {len(shapes)} x Conv1D" in message


@pytest.mark.parametrize(
    ("options", "count", "noted"),
    [
        ({"include": ["mlp"]}, 33, False),
        ({"include": ["layers.1"]}, 7, False),
        ({"include": ["*.o_proj", "*.down_proj.weight"], "exclude": ["layers.?"]}, 2, False),
        ({"exclude": [r"re:layers\.[0-9]\.", "down_proj"]}, 6, False),
        ({"exclude": ["k_proj"]}, 66, True),
        ({"include": ["*"]}, 77, False),
        ({"quantize_head": True}, 78, False),
    ],
)
def test_choosing_layers(tmp_path, options, count, noted):
    result, out = converted(tmp_path, *models.llama(layers=11), **options)
    assert len(result.layers) == sum(name.endswith("_packed") for name in load(out)) == count
    assert any("cannot fuse" in note for note in result.notes) == noted


def test_the_command_lists_what_it_skipped_and_brings_the_other_files(
    capsys, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    source = models.save(tmp_path / "source", *models.llama(tied=True))
    wanted = {"tokenizer.model": b"\0\1", "tokenizer.json": b"{}", "1_Pooling/config.json": b"[]"}
    unwanted = dict.fromkeys(["pytorch_model.bin", ".git/HEAD", "onnx/a.onnx", "onnx/a.txt"], b"")
    for name, content in (wanted | unwanted).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    status, out, err = command(capsys, "convert", source, tmp_path / "new" / "out")
    assert status == 0 and "0%|" in err
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "model.layers.*.input_layernorm.weight 2 norm" in lines
    assert "Quantized 14 layers: nvfp4:compressed-tensors" in lines
    assert "Note: other weight files were not copied: onnx/a.onnx, pytorch_model.bin" in lines
    files = models.files_in(tmp_path / "new" / "out")
    assert files.items() >= wanted.items()
    assert files.keys() - wanted.keys() == {"config.json", "model.safetensors"}
    assert "lm_head" in json.loads(files["config.json"])["quantization_config"]["ignore"]


def test_one_file_becomes_a_file_or_a_folder(tmp_path):
    tensors, _ = models.llama()
    tensors |= {
        "mask": np.array([-np.inf], np.float16),
        "step": np.array(7),
        "odd": np.ones(3, "u1"),
    }
    save_file(tensors, tmp_path / "a.safetensors", {"author": "Zoë"})
    wanted = described(models.quantized(tensors, "nvfp4:compressed-tensors", CT))
    for name in ("b.safetensors", "folder"):
        convert(tmp_path / "a.safetensors", tmp_path / name)
        assert described(load(tmp_path / name)) == wanted
    with safe_open(tmp_path / "b.safetensors", "numpy") as file:
        metadata = file.metadata()
    assert metadata["author"] == "Zoë"
    section = config_of(tmp_path / "folder")["quantization_config"]
    assert json.loads(metadata["quantization_config"]) == section


def test_the_cpu_needs_no_torch(tmp_path):
    source = models.save(tmp_path / "source", *models.llama())
    script = """if True:
        import sys
        sys.modules["torch"] = None
        from blockquant.cli import main
        source, packed, dense = sys.argv[1:]
        assert main(["convert", source, packed, "--recipe=mxfp8"]) == main(["inspect", packed]) == 0
        assert main(["convert", packed, dense, "--to=dense"]) == main(["report", dense]) == 0
    """
    result = run_python("-c", script, source, tmp_path / "packed", tmp_path / "dense")
    assert result.returncode == 0, result.stderr


def test_memory_does_not_grow_with_the_model(tmp_path):
    """A model of one shard is the hard case, since that shard grows too."""
    script = """if True:
        import re, sys
        from blockquant.checkpoints import convert
        def kilobytes(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = kilobytes("VmRSS")
        source = sys.argv[1]
        convert(source, source + "-nvfp4", threads=2)
        convert(source + "-nvfp4", source + "-modelopt", to="modelopt", threads=2)
        convert(source + "-modelopt", source + "-dense", to="dense", threads=2)
        print(1024 * (kilobytes("VmHWM") - before))
    """
    x = np.random.default_rng(0).standard_normal((2048, 4096), np.float32).astype(BF16)
    for count in (1, 10):
        tensors = {f"layers.{n}.o_proj.weight": x for n in range(count)}
        result = run_python("-c", script, models.save(tmp_path / str(count), tensors))
        assert result.returncode == 0, result.stderr
        least_shard = x.size * 9 // 16
        assert int(result.stdout) <= 2 * x.nbytes + least_shard
