"""How one buffer is divided into the members of a group, and how large their results can get."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.floats import type_name
from .geometry import Geometry
from .layouts import round_up

MAX_MEMBERS = 1 << 16
SIZE_LIMIT = 1 << 31  # of one member's rows or columns
MEMBER_ALIGNMENT = 16  # bytes


class Partition(NamedTuple):
    """What the host knows of a group. `rows` or `cols` is None where it varies by member."""

    # Members are ranges of x's rows, ranges of its columns, or ranges of its flat elements.
    arrangement: Literal["stacked", "side_by_side", "packed"]
    members: int
    rows: int | None
    cols: int | None
    capacity: int  # in rows, columns or elements, following the arrangement

    def member_shapes(self, rows: Any, cols: Any, cumulative: bool) -> list[tuple[int, int]]:
        """Return each member's shape, from sizes that are on the host. Bad sizes raise."""
        heights = self._sizes("group_rows", self.rows, rows, cumulative)
        widths = self._sizes("group_cols", self.cols, cols, cumulative)
        shapes = list(zip(heights, widths, strict=True))
        used = sum(self._extent(*shape) for shape in shapes)
        if used > self.capacity:
            unit = {"stacked": "rows", "side_by_side": "columns"}.get(self.arrangement, "elements")
            raise ValueError(f"the members need {used} {unit}; x has {self.capacity}")
        return shapes

    def split(self, x: NDArray[Any], shapes: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
        """Return the members of x, as views if x is contiguous."""
        ends = np.cumsum([0, *(self._extent(*shape) for shape in shapes)])
        spans = [slice(*span) for span in itertools.pairwise(ends)]
        if self.arrangement == "side_by_side":
            return [x[:, span] for span in spans]
        whole = x.reshape(self.capacity, *([] if self.arrangement == "packed" else x.shape[-1:]))
        return [whole[span].reshape(shape) for span, shape in zip(spans, shapes, strict=True)]

    def buffer_sizes(self, geometry: Geometry) -> tuple[int, int]:
        """Return lengths of `data` and `scales` that suffice for any sizes within the capacity."""
        scale_bytes = np.dtype(geometry.scales_dtype).itemsize
        plain = dataclasses.replace(geometry, hadamard_signs=None)
        if self.rows is not None and self.cols is not None:
            data, scales = (self.members * size for size in _sizes(plain, self.rows, self.cols))
        elif self.rows is None and self.cols is None:
            # The worst case is members one element thick. Each code then takes a whole byte, and
            # each line a padded set of scales.
            lines, blocks = plain.layout.line_multiple, plain.layout.block_multiple
            per_element = max(blocks, -(-lines // plain.recipe.block))
            data = self.capacity
            scales = self.capacity * per_element + self.members * lines * blocks
        else:
            data, scales = self._bounds_along_one_axis(plain)
        gaps = self.members * MEMBER_ALIGNMENT
        return data + gaps, scales + gaps // scale_bytes

    def tensor_scale_count(self, geometry: Geometry) -> int:
        """Return the length of `tensor_scale`: one for each member, or room for all their lines."""
        if not geometry.recipe.per_line:
            return self.members
        lines = self.rows if geometry.direction == "row" else self.cols
        if lines is None and self.arrangement == "packed":
            raise ValueError(
                f"{geometry.recipe} has a tensor scale for each line, so packed members must all "
                f"have as many lines in direction {geometry.direction!r}"
            )
        return self.capacity if lines is None else self.members * lines

    def _bounds_along_one_axis(self, geometry: Geometry) -> tuple[int, int]:
        """Bound the buffers when only one axis varies, by those of one matrix with all the padding.

        Storage grows along that axis in steps of a granule, the least number of rows or columns
        that needs no padding. So each member wastes less than one granule.
        """
        rows_vary = self.rows is None
        fixed = (self.cols if rows_vary else self.rows) or 0
        total = self.capacity // max(fixed, 1) if self.arrangement == "packed" else self.capacity
        lines_vary = rows_vary == (geometry.direction == "row")
        width_varies = rows_vary == (geometry.direction == "transpose")
        data_granule = 8 // math.gcd(8, geometry.recipe.element.bits) if width_varies else 1
        if lines_vary:
            scale_granule = geometry.lines_per_scale * geometry.layout.line_multiple
        else:
            scale_granule = geometry.recipe.block * geometry.layout.block_multiple

        def sizes(granule: int) -> tuple[int, int]:
            extent = total + self.members * (granule - 1)
            return _sizes(geometry, extent, fixed) if rows_vary else _sizes(geometry, fixed, extent)

        return sizes(data_granule)[0], sizes(scale_granule)[1]

    def _extent(self, rows: int, cols: int) -> int:
        return {"stacked": rows, "side_by_side": cols}.get(self.arrangement, rows * cols)

    def _sizes(self, argument: str, fixed: int | None, given: Any, cumulative: bool) -> list[int]:
        if fixed is not None:
            if fixed >= SIZE_LIMIT:
                raise ValueError(f"x gives each member the size {fixed}; expected 0 to 2^31 - 1")
            return [fixed] * self.members
        sizes = [int(size) for size in (given.tolist() if hasattr(given, "tolist") else given)]
        if cumulative:
            sizes = [end - start for start, end in zip([0, *sizes], sizes, strict=False)]
        for index, size in enumerate(sizes):
            if not 0 <= size < SIZE_LIMIT:
                raise ValueError(
                    f"{argument} gives member {index} the size {size}; expected 0 to 2^31 - 1"
                )
        return sizes


def partition(shape: Sequence[int], group_rows: Any, group_cols: Any) -> Partition:
    """Return how x is divided. The sizes are counted but not read, so they may be on a device."""
    shape = tuple(shape)
    if group_rows is None and group_cols is None:
        _expect_axes(shape, 3, "without group_rows or group_cols, expected [members, rows, cols]")
        return Partition("stacked", _count(shape[0]), shape[1], shape[2], shape[0] * shape[1])
    if group_cols is None:
        _expect_axes(shape, 2, "with group_rows, expected [capacity, cols]")
        return Partition("stacked", _length("group_rows", group_rows), None, shape[1], shape[0])
    if group_rows is None:
        _expect_axes(shape, 2, "with group_cols, expected [rows, capacity]")
        members = _length("group_cols", group_cols)
        return Partition("side_by_side", members, shape[0], None, shape[1])

    named = {"group_rows": group_rows, "group_cols": group_cols}
    fixed = {
        argument: checks.integer(argument, sizes, SIZE_LIMIT)
        for argument, sizes in named.items()
        if isinstance(sizes, (int, np.integer))
    }
    counts = {_length(name, sizes) for name, sizes in named.items() if name not in fixed}
    if len(counts) != 1:
        raise ValueError(
            f"group_rows and group_cols list {sorted(counts)} members; expected two arrays of "
            "one length, or an array and an integer"
        )
    rows, cols = fixed.get("group_rows"), fixed.get("group_cols")
    return Partition("packed", counts.pop(), rows, cols, math.prod(shape))


def member_offsets(sizes: Sequence[int], itemsize: int) -> NDArray[np.int64]:
    """Return where each member starts, and where the last one's padding ends, in elements."""
    padded = [round_up(size, MEMBER_ALIGNMENT // itemsize) for size in sizes]
    return np.cumsum([0, *padded], dtype=np.int64)


def _sizes(geometry: Geometry, rows: int, cols: int) -> tuple[int, int]:
    resized = geometry.resized(rows, cols)
    return math.prod(resized.data_shape), math.prod(resized.scales_shape)


def _expect_axes(shape: tuple[int, ...], axes: int, expected: str) -> None:
    if len(shape) != axes:
        raise ValueError(f"x has shape {shape}; {expected}")


def _length(argument: str, sizes: Any) -> int:
    if isinstance(sizes, (tuple, list)):
        sizes = np.array(sizes, dtype=None if sizes else np.int64)
    dtype, shape = type_name(getattr(sizes, "dtype", type(sizes))), getattr(sizes, "shape", ())
    if not dtype.startswith(("int", "uint")) or len(shape) != 1:
        raise TypeError(
            f"{argument} is {dtype} of shape {tuple(shape)}; expected integers along one axis"
        )
    return _count(len(sizes))


def _count(members: int) -> int:
    if members > MAX_MEMBERS:
        raise ValueError(f"the group has {members} members; the limit is {MAX_MEMBERS}")
    return members
