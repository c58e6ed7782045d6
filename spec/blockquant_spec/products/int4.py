"""Group-quantized 4-bit weights, and their product with activations quantized to 16 bits.

Every float operation here is one float32 operation, rounded to nearest even.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.cast_arguments import matrix_shape
from .._support.float_mode import in_default_float_mode
from .._support.floats import FLOAT_TYPES, Bytes, Floats, float_type, with_canonical_nan
from ..fusion.fma import fma
from ..records.int4_weights import (
    CODE_TILE,
    GROUP_SIZES,
    PARAMETER_TILE,
    Int4Weights,
    checked_group_size,
    checked_weights,
    weights_shape,
)
from .tiling import NIBBLE_TYPES, pack, unpack

# The C header's bq_int4_recipe has the same order.
INT4_RECIPES = ("i16", "i16:iree")


class Activations(NamedTuple):
    codes: NDArray[np.int16]  # [rows, groups, group_size]
    scales: Floats  # [rows, groups]
    sums: Floats  # [rows, groups]


@in_default_float_mode
def quantize_int4(weights: Any, *, group_size: int = 128, symmetric: bool = False) -> Int4Weights:
    """Quantize [outputs, inputs] weights to the nearest of 16 levels per group, and pack them.

    The levels span the group's range, widened to hold zero, or if `symmetric`, its largest
    magnitude either way. Zero is always a level. A group with NaN or Inf gets a NaN scale.
    """
    weights = np.asarray(weights)
    float_type(weights.dtype, "weights' dtype")
    rows, cols = weights_shape("weights' shape", weights.shape)
    size = checked_group_size(group_size)
    checks.choice("symmetric", symmetric, (False, True))
    values, is_finite = _finite_groups(weights.astype(np.float32), size)
    above, below = np.abs(values.max(-1, initial=0)), np.abs(values.min(-1, initial=0))
    if symmetric:
        scales = np.maximum(above, below) / np.float32(7.5)
        zeros = np.full_like(scales, 8)
    else:
        # Dividing first keeps a range wider than the largest float finite.
        scales = above / np.float32(15) + below / np.float32(15)
        zeros = np.minimum(np.rint(_quotient(below, scales)), 15)
    codes = np.clip(np.rint(_quotient(values, scales[..., None])) + zeros[..., None], 0, 15)
    codes = codes.astype(np.uint8).reshape(rows, scales.shape[1] * size)[:, :cols]
    scales = with_canonical_nan(np.where(is_finite, scales, np.float32(np.nan)))
    return pack_int4(codes, scales, zeros, group_size=size)


def pack_int4(codes: Any, scales: Any, zeros: Any, *, group_size: int | None = None) -> Int4Weights:
    """Pack [N, K] codes from 0 to 15 with their [N, groups] scales and zero points.

    A zero point is a float, in units of codes; one number stands for all. Without `group_size`,
    it is the least that gives this many groups.
    """
    codes, scales, zeros, size = int4_parts(codes, scales, zeros, group_size)
    packed = pack(codes, CODE_TILE), pack(scales, PARAMETER_TILE), pack(zeros, PARAMETER_TILE)
    return Int4Weights(codes.shape, size, *packed)


def unpack_int4(weights: Int4Weights) -> tuple[Bytes, Floats, Floats]:
    """The codes, scales and zero points that `pack_int4` takes."""
    per_group = checked_weights(weights).shape[0], weights.groups
    codes = unpack(weights.data, weights.shape, dtype="uint4").view(np.uint8)
    return codes, unpack(weights.scales, per_group), unpack(weights.zeros, per_group)


@in_default_float_mode
def dequantize_int4(weights: Int4Weights) -> Floats:
    """The [N, K] float32 values, (code - zero) * scale."""
    codes, scales, zeros = unpack_int4(weights)
    group = np.arange(weights.shape[1]) // weights.group_size
    with np.errstate(all="ignore"):
        return with_canonical_nan((codes - zeros[:, group]) * scales[:, group])


@in_default_float_mode
def matmul_int4(x: Any, weights: Int4Weights, *, recipe: str = "i16") -> Floats:
    """x[..., K] times the transpose of the [N, K] weights, as float32 [..., N]."""
    x = np.asarray(x)
    float_type(x.dtype, "x's dtype")
    out_shape = int4_product_shape(x.shape, weights, recipe)
    a = quantize_activations(x.reshape(matrix_shape(x.shape)), weights.group_size, recipe)
    codes, scales, zeros = unpack_int4(weights)
    codes = _grouped(codes, weights.group_size)
    y = np.zeros((len(a.codes), len(codes)), np.float32)
    with np.errstate(all="ignore"):
        for g in range(weights.groups):
            # These integers are below 2^27, so a float64 product is exact in any order.
            dots = a.codes[:, g].astype(np.float64) @ codes[:, g].T.astype(np.float64)
            scaled = dots.astype(np.int32).astype(np.float32) * a.scales[:, g, None]
            offset = (zeros[:, g] * scales[:, g]) * a.sums[:, g, None]
            y = y + fma(scaled, scales[:, g], -offset)
    return with_canonical_nan(y).reshape(out_shape)


def quantize_activations(x: NDArray[Any], group_size: int, recipe: str) -> Activations:
    """Each group's codes, scale and sum.

    A group whose scale is zero has zero codes. Under a subnormal scale a quotient can leave int16,
    and saturates. A group with NaN or Inf has a NaN scale, which makes its row's outputs NaN.
    """
    values, is_finite = _finite_groups(x.astype(np.float32), group_size)
    scales = np.abs(values).max(-1) / np.float32(32767)
    to_integer = np.trunc if recipe == "i16:iree" else np.rint
    codes = np.clip(to_integer(_quotient(values, scales[..., None])), -32768, 32767).astype(
        np.int16
    )
    if recipe == "i16:iree":
        sums = np.zeros_like(scales)
        with np.errstate(over="ignore"):
            for index in range(group_size):
                sums = sums + values[..., index]
    else:
        with np.errstate(over="ignore"):
            sums = codes.sum(-1, dtype=np.int32).astype(np.float32) * scales
    return Activations(codes, np.where(is_finite, scales, np.float32(np.nan)), sums)


def _grouped(matrix: NDArray[Any], size: int) -> NDArray[Any]:
    """[rows, groups, size], with a short last group padded by zeros."""
    rows, cols = matrix.shape
    return np.pad(matrix, ((0, 0), (0, -cols % size))).reshape(rows, -(-cols // size), size)


def _finite_groups(matrix: Floats, size: int) -> tuple[Floats, NDArray[np.bool_]]:
    """The groups, with zeros in place of any that holds NaN or Inf, and which were finite."""
    values = _grouped(matrix, size)
    is_finite = np.asarray(np.isfinite(values).all(-1))
    return np.where(is_finite[..., None], values, np.float32(0)), is_finite


def _quotient(values: Floats, scales: Floats) -> Floats:
    return np.divide(values, scales, out=np.zeros_like(values), where=scales != 0)


def int4_product_shape(shape: Sequence[int], weights: Any, recipe: str) -> tuple[int, ...]:
    """The shape of `matmul_int4`'s result, with its arguments checked."""
    outputs, inputs = checked_weights(weights).shape
    checks.choice("recipe", recipe, INT4_RECIPES)
    if len(shape) == 0 or shape[-1] != inputs:
        raise ValueError(
            f"x has shape {tuple(shape)}; weights of shape {weights.shape} take a last axis of "
            f"{inputs}"
        )
    checks.element_count("x", shape)
    checks.element_count("the result", (*shape[:-1], outputs))
    return *shape[:-1], outputs


