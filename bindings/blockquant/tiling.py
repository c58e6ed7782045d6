"""Data tiling and mmt4d, on the CPU kernels. blockquant_spec defines every result."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import blockquant_spec as spec
from blockquant_spec._support import checks
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec.products import tiling
from blockquant_spec.products.mmt4d import MMT4D_TYPES, Mmt4dTypes, product_of

from ._arrays import resolve_cpu_input
from ._native.call import NUMPY, Call
from ._native.library import CData, Struct, check, ffi, lib
from .casts import quantize

_new_tiling, _new_shape = Struct("bq_tiling"), Struct("bq_mmt4d_shape")
_TYPE_CODES = {types: code for code, types in enumerate(MMT4D_TYPES)}


@shares_arguments_with(spec.pack, quantize)
def pack(
    a: Array,
    tile: Sequence[int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    padding: float = 0,
    out: Array = None,
    threads: int | None = None,
) -> Array:
    """Cut matrices into tiles: packed[..., i, j, r, c] = a[..., i * tile[0] + r, j * tile[1] + c].

    Args:
        out: A contiguous array of the result's shape and dtype, to write to.

    Returns:
        The packed array. 4-bit elements come two to a byte along its last axis, the even one in
        the low nibble.
    """
    view, backend = resolve_cpu_input("pack", "a", a)
    call = Call("pack", backend, threads)
    layout = tiling.tiling_to_pack(view.shape, view.dtype, tile, transpose_inner, transpose_outer)
    fill = int.from_bytes(tiling.padding_value(padding, view.dtype).tobytes(), sys.byteorder)
    out, address = call.output("out", out, layout.packed_shape, layout.packed_dtype)
    struct = _tiling_struct(layout, out.itemsize, fill)
    call.run(lib.bq_pack, struct, call.read(view).address, address, out.nbytes)
    return out


@shares_arguments_with(spec.unpack, pack)
def unpack(
    packed: Array,
    shape: Sequence[int],
    *,
    dtype: Any = None,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    out: Array = None,
    threads: int | None = None,
) -> Array:
    """Undo `pack`, given the same `transpose_inner` and `transpose_outer`.

    Returns:
        An array of that shape. It is a numpy array for a 4-bit type.
    """
    view, backend = resolve_cpu_input("unpack", "packed", packed)
    layout = tiling.tiling_to_unpack(
        view.shape, view.dtype, shape, dtype, transpose_inner, transpose_outer
    )
    call = Call("unpack", NUMPY if layout.has_nibbles else backend, threads)
    out, address = call.output("out", out, layout.shape, layout.dtype)
    struct = _tiling_struct(layout, view.array.itemsize, 0)
    call.run(lib.bq_unpack, struct, call.read(view).address, view.array.nbytes, address)
    return out


@shares_arguments_with(spec.mmt4d, pack)
def mmt4d(
    lhs: Array,
    rhs: Array,
    types: Mmt4dTypes,
    *,
    acc: Array = None,
    out: Array = None,
    threads: int | None = None,
) -> Array:
    """Multiply packed integer matrices, the second one transposed.

    out[m, n, a, b] = acc[m, n, a, b] + the sum of lhs[m, k, a, c] * rhs[n, k, b, c] over k and c.
    With five axes, the first is a batch axis on every array.

    Args:
        acc: int32 values to add to. They are left as they are, unless `acc` is also `out`.

    Returns:
        The int32 [M1, N1, M0, N0] tiles of the product. Sums wrap modulo 2^32.
    """
    left, backend = resolve_cpu_input("mmt4d", "lhs", lhs)
    call = Call("mmt4d", backend, threads)
    right, start = call.view("rhs", rhs), None if acc is None else call.view("acc", acc)
    product = product_of(types, left, right, start)
    out, address = call.output("out", out, product.out_shape, "int32")
    sizes = product._asdict() | {"batch": math.prod(product.batch)}
    inputs = [call.read(view).address if view else 0 for view in (left, right, start)]
    call.run(lib.bq_mmt4d, _new_shape(types=_TYPE_CODES[types], **sizes), *inputs, address)
    return out


@shares_arguments_with(mmt4d)
def mmt4d_tile(types: Mmt4dTypes, rows: int) -> tuple[int, int, int]:
    """Choose the tile with which `mmt4d` is fastest on this CPU.

    Args:
        rows: The rows of the left matrix, which decide only M0.

    Returns:
        The sizes (M0, N0, K0).
    """
    checks.choice("types", types, MMT4D_TYPES)
    rows = checks.integer("rows", rows, lib.BQ_MAX_ELEMENTS + 1)
    m0, n0, k0 = (ffi.new("int32_t *") for _ in range(3))
    check(lib.bq_mmt4d_tile(_TYPE_CODES[types], rows, m0, n0, k0))
    return m0[0], n0[0], k0[0]


def _tiling_struct(layout: tiling.Tiling, itemsize: int, padding: int) -> CData:
    bits = 4 if layout.has_nibbles else 8 * itemsize
    return _new_tiling(
        bits=bits,
        batch=math.prod(layout.shape[:-2]),
        rows=layout.shape[-2],
        cols=layout.shape[-1],
        tile_rows=layout.tile[0],
        tile_cols=layout.tile[1],
        transpose_inner=layout.transpose_inner,
        transpose_outer=layout.transpose_outer,
        padding=padding & ((1 << bits) - 1),
    )
