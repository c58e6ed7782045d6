"""Every fake_quantize kernel against the spec, bit for bit, and the calls that take two kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from support import cases, strategies
from support.devices import Guarded, assert_same_bits
from support.harness import amax_options, check_fake_quantize

RECIPES = list(filter(cases.has_fake_quantize_kernel, cases.DISTINCT_RECIPES))
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=str)
each_default_recipe = pytest.mark.parametrize("recipe", strategies.DEFAULT_RECIPES, ids=str)
each_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)


@pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])
def test_values_worked_by_hand(library):
    """The amax of 7 gives MXFP4 a scale of 1. It saturates, and ties go to even codes."""
    x, want = np.zeros((2, 1, 32), np.float16)
    x[0, :6], want[0, :6] = (7, 2.5, -3.5, 0.3, -0.25, 5.1), (6, 2, -4, 0.5, -0.0, 6)
    assert_same_bits(library.fake_quantize(x, "mxfp4"), want, "values")


@each_recipe
@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT16], ids=str)
def test_all_16_bit_patterns(device, recipe, dtype):
    for options in amax_options(recipe, (None, cases.AWKWARD_AMAX)):
        check_fake_quantize(device, cases.all_patterns(dtype), recipe, **options)


@each_default_recipe
@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT16], ids=str)
def test_every_amax(device, recipe, dtype):
    (options,) = amax_options(recipe)
    check_fake_quantize(device, cases.every_amax(recipe.block, dtype), recipe, **options)


@each_recipe
@each_dtype
def test_ties_and_special_values(device, recipe, dtype):
    for options in amax_options(recipe, (cases.AWKWARD_AMAX, 1e-37)):
        check_fake_quantize(
            device, cases.ties(recipe, options.get("amax"), dtype), recipe, **options
        )
    x = cases.special_values(recipe.block, dtype)
    for options in amax_options(recipe, (None, 0.0, 1.0, 3e38)):
        check_fake_quantize(device, x, recipe, **options)
    check_fake_quantize(device, x, recipe, rounding="stochastic")


@each_recipe
def test_scale_boundaries(device, recipe):
    (options,) = amax_options(recipe)
    check_fake_quantize(
        device, cases.scale_boundaries(recipe, options.get("amax")), recipe, **options
    )


@given(strategies.composed_recipes().filter(cases.has_fake_quantize_kernel), strategies.dtypes)
def test_unnamed_recipes_on_special_values_and_ties(device, recipe, dtype):
    (options,) = amax_options(recipe)
    check_fake_quantize(device, cases.special_values(recipe.block, dtype), recipe, **options)
    check_fake_quantize(device, cases.ties(recipe, options.get("amax"), dtype), recipe, **options)


@pytest.mark.parametrize("recipe", [*cases.FORMAT_RECIPES, spec.recipe("nvfp4")], ids=str)
@each_dtype
def test_stochastic_rounding_of_all_patterns(device, recipe, dtype):
    with np.errstate(invalid="ignore"):
        x = cases.all_patterns(cases.FLOAT16).astype(dtype)
    (options,) = amax_options(recipe)
    check_fake_quantize(device, x, recipe, rounding="stochastic", seed=7, **options)


@pytest.mark.parametrize("recipe", [*filter(cases.takes_amax, RECIPES)], ids=str)
def test_scales_and_counters_in_arrays(device, recipe):
    x = cases.random_values((33, 200), cases.BFLOAT16, 0)
    kind = recipe.tensor_scale_kind
    counters = {"rounding": "stochastic", "seed": np.array(5), "offset": np.array(2**40)}
    for argument in {"amax", "amax" if kind == "amax" else f"{kind}_scale"}:
        check_fake_quantize(
            device, x, recipe, **{argument: np.array(cases.AWKWARD_AMAX, np.float32)}, **counters
        )


@pytest.mark.parametrize("name", ["nvfp4:search", "mxfp4:search"])
def test_importance(device, name):
    x = cases.random_values((33, 2100), cases.BFLOAT16, 0, "normal")
    importance = np.exp2(4 * cases.random_values((2100,), cases.FLOAT32, 1, "normal"))
    assert (spec.fake_quantize(x, name, importance=importance) != spec.fake_quantize(x, name)).any()
    check_fake_quantize(device, x, name, importance=importance)


@each_default_recipe
@each_dtype
def test_tails(device, recipe, dtype):
    for cols in (1, 7, 8, 15, 17, 24, 33, 63, 72, 127, 129, 136, 264, 2056):
        check_fake_quantize(device, cases.random_values((5, cols), dtype, cols), recipe)
        check_fake_quantize(
            device, cases.random_values((5, cols), dtype, cols), recipe, gaps=(-cols % 8,) * 2
        )


@each_default_recipe
@each_dtype
def test_each_matrix_misaligned_or_with_a_pitch_of_its_own(device, recipe, dtype):
    x = cases.random_values((19, 256), dtype, 0)
    for pair in (1, 0), (0, 1), (4, 0), (0, 4), (8, 64):
        check_fake_quantize(device, x, recipe, offsets=pair)
        check_fake_quantize(device, x, recipe, gaps=pair)


@st.composite
def row_options(draw, recipe):
    chosen = draw(strategies.options(recipe))
    chosen = {name: value for name, value in chosen.items() if not name.startswith("hadamard")}
    for name in ("amax", "encode_scale", "decode_scale"):
        if type(chosen.get(name)) is tuple:
            chosen[name] = chosen[name][0]
    return chosen | {"direction": "row"}


@pytest.mark.parametrize("shard", range(4))
@given(st.data())
def test_any_shape_placement_and_options(device, shard, data):
    recipe = data.draw(strategies.recipes.filter(cases.has_fake_quantize_kernel))
    options = data.draw(row_options(recipe))
    shape = data.draw(st.tuples(strategies.sizes, strategies.sizes))
    dtype = (*cases.DTYPES, cases.BFLOAT16)[shard]
    x = cases.random_values(shape, dtype, *map(data.draw, (strategies.seeds, strategies.flavours)))
    if shard < 3:  # The last shard keeps to aligned buffers, which the fast paths need.
        options["offsets"] = data.draw(st.tuples(strategies.offsets, strategies.offsets))
        options["gaps"] = data.draw(st.tuples(strategies.gaps, strategies.gaps))
    check_fake_quantize(device, x, recipe, threads=data.draw(strategies.threads), **options)


@each_default_recipe
def test_more_tiles_than_run_at_once(device, recipe):
    shape = (4224, 4160) if device.name == "cuda" else (1056, 1088)
    check_fake_quantize(
        device, cases.random_values(shape, cases.BFLOAT16, 0, "normal"), recipe, threads=3
    )


@pytest.mark.parametrize(
    "shape", [(65535 * 8 + 1, 2), (2, 65535 * 8 + 1), (37,), (2, 3, 40), (2, 0, 5), (0,)], ids=str
)
def test_tall_wide_and_other_ranks(device, shape):
    check_fake_quantize(device, cases.random_values(shape, cases.FLOAT16, 0), "nvfp4")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mxfp8", {"direction": "col"}),
        ("nvfp4", {"direction": "transpose", "rounding": "stochastic", "seed": 3, "amax": 2.5}),
        ("nvfp4", {"hadamard": "row", "hadamard_signs": 0x1234}),
        ("nvfp4_2d", {"scale_layout": "128x4"}),
        ("nvfp4_per_row", {}),
    ],
    ids=str,
)
def test_the_other_calls_quantize_and_dequantize(device, name, options):
    x = cases.random_values((2, 20, 48), cases.BFLOAT16, 0)
    want = spec.fake_quantize(x, name, **options)
    assert_same_bits(device.get(bq.fake_quantize(device.put(x), name, **options)), want, "new")
    out = Guarded(device, x.shape, x.dtype, gap=3)
    assert bq.fake_quantize(device.put(x), name, out=out.array, **options) is out.array
    assert_same_bits(out.read(), want, "out")
    assert bq.last_kernel().startswith("dequantize")


@pytest.mark.parametrize("library", [spec, bq], ids=["spec", "kernels"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": ("row", "col")}, "direction is"),
        ({"scale_layout": "mn_major"}, "mn_major"),
        ({"amax": 1.0}, "has no tensor scale"),
        ({"importance": np.ones(32, np.float32)}, "importance"),
        ({"rounding": "stochastic", "origin": (0, 8)}, "multiple of 16"),
    ],
    ids=str,
)
def test_bad_options_are_refused(library, options, message):
    with pytest.raises(ValueError, match=message):
        library.fake_quantize(np.ones((2, 32), np.float32), "mxfp8", **options)


@pytest.mark.parametrize("direction", ["row", "col"])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 32), "float16"), ((1, 64), "float32")])
def test_out_has_the_inputs_shape_and_dtype(direction, shape, dtype):
    x = np.ones((2, 32), np.float32)
    with pytest.raises(ValueError, match=r"expected float32 of shape \(2, 32\)"):
        bq.fake_quantize(x, "mxfp8", direction=direction, out=np.empty(shape, dtype))
