"""Fits a row's groups, of any size and in any order, to the blocks that a kernel decodes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

WHOLE = 0  # the size of a group, or the side of a tile, that spans its axis


class Blocks(NamedTuple):
    """Blocks of one size, each of which lies within one group."""

    size: int
    groups: NDArray[np.intp]  # the group of each block
    order: NDArray[np.intp] | None = None  # the column at each place, unless they stay as they are
    places: NDArray[np.intp] | None = None  # the place of each column, likewise

    def gathered(self, codes: NDArray[Any], zeros: NDArray[Any] | None = None) -> NDArray[Any]:
        """Move codes to their places. Padding gets 0, or its block's code for zero in `zeros`."""
        if self.order is None or self.places is None:
            return codes
        moved = codes.take(self.order, axis=1)
        padding = np.delete(np.arange(len(self.order)), self.places)
        moved[:, padding] = 0 if zeros is None else zeros[:, padding // self.size]
        return moved

    def scattered(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self.places is None else values.take(self.places, axis=1)


@lru_cache(maxsize=16)
def regroup(columns: int, group: int, sizes: Sequence[int]) -> Blocks:
    """Fit consecutive groups of one size, which may be WHOLE."""
    return regroup_by(np.arange(columns) // (group or columns), sizes)


def regroup_by(group_of: NDArray[Any], sizes: Sequence[int]) -> Blocks:
    """Fit groups that are given column by column, with the largest size that needs no moves.

    If there is none, the columns are sorted by group, and each group is padded to whole blocks.
    """
    starts = np.flatnonzero(np.diff(group_of)) + 1
    for size in sorted(sizes, reverse=True):
        if not (starts % size).any():
            return Blocks(size, group_of[::size].astype(np.intp))
    size, counts = min(sizes), np.bincount(group_of)
    blocks = -(-counts // size)
    padding = np.cumsum(blocks * size - counts) - (blocks * size - counts)
    by_group = np.argsort(group_of, kind="stable")
    places = np.empty(len(group_of), np.intp)
    places[by_group] = np.arange(len(group_of)) + padding[group_of[by_group]]
    order = np.zeros(blocks.sum() * size, np.intp)
    order[places] = np.arange(len(group_of))
    return Blocks(size, np.arange(len(counts)).repeat(blocks), order, places)
