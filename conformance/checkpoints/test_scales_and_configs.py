"""The scales around a layer's codes, and what the config says of them."""

import json

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant.checkpoints import convert, inspect
from support import models
from support.dialects import EXPERTS, LAYER, case_named, named, weights
from support.models import BF16, command, config_of, decoded, described, load, refusal

pytestmark = pytest.mark.usefixtures("small_bands", "without_transformers")

CT, ATTENTION = "compressed-tensors", "model.layers.0.self_attn"


def kinds(folder):
    return [(finding.kind, finding.tensor) for finding in inspect(folder).findings]


@pytest.mark.parametrize("dtypes", [("f4", BF16), (BF16, "f2"), ("f2", "f4")], ids=str)
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:compressed-tensors"])
def test_siblings_of_different_dtypes_share_one_tensor_scale(tmp_path, dtypes, recipe):
    q, k = (weights(rows, 32, dtype=dtype) for rows, dtype in zip((8, 4), dtypes, strict=True))
    source = models.save(tmp_path / "source", {"q_proj.weight": q, "k_proj.weight": k})
    convert(source, tmp_path / "out", recipe=recipe)
    written = load(tmp_path / "out")
    assert written["q_proj.weight_global_scale"] == written["k_proj.weight_global_scale"]
    assert kinds(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("name", "dtype", "amax"),
    [
        ("nvfp4", np.float16, 0.008),
        ("nvfp4", np.float16, 0.04),
        ("nvfp4", np.float16, 1e-5),
        ("nvfp4", BF16, 1e-36),
        ("mxfp4", np.float16, 5e-5),
        ("mxfp8", np.float16, 5e-5),
    ],
)
def test_a_bare_name_never_destroys_small_weights(tmp_path, name, dtype, amax):
    x = np.random.default_rng(0).standard_normal((64, 64))
    x = (x * amax / np.abs(x).max()).astype(dtype)
    source = models.save(tmp_path / "source", {"a.weight": x})
    (note,) = convert(source, tmp_path / "bare", recipe=name).notes
    exact, values = x.astype("f8"), decoded(tmp_path / "bare")["a.weight"]
    assert "computed in float32" in note
    assert np.linalg.norm(values - exact) < 0.13 * np.linalg.norm(exact)

    (note,) = convert(source, tmp_path / "full", recipe=f"{name}:{CT}").notes
    assert note.startswith("a lost") and f"--recipe {name} keeps them" in note
    theirs = models.stored_layer("a", spec.quantize(x, f"{name}:{CT}"), CT)
    assert described(load(tmp_path / "full")) == described(theirs)


@pytest.mark.parametrize("amax", [0.05, 1, 2688, 60000])
def test_other_float16_layers_keep_the_librarys_bytes(tmp_path, amax):
    x = np.linspace(-amax, amax, 64).astype(np.float16).reshape(2, 32)
    assert convert(models.save(tmp_path / "s", {"a.weight": x}), tmp_path / "out").notes == []
    theirs = models.stored_layer("a", spec.quantize(x, f"nvfp4:{CT}"), CT)
    assert described(load(tmp_path / "out")) == described(theirs)


