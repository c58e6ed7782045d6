"""Assertions for other projects' tests. A failure's message is the oracle's report."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._support.arrays import Array, to_numpy
from ._support.float_mode import in_default_float_mode
from .casts.recipes import Recipe
from .oracle import Report, check, explain
from .oracle.interface import takes_quantized
from .products.scaled_matmul import ScaledProduct

__all__ = ["assert_conforms", "assert_equal", "assert_within_bound"]
__tracebackhide__ = True  # pytest then shows the caller's line


@takes_quantized
def assert_equal(
    x: Array,
    data: Array,
    scales: Array,
    recipe: str | Recipe,
    tensor_scale: Array = None,
    **options: Any,
) -> Report:
    """Assert that these are exactly the recipe's bytes for x. `assert_equal(x, q)` works too.

    Args:
        x: The tensor that was quantized.
        data: The packed codes.
        scales: The block scales.
        recipe: The recipe that must give these bytes.
        tensor_scale: The tensor scale that came with them, if any, or one for each line.
        **options: The other arguments of `explain`.

    Returns:
        The report, if the assertion holds.
    """
    report = explain(x, data, scales, recipe, tensor_scale, **options)
    if not report.matches:
        raise AssertionError(str(report))
    return report


def assert_conforms(
    their_quantize: Callable[..., Any],
    recipe: str | Recipe,
    *,
    strict: bool = False,
    **options: Any,
) -> Report:
    """Assert that a quantize function gives the recipe's bytes on the inputs of `check`.

    Args:
        their_quantize: The function, as `check` takes it.
        recipe: The recipe that it must follow.
        strict: Whether an edge case that differs, or a refused input, fails too.
        **options: The other arguments of `check`.

    Returns:
        The report, if the assertion holds.
    """
    report = check(their_quantize, recipe, **options)
    if not report.matches or (strict and not report.is_complete):
        raise AssertionError(str(report))
    return report


@in_default_float_mode
def assert_within_bound(result: Array, product: ScaledProduct) -> None:
    """Assert that a GEMM's result is within the bound of the exact product.

    Args:
        result: The GEMM's result, of any framework and on any device.
        product: What `scaled_matmul` returned for the same operands. It raises ValueError if its
            bound is so wide that an all-zero result would pass too.
    """
    if not isinstance(product, ScaledProduct):
        raise TypeError(f"product is a {type(product).__name__}; expected scaled_matmul's result")
    outside = ~product.admits(result)
    if outside.any():
        at = tuple(np.argwhere(outside)[0].tolist())
        raise AssertionError(
            f"{outside.sum():,} of {outside.size:,} elements are outside the bound. The first is "
            f"at {list(at)}: {to_numpy('result', result)[0][at]!s}, where {product[at]!s} +- "
            f"{product.bound[at]:.3g} is expected."
        )
    if np.any(product != 0) and product.admits(np.zeros(product.shape, product.dtype)).all():
        raise ValueError(
            "the terms of these operands cancel so far that an all-zero result is within the "
            "bound too; expected operands that can tell a GEMM from none"
        )
