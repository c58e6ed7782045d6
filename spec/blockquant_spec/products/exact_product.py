"""The definition of a block-scaled product: an exact sum, rounded once.

`exact_sums` states it in integers. `Estimate` is the shortcut: a float64 product with a bound on
its own error, which decides nearly every element by itself.
"""

import math
from collections import defaultdict
from fractions import Fraction
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]

_FLOAT64_UNIT = 2.0**-53


class Lines:
    """Some lines of an operand. Their exact values are `values` times the tensor scale `factor`."""

    def __init__(self, values: Doubles, factor: Fraction) -> None:
        self.values, self.factor = values, factor  # the values are finite, [lines, length]
        self.factor_is_power_of_two = (factor.numerator * factor.denominator).bit_count() == 1
        # A line's quantum is the largest power of two that divides all of its values.
        fraction, exponent = np.frexp(values)
        significand = (fraction * 2.0**53).astype(np.int64)
        lowest_bit = np.ldexp(significand & -significand, exponent - 53)
        self.quantum = lowest_bit.min(axis=1, where=values != 0, initial=2.0**200)


def exact_sums(a: Lines, b: Lines, where: NDArray[np.bool_]) -> Doubles:
    """Return the chosen elements of a @ b.T, summed in integers and rounded to odd.

    Rounding to odd keeps enough of a value for its rounding to any narrower type to be right.
    """
    rows, cols = where.any(axis=1), where.any(axis=0)
    chosen = where[rows][:, cols]
    # Each value is a whole number of quanta. It is cut into digits that are so narrow that a
    # float64 product of digits is exact in any order, and so can be left to BLAS.
    width = (53 - a.values.shape[1].bit_length()) // 2
    a_digits, b_digits = _digits(a, rows, width), _digits(b, cols, width)
    sums: dict[int, Any] = defaultdict(int)
    for a_shift, a_digit in a_digits.items():
        for b_shift, b_digit in b_digits.items():
            sums[a_shift + b_shift] += (a_digit @ b_digit.T)[chosen].astype(np.int64)
    totals = sum(part.astype(object) << shift for shift, part in sums.items())
    numerator, denominator = (a.factor * b.factor).as_integer_ratio()
    quanta = np.frompyfunc(_round_to_odd, 2, 1)(totals * numerator, denominator)
    return np.asarray(quanta, np.float64) * np.outer(a.quantum, b.quantum)[where]


class Estimate:
    """a @ b.T in float64. Every attribute that is an array has one entry for each element."""

    def __init__(self, a: Lines, b: Lines) -> None:
        self.a, self.b = a, b
        factor = float(a.factor * b.factor)
        self.has_exact_factors = a.factor_is_power_of_two and b.factor_is_power_of_two
        self.total = a.values @ b.values.T * factor + 0.0  # adding +0 makes an exact zero +0
        self.magnitude = np.abs(a.values) @ np.abs(b.values).T * factor  # the sum of |terms|
        self.quantum = np.outer(a.quantum, b.quantum) * factor
        # Every term is a multiple of the quantum, so sums below 2^53 quanta have no error.
        worst = 2 * (a.values.shape[1] + 1) * _FLOAT64_UNIT * self.magnitude
        self.f64_error = np.where(self.magnitude < self.quantum * 2.0**52, 0, worst)
        if not self.has_exact_factors:
            self.f64_error += 8 * _FLOAT64_UNIT * np.abs(self.total)

    def rounded(self, dtype: np.dtype[Any]) -> Doubles:
        """Return the exact product's nearest values of `dtype`.

        An element that is so near a rounding boundary that its error could cross it is recomputed.
        """
        high = nearest(self.total + self.f64_error, dtype)
        unsure = nearest(self.total - self.f64_error, dtype).view("i8") != high.view("i8")
        if unsure.any():
            high[unsure] = nearest(exact_sums(self.a, self.b, unsure), dtype)
        return high


def nearest(values: Doubles, dtype: np.dtype[Any]) -> Doubles:
    """Round float64 to `dtype` once. A plain cast to bfloat16 may round twice, through float32."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant)
    return (np.rint(values / step) * step).astype(dtype).astype(np.float64)


def _digits(lines: Lines, chosen: Any, width: int) -> dict[int, Doubles]:
    """Cut values, in quanta, into signed digits of `width` bits. The keys are their shifts."""
    rest, digits, shift = lines.values[chosen] / lines.quantum[chosen, np.newaxis], {}, 0
    while rest.any():
        higher = np.trunc(rest * 2.0**-width)
        if (digit := rest - higher * 2.0**width).any():
            digits[shift] = digit
        rest, shift = higher, shift + width
    return digits


def _round_to_odd(numerator: int, denominator: int) -> float:
    """Return a quotient's first 40 bits or so, with the last one set if any later one is."""
    shift = 40 - numerator.bit_length() + denominator.bit_length()
    kept, rest = divmod(numerator << max(shift, 0), denominator << max(-shift, 0))
    return math.ldexp(kept | (rest != 0), -shift)
