"""Several formats in one checkpoint, and going from one format to another."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant.checkpoints import convert, inspect
from support import models
from support.dialects import LAYER, case_named, named, weights
from support.models import command, config_of, decoded, described, load, refusal

pytestmark = pytest.mark.usefixtures("small_bands", "without_transformers")

CT = "compressed-tensors"


@pytest.fixture
def source(tmp_path):
    return models.save(tmp_path / "source", *models.llama(hidden=128, inner=256), shards=2)


def test_the_first_rule_that_matches_wins(capsys, tmp_path, source):
    rules = ["layers.1.mlp=int4", "*.down_proj=mxfp8", "layers.0.*.o_proj=dense", "down_proj=fp8"]
    status, out, _ = command(
        capsys, "convert", source, tmp_path / "out", *(f"--rule={r}" for r in rules)
    )
    assert status == 0 and "'down_proj=fp8_128x128' took none of the layers" in out
    assert inspect(tmp_path / "out").formats == {"nvfp4": 9, "int4": 3, "mxfp8": 1}

    written, tensors = described(load(tmp_path / "out")), load(source)
    for recipe, module in (("int4", "1.mlp"), ("mxfp8", "0.mlp.down"), ("nvfp4", "1.self_attn")):
        convert(source, tmp_path / recipe, recipe=recipe)
        alone = {n: x for n, x in load(tmp_path / recipe).items() if f"layers.{module}" in n}
        assert alone and written.items() >= described(alone).items()
    assert written[f"{LAYER}.weight"] == described(tensors)[f"{LAYER}.weight"]

    section = config_of(tmp_path / "out")["quantization_config"]
    targets = {group["format"]: group["targets"] for group in section["config_groups"].values()}
    assert section["format"] == "mixed-precision" and LAYER in section["ignore"]
    assert targets["nvfp4-pack-quantized"] == ["Linear"]
    assert "model.layers.0.mlp.down_proj" in targets["mxfp8-quantized"]
    assert "model.layers.1.mlp.down_proj" in targets["pack-quantized"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rule q_proj=mxfp8", "takes model.layers.0.self_attn.q_proj but leaves"),
        ("--rule up_proj=dense", "a server joins the two"),
        ("--rule gate_proj=int4 --rule up_proj=int4_g32", "so they need one format"),
        ("--rule v_proj=nvfp4:search", "so they need one format"),
        ("--rule nothing=mxfp8", "'nothing' matches no tensor"),
        ("--rule mlp=mxfp9", "mxfp9"),
        ("--rule mlp=mxfp8 --to modelopt", "modelopt cannot store"),
        ("--rule mlp=mxfp8 --to dense", "a rule was given"),
    ],
)
def test_a_rule_that_cannot_be_kept_is_refused(capsys, tmp_path, source, options, cause):
    assert cause in refusal(capsys, "convert", source, tmp_path / "out", *options.split())


def test_rules_that_agree_may_share_siblings(tmp_path, source):
    convert(source, tmp_path / "out", rules={"gate_proj": "mxfp4", "up_proj": "mxfp4:ocp"})
    assert inspect(tmp_path / "out").formats == {"nvfp4": 10, "mxfp4": 4}


def test_a_block_of_experts_has_one_format(tmp_path):
    names = [f"experts.{n}.{name}_proj.weight" for n in "01" for name in ("gate", "up", "down")]
    source = models.save(tmp_path / "source", dict.fromkeys(names, weights(32, 32)))
    for pattern in ("down_proj", "experts.1"):
        with pytest.raises(ValueError, match="runs as one block of experts"):
            convert(source, tmp_path / "out", rules={pattern: "mxfp8"})


def test_a_rule_reaches_what_a_quantized_source_left_dense(tmp_path, source):
    convert(source, tmp_path / "first", exclude=["self_attn"])
    result = convert(tmp_path / "first", tmp_path / "second", rules={"o_proj": "mxfp8"})
    assert inspect(tmp_path / "second").formats == {"nvfp4": 6, "mxfp8": 2}
    assert not [note for note in result.notes if "twice" in note]
    assert "dense in the source" in result.skipped["model.layers.0.self_attn.q_proj.weight"]


def test_fp8_blocks_have_one_tile(tmp_path):
    small = case_named("fp8", "tiles of 32")
    tensors = small.tensors | {"a.weight": weights(128, 128)}
    source = models.save(tmp_path / "source", tensors, {"quantization_config": small.section})
    with pytest.raises(ValueError, match="fp8 has one tile for all"):
        convert(source, tmp_path / "out", to="fp8", include=["*"])


@pytest.mark.parametrize("first", ["nvfp4", "fp8", "int4"])
@pytest.mark.parametrize("second", ["mxfp4", "int4_g32", "nvfp4:search"])
def test_rounding_again_equals_decoding_first_and_says_so(capsys, tmp_path, source, first, second):
    convert(source, tmp_path / "first", recipe=first)
    if second.startswith(first + ":"):
        assert "is already a" in refusal(
            capsys, "convert", tmp_path / "first", tmp_path / "direct", "--recipe", second
        )
        return
    out = command(capsys, "convert", tmp_path / "first", tmp_path / "direct", "--recipe", second)[1]
    assert "14 of the layers were already quantized, so they are now rounded twice" in out
    convert(tmp_path / "first", tmp_path / "dense", to="dense")
    convert(tmp_path / "dense", tmp_path / "by way of dense", recipe=second)
    assert described(load(tmp_path / "direct")) == described(load(tmp_path / "by way of dense"))


@pytest.mark.parametrize(
    ("dialect", "name", "recipe", "weights"),
    [
        ("awq", "groups of 128", None, {"group_size": 128, "symmetric": False}),
        ("awq", "groups of 16", "int4", {"group_size": 16, "symmetric": False}),
        ("gptq", "symmetric", "int4", {"group_size": 128, "symmetric": True}),
        ("gptq", "whole rows", None, {"strategy": "channel"}),
        ("fp8", "ragged edges", "fp8", {"block_structure": [128, 128]}),
        ("modelopt", "FP8", None, {"strategy": "tensor"}),
    ],
)
def test_codes_are_kept_where_the_format_allows(tmp_path, dialect, name, recipe, weights):
    case = case_named(dialect, name)
    result = convert(case.save(tmp_path / "source"), tmp_path / "out", recipe=recipe)
    (group,) = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert result.action == "repacked" and group["weights"].items() >= weights.items()
    assert described(decoded(tmp_path / "out")) == described(case.values)


@pytest.mark.parametrize("dialect", [CT, "modelopt"])
@pytest.mark.parametrize(("span", "is_exact"), [(0, True), (17, True), (18, False), (60, False)])
def test_mxfp4_goes_into_nvfp4_while_its_scales_span_at_most_17_octaves(
    tmp_path, dialect, span, is_exact
):
    """The siblings share a tensor scale, so it is their span that counts. Zero blocks do not."""
    codes = np.random.default_rng(0).integers(0, 256, (40, 32), np.uint8)
    codes[0, :16], codes[1, :16] = 0, 0x88
    tensors = {}
    for name, exponent in (("gate_proj", 120), ("up_proj", 120 - span)):
        scales = np.full((40, 2), exponent, np.uint8)
        scales[:2, 0] = 254, 0
        tensors |= named(name, weight_packed=codes, weight_scale=scales)
    source = models.save(tmp_path / "source", tensors)
    result = convert(source, tmp_path / "out", to=dialect, recipe="nvfp4")
    note = [note for note in result.notes if "without loss" in note][-1]
    assert ("rounded again" not in note) == is_exact and inspect(tmp_path / "out").findings == []

    before, after = decoded(source), decoded(tmp_path / "out")
    assert np.array_equal(before["gate_proj.weight"], after["gate_proj.weight"])
    least_scale = np.float32(2.0 ** (120 - 127 - 17))
    nearest = spec.E2M1.decode(spec.E2M1.encode(before["up_proj.weight"] / least_scale))
    wanted = before["up_proj.weight"] if is_exact else nearest * least_scale
    assert np.array_equal(after["up_proj.weight"], wanted)


def test_a_quantized_embedding_is_decoded_since_the_config_names_linear_layers(tmp_path):
    q = spec.quantize(weights(40, 64), "mxfp4")
    tensors = models.stored_layer("embed_tokens", q, CT) | models.stored_layer("o_proj", q, CT)
    result = convert(models.save(tmp_path / "source", tensors), tmp_path / "out", to="modelopt")
    assert result.skipped == {"embed_tokens.weight": "embedding"}
    assert np.array_equal(load(tmp_path / "out")["embed_tokens.weight"], spec.dequantize(q))


def test_int4_names_the_group_that_fits_a_width(tmp_path):
    source = models.save(tmp_path / "s", {"a.weight": weights(8, 576), "b.weight": weights(8, 128)})
    assert "int4_g64 takes it" in convert(source, tmp_path / "q", recipe="int4").skipped["a.weight"]
    errors = {}
    for recipe in ("int4_g64", "int4_g64:search"):
        assert convert(source, tmp_path / recipe, recipe=recipe).skipped == {}
        errors[recipe] = np.linalg.norm(decoded(tmp_path / recipe)["a.weight"] - weights(8, 576))
    assert errors["int4_g64:search"] < 0.97 * errors["int4_g64"]


@pytest.mark.parametrize("options", [{"recipe": "int4"}, {"recipe": "fp8"}, {"to": "fp8"}], ids=str)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, options, value):
    x = weights(200, 128)
    x[-1, -1] = value
    with pytest.raises(ValueError, match=r"a\.weight holds NaN or Inf"):
        convert(models.save(tmp_path / "source", {"a.weight": x}), tmp_path / "out", **options)
