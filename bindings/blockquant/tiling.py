"""Data tiling and mmt4d, on the CPU kernels. blockquant_spec defines every result."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockquant_spec._support import checks
from blockquant_spec.products import tiling
from blockquant_spec.products.mmt4d import MMT4D_TYPES, product_of

from ._arrays.base import HOST, NumpyPlace, Place, View, locate
from ._native.library import Struct, UnsupportedError, check, ffi, lib
from .dispatch import context

_new_tiling = Struct("bq_tiling")
_new_shape = Struct("bq_mmt4d_shape")
_TYPE_CODES = {types: code for code, types in enumerate(MMT4D_TYPES)}


def pack(
    a: Any,
    tile: Sequence[int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    padding: Any = 0,
    out: Any = None,
    threads: int | None = None,
) -> Any:
    """packed[..., i, j, r, c] = a[..., i * tile[0] + r, j * tile[1] + c], or `padding` past a.

    `transpose_outer` swaps the axes i and j, and `transpose_inner` r and c. 4-bit elements come
    out two to a byte along the last axis, the even one in the low nibble.
    """
    a, view, place = locate_on_cpu("pack", "a", a)
    layout = tiling.tiling_to_pack(view.shape, view.dtype, tile, transpose_inner, transpose_outer)
    fill = int.from_bytes(tiling.padding_value(padding, view.dtype).tobytes(), sys.byteorder)
    a, view = place.read("a", a)
    shape, dtype = layout.packed_shape, layout.packed_dtype
    out, address = output(place, out, shape, dtype)
    call, struct = context("pack", place, threads), _tiling_struct(layout, fill)
    check(lib.bq_pack(call, struct, view.address, address, _packed_bytes(layout)))
    return out


def unpack(
    packed: Any,
    shape: Sequence[int],
    *,
    dtype: Any = None,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    out: Any = None,
    threads: int | None = None,
) -> Any:
    """The inverse of `pack`. `dtype` names a 4-bit type, and then the result is a numpy array."""
    packed, _, place = locate_on_cpu("unpack", "packed", packed)
    packed, view = place.read("packed", packed)
    flags = transpose_inner, transpose_outer
    layout = tiling.tiling_to_unpack(view.shape, view.dtype, shape, dtype, *flags)
    if layout.has_nibbles:
        place = NumpyPlace(HOST, None)
    out, address = output(place, out, layout.shape, layout.dtype)
    call, struct = context("unpack", place, threads), _tiling_struct(layout, 0)
    check(lib.bq_unpack(call, struct, view.address, _packed_bytes(layout), address))
    return out


def mmt4d(
    lhs: Any, rhs: Any, types: str, *, acc: Any = None, out: Any = None, threads: int | None = None
) -> Any:
    """out[m, n, a, b] = acc[m, n, a, b] + the sum of lhs[m, k, a, c] * rhs[n, k, b, c] over k, c.

    Sums wrap modulo 2^32. With five axes, the first is a batch axis on every array. `acc` is left
    as it is, unless it is also given as `out`.
    """
    lhs, _, place = locate_on_cpu("mmt4d", "lhs", lhs)
    lhs, left = place.read("lhs", lhs)
    rhs, right = place.read("rhs", rhs)
    acc, start = (None, None) if acc is None else place.read("acc", acc)
    product = product_of(types, left, right, start)
    out, address = output(place, out, product.out_shape, "int32")
    shape = _new_shape(_TYPE_CODES[types], math.prod(product.batch), *product[1:])
    inputs = left.address, right.address, start.address if start else 0
    check(lib.bq_mmt4d(context("mmt4d", place, threads), shape, *inputs, address))
    return out


def mmt4d_tile(types: str, rows: int) -> tuple[int, int, int]:
    """The fastest (M0, N0, K0) on this CPU for an lhs of so many rows, which decide only M0."""
    checks.choice("types", types, MMT4D_TYPES)
    rows = checks.integer("rows", rows, lib.BQ_MAX_ELEMENTS + 1)
    tile = ffi.new("int32_t[3]")
    addresses = (int(ffi.cast("uintptr_t", tile + axis)) for axis in range(3))
    check(lib.bq_mmt4d_tile(_TYPE_CODES[types], rows, *addresses))
    return tile[0], tile[1], tile[2]


def locate_on_cpu(op: str, argument: str, array: Any) -> tuple[Any, View, Place]:
    """`locate`, for an op that has no GPU kernel."""
    array, view, place = locate(argument, array, None)
    if place.on_gpu:
        raise UnsupportedError(
            f"{argument} is on cuda:{view.device}, but {op} runs only on the CPU; copy it there"
        )
    return array, view, place


def output(place: Place, out: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
    """The caller's `out`, checked, or a new array; and its address."""
    if out is None:
        out = place.empty(shape, dtype)
        return out, place.view(out).address
    return out, place.output_address("out", out, shape, dtype)


def _tiling_struct(layout: tiling.Tiling, padding: int) -> Any:
    bits = 4 if layout.has_nibbles else 8 * np.dtype(layout.dtype).itemsize
    matrices = math.prod(layout.shape[:-2]), *layout.shape[-2:]
    flags = layout.transpose_inner, layout.transpose_outer
    return _new_tiling(bits, *matrices, *layout.tile, *flags, padding & ((1 << bits) - 1))


def _packed_bytes(layout: tiling.Tiling) -> int:
    return math.prod(layout.packed_shape) * np.dtype(layout.packed_dtype).itemsize
