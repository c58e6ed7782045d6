"""Where mismatching blocks gather. The pattern often names the bug."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..casts.geometry import Geometry

Mask = NDArray[np.bool_]


def locations(wrong: Mask, geometry: Geometry) -> list[str]:
    """Patterns in the true entries of `wrong`, which is [lines, blocks]."""
    line, along = ("row", "column") if geometry.direction == "row" else ("column", "row")
    lines, blocks = (np.flatnonzero(wrong.any(axis=axis)) for axis in (1, 0))
    found = list(_past_index_limit(wrong, geometry, lines, blocks))
    for counts, width, extent, noun in (
        (wrong.sum(axis=1), 1, geometry.lines, line),
        (wrong.sum(axis=0), geometry.recipe.block, geometry.length, along),
    ):
        crowded = np.flatnonzero(counts >= max(8, 4 * np.median(counts)))
        share = counts[crowded].sum() / counts.sum()
        if place := _pattern(np.flatnonzero(counts), len(counts), width, extent, noun):
            found.append(f"only {place}")
        elif share >= 0.05 and (place := _pattern(crowded, len(counts), width, extent, noun)):
            found.append(f"for {min(share, 0.99):.0%} of the wrong blocks, {place}")
    if geometry.length % geometry.recipe.block and blocks[0] == geometry.blocks - 1:
        found.append(f"only in the partial block at the end of a {line}")
    return found


def _past_index_limit(
    wrong: Mask, geometry: Geometry, lines: NDArray[np.intp], blocks: NDArray[np.intp]
) -> Iterator[str]:
    # The index in x of the last element of the first wrong block, which may straddle a limit.
    block = geometry.recipe.block
    if geometry.direction == "row":
        row, col = int(lines[0]), (int(wrong[lines[0]].argmax()) + 1) * block - 1
    else:
        row, col = (int(blocks[0]) + 1) * block - 1, int(wrong[:, blocks[0]].argmax())
    first = min(row, geometry.rows - 1) * geometry.cols + min(col, geometry.cols - 1)
    # Mismatches suggest an overflow only if they start just past a limit. The lower limits are
    # those at which the byte offsets of 16-bit and 32-bit elements reach 2^31.
    for power in (32, 31, 30, 29):
        if 1 << power <= first < (1 << power) + 256 * geometry.cols:
            counted = "index" if power > 30 else "byte offset"
            yield f"only past element 2^{power} of x, as when a 32-bit {counted} overflows"


def _pattern(hit: NDArray[np.intp], count: int, width: int, extent: int, noun: str) -> str | None:
    """Describe the places in `hit`, or return None if they have no pattern.

    The axis has `extent` elements, in `count` places of `width` elements each.
    """
    if len(hit) == count:
        return None

    def span(first: int, last: int) -> str:
        start, stop = first * width, min((last + 1) * width, extent) - 1
        return f"{noun} {start}" if start == stop else f"{noun}s {start} to {stop}"

    first, last = int(hit[0]), int(hit[-1])
    spanned = last - first + 1
    if 2 * len(hit) > spanned and spanned < count and (spanned == len(hit) or 2 * spanned < count):
        start = first * width
        tile = min(start & -start, 256)
        is_tail = last == count - 1 and extent - start < tile
        tail = f", the tail after the last multiple of {tile}" if is_tail else ""
        last_ones = ", the last" if last == count - 1 and not is_tail else ""
        return f"in {span(first, last)}{tail}{last_ones}"
    if len(hit) <= 3:
        return "in " + " and ".join(span(index, index) for index in hit.tolist())
    if (period := int(np.gcd.reduce(np.diff(hit)))) > 1:
        return f"in {span(first, first)} and at steps of {period * width} {noun}s from there"
    if 2 * spanned <= count:
        return f"within {span(first, last)}"
    return None
