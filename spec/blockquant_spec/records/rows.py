"""Takes rows out of records and joins records, by moving their bytes. Nothing is rounded again."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from .._support.arrays import Array, host_array, joined, moved_beside, zeros
from .._support.floats import type_name
from ..casts.bit_packing import packed_width
from ..casts.geometry import Geometry
from ..casts.partition import Partition, partition
from .grouped import Grouped, laid_out
from .int4_weights import CODE_TILE, Int4Weights
from .quantized import Quantized

_Record = TypeVar("_Record", Quantized, Grouped, Int4Weights)


def concatenate(records: Iterable[_Record]) -> _Record:
    """Join records along their first axis. The result decodes to their values, joined.

    Args:
        records: All `Quantized`, all `Int4Weights`, or all `Grouped`, whose members are then
            joined. They need one recipe, storage and device, and the same other axes. Each
            `Quantized` needs the same tensor scale too, so give them all one `amax`. Where a
            block spans rows, all but the last must end with a whole block.

    Returns:
        A record of the same class, which shares no memory with them.
    """
    return cast(_Record, _concatenated(_alike(records, (Quantized, Grouped, Int4Weights))))


def _concatenated(parts: Sequence[Any]) -> object:
    first = parts[0]
    if isinstance(first, Grouped):
        return _group_like(first, [member for group in parts for member in group])
    _check_same("the shape after the first axis", [part.shape[1:] for part in parts])
    if isinstance(first, Int4Weights):
        rows = zip(*map(_int4_rows, parts), strict=True)
        return _int4_of(first, [joined(arrays) for arrays in rows])
    return _joined_matrices(parts)


def stack(matrices: Iterable[Quantized]) -> Grouped:
    """Make experts of quantized matrices. Each keeps its own tensor scale.

    Args:
        matrices: One or more `Quantized`, with one recipe, storage, device and shape of two axes.

    Returns:
        The `Grouped` that `quantize_grouped` gives for a tensor of [experts, rows, cols].
    """
    members = _alike(matrices, (Quantized,))
    _check_same("the shape", [q.shape for q in members])
    shape = (len(members), *members[0].shape)
    parts = partition(shape, None, None)
    return laid_out(members[0].geometry.resized(0, 0), shape, parts, members, members[0].data)


def rows_of(q: Quantized, index: int | slice) -> Quantized:
    """Return `q[index]`."""
    per_index = _rows_per_index(q)
    span = _span(index, q.shape[0])
    old, top, bottom = q.geometry, span.start * per_index, span.stop * per_index
    for edge in (top, bottom) if bottom > top else ():
        if edge % _block_height(old) and edge != old.rows:
            raise ValueError(
                f"the slice cuts {q!r} at row {edge}; expected a multiple of "
                f"{_block_height(old)}, since a block spans that many rows"
            )
    new, scales, tensor_scale = old.resized(bottom - top, old.cols), _scales(q), q.tensor_scale
    if q.direction == "row":
        scales = scales[top // old.lines_per_scale :][: new.scale_lines]
        tensor_scale = tensor_scale[top:bottom] if q.recipe.per_line else tensor_scale
    else:
        scales = scales[:, top // q.recipe.block :][:, : new.blocks]
    if q.direction == "transpose":
        first_byte = packed_width(top, q.recipe.element.bits)
        data = joined([q.data[:, first_byte:][:, : new.data_shape[1]]])
    else:
        data = q.data[top:bottom]
    shape = (len(span), *q.shape[1:]) if isinstance(index, slice) else q.shape[1:]
    return Quantized.of(new, shape, data, _stored(scales, new), tensor_scale)


def members_of(group: Grouped, index: slice) -> Grouped:
    """Return `group[index]`."""
    return _group_like(group, list(group)[index])


def int4_rows_of(weights: Int4Weights, index: slice) -> Int4Weights:
    """Return `weights[index]`."""
    if not isinstance(index, slice):
        raise TypeError(f"the index is {index!r}; expected a slice of rows, such as [a:b]")
    span = _span(index, weights.shape[0])
    return _int4_of(weights, [rows[span.start : span.stop] for rows in _int4_rows(weights)])


def _span(index: int | slice, length: int) -> range:
    if isinstance(index, slice):
        start, stop, step = index.indices(length)
        if step != 1:
            raise ValueError(f"the slice's step is {step}; expected 1")
        return range(start, max(start, stop))
    try:
        position = operator.index(index)
    except TypeError:
        raise TypeError(f"the index is {index!r}; expected an integer or a slice of rows") from None
    if not -length <= position < length:
        raise IndexError(f"the index is {position}; the first axis has length {length}")
    return range(position % length, position % length + 1)


def _rows_per_index(q: Quantized) -> int:
    if len(q.shape) < 2:
        raise ValueError(f"{q!r} has no axis of rows; expected two axes or more")
    return math.prod(q.shape[1:-1])


def _block_height(geometry: Geometry) -> int:
    recipe = geometry.recipe
    return 1 if geometry.direction == "row" and not recipe.square else recipe.block


def _is_line_major(geometry: Geometry) -> bool:
    return geometry.scale_layout == "linear" and geometry.direction != "col"


def _scales(q: Quantized) -> Array:
    """Return the scales as a [lines, blocks] matrix."""
    if _is_line_major(q.geometry):
        return q.scales
    return q.geometry.layout.load(q.scales, q.geometry.scale_lines, q.geometry.blocks)


def _stored(scales: Array, geometry: Geometry) -> Array:
    """Undo `_scales`. Only the linear scales of rows are views, like those rows' codes."""
    if _is_line_major(geometry):
        return scales if geometry.direction == "row" else joined([scales])
    return geometry.layout.store(scales).reshape(geometry.scales_shape)


