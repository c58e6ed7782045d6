"""matmul_int4: the spec against exact arithmetic, and every kernel against the spec."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.fusion.fma import fma
from blockquant_spec.products.int4 import INT4_RECIPES, quantize_activations
from blockquant_spec.records.int4_weights import GROUP_SIZES
from support import cases, strategies
from support.devices import assert_same_bits
from support.products.matmul_cases import (
    check_a_count_of_rows,
    check_edge_rows,
    check_matmul_int4,
    random_weights,
)

both = pytest.mark.parametrize("lib", [spec, bq], ids=["spec", "kernels"])
each_recipe = pytest.mark.parametrize("recipe", INT4_RECIPES)


def relative_error(x, weights, recipe):
    exact = x.astype(np.float64) @ spec.dequantize_int4(weights).astype(np.float64).T
    got = spec.matmul_int4(x, weights, recipe=recipe)
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


def test_the_fused_multiply_add_rounds_once():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 3000)).astype(np.float32)
    c = (-a * b * 2.0 ** rng.integers(-30, 30, 3000)).astype(np.float32)
    # The product is half a step of c, less a part that a float64 sum would lose.
    a[0], b[0], c[0] = 1 + 2.0**-23, (1 - 2.0**-23) * 2.0**-24, 1 + 2.0**-23
    got = fma(a, b, c)
    assert got[0] == c[0] != np.float32(float(a[0]) * float(b[0]) + float(c[0]))
    for values in zip(
        a, b, c, got, np.nextafter(got, -np.inf), np.nextafter(got, np.inf), strict=True
    ):
        p, q, r, result, *neighbours = (Fraction(float(value)) for value in values)
        assert all(abs(p * q + r - result) <= abs(p * q + r - other) for other in neighbours)


def test_the_recipes_round_and_sum_differently():
    x = np.zeros((1, 32), np.float32)
    x[0, :5] = 32767, 2.5, 3.5, -1.75, 0.75
    nearest, iree = (quantize_activations(x, 32, recipe) for recipe in ("i16", "i16:iree"))
    assert nearest.codes[0, 0, :5].tolist() == [32767, 2, 4, -2, 1]
    assert iree.codes[0, 0, :5].tolist() == [32767, 2, 3, -1, 0]
    x[0, 5] = 0.25
    assert [quantize_activations(x, 32, r).sums.item() for r in INT4_RECIPES] == [32772, 32772.25]


def test_the_default_recipe_is_accurate_on_one_signed_activations():
    rng = np.random.default_rng(0)
    weights = spec.quantize_int4(rng.standard_normal((256, 4096), np.float32), symmetric=True)
    x = rng.normal(size=(8, 4096)).astype(np.float32)
    assert relative_error(x, weights, "i16") < 4e-5
    assert relative_error(np.abs(x), weights, "i16") < 4e-5
    assert relative_error(np.abs(x), weights, "i16:iree") > 4e-3


@both
@each_recipe
def test_zero_tiny_and_non_finite_groups(lib, recipe):
    weights = lib.pack_int4(np.full((3, 64), 15), np.ones((3, 2)), 0)
    x = np.zeros((7, 64), np.float32)
    x[1:, 32] = 32767
    x[2:5, 0] = np.nan, np.inf, -np.inf
    x[5:] = 0
    x[5, 0], x[6, 0] = 2.0**-140, -1.4 * 2.0**-134
    y = lib.matmul_int4(x, weights, recipe=recipe)
    nan = np.uint32(0x7FFFFFFF).view(np.float32)
    want = np.array([0, 32767 * 15, nan, nan, nan, 0, -32768 * 15 * 2.0**-149], np.float32)
    assert_same_bits(y, np.repeat(want[:, None], 3, 1), "y")


@given(
    shape=st.lists(st.integers(0, 5), max_size=2) | st.integers(1, 30).map(lambda rows: [rows]),
    outputs=st.integers(0, 170),
    inputs=st.integers(0, 600),
    group_size=st.sampled_from(GROUP_SIZES),
    recipe=st.sampled_from(INT4_RECIPES),
    dtype=strategies.dtypes,
    flavour=strategies.flavours,
    seed=strategies.seeds,
    offset=strategies.offsets,
    gap=strategies.gaps,
    threads=strategies.threads,
)
def test_kernels_match_the_spec(
    shape, outputs, inputs, group_size, recipe, dtype, flavour, seed, offset, gap, threads
):
    x = cases.random_values((int(np.prod(shape)), inputs), dtype, seed, flavour)
    weights = random_weights(np.random.default_rng(seed), outputs, inputs, group_size)
    check_matmul_int4(x.reshape(*shape, inputs), weights, recipe, offset, gap, threads)


@pytest.mark.parametrize("rows", [*range(1, 18), 95, 96, 97, 193, 200])
def test_every_count_of_rows_on_one_thread_and_several(rows):
    check_a_count_of_rows(rows)


@each_recipe
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("fill", ["random", "most"])
def test_edge_rows_together_and_alone(recipe, group_size, fill):
    check_edge_rows(recipe, group_size, fill)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_input(dtype):
    x = np.zeros((1 << 16, 2), dtype)
    x[:, 1] = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    check_matmul_int4(x, spec.pack_int4([[3, 1]], [[1]], 0))


def test_non_finite_scales_stay_in_their_columns():
    scales = np.array([[np.nan], [np.inf], [1], [0]], np.float32)
    weights = spec.pack_int4(np.ones((4, 32), np.uint8), scales, 0.5)
    x = np.ones(32, np.float32)
    assert np.isfinite(spec.matmul_int4(x, weights)).tolist() == [False, False, True, True]
    check_matmul_int4(x, weights)


def test_a_torch_tensor_gets_a_torch_answer():
    torch = pytest.importorskip("torch")
    x = cases.random_values((6, 70), np.dtype("bfloat16"), 0, "normal")
    weights = random_weights(np.random.default_rng(0), 9, 70, 32)
    tensor = torch.tensor(x.astype(np.float32)).bfloat16().requires_grad_()
    y = bq.matmul_int4(tensor.reshape(2, 3, 70), weights)
    assert isinstance(y, torch.Tensor)
    assert_same_bits(y.numpy(), spec.matmul_int4(x.reshape(2, 3, 70), weights), "y")


WEIGHTS, X = random_weights(np.random.default_rng(0), 4, 64, 32), np.ones((2, 64), np.float32)


@both
@pytest.mark.parametrize(
    ("x", "weights", "recipe", "message"),
    [
        (X[:, :63], WEIGHTS, "i16", r"x has shape \(2, 63\); .* last axis of 64"),
        (np.ones((), np.float32), WEIGHTS, "i16", r"x has shape \(\)"),
        (X.astype(float), WEIGHTS, "i16", "x's dtype is float64; expected float32"),
        (X, X, "i16", "weights is a ndarray; expected the Int4Weights"),
        (X, WEIGHTS, "i8", "recipe is 'i8'.*'i16', 'i16:iree'"),
    ],
)
def test_bad_arguments_are_named(lib, x, weights, recipe, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lib.matmul_int4(x, weights, recipe=recipe)


def test_a_bad_out_is_refused():
    with pytest.raises(ValueError, match=r"out has shape \(4,\); expected \(2, 4\)"):
        bq.matmul_int4(X, WEIGHTS, out=np.empty(4, np.float32))
    x = X.copy()
    with pytest.raises(ValueError, match="out overlaps x"):
        bq.matmul_int4(x, WEIGHTS, out=x.reshape(-1)[:8].reshape(2, 4))


@pytest.mark.gpu
def test_gpu_arrays_are_refused(gpu):
    x = gpu.put(X)
    for call in (
        lambda: bq.matmul_int4(x, WEIGHTS),
        lambda: bq.quantize_int4(x),
        lambda: bq.pack_int4(x, x, x),
        lambda: bq.pack(x, (2, 2)),
        lambda: bq.unpack(x, (2, 2)),
        lambda: bq.mmt4d(x, x, "s8s8"),
    ):
        with pytest.raises(bq.UnsupportedError, match="runs only on the CPU"):
            call()
