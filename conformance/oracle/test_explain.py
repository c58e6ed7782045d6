"""`explain` and `check` name what was planted, and nothing else."""

import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant_spec as spec
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.layouts import SCALE_LAYOUTS
from blockquant_spec.casts.recipes import CHOICES, SCALE_RULES
from blockquant_spec.oracle import clusters
from blockquant_spec.oracle.probes import probes
from support.cases import BFLOAT16, DISTINCT_RECIPES

# The departures that are planted in the stored bytes, not in the recipe.
STORAGE = ("scale_bias", "scale_layout", "padding", "nibble_order", "tensor_scale")


def normal(shape=(200, 320), dtype=BFLOAT16):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def explained(x, q, recipe=None, **changes):
    arguments = {"data": q.data, "scales": q.scales, "tensor_scale": q.tensor_scale, **changes}
    return spec.explain(x, recipe=recipe or q.recipe, **arguments)


def swapped(data):
    return data >> 4 | data << 4


def same_blocks(p, q):
    return np.array_equal(p.data, q.data) and np.array_equal(p.scales, q.scales)


def recipes_that_give(x, q):
    """By brute force."""
    named = [r for r in spec.RECIPES.values() if r.element == q.recipe.element]
    others = [spec.quantize(x, r) for r in named if r.block == q.recipe.block]
    same = [p for p in others if same_blocks(p, q) and np.all(p.tensor_scale == q.tensor_scale)]
    return {p.recipe.name for p in same}


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES, ids=str)
def test_lists_every_recipe_that_gives_the_bytes(recipe):
    for x in (normal((40, 150)), normal((40, 256), np.float32)):
        q = spec.quantize(x, recipe)
        r = explained(x, q)
        assert set(r.recipes) == recipes_that_give(x, q)
        assert (r.matches, r.differences, r.reproducer) == (True, [], None)


@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("nvfp4", "128x4"), ("mxfp6_e2m3", "8x4"), ("mxfp8_2d", "amd"), ("fp8_128x128", "mn_major")],
)
def test_recognises_layouts(recipe, layout, direction):
    x = normal((271, 333))
    q = spec.quantize(x, recipe, direction=direction, scale_layout=layout)
    r = explained(x, q, direction=direction)
    assert (r.matches, r.scale_layout) == (True, layout)
    r = explained(x, q, direction=direction, scale_layout="linear")
    assert r.differences == ["scale_layout"]


# The Recipe fields that each departure in arithmetic covers.
def fields_of(departure, recipe):
    two_level = recipe.scale_format == "e4m3"
    return {
        "scale_rule": ["min_scale", "zero_scale", "square"] + ["scale_rule"] * (not two_level),
        "operation_order": ["apply", "work_dtype"] + ["scale_rule"] * two_level,
        "tensor_scale": ["tensor_rule"],
        "ties": ["ties"],
        "zero_sign": ["zero_sign"],
    }.get(departure, [])


@cache
def telling_input(recipe, dtype):
    """Lines and blocks that do not fill the swizzle's atoms, so that it has padding."""
    inputs = probes(recipe, [dtype])
    name = "ties1" if recipe.tensor_rule else "ties"
    return inputs[f"{name}_{dtype}"][:150, : 7 * recipe.block]


@st.composite
def planted(draw):
    """A named recipe, x, the recipe with departures in arithmetic, and departures in storage."""
    base = draw(
        st.sampled_from([r for r in DISTINCT_RECIPES if r.element.bits == 4] * 3 + DISTINCT_RECIPES)
    )
    x = telling_input(base, draw(st.sampled_from(["float32", "bfloat16"])))
    possible = ["scale_rule", "ties", "zero_sign", "scale_bias", "scale_layout", "padding"]
    possible += ["nibble_order"] * (base.element.bits == 4)
    possible += ["operation_order", "tensor_scale"] * (base.scale_format == "e4m3")
    names = draw(st.lists(st.sampled_from(possible), min_size=1, max_size=2, unique=True))
    recipe = base
    for name in (name for name in names if name not in STORAGE):
        options = [
            (field, value)
            for field in fields_of(name, base)
            for value in CHOICES[field]
            if value not in (getattr(base, field), "x*m")
            if field != "scale_rule" or SCALE_RULES[value] == base.scale_format
            if field not in ("square", "work_dtype")
            if base.tensor_rule or field not in ("min_scale", "zero_scale")
        ]
        if options:
            recipe = recipe.replace(**dict([draw(st.sampled_from(options))]))
    return base, x, recipe, [name for name in names if name in STORAGE]


