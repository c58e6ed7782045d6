"""The float32 fused multiply-add, which numpy lacks."""

import numpy as np

from .._support.floats import Floats


def fma(a: Floats, b: Floats | np.float32, c: Floats | np.float32) -> Floats:
    """Return a * b + c, rounded once.

    The product is exact in float64. The sum is rounded to odd, which keeps enough of it for the
    rounding to float32 to be that of the exact value.
    """
    with np.errstate(all="ignore"):
        product = np.multiply(a, b, dtype=np.float64)
        total = np.asarray(product + c)
        from_c = total - product
        error = (product - (total - from_c)) + (c - from_c)
        is_even = total.view(np.uint64) & 1 == 0
        neighbour = np.nextafter(total, np.copysign(np.inf, error))
        is_inexact = np.isfinite(total) & (error != 0)
        return np.where(is_even & is_inexact, neighbour, total).astype(np.float32)
