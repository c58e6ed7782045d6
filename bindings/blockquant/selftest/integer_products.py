"""The cases of tiled packing, mmt4d and the int4 ops, which only CPUs have."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.products.int4 import INT4_RECIPES
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from blockquant_spec.records.int4_weights import GROUP_SIZES

from .cases import Case, OpCases, any_bits, normal

_SHAPE = (37, 70)


def _tilings() -> Iterator[tuple[NDArray[Any], tuple[int, int], dict[str, Any]]]:
    arrays = [any_bits(_SHAPE, dtype) for dtype in ("int8", "int16", "float32")]
    arrays.append((any_bits(_SHAPE, np.uint8) & 15).view("uint4"))
    flags = (False, True)
    for a, tile, inner, outer in itertools.product(arrays, ((32, 8), (16, 2)), flags, flags):
        yield a, tile, {"transpose_inner": inner, "transpose_outer": outer}


def _pack_sweep() -> Iterator[Case]:
    for a, tile, options in _tilings():
        yield Case("pack", a, tile, padding=3, **options)


def _unpack_sweep() -> Iterator[Case]:
    for a, tile, options in _tilings():
        yield Case("unpack", spec.pack(a, tile, **options), a.shape, dtype=a.dtype.name, **options)


def _mmt4d_sweep() -> Iterator[Case]:
    """Yield products with M0 = 8 and N0 = 32, which are multiples of every kernel's tile."""
    for types, k0, depth in itertools.product(MMT4D_TYPES, (2, 4, 8), (1, 7, 300)):
        lhs_type, rhs_type = MMT4D_TYPES[types]
        stored, width = ("uint8", k0 // 2) if rhs_type.endswith("4") else (rhs_type, k0)
        lhs, rhs = any_bits((2, depth, 8, k0), lhs_type), any_bits((3, depth, 32, width), stored, 1)
        yield Case("mmt4d", lhs, rhs, types)
        yield Case("mmt4d", lhs, rhs, types, acc=any_bits((2, 3, 8, 32), np.int32))
        # Sums of these overflow a 16-bit intermediate.
        extremes = (np.full_like(a, np.iinfo(a.dtype).min or 255) for a in (lhs, rhs))
        yield Case("mmt4d", *extremes, types, note="extremes")


def _quantize_int4_sweep() -> Iterator[Case]:
    for dtype, size, symmetric in itertools.product(FLOAT_TYPES, GROUP_SIZES, (False, True)):
        yield Case("quantize_int4", normal((45, 600), dtype), group_size=size, symmetric=symmetric)
    importance = np.square(normal((1, 600), "float32")[0])
    for symmetric, weights in itertools.product((False, True), (None, importance)):
        options = {"symmetric": symmetric, "search": True, "importance": weights}
        yield Case("quantize_int4", normal((45, 600), "bfloat16"), **options)


def _int4_weights() -> Iterator[spec.Int4Weights]:
    for shape, size in itertools.product(((45, 603), (128, 512)), GROUP_SIZES):
        yield spec.quantize_int4(normal(shape, "float32"), group_size=size)


def _dequantize_int4_sweep() -> Iterator[Case]:
    for weights in _int4_weights():
        yield Case("dequantize_int4", weights)


def _matmul_int4_sweep() -> Iterator[Case]:
    inputs = ((1, "float32"), (6, "bfloat16"), (19, "float16"))
    for weights, (rows, dtype), recipe in itertools.product(_int4_weights(), inputs, INT4_RECIPES):
        yield Case("matmul_int4", normal((rows, weights.shape[1]), dtype), weights, recipe=recipe)


def _integers(x: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Take some of the bits of each element."""
    bits = np.array(x, np.float32).view(np.uint32)
    return (bits >> 14 ^ bits >> 16).astype(dtype)


def _weights(x: NDArray[Any]) -> spec.Int4Weights:
    return spec.quantize_int4(x, group_size=32)


def _mmt4d(x: NDArray[Any]) -> Case:
    m0, n0, k0 = bq.mmt4d_tile("s16u4", len(x))
    lhs = spec.pack(_integers(x, np.int16), (m0, k0))
    rhs = spec.pack((_integers(x[:40], np.uint8) & 15).view("uint4"), (n0, k0))
    acc = np.arange(len(lhs) * len(rhs) * m0 * n0, dtype=np.int32)
    return Case("mmt4d", lhs, rhs, "s16u4", acc=acc.reshape(len(lhs), len(rhs), m0, n0))


CASES = {
    "pack": OpCases(
        {
            "pack": lambda x: Case("pack", x, (8, 6), padding=0.1),
            "pack_int4": lambda x: Case("pack_int4", *spec.unpack_int4(_weights(x)), group_size=32),
        },
        sweep=_pack_sweep,
    ),
    "unpack": OpCases(
        {
            "unpack": lambda x: Case("unpack", spec.pack(x, (8, 6)), x.shape),
            "unpack_int4": lambda x: Case("unpack_int4", _weights(x)),
        },
        sweep=_unpack_sweep,
    ),
    "mmt4d": OpCases({"mmt4d": _mmt4d}, sweep=_mmt4d_sweep),
    "quantize_int4": OpCases(
        {"quantize_int4": lambda x: Case("quantize_int4", x, group_size=32)},
        sweep=_quantize_int4_sweep,
    ),
    "dequantize_int4": OpCases(
        {"dequantize_int4": lambda x: Case("dequantize_int4", _weights(x))},
        sweep=_dequantize_int4_sweep,
    ),
    "matmul_int4": OpCases(
        {"matmul_int4": lambda x: Case("matmul_int4", x, _weights(x[:40]))},
        sweep=_matmul_int4_sweep,
    ),
}
