"""The totals of `matmul`'s integer recipes, "i16" and "i8".

Every operator on float32 here is one operation, rounded to nearest even.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support.floats import Floats
from ..fusion.fma import fma
from .int4 import finite_groups, grouped, int4_total, quotient
from .operands import BlockLines, FloatLines, Int4Lines

GROUP = 32  # neighbours in a row of x that share a scale

# The second is the largest sum of a signed byte and 256 times another, so a kernel can multiply by
# a 16-bit code as two 8-bit ones.
LARGEST_CODES = {"i8": 127, "i16": 127 * 257}


def integer_total(
    recipe: str, x: FloatLines | BlockLines, rows: slice, w: BlockLines | Int4Lines, cols: slice
) -> Floats:
    """Return the float32 totals of some lines of x with some lines of the weights."""
    values = x.floats(rows)
    if isinstance(w, Int4Lines) and recipe == "i16":
        return int4_total(values, w.codes[cols], w.scales[cols], w.zeros[cols], w.group_size, "i16")
    codes, scales = quantize_groups(values, LARGEST_CODES[recipe])
    if isinstance(w, Int4Lines):
        return _int4_total(codes, scales, w, cols)
    total = np.zeros((len(values), cols.stop - cols.start), np.float32)
    for scaled, scale in zip(_block_groups(codes, w, cols), scales.T, strict=True):
        total = fma(scaled, scale[:, None], total)
    return total


def quantize_groups(x: Floats, largest: int) -> tuple[Floats, Floats]:
    """Return the [rows, groups, GROUP] integer codes of x, and its [rows, groups] scales.

    A group whose scale is zero has zero codes, and one with NaN or Inf has a NaN scale.
    """
    values, is_finite = finite_groups(x, GROUP)
    scales = np.abs(values).max(-1) / np.float32(largest)
    codes = np.clip(np.rint(quotient(values, scales[..., None])), -largest, largest)
    return codes, np.where(is_finite, scales, np.float32(np.nan))


def _dots(codes: Floats, elements: NDArray[Any]) -> Floats:
    """Return exact dot products, rounded once. Zero is +0.

    The widest, of E5M2 values with 16-bit codes, has 52 bits, so float64 is exact in any order.
    """
    a, b = codes.astype(np.float64), elements.astype(np.float64)
    # A BLAS may skip the zeros of x, and so miss that Inf times zero is NaN.
    exact = a @ b.T if np.isfinite(b).all() else (a[:, None] * b).sum(-1)
    return np.asarray(exact + 0.0, np.float32)


def _block_groups(codes: Floats, w: BlockLines, cols: slice) -> Iterator[Floats]:
    """Yield each group's dot products times their block scales. A missing block's scale is 0."""
    elements, block = grouped(w.elements(cols), GROUP), w.recipe.block
    scales = np.pad(w.block_scales(cols), ((0, 0), (0, 1)))
    for g in range(codes.shape[1]):
        a, b, first = codes[:, g], elements[:, g], g * GROUP // block
        scaled = _dots(a[:, :block], b[:, :block]) * scales[:, first]
        if block < GROUP:
            scaled = fma(_dots(a[:, block:], b[:, block:]), scales[:, first + 1], scaled)
        yield scaled


def _int4_total(codes: Floats, scales: Floats, w: Int4Lines, cols: slice) -> Floats:
    """Sum the groups of x that meet one group of weights, and then apply its scale and zero."""
    elements, per_scale = grouped(w.codes[cols], GROUP), w.group_size // GROUP
    total = np.zeros((len(codes), len(elements)), np.float32)
    for index, (scale, zero) in enumerate(zip(w.scales[cols].T, w.zeros[cols].T, strict=True)):
        dots, sums = np.zeros_like(total), np.zeros_like(total[:, :1])
        for g in range(codes.shape[1])[index * per_scale : (index + 1) * per_scale]:
            dots = fma(_dots(codes[:, g], elements[:, g]), scales[:, g, None], dots)
            sums = sums + _dots(codes[:, g], np.ones((1, GROUP))) * scales[:, g, None]
        total = fma(sums, -(zero * scale), fma(dots, scale, total))
    return total
