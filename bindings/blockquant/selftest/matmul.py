"""The cases of packing and of the integer matrix products."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.products.int4 import INT4_RECIPES
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from blockquant_spec.records.int4_weights import GROUP_SIZES

from .cases import Case, any_bits, case, normal

_SHAPE = (37, 70)


def _tilings() -> Iterator[tuple[NDArray[Any], tuple[int, int], dict[str, Any]]]:
    arrays = [any_bits(_SHAPE, dtype) for dtype in ("int8", "int16", "float32")]
    arrays.append((any_bits(_SHAPE, np.uint8) & 15).view("uint4"))
    flags = (False, True)
    for a, tile, inner, outer in itertools.product(arrays, ((32, 8), (16, 2)), flags, flags):
        yield a, tile, {"transpose_inner": inner, "transpose_outer": outer}


def pack_cases() -> Iterator[Case]:
    for a, tile, options in _tilings():
        yield case("pack", a, tile, padding=3, **options)


def unpack_cases() -> Iterator[Case]:
    for a, tile, options in _tilings():
        yield case("unpack", spec.pack(a, tile, **options), a.shape, dtype=a.dtype.name, **options)


def mmt4d_cases() -> Iterator[Case]:
    """Yield products with M0 = 8 and N0 = 32, which are multiples of every kernel's tile."""
    for types, k0, depth in itertools.product(MMT4D_TYPES, (2, 4, 8), (1, 7, 300)):
        lhs_type, rhs_type = MMT4D_TYPES[types]
        stored, width = ("uint8", k0 // 2) if rhs_type.endswith("4") else (rhs_type, k0)
        lhs, rhs = any_bits((2, depth, 8, k0), lhs_type), any_bits((3, depth, 32, width), stored, 1)
        yield case("mmt4d", lhs, rhs, types)
        yield case("mmt4d", lhs, rhs, types, acc=any_bits((2, 3, 8, 32), np.int32))
        # Sums of these overflow a 16-bit intermediate.
        extremes = (np.full_like(a, np.iinfo(a.dtype).min or 255) for a in (lhs, rhs))
        yield case("mmt4d", *extremes, types, note="extremes")


def quantize_int4_cases() -> Iterator[Case]:
    for dtype, size, symmetric in itertools.product(FLOAT_TYPES, GROUP_SIZES, (False, True)):
        call = case("quantize_int4", normal((45, 600), dtype), group_size=size, symmetric=symmetric)
        yield call._replace(takes_out=False)


def _int4_weights() -> Iterator[spec.Int4Weights]:
    for shape, size in itertools.product(((45, 603), (128, 512)), GROUP_SIZES):
        yield spec.quantize_int4(normal(shape, "float32"), group_size=size)


def dequantize_int4_cases() -> Iterator[Case]:
    for weights in _int4_weights():
        yield case("dequantize_int4", weights)


def matmul_int4_cases() -> Iterator[Case]:
    inputs = ((1, "float32"), (6, "bfloat16"), (19, "float16"))
    for weights, (rows, dtype), recipe in itertools.product(_int4_weights(), inputs, INT4_RECIPES):
        yield case("matmul_int4", normal((rows, weights.shape[1]), dtype), weights, recipe=recipe)
