"""The recipes i16 and i8, against written-out values and against arithmetic in fractions."""

from fractions import Fraction

import numpy as np
import pytest

import blockquant_spec as spec
from support.products.product_cases import FORMATS, activations, from_lines, weights

LARGEST = {"i8": 127, "i16": 32639}
each_recipe = pytest.mark.parametrize("recipe", LARGEST)


def rounded(value):
    """The float32 nearest a fraction in the normal range, ties to even, as a fraction."""
    if not value:
        return value
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    step = Fraction(2) ** (exponent - (abs(value) < Fraction(2) ** exponent) - 23)
    return round(value / step) * step


def fractions(array):
    return [Fraction(float(value)) for value in array]


def groups_of(row, largest):
    for start in range(0, len(row), 32):
        values = fractions(row[start : start + 32])
        scale = rounded(max(map(abs, values)) / largest)
        yield start, [round(rounded(value / scale)) for value in values], scale


def dot(a, b):
    return rounded(sum(map(Fraction.__mul__, b, a), Fraction(0)))


@each_recipe
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp8_e5m2", "mxint8", "fp8_1x128:fp32"])
def test_block_scaled_weights_in_fractions(name, recipe):
    rng, cast = np.random.default_rng(0), spec.recipe(name)
    x = activations(rng, (256,), np.float32, "wide")
    codes = rng.choice(np.flatnonzero(np.isfinite(cast.element.values)), (6, 256)).astype("u1")
    shape = 6, 256 // cast.block
    if cast.scale_format == "float32":
        stored = scales = rng.standard_normal(shape, np.float32)
    else:
        stored = rng.integers(100, 126, shape, np.uint8)
        scales = stored.view("float8_e4m3fn" if name == "nvfp4" else "float8_e8m0fnu")
    q = from_lines(cast, codes, stored, tensor_scale=1.0)
    factor = (
        spec.dequantize(from_lines(cast, np.full((1, 16), 2, "u1"), np.full((1, 1), 0x38, "u1")))
        if name == "nvfp4"
        else np.ones((1, 1))
    )
    for line, got in enumerate(spec.matmul(x, q, recipe=recipe)):
        elements, total = fractions(cast.element.decode(codes[line])), 0
        for start, integers, x_scale in groups_of(x, LARGEST[recipe]):
            scaled = 0
            for k in range(0, 32, cast.block):
                p = dot(integers[k : k + cast.block], elements[start + k : start + 32])
                scaled = rounded(p * fractions(scales[line])[(start + k) // cast.block] + scaled)
            total = rounded(scaled * x_scale + total)
        assert got == rounded(total * fractions(factor[0])[0])


def test_i8_on_int4_in_fractions():
    rng = np.random.default_rng(0)
    x, q = activations(rng, (160,), np.float32, "wide"), weights(rng, 6, 160, "int4", "wide")
    groups = list(groups_of(x, 127))
    for got, *parts in zip(spec.matmul(x, q, recipe="i8"), *spec.unpack_int4(q), strict=True):
        (codes, scales, zeros), total = map(fractions, parts), 0
        for index, (scale, zero) in enumerate(zip(scales, zeros, strict=True)):
            dots = sums = 0
            for start, integers, x_scale in groups[4 * index : 4 * index + 4]:
                dots = rounded(dot(integers, codes[start:]) * x_scale + dots)
                sums = rounded(sums + rounded(sum(integers) * x_scale))
            total = rounded(rounded(dots * scale + total) - sums * rounded(zero * scale))
        assert got == total


@each_recipe
def test_each_32_values_have_a_scale_and_ties_go_to_even(recipe):
    x = np.zeros(33, np.float32)
    x[[0, 1, 2, 31, 32]] = LARGEST[recipe], 0.5, 1.5, 0.25, LARGEST[recipe] * 2.0**-20
    y = spec.matmul(x, spec.quantize(np.eye(33, dtype=np.float32), "mxfp4"), recipe=recipe)
    assert y[[0, 1, 2, 31, 32]].tolist() == [x[0], 0, 2, 0, x[32]]


@each_recipe
def test_what_is_not_finite(recipe):
    x = np.array([[1, 0], [0, 1], [np.inf, 0], [0, 0]], np.float32)
    infinity, one = 0x7C, 0x3C
    codes = np.array([[infinity, 0], [one, 0], [one, 0], [one, 0]], np.uint8)
    q = from_lines("mxfp8_e5m2", codes, np.array([[127], [255], [254], [127]], np.uint8))
    nan, inf = np.nan, np.inf
    want = [[inf, nan, inf, 1], [nan, nan, 0, 0], [nan] * 4, [nan, nan, 0, 0]]
    np.testing.assert_array_equal(spec.matmul(x, q, recipe=recipe), want)


@pytest.mark.parametrize(("recipe", "bound"), [("i16", 4e-5), ("i8", 6.5e-3)])
@pytest.mark.parametrize("name", FORMATS)
def test_the_error_on_gaussian_values(name, recipe, bound):
    rng = np.random.default_rng(0)
    x, q = activations(rng, (16, 1024), np.float32), weights(rng, 64, 1024, name)
    exact = x.astype("f8") @ (spec.dequantize_int4 if name == "int4" else spec.dequantize)(q).T
    error = np.linalg.norm(spec.matmul(x, q, recipe=recipe) - exact) / np.linalg.norm(exact)
    assert error < bound
