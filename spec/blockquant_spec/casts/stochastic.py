"""The random byte of each element under stochastic rounding.

One Philox4x32-10 call serves a run of 16 elements along the block axis: element j takes byte j
of the four little-endian result words. The key is the seed, low word first. The counter is:

    word 0   the run: global position along the block axis, divided by 16
    word 1   the global line
    word 2   offset, bits 0-31
    word 3   bits 0-11: offset, bits 32-43;  bits 12-30: member;  bit 31: set if lines are columns
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, host_array, indices
from .._support.floats import Bytes
from .geometry import RUN, Geometry

Rounding = Literal["nearest", "stochastic"]

SEED_LIMIT = 1 << 64
OFFSET_LIMIT = 1 << 44
MEMBER_LIMIT = 1 << 19
POSITION_LIMIT = 1 << 32  # of rows and columns, counted from the whole tensor's corner

_WORD = 0xFFFF_FFFF


class RandomStream(NamedTuple):
    """The checked arguments of stochastic rounding, which decide every element's random byte."""

    seed: int
    offset: int
    origin: tuple[int, int]
    member: int

    def check_covers(self, geometry: Geometry) -> None:
        """Raise ValueError unless the counter can number every run of this matrix at `origin`."""
        row, col = self.origin
        if max(row + geometry.rows, col + geometry.cols) > POSITION_LIMIT:
            raise ValueError(
                f"origin {self.origin} plus the shape {geometry.rows, geometry.cols} passes "
                "2^32, the limit of stochastic rounding"
            )
        if (col if geometry.direction == "row" else row) % RUN:
            raise ValueError(
                f"origin is {self.origin}; in direction {geometry.direction!r} its "
                f"{'column' if geometry.direction == 'row' else 'row'} must be a multiple of {RUN}"
            )

    def bytes_for(self, geometry: Geometry) -> Bytes:
        """Return the random bytes as [lines, length rounded up to whole blocks]."""
        by_column = geometry.direction != "row"
        first_line, first_position = self.origin[::-1] if by_column else self.origin
        width = geometry.blocks * geometry.recipe.block
        line, run = indices(geometry.lines, width // RUN)
        counter = (
            first_position // RUN + run,
            first_line + line,
            self.offset & _WORD,
            self.offset >> 32 | self.member << 12 | by_column << 31,
        )
        words = philox(counter, (self.seed & _WORD, self.seed >> 32))
        return words.astype("<u4").view(np.uint8).reshape(geometry.lines, width)


def random_stream(
    rounding: str, seed: Any, offset: Any, origin: Any, member: Any
) -> RandomStream | None:
    """Check the arguments of stochastic rounding. Return None if rounding is to the nearest."""
    checks.choice("rounding", rounding, get_args(Rounding))
    if not isinstance(origin, tuple | list) or len(origin) != 2:
        raise TypeError(f"origin is {origin!r}; expected (row, column)")
    row, col = (checks.integer("origin", position, POSITION_LIMIT) for position in origin)
    stream = RandomStream(
        checks.integer("seed", seed, SEED_LIMIT),
        checks.integer("offset", offset, OFFSET_LIMIT),
        (row, col),
        checks.integer("member", member, MEMBER_LIMIT),
    )
    return stream if rounding == "stochastic" else None


def philox(counter: Sequence[Array], key: tuple[int, int]) -> NDArray[np.uint32]:
    """Compute Philox4x32-10, the generator behind stochastic rounding.

    Args:
        counter: Four 32-bit words, each an integer or an array. They are broadcast together.
        key: Two 32-bit words, the low one first.

    Returns:
        The four result words of each counter, along a new last axis.
    """
    words = (host_array("counter", word).astype(np.uint64) for word in counter)
    c0, c1, c2, c3 = np.broadcast_arrays(*words)
    k0, k1 = key
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = p1 >> 32 ^ c1 ^ k0, p1 & _WORD, p0 >> 32 ^ c3 ^ k1, p0 & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return np.stack([c0, c1, c2, c3], axis=-1).astype(np.uint32)