def _joined_matrices(parts: Sequence[Quantized]) -> Quantized:
    first = parts[0]
    rows, height = [_rows_per_index(q) * q.shape[0] for q in parts], _block_height(first.geometry)
    for index, count in enumerate(rows):
        if count % height and any(rows[index + 1 :]):
            raise ValueError(
                f"record {index} has {count} rows; expected a multiple of {height}, since a block "
                "spans that many"
            )
    tensor_scale, is_by_row = first.tensor_scale, first.direction == "row"
    if first.recipe.per_line and is_by_row:
        tensor_scale = joined([q.tensor_scale for q in parts])
    elif tensor_scale is not None:
        values = [host_array("tensor_scale", q.tensor_scale).ravel() for q in parts]
        for index, value in enumerate(values):
            if value.tobytes() != values[0].tobytes():
                raise ValueError(
                    f"the tensor scale is {values[0]} in record 0 and {value} in record {index}; "
                    "expected the same, so quantize them with one amax"
                )
        tensor_scale = joined([tensor_scale.reshape(-1)]).reshape(tensor_scale.shape)
    geometry = first.geometry.resized(sum(rows), first.geometry.cols)
    data = joined([q.data for q in parts], axis=int(first.direction == "transpose"))
    scales = _stored(joined([_scales(q) for q in parts], axis=int(not is_by_row)), geometry)
    shape = (sum(q.shape[0] for q in parts), *first.shape[1:])
    return Quantized.of(geometry, shape, data, scales, tensor_scale)


def _group_like(group: Grouped, members: list[Quantized]) -> Grouped:
    """Arrange members as those of a group are, with no spare capacity."""
    old, count = group.partition, len(members)
    for axis, (name, size) in enumerate((("rows", old.rows), ("columns", old.cols))):
        if size is not None:
            _check_same(f"a member's number of {name}", [size, *(q.shape[axis] for q in members)])
    rows, cols = (sum(q.shape[axis] for q in members) for axis in (0, 1))
    shape: Any
    if old.arrangement == "stacked":
        capacity = rows
        shape = (rows, old.cols) if old.rows is None else (count, old.rows, old.cols)
    elif old.arrangement == "side_by_side":
        capacity, shape = cols, (old.rows, cols)
    else:
        capacity = sum(math.prod(q.shape) for q in members)
        shape = (capacity,)
    parts = Partition(old.arrangement, count, old.rows, old.cols, capacity)
    return laid_out(group.geometry, shape, parts, members, group.data)


def _int4_rows(weights: Int4Weights) -> list[Array]:
    """Return the codes, the scales and the zero points, each with the rows as its first axis."""
    untiled = []
    for array in (weights.data, weights.scales, weights.zeros):
        panels, tiles, height, width = array.shape
        rows = array.swapaxes(1, 2).reshape(panels * height, tiles, width)
        untiled.append(rows[: weights.shape[0]])
    return untiled


def _int4_of(like: Int4Weights, arrays: Sequence[Array]) -> Int4Weights:
    """Undo `_int4_rows`."""
    count, height = len(arrays[0]), CODE_TILE[0]
    panels, tiled = -(-count // height), []
    for rows in arrays:
        tiles = zeros((panels, rows.shape[1], height, rows.shape[2]), type_name(rows.dtype), rows)
        row = moved_beside(np.arange(count), rows)
        tiles[row // height, :, row % height] = rows
        tiled.append(tiles)
    return Int4Weights.of((count, like.shape[1]), like.group_size, *tiled)


def _alike(records: Iterable[Any], kinds: tuple[type, ...]) -> list[Any]:
    """Refuse records that do not have one class, device and way of being stored."""
    if not isinstance(records, Iterable) or isinstance(records, kinds):
        raise TypeError(f"the records are {records!r}; expected a list of them")
    parts = list(records)
    if not parts:
        raise ValueError("there are no records; expected one or more")
    for part in parts:
        if not isinstance(part, kinds):
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"a record is a {type(part).__name__}; expected a {expected}")
    _check_same("the class", [type(part).__name__ for part in parts])
    _check_same("the device", [part.device for part in parts])
    _check_same("the kind of array", [type(part.data).__module__ for part in parts])
    is_int4 = isinstance(parts[0], Int4Weights)
    names = ["group_size"] if is_int4 else ["recipe", "direction", "scale_layout", "hadamard_signs"]
    for name in names:
        _check_same(name, [getattr(part, name) for part in parts])
    if isinstance(parts[0], Grouped):
        _check_same("the arrangement", [g.partition.arrangement for g in parts])
    return parts


def _check_same(what: str, values: Sequence[object]) -> None:
    for value in values:
        if value != values[0]:
            raise ValueError(f"{what} is {values[0]} in one and {value} in another; expected one")
