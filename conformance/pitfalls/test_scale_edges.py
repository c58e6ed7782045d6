"""Zero blocks, underflow, NaN and Inf, and arithmetic that is nearly but not quite exact."""

import operator

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant import ops
from support import cases
from support.calls import (
    HOST,
    Call,
    decoded,
    each_backends_call,
    quantized_every_way,
    results_everywhere,
)

each_recipe = pytest.mark.parametrize("recipe", cases.DISTINCT_RECIPES, ids=str)


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:modelopt", "nvfp4:compressed-tensors"])
@pytest.mark.parametrize("value", [0.01, 0])
def test_a_zero_block_gets_no_nan_scale(device, recipe, value):
    x = np.array([[0] * 16, [value] * 16], np.float32)
    q = quantized_every_way(device, x, recipe)
    assert not (q.scales & 0x7F == 0x7F).any()
    assert np.isfinite(q.tensor_scale)
    np.testing.assert_allclose(decoded(device, q), x, rtol=1e-6, atol=0)


@each_recipe
def test_zeros_decode_to_zeros_and_numbers_get_no_nan_scale(device, recipe):
    for largest in (0, 1e-45, 1e-39, 0.01, 1e30):
        x = np.zeros((2, 256), np.float32)
        x[1, 128:] = largest
        y = decoded(device, results_everywhere(device, Call("quantize", x, recipe)))
        assert np.isfinite(y).all()
        assert not y[x == 0].any()


@pytest.mark.parametrize("largest", [0, 1e-45, 0.01])
def test_zero_4_bit_weights_and_activations_give_zeros(largest):
    x = np.array([[0] * 32, [largest] * 32], np.float32)
    weights = results_everywhere(HOST, Call("quantize_int4", x))
    values = results_everywhere(HOST, Call("dequantize_int4", weights))
    product = results_everywhere(HOST, Call("matmul_int4", x, weights))
    np.testing.assert_allclose(values, x, rtol=1e-6, atol=2e-45)
    np.testing.assert_allclose(product, [[0, 0], [0, 32 * largest**2]], rtol=1e-6, atol=1e-80)


@each_backends_call
@pytest.mark.parametrize("value", [0, 2.0**-130], ids=["zeros", "subnormals"])
def test_the_least_values_in_every_operation(device, make, value):
    make(np.full((144, 160), value, cases.BFLOAT16)).check_each_kernel(device)


@pytest.mark.parametrize("recipe", [name for name in spec.RECIPES if name.startswith("mxfp8")])
def test_a_scale_that_underflows_is_the_least_and_not_nan(device, recipe):
    x = np.full((1, 32), 2.0**-130, np.float32)
    q = quantized_every_way(device, x, recipe)
    assert q.scales.tolist() == [[0x00]]
    assert np.array_equal(decoded(device, q), x)


@pytest.mark.parametrize(
    ("recipe", "special", "scale", "code", "others"),
    [
        ("mxfp8", np.nan, 119, 0x7F, 0x78),
        ("mxfp8", np.inf, 254, 0x7E, 0x00),
        ("mxfp8:ocp", np.nan, 0xFF, 0x00, 0x00),
        ("mxfp8:ocp", np.inf, 0xFF, 0x00, 0x00),
    ],
)
def test_31_ones_and_a_special_value(device, recipe, special, scale, code, others):
    x = np.ones((1, 96), np.float32)
    x[0, 63] = special
    q = quantized_every_way(device, x, recipe)
    assert q.scales.tolist() == [[119, scale, 119]]
    assert q.data[0].tolist() == [0x78] * 32 + [others] * 31 + [code] + [0x78] * 32


@each_recipe
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_stays_in_its_block(device, recipe, special):
    x = np.ones((1, 2 * recipe.block), np.float32)
    x[0, 3] = special
    call = Call("quantize", x, recipe, **({"amax": 1.0} if cases.takes_amax(recipe) else {}))
    (y,) = decoded(device, results_everywhere(device, call))
    if recipe.per_line and np.isinf(special):  # It is the amax of the whole line.
        assert not np.isfinite(y).any()
        return
    np.testing.assert_allclose(y[recipe.block :], 1, rtol=1e-6)
    if recipe.non_finite == "nan_block":
        assert np.isnan(y[: recipe.block]).all()
    elif np.isnan(special):
        np.testing.assert_allclose(np.delete(y, 3), 1, rtol=1e-6)


@each_backends_call
def test_special_values_in_every_operation(device, make):
    make(cases.special_values(32, cases.BFLOAT16)).check_each_kernel(device)


def test_round_up_uses_no_logarithm(device):
    """The second recipe is of a library that does use one."""
    x = np.full((1, 32), np.nextafter(np.float32(448 * 2**20), np.inf))
    assert quantized_every_way(device, x, "mxfp8").scales[0, 0] == 127 + 21
    assert quantized_every_way(device, x, "mxfp8:torchao-rceil").scales[0, 0] == 127 + 20


def test_both_of_torchaos_round_ups_have_a_recipe(device):
    """torchao 0.18 gives this value the scale 120, and 0.19 gives it 121."""
    x = np.full((1, 32), 0x40600001, np.uint32).view(np.float32)
    assert quantized_every_way(device, x, "mxfp8:torchao-rceil").scales[0, 0] == 120
    assert quantized_every_way(device, x, "mxfp8:torchao-rceil-exact").scales[0, 0] == 121


def test_an_exact_quotient_is_not_computed_through_a_reciprocal(device):
    """The scale is 0.9375, and 4.6875 / 0.9375 is a tie. The second recipe does multiply."""
    x = np.array([[5.625, 4.6875] + [0] * 14], np.float32)
    for recipe, code in ("nvfp4:modelopt", 0x6), ("nvfp4:torchao", 0x7):
        assert quantized_every_way(device, x, recipe, decode_scale=1.0).codes()[0, 1] == code
    call = Call("transpose_fused", operator.truediv, (x, np.full(16, 0.9375, np.float32)))
    assert results_everywhere(device, call)[:2].tolist() == [[6], [5]]


def test_4_bit_weights_and_activations_divide_exactly():
    """The scale is 0.9375 for both. 6.09375 over it is the tie 6.5, which goes down to even."""
    weights = np.array([[15 * 0.9375, 6.09375] + [0] * 30], np.float32)
    codes = spec.unpack_int4(results_everywhere(HOST, Call("quantize_int4", weights)))[0]
    assert codes[0, :2].tolist() == [15, 6]
    x = np.array([[32767 * 0.9375, 6.09375] + [0] * 30], np.float32)
    second = spec.pack_int4(np.eye(1, 32, 1, np.uint8), [[1.0]], 0)
    assert results_everywhere(HOST, Call("matmul_int4", x, second)).tolist() == [[6 * 0.9375]]


def test_stochastic_rounding_needs_no_instruction_that_a_card_may_lack(device):
    x, stochastic = np.ones((128, 128), cases.BFLOAT16), {"rounding": "stochastic"}
    for call in (
        Call("quantize", x, "nvfp4", **stochastic),
        Call("quantize", x, "nvfp4", direction="transpose", **stochastic),
        Call("quantize_grouped", x[np.newaxis], "nvfp4", **stochastic),
        Call("quantize_fused", ops.abs, (x,), "nvfp4", **stochastic),
    ):
        np.testing.assert_allclose(decoded(device, results_everywhere(device, call)), 1, rtol=1e-6)
