"""The tensor core's step, by values that follow from the model's four rules."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.products import mma
from support.devices import assert_same_bits

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
INF, NAN = float("inf"), float("nan")

# Each instruction, with its products in a step, its aligned bits and its result's fraction bits.
each_instruction = pytest.mark.parametrize(
    ("unit", "dtype", "length", "aligned", "fraction"),
    [
        *((unit, t, 8, 24, 23) for unit in ("sm80", "sm89") for t in ("bfloat16", "float16")),
        *((unit, t, 16, 25, 23) for unit in ("sm90", "sm100") for t in ("bfloat16", "float16")),
        ("sm89", E5M2, 16, 13, 13),
        ("sm90", E5M2, 32, 13, 13),
        ("sm100", E5M2, 32, 25, 23),
    ],
)


def dot(pairs, c=0.0, unit="sm90", dtype="bfloat16"):
    """The chain over these pairs of inputs, each of which the type must hold."""
    given = np.array(pairs, np.float64).reshape(-1, 2).T
    a, b = inputs = given.astype(dtype)
    assert np.array_equal(inputs.astype(np.float64), given, equal_nan=True)
    return spec.mma(a[None], b[None], np.full((1, 1), c, np.float32), unit)[0, 0]


def power(exponent, sign=1):
    """A pair whose product is this power of two."""
    return sign * 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)


@each_instruction
def test_a_term_is_cut_toward_zero_below_the_largest(unit, dtype, length, aligned, fraction):
    def beside_ones(pair):
        return dot([(1, 1), (-1, 1), pair], 0, unit, dtype)

    assert beside_ones(power(-aligned)) == 2.0**-aligned
    assert beside_ones(power(-aligned, 1.75)) == 2.0**-aligned
    assert beside_ones(power(-aligned, -1.75)) == -(2.0**-aligned)
    assert beside_ones(power(-aligned - 1)) == 0
    # The accumulator is one more term: it is cut, and it can be the largest.
    assert dot([(1, 1), (-1, 1)], 1.75 * 2.0**-aligned, unit, dtype) == 2.0**-aligned
    assert dot([(-0.5, 1), (-0.5, 1), power(-aligned - 1)], 1, unit, dtype) == 0


@each_instruction
def test_a_step_has_its_length(unit, dtype, length, aligned, fraction):
    def tiny_at(position):
        pairs = [(1, 1), (-1, 1), *[(0, 0)] * (position - 2), power(-aligned - 1)]
        return dot(pairs, 0, unit, dtype)

    assert (tiny_at(length - 1), tiny_at(length)) == (0, 2.0 ** (-aligned - 1))


@each_instruction
def test_products_are_not_normalized(unit, dtype, length, aligned, fraction):
    # 1.5 * 1.5 is above 2, and still has the exponent 0.
    assert dot([(1.5, 1.5), (-1.5, 1.5), power(-aligned)], 0, unit, dtype) == 2.0**-aligned
    assert dot([(2, 1), (-2, 1), power(-aligned)], 0, unit, dtype) == 0


@each_instruction
def test_the_sum_is_cut_toward_zero(unit, dtype, length, aligned, fraction):
    for sign in (1, -1):
        # 4 and three quarters of a last place would round up.
        pairs = [(sign, 1)] * 4 + [power(-fraction, sign)] * 3
        assert dot(pairs, 0, unit, dtype) == 4 * sign
        assert dot([*pairs, pairs[-1]], 0, unit, dtype) == 4 * sign * (1 + 2.0**-fraction)


def test_a_subnormal_has_its_types_least_exponent():
    # The largest products are 2^-9, but have the exponent -14 + 15, so a quantum is 2^-24.
    pairs = [(2.0**-24, 2.0**15), (-(2.0**-24), 2.0**15), power(-24), power(-25)]
    assert dot(pairs, dtype="float16") == 2.0**-24
    assert dot(pairs, dtype="bfloat16") == 2.0**-24 + 2.0**-25
    # E4M3's 2^-9 counts as 2^-6, so a quantum is 2^(-6 + 8 - 13).
    assert dot([(2.0**-9, 256), (-(2.0**-9), 256), power(-11), power(-12)], dtype=E4M3) == 2.0**-11


def test_a_zero_has_no_exponent():
    assert dot([(0, 2.0**127), power(-140)]) == 2.0**-140


@pytest.mark.parametrize(("unit", "quantum"), [("sm80", -156), ("sm90", -158)])
def test_the_exponent_has_a_floor(unit, quantum):
    # Less one quantum, the least float32 is cut to zero. Half a quantum is dropped first.
    assert dot([power(-149), power(quantum, -1)], unit=unit) == 0
    assert dot([power(-149), power(quantum - 1, -1)], unit=unit) == 2.0**-149


@pytest.mark.parametrize(
    ("pairs", "c", "bits"),
    [
        ([power(127), power(127)], 0, 0x7F80_0000),
        ([power(127), power(127), power(103, -1)], 0, 0x7F7F_FFFF),
        ([power(200), power(200, -1)], 0, 0),
        ([power(128), *[(0, 0)] * 15, power(128, -1)], 0, 0x7F80_0000),
        ([(-0.0, 1)], -0.0, 0),
        ([power(-150, -1)], 0, 0),
        ([(INF, -1), (1, 1)], 0, 0xFF80_0000),
        ([(INF, 0)], 0, 0x7FFF_FFFF),
        ([(INF, 1)], -INF, 0x7FFF_FFFF),
        ([(-NAN, 0)], 0, 0x7FFF_FFFF),
        ([(1, 1)], -NAN, 0x7FFF_FFFF),
        ([], -NAN, 0x7FFF_FFFF),
        ([], 1.5, 0x3FC0_0000),
    ],
)
def test_special_values(pairs, c, bits):
    assert dot(pairs, c).view(np.uint32) == bits


@each_instruction
def test_tails_and_pieces_of_a_chain(unit, dtype, length, aligned, fraction):
    a, b = np.random.default_rng(0).standard_normal((2, 5, 77)).astype(dtype)
    whole = spec.mma(a, b, unit=unit)
    padded = (np.pad(operand, ((0, 0), (0, 100))) for operand in (a, b))
    assert_same_bits(spec.mma(*padded, unit=unit), whole, "with zeros")
    first = spec.mma(a[:, :32], b[:, :32], unit=unit)
    kept = first.copy()
    assert_same_bits(spec.mma(a[:, 32:], b[:, 32:], first, unit), whole, "in two pieces")
    assert_same_bits(first, kept, "c afterwards")


@pytest.mark.parametrize(("rows", "cols"), [(3, 600), (600, 3), (40, 50)])
def test_tiles_change_nothing(rows, cols, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((lines, 40)).astype("float16") for lines in (rows, cols))
    c = rng.standard_normal((rows, cols), np.float32)
    whole = spec.mma(a, b, c)
    np.testing.assert_allclose(whole, a.astype("f8") @ b.astype("f8").T + c, atol=2e-5)
    monkeypatch.setattr(mma, "_TILE_PRODUCTS", 500)
    assert_same_bits(spec.mma(b, a, c.T), whole.T, "transposed, in small tiles")


def test_an_empty_result_returns_at_once():
    huge = np.broadcast_to(np.float16(1), (1 << 20, 1 << 20))
    assert spec.mma(huge[:0], huge).shape == (0, 1 << 20)


A = np.ones((2, 16), "bfloat16")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((A, A, None, "sm_90"), ValueError, "unit is 'sm_90' .did you mean 'sm90'"),
        ((A.astype(E4M3), A.astype(E5M2), None, "sm80"), ValueError, "'sm80' has no FP8 instr"),
        ((A, A.astype("f4")), TypeError, "b is float32; expected one of bfloat16"),
        ((A, A.astype("f2")), TypeError, "a is bfloat16 and b is float16"),
        ((A.astype(E4M3), A), TypeError, "a is float8_e4m3fn and b is bfloat16"),
        ((A, A[:, :8]), ValueError, r"b has \(2, 8\); expected \[M, K\] and \[N, K\]"),
        ((A[0], A), ValueError, r"a has shape \(16,\)"),
        ((A, A, np.zeros((2, 2))), TypeError, "c is float64; expected float32"),
        ((A, A, np.zeros(2, "f4")), ValueError, r"c has shape \(2,\); expected \(2, 2\)"),
        ((np.empty((1 << 22, 0), "f2"),) * 2, ValueError, r"the result .* limit is 2\^42"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        spec.mma(*arguments)
