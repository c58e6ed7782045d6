"""The exact product against rational arithmetic, and its bound against float32 GEMMs."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.products.exact_product import exact_sums
from blockquant_spec.products.scaled_matmul import _Operand
from support.cases import DISTINCT_RECIPES

RECIPES = ["nvfp4", "nvfp4:torchao", "nvfp4:nvfuser", "mxfp4", "mxfp8", "fp8_128x128:fp32"]


def operand(recipe, shape, seed=0, spread=0, **options):
    rng = np.random.default_rng(seed)
    sizes = 2.0 ** rng.integers(-spread, spread + 1, (shape[0], -(-shape[1] // 32)))
    x = rng.standard_normal(shape) * sizes.repeat(32, 1)[:, : shape[1]]
    return spec.quantize(x.astype(np.float32), recipe, **options)


def rational(q):
    """The exact values of a "row" operand with linear scales."""
    recipe = q.recipe

    def factor(row):
        if q.tensor_scale is None:
            return 1
        stored = Fraction(float(q.tensor_scale[row] if recipe.per_line else q.tensor_scale))
        if q.tensor_scale_kind == "amax":
            return stored / (6 * recipe.bound)
        return 1 / stored if q.tensor_scale_kind == "encode" else stored

    def scale(row, col):
        stored = q.scales[row // q.geometry.lines_per_scale, col // recipe.block]
        if recipe.scale_format == "e8m0":
            return Fraction(2) ** (int(stored) - 127)
        return Fraction(float(spec.E4M3.values[stored] if recipe.tensor_rule else stored))

    values = recipe.element.decode(q.codes()).tolist()
    return np.array(
        [
            [Fraction(v) * scale(i, j) * factor(i) for j, v in enumerate(row)]
            for i, row in enumerate(values)
        ]
    )


def assert_nearest(got, exact):
    """No neighbour of `got` is nearer, and a tie went to the even one."""
    if np.isinf(got):
        assert abs(exact) > float(np.nextafter(abs(got), got.dtype.type(0)))
        return
    distance = abs(Fraction(float(got)) - exact)
    for end in (-np.inf, np.inf):
        with np.errstate(over="ignore"):
            neighbour = float(np.nextafter(got, got.dtype.type(end)))
        other = abs(Fraction(neighbour) - exact) if np.isfinite(neighbour) else np.inf
        assert distance < other or (distance == other and not got.view(f"u{got.itemsize}") & 1)


def gemms(qa, qb):
    """Float32 results in several orders, among them the worst: all of one sign first."""
    a, b = spec.dequantize(qa), spec.dequantize(qb)
    with np.errstate(all="ignore"):
        terms = a[:, np.newaxis] * b
        yield a @ b.T
        for order in (terms, np.sort(terms), np.sort(terms)[..., ::-1]):
            yield np.add.accumulate(order, axis=2)[..., -1]


@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    st.sampled_from(DISTINCT_RECIPES),
    st.sampled_from(RECIPES),
    st.integers(1, 200),
    st.sampled_from([0, 3, 20, 70]),
    st.sampled_from(list(FLOAT_TYPES.values())),
    st.integers(0, 99),
)
def test_the_product_is_rounded_once_and_the_bound_holds(
    first, second, length, spread, dtype, seed
):
    qa, qb = (
        operand(first, (3, length), seed, spread),
        operand(second, (4, length), seed + 1, spread),
    )
    c = spec.scaled_matmul(qa, qb, dtype)
    assert (c.dtype, c.shape, c.bound.shape) == (dtype, (3, 4), (3, 4))
    for got, exact in zip(np.asarray(c).flat, (rational(qa) @ rational(qb).T).flat, strict=True):
        assert_nearest(got, exact)
    for result in gemms(qa, qb):
        with np.errstate(over="ignore"):
            assert c.admits(result.astype(dtype)).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("spread", [0, 20, 70])
def test_the_definition_alone_gives_the_rational_product(recipe, spread):
    """`scaled_matmul` asks it only for the few elements that float64 cannot decide."""
    qa, qb = operand(recipe, (3, 70), 0, spread), operand("mxfp8_e5m2", (4, 70), 1, spread)
    a, b = (_Operand("q", q).decode(slice(0, q.shape[0]))[1] for q in (qa, qb))
    where = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 1, 1]], bool)
    with np.errstate(over="ignore"):
        sums = exact_sums(a, b, where).astype(np.float32)
    for got, exact in zip(sums, (rational(qa) @ rational(qb).T)[where], strict=True):
        assert_nearest(got, exact)


def blocks_of(*values):
    x = np.zeros((1, len(values), 32), np.float32)
    x[0, :, 0] = values
    return spec.quantize(x.reshape(1, -1), "mxfp8")


def test_nan_is_admitted_only_where_partial_sums_can_overflow():
    nan = np.full((1, 1), np.nan, np.float32)
    for size, overflows in [(2.0**70, True), (2.0**60, False)]:
        c = spec.scaled_matmul(blocks_of(size, -size), blocks_of(size, size))
        assert (c[0, 0], c.admits(nan)[0, 0]) == (0, overflows)


def test_sums_that_float64_gets_wrong():
    ones = blocks_of(1, 1, 1)
    assert spec.scaled_matmul(blocks_of(2.0**90, 1, -(2.0**90)), ones)[0, 0] == 1
    assert spec.scaled_matmul(blocks_of(1, 2.0**-24, 2.0**-90), ones)[0, 0] == 1 + 2.0**-23
    assert spec.scaled_matmul(blocks_of(1, 2.0**-24, 0), ones)[0, 0] == 1
    assert (
        spec.scaled_matmul(blocks_of(1, 2.0**-8, 2.0**-40), ones, "bfloat16")[0, 0] == 1 + 2.0**-7
    )


def test_the_bound_is_nearly_reached():
    """Each small term is half an ulp of the sum so far, and is lost."""
    qa, ones = blocks_of(1, *[2.0**-24] * 400), blocks_of(*[1] * 401)
    c = spec.scaled_matmul(qa, ones)
    assert c.admits(np.ones((1, 1), np.float32)).all()
    assert c[0, 0] - 1 > 0.95 * c.bound[0, 0]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("length", [64, 16384])
def test_wrong_gemms_fail(recipe, length):
    qa, qb = operand(recipe, (16, length)), operand(recipe, (8, length), 1)
    c = spec.scaled_matmul(qa, qb)
    a, b = spec.dequantize(qa), spec.dequantize(qb)
    spec.testing.assert_within_bound(a @ b.T, c)
    assert c.admits(np.zeros(c.shape, np.float32)).mean() < 0.1
    for wrong in (np.zeros(c.shape, np.float32), a[:, 32:] @ b[:, 32:].T, a @ b.T * np.nan):
        with pytest.raises(AssertionError, match="outside the bound"):
            spec.testing.assert_within_bound(wrong, c)


def test_the_bound_is_zero_where_float32_is_exact():
    c = spec.scaled_matmul(operand("mxfp4", (8, 1024)), operand("mxfp4", (8, 1024), 1))
    assert not c.bound.any()


def test_an_amax_that_makes_an_exact_factor_still_rounds_in_a_gemm():
    qa, qb = (operand("nvfp4", (16, 32), seed, amax=5.25) for seed in (0, 1))
    c = spec.scaled_matmul(qa, qb)
    assert all(c.admits(result).all() for result in gemms(qa, qb))


def test_a_bound_that_admits_zeros_is_refused():
    c = spec.scaled_matmul(blocks_of(2.0**90, 1, -(2.0**90)), blocks_of(1, 1, 1))
    with pytest.raises(ValueError, match="all-zero result"):
        spec.testing.assert_within_bound(np.zeros((1, 1), np.float32), c)


def test_directions_layouts_and_leading_axes():
    x, w = (np.random.default_rng(n).standard_normal((n, 96)).astype("f4") for n in (6, 32))
    c = spec.scaled_matmul(spec.quantize(x, "nvfp4"), spec.quantize(w, "nvfp4"))
    qa = spec.quantize(x.reshape(2, 3, 96), "nvfp4", scale_layout="128x4")
    for direction in ("col", "transpose"):
        other = spec.scaled_matmul(qa, spec.quantize(w.T, "nvfp4", direction=direction))
        np.testing.assert_array_equal(np.asarray(other), np.asarray(c).reshape(2, 3, 32))


def test_nan_and_empty():
    x = np.ones((2, 32), np.float32)
    ones = spec.quantize(x, "mxfp4")
    x[0, 0] = np.nan
    c = spec.scaled_matmul(spec.quantize(x, "mxfp4"), ones)
    assert np.isnan(c[0]).all() and (c[1] == 32).all()
    assert c.admits(np.array([[np.nan, 0], [32, np.nan]], "f4")).tolist() == [[True, False]] * 2
    empty = spec.quantize(x[:, :0], "mxfp4")
    assert spec.scaled_matmul(empty, empty).tolist() == [[0, 0], [0, 0]]


def test_bad_arguments():
    q = operand("nvfp4", (2, 32))
    with pytest.raises(ValueError, match="qa has 32 elements along its block axis and qb has 48"):
        spec.scaled_matmul(q, operand("nvfp4", (2, 48)))
    with pytest.raises(ValueError, match="so that the transforms cancel"):
        spec.scaled_matmul(q, operand("nvfp4", (2, 32), hadamard="row"))
    with pytest.raises(TypeError, match="qb is a ndarray; expected a Quantized"):
        spec.scaled_matmul(q, q.data)
    with pytest.raises(TypeError, match="result is float16; expected float32"):
        spec.scaled_matmul(q, q).admits(np.zeros((2, 2), np.float16))
    with pytest.raises(ValueError, match=r"expected \(2, 2\)"):
        spec.scaled_matmul(q, q).admits(np.zeros(2, np.float32))