@in_default_float_mode
def int4_parts(
    codes: Any, scales: Any, zeros: Any, group_size: int | None
) -> tuple[NDArray[Any], Floats, Floats, int]:
    """The checked arguments of `pack_int4`: uint4 codes, float32 parameters and the group size."""
    codes = np.asarray(codes)
    rows, cols = weights_shape("codes' shape", codes.shape)
    if codes.dtype.name != "uint4":
        if codes.dtype.kind not in "iu":
            raise TypeError(
                f"codes are {codes.dtype.name}; expected uint4, or integers from 0 to 15 (add 8 to "
                "signed codes and to their zero points)"
            )
        for code in (codes.min(initial=0), codes.max(initial=0)):
            if not 0 <= code <= 15:
                raise ValueError(f"codes hold {code}; expected 0 to 15")
        codes = codes.astype(np.uint8, copy=False).view(ml_dtypes.uint4)
    scales, zeros = _as_float32("scales", scales), _as_float32("zeros", zeros)
    sizes = GROUP_SIZES if group_size is None else (checked_group_size(group_size),)
    shapes = {size: (rows, -(-cols // size)) for size in sizes}
    fitting = [size for size in sizes if shapes[size] == scales.shape]
    if not fitting:
        expected = " or ".join(f"{shape} for groups of {size}" for size, shape in shapes.items())
        raise ValueError(f"scales have shape {scales.shape}; expected {expected}")
    if zeros.shape not in ((), scales.shape):
        raise ValueError(f"zeros have shape {zeros.shape}; expected {scales.shape}, or one number")
    return codes, scales, np.broadcast_to(zeros, scales.shape), fitting[0]


def _as_float32(argument: str, values: Any) -> Floats:
    values = np.asarray(values)
    if values.dtype.kind not in "iuf" and values.dtype.name not in (*FLOAT_TYPES, *NIBBLE_TYPES):
        raise TypeError(f"{argument} are {values.dtype.name}; expected floats or integers")
    return values.astype(np.float32, copy=False)
