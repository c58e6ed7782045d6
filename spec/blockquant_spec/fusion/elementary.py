"""exp, sigmoid and tanh, as fixed sequences of float32 operations.

Over all of float32, exp and tanh are within 2 ulp of the true value, and sigmoid is within 6.2
wherever that value is normal. The polynomials minimize the largest relative error, and are
listed from the highest power down.
"""

from collections.abc import Sequence

import numpy as np

from .._support.floats import ONE, Floats
from .fma import fma


def _floats(hexadecimal: str) -> list[np.float32]:
    return [np.float32(float.fromhex(word)) for word in hexadecimal.split()]


LOG2_E, LN2, LN2_REST = _floats("1.715476p0 1.62e43p-1 -1.05c61p-29")
# A sum with this has no fraction bits, so adding and subtracting it rounds to an integer.
ROUNDER = np.float32(1.5 * 2**23 + 127)

# e^r for |r| <= ln(2) / 2, at two precisions.
EXP = _floats("1.6a4f48p-10 1.123986p-7 1.5558aep-5 1.555492p-3 1.fffffcp-2 1 1")
SHORT_EXP = _floats("1.0f9b8cp-7 1.573adep-5 1.555a86p-3 1.fffdc4p-2 1.fffff6p-1 1")
# (tanh(x) - x) / x^3 for |x| <= 1, in powers of x^2.
TANH = _floats(
    "-1.77ca4cp-12 1.2d9f4ep-9 -1.045fdp-7 1.6009a2p-6 -1.b9623ap-5 1.110be4p-3 -1.55553cp-2"
)


def exp(x: Floats) -> Floats:
    """Compute e^x as 2^n * e^r, where x = n ln 2 + r."""
    x = np.clip(x, np.float32(-104), np.float32(89))
    n = fma(x, LOG2_E, ROUNDER) - ROUNDER
    r = fma(n, -LN2_REST, fma(n, -LN2, x))
    return _times_power_of_two(_polynomial(EXP, r), n)


def sigmoid(x: Floats) -> Floats:
    """Compute 2^n / (2^n + e^r), where x = n ln 2 - r. It is 0 from about -87.68 down."""
    x = np.clip(x, np.float32(-88), np.float32(20))
    n = fma(x, LOG2_E, ROUNDER) - ROUNDER
    r = fma(n, LN2, -x)
    power = np.where(n < -126, np.float32(0), _times_power_of_two(ONE, n))
    return power * (ONE / (power + _polynomial(SHORT_EXP, r)))


def tanh(x: Floats) -> Floats:
    """Compute an odd polynomial for |x| below 1, and 1 - 2 sigmoid(-2|x|) from there."""
    a = np.abs(x)
    square = a * a
    near_zero = fma(_polynomial(TANH, square) * square, a, a)
    far = fma(sigmoid(a * np.float32(-2)), np.float32(-2), ONE)
    return np.copysign(np.where(a < 1, near_zero, far), x)


def _polynomial(coefficients: Sequence[np.float32], x: Floats) -> Floats:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _times_power_of_two(value: Floats | np.float32, n: Floats) -> Floats:
    """Return value * 2^n, rounded once. n is NaN only if the value is, so then any n serves."""
    exact = np.ldexp(value.astype(np.float64), np.nan_to_num(n).astype(np.int32))
    return np.asarray(exact, np.float32)
