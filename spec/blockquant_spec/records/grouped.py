"""The result of quantizing a group: members back to back in shared buffers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from .._support import checks
from .._support.arrays import Array, moved_beside, zeros
from ..casts.geometry import Geometry
from ..casts.partition import Partition, member_offsets
from .quantized import HasBytes, Quantized

# The values of `status`, which says why sizes that lived on a device were refused.
STATUS_MESSAGES = {
    1: "a member's size is negative or is 2^31 or more",
    2: "the members exceed x's capacity",
    3: "a member's Hadamard axis is not a multiple of 16",
    4: "the members exceed an output buffer",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grouped(HasBytes):
    """A group of quantized matrices, as `quantize_grouped` returns it.

    Every array is on the input's device. `g[i]` is member i, as a Quantized that views the shared
    buffers. It reads the offsets, so it may synchronize.

    Attributes:
        geometry: That of an empty member, which holds the options that all members share.
        shape: The shape of x.
        partition: How x was divided.
        data: Every member's packed codes, as flat uint8.
        scales: Every member's block scales, as flat uint8 or float32.
        tensor_scale: float32 [members], or None if the recipe has none. If it has one for each
            line, they lie member after member, with room for as many lines as x could hold.
        data_offsets: int64 [members + 1]: where each member starts in `data`.
        scale_offsets: int64 [members + 1]: where each starts in `scales`, in its elements.
        member_rows: int64 [members].
        member_cols: int64 [members].
        status: An int32 scalar, which is 0 unless sizes on a GPU were refused.
        unquantized: The expression's value if `quantize_fused` was asked for it, and else None.
        dbias: Each member's column sums as float32 [members, cols], likewise.
    """

    geometry: Geometry
    shape: tuple[int, ...]
    partition: Partition
    data: Array
    scales: Array
    tensor_scale: Array
    data_offsets: Array
    scale_offsets: Array
    member_rows: Array
    member_cols: Array
    status: Array
    unquantized: Array = None
    dbias: Array = None

    _ARRAYS = (
        *HasBytes._ARRAYS,
        *("data_offsets", "scale_offsets", "member_rows", "member_cols", "status"),
    )

    def __repr__(self) -> str:
        return (
            f"Grouped({self.recipe.name!r}, members={len(self)}, shape={self.shape}, "
            f"direction={self.direction!r}, scale_layout={self.scale_layout!r})"
        )

    def __len__(self) -> int:
        return self.partition.members

    def __iter__(self) -> Iterator[Quantized]:
        starts = zip(self.data_offsets.tolist(), self.scale_offsets.tolist(), strict=True)
        first_tensor_scale = 0
        for shape, start in zip(self.member_shapes(), starts, strict=False):
            member = self._member(shape, *start, first_tensor_scale)
            first_tensor_scale += math.prod(member.geometry.tensor_scale_shape)
            yield member

    @overload
    def __getitem__(self, index: int) -> Quantized: ...
    @overload
    def __getitem__(self, index: slice) -> "Grouped": ...
    def __getitem__(self, index: Any) -> Any:
        """Return one member as views of the shared buffers, or a slice of them as a new group."""
        if isinstance(index, slice):
            from .rows import members_of

            return members_of(self, index)
        try:
            index = checks.integer("the member index", index, len(self), -len(self)) % len(self)
        except ValueError as error:
            raise IndexError(str(error)) from None
        self.check_status()
        shape = int(self.member_rows[index]), int(self.member_cols[index])
        starts = int(self.data_offsets[index]), int(self.scale_offsets[index])
        lines = self.member_rows if self.direction == "row" else self.member_cols
        first_tensor_scale = int(lines[:index].sum()) if self.recipe.per_line else index
        return self._member(shape, *starts, first_tensor_scale)

    @property
    def nbytes(self) -> int:
        """The bytes of the buffers of codes, scales and tensor scales, spare capacity included."""
        arrays = (self.data, self.scales, self.tensor_scale)
        return sum(int(array.nbytes) for array in arrays if array is not None)

    def member_shapes(self) -> list[tuple[int, int]]:
        """Return each member's rows and columns, or raise as `check_status` does."""
        self.check_status()
        return list(zip(self.member_rows.tolist(), self.member_cols.tolist(), strict=True))

    def check_status(self) -> None:
        """Raise ValueError if the device refused the sizes, in which case no member was written."""
        if status := int(self.status):
            raise ValueError(f"the group's sizes were refused: {STATUS_MESSAGES[status]}")

    def _member(
        self, shape: tuple[int, int], data_start: int, scales_start: int, tensor_scale_start: int
    ) -> Quantized:
        geometry = self.geometry.resized(*shape)
        data = _window(self.data, data_start, geometry.data_shape)
        scales = _window(self.scales, scales_start, geometry.scales_shape)
        tensor_scale = self.tensor_scale
        if tensor_scale is not None:
            tensor_scale = _window(tensor_scale, tensor_scale_start, geometry.tensor_scale_shape)
        return Quantized.of(geometry, shape, data, scales, tensor_scale)


def laid_out(
    geometry: Geometry,
    shape: tuple[int, ...],
    parts: Partition,
    members: Sequence[Quantized],
    beside: Array,
) -> Grouped:
    """Lay members end to end, in buffers that any sizes would fit, on the device of `beside`."""

    def buffer(name: str, size: int, dtype: str, starts: Sequence[int]) -> Array:
        flat = zeros((size,), dtype, beside)
        for q, start in zip(members, starts, strict=False):
            values = moved_beside(getattr(q, name), beside).reshape(-1)
            flat[start : start + len(values)] = values
        return flat

    data_size, scales_size = parts.buffer_sizes(geometry)
    data_offsets = member_offsets([math.prod(q.data.shape) for q in members], 1)
    itemsize = np.dtype(geometry.scales_dtype).itemsize
    scale_offsets = member_offsets([math.prod(q.scales.shape) for q in members], itemsize)
    tensor_scale = None
    if geometry.recipe.tensor_rule is not None:
        starts = np.cumsum([0, *(math.prod(q.geometry.tensor_scale_shape) for q in members)])
        count = parts.tensor_scale_count(geometry)
        tensor_scale = buffer("tensor_scale", count, "float32", starts.tolist())
    rows, cols = (np.array([q.shape[axis] for q in members], np.int64) for axis in (0, 1))
    return Grouped(
        geometry,
        shape,
        parts,
        buffer("data", data_size, "uint8", data_offsets.tolist()),
        buffer("scales", scales_size, geometry.scales_dtype, scale_offsets.tolist()),
        tensor_scale,
        data_offsets=moved_beside(data_offsets, beside),
        scale_offsets=moved_beside(scale_offsets, beside),
        member_rows=moved_beside(rows, beside),
        member_cols=moved_beside(cols, beside),
        status=zeros((), "int32", beside),
    )


def _window(flat: Array, start: int, shape: tuple[int, ...]) -> Array:
    return flat[start : start + math.prod(shape)].reshape(shape)
