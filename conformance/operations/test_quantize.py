"""Every quantize kernel against the spec, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from support import cases, strategies
from support.devices import Guarded
from support.harness import (
    PAYLOAD,
    amax_options,
    check_along_both_axes,
    check_dequantize,
    check_quantize,
    each_kernel,
    poisoned,
    with_arrays,
)

each_recipe = pytest.mark.parametrize("recipe", cases.DISTINCT_RECIPES, ids=str)
each_default_recipe = pytest.mark.parametrize("recipe", strategies.DEFAULT_RECIPES, ids=str)
each_dtype = pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)


@each_recipe
@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT16], ids=str)
def test_all_16_bit_patterns(device, recipe, dtype):
    for options in amax_options(recipe, (None, cases.AWKWARD_AMAX)):
        check_along_both_axes(device, cases.all_patterns(dtype), recipe, **options)
    if recipe.block < 128 or dtype == cases.BFLOAT16:
        (options,) = amax_options(recipe)
        check_quantize(device, cases.every_amax(recipe.block, dtype), recipe, **options)


@each_recipe
@each_dtype
def test_ties(device, recipe, dtype):
    for options in amax_options(recipe, (cases.AWKWARD_AMAX, 2688.0, 1e-37)):
        x = cases.ties(recipe, options.get("amax"), dtype)
        check_along_both_axes(device, x, recipe, **options)


@pytest.mark.parametrize("name", ["nvfp4:modelopt", "nvfp4:compressed-tensors"])
@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT16], ids=str)
def test_division_under_small_and_large_divisors(device, name, dtype):
    """Quotients that underflow decide the sign of a zero code."""
    for amax in (1e-15, 0.37, 1.9e5, 2.1e5, 1e9):
        check_quantize(device, cases.all_patterns(dtype), name, amax=amax)
        check_quantize(device, cases.ties(spec.recipe(name), amax, dtype), name, amax=amax)


@pytest.mark.parametrize("zero_sign", ["negative", "not_positive"])
@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT16], ids=str)
def test_products_that_round_to_zero_in_the_inputs_dtype(device, zero_sign, dtype):
    """Every small value under a large scale. Half the least subnormal ties to zero."""
    patterns = cases.all_patterns(dtype)[:256].ravel()
    small = patterns[patterns.view("u2") & 0x7FFF < np.array(1, dtype).view("u2")]
    x = np.full((-(-small.size // 31), 32), 4096, dtype)
    x[:, 1:] = np.resize(small, x[:, 1:].shape)
    recipe = spec.recipe("mxfp4:compressed-tensors").replace(zero_sign=zero_sign)
    check_along_both_axes(device, x, recipe)


@each_recipe
def test_scale_boundaries(device, recipe):
    for options in amax_options(recipe, (cases.AWKWARD_AMAX, 2688.0, 1e-37, 3e38)):
        x = cases.scale_boundaries(recipe, options.get("amax"))
        check_along_both_axes(device, x, recipe, **options)


@each_recipe
@each_dtype
def test_special_values(device, recipe, dtype):
    x = cases.special_values(recipe.block, dtype)
    for options in amax_options(recipe, (None, 0.0, 1.0)):
        check_along_both_axes(device, x, recipe, **options)
    check_along_both_axes(device, x, recipe, rounding="stochastic")


@given(strategies.composed_recipes(), strategies.dtypes)
def test_unnamed_recipes_on_special_values_and_ties(device, recipe, dtype):
    (options,) = amax_options(recipe)
    check_along_both_axes(device, cases.special_values(recipe.block, dtype), recipe, **options)
    check_quantize(device, cases.ties(recipe, options.get("amax"), dtype), recipe, **options)


@pytest.mark.parametrize("element", spec.FORMATS.values(), ids=repr)
@each_dtype
def test_stochastic_rounding_of_all_patterns(device, element, dtype):
    with np.errstate(invalid="ignore"):
        x = cases.all_patterns(cases.FLOAT16).astype(dtype)
    for recipe in (spec.recipe("mxfp8"), spec.recipe("nvfp4")):
        recipe = recipe.replace(element=element)
        (options,) = amax_options(recipe)
        check_along_both_axes(device, x, recipe, rounding="stochastic", seed=7, **options)


@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
def test_each_hadamard_sign_alone(device, direction):
    x = cases.random_values((32, 48), cases.BFLOAT16, 0, "normal")
    for bit in range(16):
        options = {"direction": direction, "hadamard": direction, "hadamard_signs": 1 << bit}
        check_quantize(device, x, "mxfp8", **options)
        check_dequantize(device, spec.quantize(x, "mxfp8", **options), cases.FLOAT32)


@each_default_recipe
@each_dtype
def test_hadamard_of_extreme_values(device, recipe, dtype):
    for x in (cases.special_values(16, dtype), cases.random_values((64, 256), dtype, 0, "bits")):
        x = x[: len(x) // 16 * 16]
        both = ("row", "transpose")
        check_quantize(device, x, recipe, direction=both, hadamard=both)


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("layout", ["128x4", "8x4", "amd"])
def test_each_swizzled_layout_around_its_padding(device, layout, block):
    """The scale of this recipe's zero block is not zero, unlike padding."""
    recipe = spec.recipe("nvfp4:modelopt").replace(block=block)
    for seed, shape in enumerate(
        [(1, 1), (9, 130), (70, 200), (129, 1030), (256, 1024), (385, 640)]
    ):
        x = cases.random_values(shape, cases.BFLOAT16, seed)
        for direction in ("row", ("row", "col"), "transpose"):
            check_quantize(device, x, recipe, direction=direction, scale_layout=layout)