def with_fp8_cache(folder, extra, algorithm="FP8"):
    tensors = models.quantized(models.llama(layers=1)[0], "nvfp4:modelopt", "modelopt")
    declared = {"quantization": {"quant_algo": "W4A16_NVFP4", "kv_cache_quant_algo": algorithm}}
    models.save(folder, tensors | named(ATTENTION, **extra))
    (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    return folder


@pytest.mark.parametrize("given", [{"k": 0.5, "v": 0.25}, {"k": 0.5}, {}], ids=str)
def test_cache_scales_get_the_targets_shape_and_are_1_if_missing(tmp_path, given):
    scales = {f"{x}_proj.{x}_scale": np.float32(value) for x, value in given.items()}
    result = convert(with_fp8_cache(tmp_path / "source", scales), tmp_path / "ct")
    assert any("written as 1" in note for note in result.notes) == (len(given) < 2)
    convert(tmp_path / "ct", tmp_path / "back", to="modelopt")
    for x in "kv":
        assert load(tmp_path / "ct")[f"{ATTENTION}.{x}_scale"].tolist() == [given.get(x, 1)]
        assert load(tmp_path / "back")[f"{ATTENTION}.{x}_proj.{x}_scale"].tolist() == given.get(
            x, 1
        )


@pytest.mark.parametrize(
    ("extra", "algorithm", "cause"),
    [
        ({"k_proj.k_bias": np.ones((1, 2, 1, 16), "f4")}, "FP8", "k_bias is a KV cache's bias"),
        ({"k_proj.k_scale": np.float32(1)}, "NVFP4", "only static per-tensor FP8 is repacked"),
    ],
)
def test_another_cache_is_only_decoded(capsys, tmp_path, extra, algorithm, cause):
    source = with_fp8_cache(tmp_path / "source", extra, algorithm)
    assert cause in refusal(capsys, "convert", source, tmp_path / "ct")
    assert decoded(source).keys() == models.llama(layers=1)[0].keys()


@pytest.mark.parametrize("place", ["text_config", "compression_config"])
def test_the_config_is_found_wherever_transformers_finds_it(capsys, tmp_path, place):
    def saved(case):
        inner = {"quantization_config": case.section} if place == "text_config" else case.section
        return models.save(tmp_path / case.name, case.tensors, {place: inner, "dtype": "float32"})

    rotated = saved(case_named(CT, "rotated"))
    assert "transform_config" in refusal(capsys, "convert", rotated, tmp_path / "o", "--to=dense")
    case = case_named("gptq", "version 2")
    assert described(decoded(saved(case))) == described(case.values)
    assert "quant" not in json.dumps(config_of(tmp_path / f"{case.name}-float32"))


@pytest.mark.parametrize(
    ("dialect", "name", "file", "content"),
    [
        ("gptq", "version 2", "quantize_config.json", {"bits": 4, "checkpoint_format": "gptq_v2"}),
        ("awq", "groups of 16", "quant_config.json", {"w_bit": 4, "q_group_size": 16}),
    ],
)
def test_an_older_checkpoint_has_its_config_in_a_file_of_its_own(
    tmp_path, dialect, name, file, content
):
    case = case_named(dialect, name)
    source = models.save(tmp_path / "source", case.tensors, {"dtype": "float16"})
    (source / file).write_text(json.dumps(content), "utf-8-sig")
    assert kinds(source) == [] and described(decoded(source)) == described(case.values)
    assert not (tmp_path / "source-float32" / file).exists()


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("mxfp8", {"num_bits": 8, "group_size": 32}),
        ("mxfp6_e2m3", {"num_bits": 6, "group_size": 32}),
        ("mxfp4", {"num_bits": 4, "group_size": 32}),
        ("fp8", {"num_bits": 8, "group_size": 128}),
        ("nvfp4", None),
        ("int4", None),
    ],
)
def test_dynamic_activations_are_declared_where_the_format_has_them(tmp_path, recipe, expected):
    source = models.save(tmp_path / "source", {"a.weight": weights(128, 128)})
    if expected is None:
        with pytest.raises(ValueError, match="only MX and FP8 layers can have dynamic"):
            convert(source, tmp_path / "out", recipe=recipe, activations="dynamic")
        return
    convert(source, tmp_path / "plain", recipe=recipe)
    convert(source, tmp_path / "direct", recipe=recipe, activations="dynamic")
    convert(tmp_path / "plain", tmp_path / "later", activations="dynamic")
    for name in ("direct", "later"):
        group = config_of(tmp_path / name)["quantization_config"]["config_groups"]["group_0"]
        assert group["input_activations"].items() >= (expected | {"dynamic": True}).items()
        assert described(load(tmp_path / name)) == described(load(tmp_path / "plain"))


@pytest.mark.parametrize("section", [None, {"quant_method": "modelopt", "quant_algo": "NVFP4"}])
@pytest.mark.parametrize(
    ("value", "kind", "tensor"),
    [(None, "missing_input_scale", "weight"), (1e-42, "invalid_tensor_scale", "input_scale")],
)
def test_an_expert_that_calibration_missed_is_found_and_decoded(
    capsys, tmp_path, section, value, kind, tensor
):
    q, tensors = spec.quantize(weights(8, 32), "nvfp4:modelopt"), {}
    for expert, scale in enumerate((0.5, value, 0.25)):
        tensors |= models.stored_layer(module := f"{EXPERTS}.{expert}.down_proj", q, "modelopt")
        tensors |= named(module, input_scale=np.float32(scale)) if scale else {}
    source = models.save(tmp_path / "s", tensors, section and {"quantization_config": section})
    assert kinds(source) == [(kind, f"{EXPERTS}.1.down_proj.{tensor}")]
    assert np.array_equal(decoded(source)[f"{EXPERTS}.1.down_proj.weight"], spec.dequantize(q))
    assert f"{EXPERTS}.1.down_proj" in refusal(capsys, "convert", source, tmp_path / "ct")


@pytest.mark.parametrize(
    ("dialect", "name", "tensor", "change", "kind"),
    [
        ("fp8", "ragged edges", "weight_scale_inv", lambda x: x * np.inf, "nan_scale"),
        ("fp8", "ragged edges", "weight_scale_inv", np.negative, "negative_scale"),
        ("fp8", "E8M0 scales as bytes", "weight_scale_inv", lambda x: x | 0xFF, "nan_scale"),
        ("awq", "groups of 128", "scales", lambda x: x * np.nan, "nan_scale"),
        ("gptq", "desc_act", "g_idx", np.negative, "invalid_group_index"),
        ("gptq", "symmetric", "qzeros", lambda x: x + 0x11111111, "shifted_zero_points"),
    ],
)
def test_inspect_finds_the_faults_of_each_format(tmp_path, dialect, name, tensor, change, kind):
    case, tensor = case_named(dialect, name), f"{LAYER}.{tensor}"
    tensors = case.tensors | {tensor: change(case.tensors[tensor])}
    source = models.save(tmp_path, tensors, {"quantization_config": case.section})
    assert kinds(source) == [(kind, tensor)]


@pytest.mark.parametrize(
    ("destination", "options", "note"),
    [
        ("out", "--recipe nvfp4 --recipe mxfp4", "only the last --recipe, mxfp4, counts"),
        ("out", "--quantize-head", "--quantize-head had no effect"),
        ("out.gguf", "", "out.gguf is a folder of safetensors"),
    ],
)
def test_an_option_that_does_less_than_it_suggests_is_noted(
    capsys, tmp_path, destination, options, note
):
    source = models.save(tmp_path / "source", *models.llama(tied=True))
    status, out, _ = command(capsys, "convert", source, tmp_path / destination, *options.split())
    assert status == 0 and note in out
