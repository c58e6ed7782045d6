"""Scales that random operands seldom have by themselves."""

import numpy as np
import pytest

import blockquant_spec as spec
from support.products.product_cases import FLOAT_TYPES, check_matmul, from_lines

ONE = 0x38  # in E4M3


@pytest.mark.parametrize("side", ["x", "weights"])
def test_an_infinite_scale_counts_as_nan(device, side):
    """No code is zero, so a kernel that merely multiplied would give Inf."""
    codes = np.full((2, 128), ONE, np.uint8)
    plain, infinite = (
        from_lines("fp8_1x128:fp32", codes, np.array([[1], [scale]], np.float32))
        for scale in (1, np.inf)
    )
    y = check_matmul(
        device, *((infinite, plain) if side == "x" else (plain, infinite)), dtype="float32"
    )
    assert np.isnan(y[1] if side == "x" else y[:, 1]).all()
    assert np.isfinite(y[0, 0])


def every_code_under(name, scales):
    """Each row has one code, so that an infinite weight spoils no other."""
    count = 1 << spec.recipe(name).element.bits
    codes = np.zeros((count * len(scales), 32), np.uint8)
    codes[:, 5] = np.arange(count).repeat(len(scales))
    return from_lines(name, codes, np.tile(np.array(scales, np.uint8), count)[:, None])


# The GPU's short MX decoders take scales up to these codes, but for MXFP8's code 94.
@pytest.mark.parametrize("x_type", FLOAT_TYPES[:2], ids=str)
@pytest.mark.parametrize(("name", "last", "exceptions"), [("mxfp4", 128, []), ("mxfp8", 134, [94])])
def test_the_limits_of_the_short_mx_decoders(device, name, last, exceptions, x_type):
    x, usual = (
        np.ones((1, 32), x_type),
        [scale for scale in range(last + 1) if scale not in exceptions],
    )
    check_matmul(device, x, every_code_under(name, usual), dtype="float32")
    for unusual in [last + 1, *exceptions]:
        for pair in ([unusual, 120], [120, unusual]):
            check_matmul(device, x, every_code_under(name, pair), dtype="float32")