@pytest.mark.parametrize("shard", range(4))
@given(st.data())
def test_any_shape_placement_and_options(device, shard, data):
    recipe = data.draw(strategies.recipes)
    options = data.draw(strategies.options(recipe))
    shape = strategies.fit_to_hadamard(
        data.draw(strategies.sizes), data.draw(strategies.sizes), options
    )
    dtype = (*cases.DTYPES, cases.BFLOAT16)[shard]
    x = cases.random_values(
        shape, dtype, data.draw(strategies.seeds), data.draw(strategies.flavours)
    )
    # The last shard keeps to aligned buffers, which the fast paths need.
    if shard < 3:
        options["x_offset"], options["out_offset"] = (data.draw(strategies.offsets) for _ in "xo")
        options["gap"] = data.draw(strategies.gaps)
    check_quantize(device, x, recipe, threads=data.draw(strategies.threads), **options)


@each_default_recipe
@pytest.mark.parametrize("direction", strategies.DIRECTIONS[:5], ids=str)
def test_more_tiles_than_run_at_once(device, recipe, direction):
    """Persistent kernels and thread pools must loop, and their pipelines wrap."""
    shape = (4224, 4160) if device.name == "cuda" else (1056, 1088)
    x = cases.random_values(shape, cases.BFLOAT16, 0, "normal")
    layout = strategies.scale_layouts(recipe)[len(direction) % 2]
    check_quantize(device, x, recipe, direction=direction, scale_layout=layout)


@pytest.mark.parametrize("shape", [(65535 * 8 + 1, 2), (2, 65535 * 8 + 1)], ids=str)
def test_tall_and_wide(device, shape):
    x = cases.random_values(shape, cases.BFLOAT16, 0)
    check_quantize(device, x, "nvfp4", scale_layout="128x4")
    check_quantize(device, x, "nvfp4", direction=("row", "transpose"))


@pytest.mark.parametrize("shape", [(37,), (2, 3, 40), (2, 0, 5), (0,), (3, 1, 2, 64)], ids=str)
def test_leading_axes_act_as_rows(device, shape):
    x = cases.random_values(shape, cases.FLOAT16, 0)
    check_quantize(device, x, "nvfp4", direction=("row", "col"), gap=3)


@pytest.mark.parametrize("flag_type", ["float32", "int32", "int64", "uint8"])
@pytest.mark.parametrize("direction", ["row", ("row", "transpose")], ids=str)
def test_noop_flag(device, flag_type, direction):
    x = cases.random_values((130, 160), cases.BFLOAT16, 0)
    options = {"direction": direction, "scale_layout": "128x4"}
    wanted = strategies.as_tuple(spec.quantize(x, "nvfp4", **options))

    def call(flag):
        buffers = [poisoned(device, q, PAYLOAD, 0) for q in wanted]
        out = tuple(map(with_arrays, wanted, buffers))
        noop = Guarded.holding(device, np.array([flag], flag_type)).array
        bq.quantize(device.put(x), "nvfp4", noop=noop, out=out if out[1:] else out[0], **options)
        return buffers

    for _, buffers in each_kernel(device, "quantize", lambda: call(1)):
        for fields in buffers:
            for buffer in fields.values():
                buffer.assert_untouched()
    for _, buffers in each_kernel(device, "quantize", lambda: call(0)):
        for want, fields in zip(wanted, buffers, strict=True):
            assert np.array_equal(fields["data"].read(), want.data)


@pytest.mark.exhaustive
@pytest.mark.parametrize("element", spec.FORMATS.values(), ids=repr)
@pytest.mark.parametrize("part", range(16))
def test_every_float32_through_each_encoder(device, element, part):
    """An Inf in each block saturates its scale at 448, so that the factor is exactly 1."""
    recipe = spec.Recipe(
        "unit factor",
        element,
        128,
        "(a/max)*g",
        False,
        "range/amax",
        "x*(g/s)",
        non_finite="saturate",
    )
    rows = 1 << 14
    x = np.full((rows, 128), np.inf, np.float32)
    for first in range(part << 28, (part + 1) << 28, rows * 127):
        x.view(np.uint32)[:, 1:] = np.arange(first, first + rows * 127).reshape(rows, 127)
        want = spec.casts.bit_packing.pack_codes(element.encode(x), element.bits)
        source = device.put(x)
        for kernel, q in each_kernel(
            device,
            "quantize",
            lambda x=source: bq.quantize(x, recipe, encode_scale=448.0, threads=1),
        ):
            assert np.array_equal(device.get(q.data), want), f"{kernel.name}, from {first:#x}"
