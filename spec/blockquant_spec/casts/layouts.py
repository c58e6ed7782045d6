"""Where scales are stored. Each layout is a reordering of the padded [lines, blocks] matrix."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class ScaleLayout(NamedTuple):
    """Split both axes into digits, most significant first, and store the digits in `order`.

    Each axis has an unbounded leading digit besides those listed, and is padded with zeros to a
    multiple of their product. `order` numbers the line digits first, then the block digits.
    """

    line_digits: tuple[int, ...]
    block_digits: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def line_multiple(self) -> int:
        return math.prod(self.line_digits)

    @property
    def block_multiple(self) -> int:
        return math.prod(self.block_digits)

    def padded(self, lines: int, blocks: int) -> tuple[int, int]:
        return round_up(lines, self.line_multiple), round_up(blocks, self.block_multiple)

    def store(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """A [lines, blocks] matrix as a flat array in this layout."""
        lines, blocks = matrix.shape
        padded = np.zeros(self.padded(lines, blocks), matrix.dtype)
        padded[:lines, :blocks] = matrix
        return padded.reshape(self._digits(lines, blocks)).transpose(self.order).ravel()

    def load(self, stored: NDArray[Any], lines: int, blocks: int) -> NDArray[Any]:
        """The inverse of `store`. Padding is ignored."""
        digits = self._digits(lines, blocks)
        split = stored.reshape([digits[axis] for axis in self.order])
        padded = split.transpose(np.argsort(self.order)).reshape(self.padded(lines, blocks))
        return padded[:lines, :blocks]

    def _digits(self, lines: int, blocks: int) -> tuple[int, ...]:
        leading_line = -(-lines // self.line_multiple)
        leading_block = -(-blocks // self.block_multiple)
        return (leading_line, *self.line_digits, leading_block, *self.block_digits)


SCALE_LAYOUTS = {
    "linear": ScaleLayout((), (), (0, 1)),
    # Atoms of 128 lines x 4 blocks: byte (line % 32) * 16 + (line % 128 // 32) * 4 + block % 4.
    "128x4": ScaleLayout((4, 32), (4,), (0, 3, 2, 1, 4)),
    # [blocks, lines rounded up to 4]
    "mn_major": ScaleLayout((4,), (), (2, 0, 1)),
    # Atoms of 8 lines x 4 blocks: byte (line % 8) * 4 + block % 4.
    "8x4": ScaleLayout((8,), (4,), (0, 2, 1, 3)),
    # Lines padded to 256, in atoms of 32 lines x 8 blocks:
    # byte (block % 4) * 64 + (line % 16) * 4 + (block % 8 // 4) * 2 + line % 32 // 16.
    "amd": ScaleLayout((8, 2, 16), (2, 4), (0, 1, 4, 6, 3, 5, 2)),
}

# The "linear" layout of direction "col", which follows the untransposed data.
BLOCK_MAJOR = ScaleLayout((), (), (1, 0))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