def misstored(q, departures, draw):
    data, scales, tensor_scale = q.data, q.scales, q.tensor_scale
    is_float = scales.dtype == np.float32
    if "nibble_order" in departures:
        halves = q.codes().reshape(len(data), -1, 2, q.recipe.block // 2)
        data = draw(st.sampled_from([swapped(data), halves[:, :, 0] | halves[:, :, 1] << 4]))
    if "tensor_scale" in departures:
        tensor_scale = draw(st.sampled_from([1 / tensor_scale, 3 * tensor_scale]))
    if "scale_bias" in departures:
        offset = draw(st.sampled_from([-127, -2, -1, 1, 8]))
        scales = (
            scales * np.float32(2.0 ** (offset % 9 + 1))
            if is_float
            else scales + np.uint8(offset % 256)
        )
    if "padding" in departures:
        layout = "mn_major" if is_float else "128x4"
        store = SCALE_LAYOUTS[layout].store
        scales = np.where(store(np.ones_like(scales)), store(scales), scales.dtype.type(127))
    elif "scale_layout" in departures:
        scales = scales.T.copy()
    # With padding too, the departure is from the layout that is claimed.
    claimed = "linear" if {"padding", "scale_layout"} <= set(departures) else None
    return {"data": data, "scales": scales, "tensor_scale": tensor_scale, "scale_layout": claimed}


@given(planted(), st.data())
def test_names_the_planted_departures_or_an_equivalent_set(case, data):
    base, x, recipe, storage = case
    q = spec.quantize(x, recipe)
    r = explained(x, q, base, **misstored(q, storage, data.draw))
    if not storage:
        assert set(r.recipes) == recipes_that_give(x, q)
    if r.recipes:
        assert set(storage) <= {"tensor_scale"} and same_blocks(spec.quantize(x, r.recipes[0]), q)
        return

    # No more departures than were planted, and the base itself unless another needs fewer.
    changed = [field for field in CHOICES if getattr(recipe, field) != getattr(base, field)]
    assert len(r.differences) <= len(changed) + len(storage) - (r.nearest != base.name)
    for name in {*STORAGE, "unexplained"} - {"tensor_scale"}:
        assert (name in r.differences) == (name in storage)
    assert ("tensor_scale" in r.differences) >= ("tensor_scale" in storage)

    # The named departures suffice to get from the nearest recipe to these bytes.
    nearest = spec.recipe(r.nearest)
    fields = [field for name in r.differences for field in fields_of(name, base)]
    rebuilt = nearest.replace(**{field: getattr(recipe, field) for field in fields})
    assert same_blocks(spec.quantize(x, rebuilt), q)


def test_counts_and_reproducer():
    x = np.zeros((2, 64), np.float32)
    x[:, ::32], x[1, 35], x[1, 36] = 6, 2.5, 5
    q = spec.quantize(x, spec.recipe("mxfp4").replace(ties="away", scale_rule="floor"))
    x[0, 0] = 7  # which saturates, so that no recipe that rounds its scale up gives these bytes
    r = explained(x, q, "mxfp4")
    assert (r.recipes, r.differences, r.nearest) == ([], ["ties"], "mxfp4")
    assert (r.differing_codes, r.codes, r.differing_scales, r.scales) == (2, 128, 0, 4)
    block = r.reproducer
    assert (block.place, block.step, block.inputs[3:5]) == ("x[1, 32:64]", "rounding", [2.5, 5])
    assert (block.expected_codes[3:5], block.observed_codes[3:5]) == ([4, 6], [5, 7])
    assert "2.5 * 1.0 = 2.5, a tie, which gives 0x4 (2.0), but the code is 0x5 (3.0)" in str(r)
    assert json.loads(json.dumps(r.as_dict(), allow_nan=False))["differences"] == ["ties"]


def test_five_departures_at_once():
    x = normal()
    x[:, 7] = 0
    q = spec.quantize(x, spec.recipe("mxfp4").replace(ties="away", zero_sign="not_positive"))
    r = explained(x, q, "mxfp4", data=swapped(q.data), scales=(q.scales + 1).T.copy())
    assert set(r.differences) == {"ties", "zero_sign", "nibble_order", "scale_bias", "scale_layout"}


def test_a_departure_in_one_block_of_many():
    x = normal((1024, 1024), np.float32)
    x[1000, 992:994] = 6, 2.5
    r = explained(x, spec.quantize(x, spec.recipe("mxfp4").replace(ties="away")), "mxfp4")
    assert (r.differences, r.differing_codes) == (["ties"], 1)


def test_an_exponent_that_is_off_with_codes_that_follow():
    x = normal()
    q = spec.quantize(x, "mxfp8:ocp")
    codes = (x / 2.0 ** (q.scales.repeat(32, 1) - 119.0)).astype("f4")
    r = explained(x, q, data=spec.E4M3.encode(codes), scales=q.scales + 8)
    assert r.differences == ["scale_bias"] and "+8, and the codes follow" in str(r)


def test_tensor_scales():
    x = normal()
    q = spec.quantize(x, "nvfp4:torchao")
    r = explained(x, q, tensor_scale=1 / q.tensor_scale)
    ((name, detail),) = r.departures
    assert name == "tensor_scale" and "an encode factor, not a decode factor" in detail
    assert explained(x, q, tensor_scale=None).matches

    one_level = spec.quantize(x, "nvfp4:torchao", decode_scale=1.0)
    assert explained(x, one_level, tensor_scale=None).differences == ["tensor_scale"]
    calibrated = spec.quantize(x, "nvfp4", amax=11.0)
    r = explained(x, calibrated)
    assert (r.differences, r.reproducer.step) == (["tensor_scale"], "tensor scale")
    assert explained(x, calibrated, amax=11.0).matches
    assert explained(x, one_level, decode_scale=1.0).matches


def test_hadamard_and_composed_recipes():
    x, recipe = normal((64, 48)), spec.recipe("nvfp4").replace(ties="away", name="mine")
    q = spec.quantize(x, recipe, direction="transpose", hadamard="transpose")
    assert "mine" in explained(x, q, direction="transpose", hadamard_signs=0xD7E8).recipes


def test_spare_bits_and_padded_linear_scales():
    x = normal((5, 33))
    q = spec.quantize(x, "mxfp4")
    dirty = q.data.copy()
    dirty[:, -1] |= 0xF0
    assert explained(x, q, data=dirty).differences == ["padding"]
    assert explained(x, q, scales=np.pad(q.scales, ((0, 123), (0, 2)))).differences == ["padding"]


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "mxfp8", "fp8_1x128"])
@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[192:], "only in rows 192 to 199, the tail after the last multiple of 64"),
        (np.s_[:, 0], "only in columns 0 to "),
        (np.s_[:, 0], "only at positions 0"),
        (np.s_[3::8], "only in row 3 and at steps of 8 rows"),
        (np.s_[77, 5], "only in row 77"),
        (np.s_[:], "in no pattern"),
    ],
)
def test_damage_is_unexplained_and_located(recipe, where, words):
    x = normal(dtype=np.float32)
    q = spec.quantize(x, recipe)
    q.data[where] ^= np.random.default_rng(1).integers(1, 256, q.data[where].shape, np.uint8)
    r = explained(x, q)
    assert (r.recipes, r.differences, r.nearest) == ([], ["unexplained"], recipe)
    assert any(words in cluster for cluster in r.clusters), r.clusters


