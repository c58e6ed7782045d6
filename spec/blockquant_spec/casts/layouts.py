"""Where scales are stored. A layout is a formula for the index of each line's and block's scale."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support.arrays import indices, zeros
from .._support.floats import type_name

ScaleLayoutName = Literal["linear", "128x4", "mn_major", "8x4", "amd"]


class ScaleLayout(NamedTuple):
    """Pads a [lines, blocks] matrix with zeros to these multiples, and flattens it.

    `formula(i, b, L, B)` is the index of line i and block b, in a padded matrix of L x B.
    """

    line_multiple: int
    block_multiple: int
    formula: Callable[..., Any]

    def padded(self, lines: int, blocks: int) -> tuple[int, int]:
        """Return the numbers of lines and blocks with their padding."""
        return round_up(lines, self.line_multiple), round_up(blocks, self.block_multiple)

    def store(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Return a [lines, blocks] matrix as a flat array in this layout."""
        stored = zeros((math.prod(self.padded(*matrix.shape)),), type_name(matrix.dtype), matrix)
        stored[self._indices(*matrix.shape)] = matrix
        return stored

    def load(self, stored: NDArray[Any], lines: int, blocks: int) -> NDArray[Any]:
        """Return the [lines, blocks] matrix that `store` was given. Padding is ignored."""
        return stored.reshape(math.prod(self.padded(lines, blocks)))[self._indices(lines, blocks)]

    def _indices(self, lines: int, blocks: int) -> NDArray[np.intp]:
        return self.formula(*indices(lines, blocks), *self.padded(lines, blocks))


def _128x4(i: int, b: int, L: int, B: int) -> int:
    """Atoms of 128 lines x 4 blocks follow each other along the lines."""
    atom = i // 128 * (B // 4) + b // 4
    return atom * 512 + i % 32 * 16 + i % 128 // 32 * 4 + b % 4


def _amd(i: int, b: int, L: int, B: int) -> int:
    """Atoms of 32 lines x 8 blocks follow each other along the lines."""
    atom = i // 32 * (B // 8) + b // 8
    return atom * 256 + b % 4 * 64 + i % 16 * 4 + b % 8 // 4 * 2 + i % 32 // 16


# The C header numbers the layouts in this order.
SCALE_LAYOUTS = {
    "linear": ScaleLayout(1, 1, lambda i, b, L, B: i * B + b),
    "128x4": ScaleLayout(128, 4, _128x4),
    "mn_major": ScaleLayout(4, 1, lambda i, b, L, B: b * L + i),
    "8x4": ScaleLayout(8, 4, lambda i, b, L, B: i // 8 * 8 * B + b // 4 * 32 + i % 8 * 4 + b % 4),
    "amd": ScaleLayout(256, 8, _amd),
}

# The "linear" layout of direction "col", which follows the untransposed data.
BLOCK_MAJOR = ScaleLayout(1, 1, lambda i, b, L, B: b * L + i)


def round_up(count: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple
