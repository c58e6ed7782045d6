"""Scales that random operands seldom have by themselves."""

import numpy as np
import pytest

from support.product_cases import check_matmul, from_lines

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