@pytest.mark.parametrize("scales", [np.zeros_like, np.flip, lambda s: np.full_like(s, 126)])
def test_wrong_scales_are_not_guessed_at(scales):
    x = normal()
    q = spec.quantize(x, "mxfp4")
    assert explained(x, q, scales=scales(q.scales)).differences == ["unexplained"]


def test_a_departure_beside_damage():
    x = normal()
    q = spec.quantize(x, "nvfp4")
    q.data[-2:] = 0
    r = explained(x, q, data=swapped(q.data))
    assert r.differences == ["nibble_order", "unexplained"]
    assert "rows 198 to 199" in r.clusters[0] and "never written" in r.clusters[-1]


def test_a_wrong_question_is_pointed_out():
    x = normal((256, 256))
    r = explained(x, spec.quantize(x, "nvfp4:fast", direction="transpose"), "nvfp4")
    assert r.notes == ["In direction 'transpose', these are the bytes of nvfp4:fast."]
    r = explained(x, spec.quantize(x, "mxfp8_e5m2:torchao-ceil"), "mxfp8")
    assert r.notes == ["In direction 'row', these are the bytes of mxfp8_e5m2:torchao-ceil."]


def test_two_clusters_at_once():
    x = normal((500, 512))
    q = spec.quantize(x, "nvfp4")
    q.data[448:] = 0
    q.scales[:, 10] += 1
    rows, columns = explained(x, q).clusters[:2]
    assert "79% of the wrong blocks, in rows 448 to 499, the tail" in rows
    assert "24% of the wrong blocks, in columns 160 to 175" in columns


