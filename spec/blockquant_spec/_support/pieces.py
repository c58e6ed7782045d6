"""Cuts a matrix into pieces that can be quantized alone, which bounds the spec's temporaries."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from ..casts.bit_packing import packed_width
from ..casts.geometry import Geometry

PIECE_ELEMENTS = 1 << 18

# Pieces start at multiples of the largest block. So they split no block, square tile, Hadamard
# transform, Philox call or byte of packed codes.
_ALIGNMENT = 128

Window = tuple[slice, slice]


class Piece(NamedTuple):
    """A rectangle of a matrix, and where its results lie in those of the whole."""

    geometry: Geometry  # of the piece alone
    elements: Window  # in x
    data: Window  # in the packed codes
    scales: Window  # in the [lines, blocks] matrix of scales

    @property
    def lines(self) -> slice:
        """The piece's lines, among those of the whole."""
        return self.elements[self.geometry.direction != "row"]

    @property
    def positions(self) -> slice:
        """The piece's part of each of those lines."""
        return self.elements[self.geometry.direction == "row"]

    def origin_within(self, origin: tuple[int, int]) -> tuple[int, int]:
        """Return the piece's first row and column, given those of the whole matrix."""
        rows, cols = self.elements
        return origin[0] + rows.start, origin[1] + cols.start


def is_one_piece(whole: Geometry) -> bool:
    """Tell whether a matrix is small enough to be cast whole, and is not empty."""
    return 0 < whole.rows * whole.cols <= PIECE_ELEMENTS


def windows(rows: int, cols: int) -> Iterator[Window]:
    """Cover a matrix with aligned rectangles. An empty matrix has none, however long its axes."""
    if rows and cols:
        width = _aligned(PIECE_ELEMENTS // min(rows, _ALIGNMENT))
        height = _aligned(PIECE_ELEMENTS // min(cols, width))
        for top in range(0, rows, height):
            for left in range(0, cols, width):
                yield slice(top, min(top + height, rows)), slice(left, min(left + width, cols))


def pieces(whole: Geometry) -> Iterator[Piece]:
    """Cover a quantized matrix with pieces."""
    if is_one_piece(whole):
        everything = slice(0, None), slice(0, None)
        yield Piece(whole, everything, everything, everything)
        return
    bits = whole.recipe.element.bits
    for rows, cols in windows(whole.rows, whole.cols):
        height, width = rows.stop - rows.start, cols.stop - cols.start
        geometry = dataclasses.replace(whole, rows=height, cols=width, scale_layout="linear")
        code_rows, code_cols = (cols, rows) if whole.direction == "transpose" else (rows, cols)
        code_bytes = slice(packed_width(code_cols.start, bits), packed_width(code_cols.stop, bits))
        lines, positions = (rows, cols) if whole.direction == "row" else (cols, rows)
        scales = _divided(lines, whole.lines_per_scale), _divided(positions, whole.recipe.block)
        yield Piece(geometry, (rows, cols), (code_rows, code_bytes), scales)


def _aligned(size: int) -> int:
    return max(size // _ALIGNMENT, 1) * _ALIGNMENT


def _divided(span: slice, divisor: int) -> slice:
    return slice(span.start // divisor, -(-span.stop // divisor))
