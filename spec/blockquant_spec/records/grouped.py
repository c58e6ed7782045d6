"""The result of quantizing a group: members back to back in shared buffers."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from .._support import checks
from ..casts.geometry import Geometry
from ..casts.partition import Partition
from .quantized import HasGeometry, Quantized

# The values of `status`, which says why sizes that lived on a device were refused.
STATUS_MESSAGES = {
    1: "a member's size is negative or is 2^31 or more",
    2: "the members exceed x's capacity",
    3: "a member's Hadamard axis is not a multiple of 16",
    4: "the members exceed an output buffer",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grouped(HasGeometry):
    """All arrays live on the input's device. `g[i]` reads the offsets, so it may synchronize."""

    geometry: Geometry  # of an empty member: the options that all members share
    shape: tuple[int, ...]  # x's
    partition: Partition
    data: Any  # flat uint8
    scales: Any  # flat uint8 or float32
    tensor_scale: Any  # float32 [members], or None
    data_offsets: Any  # int64 [members + 1]
    scale_offsets: Any  # int64 [members + 1], in elements of `scales`
    member_rows: Any  # int64 [members]
    member_cols: Any  # int64 [members]
    status: Any  # int32 scalar: 0, or a key of STATUS_MESSAGES
    # What `quantize_fused` was asked for besides.
    unquantized: Any = None  # of x's shape
    dbias: Any = None  # float32 [members, cols]

    def __repr__(self) -> str:
        return (
            f"Grouped({self.recipe.name!r}, members={len(self)}, shape={self.shape}, "
            f"direction={self.direction!r}, scale_layout={self.scale_layout!r})"
        )

    def __len__(self) -> int:
        return self.partition.members

    def __iter__(self) -> Iterator[Quantized]:
        starts = zip(self.data_offsets.tolist(), self.scale_offsets.tolist(), strict=True)
        for index, (shape, start) in enumerate(zip(self.member_shapes(), starts, strict=False)):
            yield self._member(index, shape, *start)

    def __getitem__(self, index: int) -> Quantized:
        """Member `index`, as views of the shared buffers."""
        try:
            index = checks.integer("the member index", index, len(self), -len(self)) % len(self)
        except ValueError as error:
            raise IndexError(str(error)) from None
        self.check_status()
        shape = int(self.member_rows[index]), int(self.member_cols[index])
        starts = int(self.data_offsets[index]), int(self.scale_offsets[index])
        return self._member(index, shape, *starts)

    def member_shapes(self) -> list[tuple[int, int]]:
        self.check_status()
        return list(zip(self.member_rows.tolist(), self.member_cols.tolist(), strict=True))

    def check_status(self) -> None:
        """Raise if the sizes were refused on the device, in which case no member was written."""
        if status := int(self.status):
            raise ValueError(f"the group's sizes were refused: {STATUS_MESSAGES[status]}")

    def _member(
        self, index: int, shape: tuple[int, int], data_start: int, scales_start: int
    ) -> Quantized:
        geometry = self.geometry.resized(*shape)
        data = _window(self.data, data_start, geometry.data_shape)
        scales = _window(self.scales, scales_start, geometry.scales_shape)
        tensor_scale = None if self.tensor_scale is None else _window(self.tensor_scale, index, ())
        return Quantized.of(geometry, shape, data, scales, tensor_scale)


def _window(flat: Any, start: int, shape: tuple[int, ...]) -> Any:
    return flat[start : start + math.prod(shape)].reshape(shape)
