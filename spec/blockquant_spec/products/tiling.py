"""Data tiling: a matrix as a grid of contiguous tiles, as in MLIR's linalg.pack."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, host_array
from .._support.checks import MAX_ELEMENTS
from .._support.float_mode import in_default_float_mode
from .._support.floats import Bytes, type_name

MAX_TILE_SIZE = 32767

NIBBLE_TYPES = ("uint4", "int4")
_INTEGER_TYPES = (*NIBBLE_TYPES, *(f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")))
ELEMENT_TYPES = (*_INTEGER_TYPES, "float16", "bfloat16", "float32", "float64")


class Tiling(NamedTuple):
    """How an array and its packed form correspond. `tile` is in the order of the array's axes."""

    shape: tuple[int, ...]
    dtype: str
    tile: tuple[int, int]
    transpose_inner: bool
    transpose_outer: bool

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of tiles down and across."""
        return -(-self.shape[-2] // self.tile[0]), -(-self.shape[-1] // self.tile[1])

    @property
    def packed_shape(self) -> tuple[int, ...]:
        outer = self.grid[::-1] if self.transpose_outer else self.grid
        lines, length = self.tile[::-1] if self.transpose_inner else self.tile
        return *self.shape[:-2], *outer, lines, length // 2 if self.has_nibbles else length

    @property
    def packed_dtype(self) -> str:
        return "uint8" if self.has_nibbles else self.dtype

    @property
    def has_nibbles(self) -> bool:
        return self.dtype in NIBBLE_TYPES


def pack(
    a: Array,
    tile: Sequence[int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    padding: float = 0,
) -> NDArray[Any]:
    """Rearrange a matrix into contiguous tiles.

    packed[..., i, j, r, c] = a[..., i * tile[0] + r, j * tile[1] + c], or `padding` past a's edge.

    Args:
        a: Integers of 4 to 64 bits or floats of 16 to 64. Leading axes are a batch.
        tile: A tile's rows and columns, in the order of a's axes whatever the flags.
        transpose_inner: Whether to swap the axes r and c.
        transpose_outer: Whether to swap the axes i and j.
        padding: The value past the edge. An integer type must hold it exactly.

    Returns:
        The tiles. 4-bit elements come out two to a uint8 along the last axis, the even one in the
        low nibble.
    """
    a = host_array("a", a)
    tiling = tiling_to_pack(a.shape, type_name(a.dtype), tile, transpose_inner, transpose_outer)
    *batch, rows, cols = a.shape
    (down, across), (height, width) = tiling.grid, tiling.tile
    padded = np.full((*batch, down * height, across * width), padding_value(padding, tiling.dtype))
    padded[..., :rows, :cols] = a
    tiles = padded.reshape(*batch, down, height, across, width).swapaxes(-3, -2)
    packed = _transposed(tiles, tiling)
    return join_nibbles(packed) if tiling.has_nibbles else np.ascontiguousarray(packed)


def unpack(
    packed: Array,
    shape: Sequence[int],
    *,
    dtype: Any = None,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
) -> NDArray[Any]:
    """Undo `pack`, ignoring the padding.

    Args:
        packed: The tiles.
        shape: The matrix's rows and columns, with or without the batch axes before them.
        dtype: uint4 or int4 if the bytes hold 4-bit elements. By default it is packed's own.
        transpose_inner: As given to `pack`.
        transpose_outer: As given to `pack`.

    Returns:
        The matrix, in row-major order.
    """
    packed = host_array("packed", packed)
    tiling = tiling_to_unpack(
        packed.shape, type_name(packed.dtype), shape, dtype, transpose_inner, transpose_outer
    )
    if tiling.has_nibbles:
        packed = split_nibbles(packed).view(tiling.dtype)
    *batch, rows, cols = tiling.shape
    (down, across), (height, width) = tiling.grid, tiling.tile
    tiles = _transposed(packed, tiling).swapaxes(-3, -2)
    padded = tiles.reshape(*batch, down * height, across * width)
    return padded[..., :rows, :cols].astype(tiling.dtype, order="C")


def join_nibbles(values: NDArray[Any]) -> Bytes:
    """Pack 4-bit values two to a byte along the last axis, the even one in the low nibble."""
    nibbles = values.view(np.uint8) & 15
    return np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)


def split_nibbles(data: Bytes) -> Bytes:
    """Undo `join_nibbles`, giving one unsigned value to a byte."""
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def _transposed(tiles: NDArray[Any], tiling: Tiling) -> NDArray[Any]:
    if tiling.transpose_outer:
        tiles = tiles.swapaxes(-4, -3)
    return tiles.swapaxes(-2, -1) if tiling.transpose_inner else tiles


def tiling_to_pack(shape: Sequence[int], dtype: str, tile: Any, inner: Any, outer: Any) -> Tiling:
    """Check the arguments of `pack`."""
    if len(shape) < 2:
        raise ValueError(f"a has shape {tuple(shape)}; expected at least two axes")
    _check_element_type("a", dtype)
    if not isinstance(tile, Sequence) or len(tile) != 2:
        raise TypeError(f"tile is {tile!r}; expected two integers, (rows, columns)")
    height, width = (checks.integer(f"tile[{i}]", tile[i], MAX_TILE_SIZE + 1, 1) for i in (0, 1))
    checks.choice("transpose_inner", inner, (False, True))
    checks.choice("transpose_outer", outer, (False, True))
    tiling = Tiling(tuple(shape), dtype, (height, width), inner, outer)
    if tiling.has_nibbles and (height if inner else width) % 2:
        raise ValueError(
            f"tile is {tiling.tile}; {dtype} elements go two to a byte, so expected an even "
            f"number of {'rows' if inner else 'columns'}"
        )
    if math.prod((*shape[:-2], *tiling.grid, height, width)) > MAX_ELEMENTS:
        raise ValueError(f"the packed shape is {tiling.packed_shape}; the limit is 2^42 elements")
    return tiling


def tiling_to_unpack(
    packed_shape: Sequence[int], packed_dtype: str, shape: Any, dtype: Any, inner: Any, outer: Any
) -> Tiling:
    """Check the arguments of `unpack`. `shape` may leave out the batch axes."""
    packed_shape = tuple(packed_shape)
    if len(packed_shape) < 4 or 0 in packed_shape[-2:]:
        raise ValueError(f"packed has shape {packed_shape}; expected [..., grid, grid, tile, tile]")
    _check_element_type("packed", packed_dtype)
    if packed_dtype in NIBBLE_TYPES:
        raise TypeError(f"packed is {packed_dtype}; expected uint8, with two elements to a byte")
    name = packed_dtype if dtype is None else type_name(dtype)
    if name != packed_dtype and not (name in NIBBLE_TYPES and packed_dtype == "uint8"):
        raise TypeError(
            f"dtype is {name} and packed is {packed_dtype}; expected the same type, or uint4 or "
            "int4 for packed uint8"
        )
    if not isinstance(shape, Sequence) or len(shape) < 2:
        raise TypeError(f"shape is {shape!r}; expected (rows, columns), after any batch axes")
    sizes = tuple(checks.integer("a size in shape", size, MAX_ELEMENTS + 1) for size in shape)
    if len(sizes) == 2:
        sizes = packed_shape[:-4] + sizes
    tile = packed_shape[-2], packed_shape[-1] * (2 if name in NIBBLE_TYPES else 1)
    tiling = tiling_to_pack(sizes, name, tile[::-1] if inner else tile, inner, outer)
    if tiling.packed_shape != packed_shape:
        raise ValueError(
            f"packed has shape {packed_shape}; {name} of shape {sizes} in tiles of {tiling.tile} "
            f"packs to {tiling.packed_shape}"
        )
    return tiling


@in_default_float_mode
def padding_value(padding: Any, dtype: str) -> NDArray[Any]:
    """Return `padding` as one element. A float type rounds it; an integer type must hold it."""
    number = padding.item() if getattr(padding, "shape", None) == () else padding
    if not isinstance(number, int | float):
        raise TypeError(f"padding is {padding!r}; expected a number")
    if dtype not in _INTEGER_TYPES:
        with np.errstate(over="ignore"):
            return np.array(float(number)).astype(dtype)
    span = 1 << int(dtype.lstrip("uint"))
    least = 0 if dtype.startswith("u") else -span // 2
    if not (least <= number < least + span and number == math.floor(number)):
        raise ValueError(
            f"padding is {number}; for {dtype}, expected an integer from {least} to "
            f"{least + span - 1}"
        )
    return np.array(math.floor(number), dtype)


def _check_element_type(argument: str, dtype: str) -> None:
    if dtype not in ELEMENT_TYPES:
        raise TypeError(f"{argument} is {dtype}; expected one of {', '.join(ELEMENT_TYPES)}")