def test_special_values_are_located():
    x = normal()
    x[3, 3], x[50, 99] = np.nan, np.inf
    q = spec.quantize(x, "mxfp4")
    q.scales[q.scales == 255] = 0
    r = explained(x, q)
    assert r.differences == ["unexplained"] and "only in blocks that hold NaN or Inf" in r.clusters
    assert "gets the scale 0xff" in r.reproducer.detail
    assert "nan" in r.as_dict()["reproducer"]["inputs"]


def test_mismatches_past_two_to_the_31():
    geometry = Geometry(spec.recipe("fp8_1x128"), 65600, 32768)
    wrong = np.zeros((geometry.lines, geometry.blocks), bool)
    wrong[65536:] = True
    assert "past element 2^31" in clusters.locations(wrong, geometry)[0]
    wrong[65000] = True
    assert not any("2^31" in place for place in clusters.locations(wrong, geometry))


def test_takes_other_forms_of_the_same_bytes():
    x = normal((3, 4, 64))
    q = spec.quantize(x, "mxfp4")
    for data in (
        q.data.ravel(),
        q.data.reshape(3, 4, 2, 16),
        q.codes().view(ml_dtypes.float4_e2m1fn),
    ):
        assert explained(x, q, data=data, scales=q.scales.view(ml_dtypes.float8_e8m0fnu)).matches
    q = spec.quantize(x, "mxfp6_e3m2")
    assert explained(x, q, data=q.codes()).matches


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"data": np.zeros((4, 32), np.uint8)}, ValueError, r"\(4, 32\); expected \(4, 16\) bytes"),
        ({"data": np.zeros((16, 4), np.uint8)}, ValueError, r"expected \(4, 16\)"),
        ({"data": np.zeros((4, 4), np.int32)}, TypeError, "data is int32; expected the E2M1 bytes"),
        ({"data": b"bytes"}, TypeError, "data is a bytes; expected an array"),
        (
            {"scales": np.zeros(7, np.uint8)},
            ValueError,
            r"expected \(4, 2\).*512 in layout '128x4'",
        ),
        (
            {"scales": np.zeros((4, 2), np.float32)},
            TypeError,
            "scales is float32; expected the E4M3",
        ),
        ({"scales": np.zeros((4, 2), ml_dtypes.float8_e8m0fnu)}, TypeError, "expected the E4M3"),
        ({"tensor_scale": np.ones(2, np.float32)}, TypeError, "expected a number or one float32"),
        ({"x": np.zeros((4, 32))}, TypeError, "float64; expected float32, bfloat16 or float16"),
        ({"x": np.zeros((0, 32), np.float32)}, ValueError, "expected at least one element"),
        ({"recipe": "nvfp5"}, ValueError, "did you mean 'nvfp4'"),
        ({"direction": ("row", "col")}, ValueError, "direction is"),
        ({"scale_layout": "swizzled"}, ValueError, "scale_layout is 'swizzled'"),
        ({"amax": -1.0}, ValueError, "amax is -1.0"),
        ({"amax": 1.0, "decode_scale": 1.0}, ValueError, "at most one"),
    ],
)
def test_bad_arguments(changes, error, words):
    x = normal((4, 32))
    q = spec.quantize(x, "nvfp4")
    with pytest.raises(error, match=words):
        spec.explain(**{"x": x, "data": q.data, "scales": q.scales, "recipe": "nvfp4", **changes})


@pytest.mark.parametrize("function", [spec.explain, spec.testing.assert_equal])
def test_a_quantized_describes_its_own_bytes(function):
    x = normal((32, 64))
    options = {"direction": "col", "hadamard": "col", "scale_layout": "8x4", "amax": 9.0}
    r = function(x, spec.quantize(x, "nvfp4:modelopt", **options), amax=9.0)
    assert (r.recipe, r.matches, r.scale_layout, r.notes) == ("nvfp4:modelopt", True, "8x4", [])


def test_a_quantized_can_be_held_to_another_recipe():
    x = normal((32, 64))
    q = spec.quantize(x, "mxfp4:torchao-ceil")
    for r in (spec.explain(x, q, "mxfp4"), spec.explain(x, q, recipe="mxfp4")):
        assert (r.recipe, r.matches, r.recipes) == ("mxfp4", False, ["mxfp4:torchao-ceil"])
    with pytest.raises(AssertionError, match="not of mxfp4"):
        spec.testing.assert_equal(x, q, "mxfp4")
