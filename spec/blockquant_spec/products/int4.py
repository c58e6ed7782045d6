"""Group-quantized 4-bit weights, and their product with activations quantized to 16 bits.

Every float operation here is one float32 operation, rounded to nearest even.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, bands, host_array
from .._support.cast_arguments import matrix_shape
from .._support.float_mode import in_default_float_mode
from .._support.floats import FLOAT_TYPES, Bytes, Floats, float_type, with_canonical_nan
from .._support.importance import checked as checked_importance
from ..casts.candidates import per_unit, relative_weights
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
Int4Recipe = Literal["i16", "i16:iree"]
INT4_RECIPES: tuple[Int4Recipe, ...] = get_args(Int4Recipe)

# A search tries each of these zero points, in order, with each of these scales.
SEARCHED_ZERO_OFFSETS = (0, -1, 1)
SEARCHED_SCALE_RATIOS = np.arange(20, 36, dtype=np.float32) / np.float32(32)


class Activations(NamedTuple):
    """Rows of x, quantized to 16 bits in the weights' groups."""

    codes: NDArray[np.int16]  # [rows, groups, group_size]
    scales: Floats  # [rows, groups]
    sums: Floats  # [rows, groups]


@in_default_float_mode
def quantize_int4(
    weights: Array,
    *,
    group_size: int = 128,
    symmetric: bool = False,
    search: bool = False,
    importance: Array | Sequence[float] | None = None,
) -> Int4Weights:
    """Quantize weights to the nearest of 16 levels in each group, and pack them.

    Zero is always a level. A group with NaN or Inf gets a NaN scale.

    Args:
        weights: [outputs, inputs] values in float32, bfloat16 or float16.
        group_size: How many neighbours in a row share a scale: 32, 64, 128 or 256.
        symmetric: Whether the levels span the group's largest magnitude either way. Otherwise they
            span its range, widened to hold zero.
        search: Whether each group takes the scale and zero point, of a window around those, that
            leave the least squared error.
        importance: For a search, what an error costs at each input, such as its mean square. A
            group whose importance is all zero is searched unweighted.

    Returns:
        The packed weights.
    """
    weights = host_array("weights", weights)
    float_type(weights.dtype, "weights' dtype")
    rows, cols = weights_shape("weights' shape", weights.shape)
    size = checked_group_size(group_size)
    checks.choice("symmetric", symmetric, (False, True))
    importance = search_importance(search, importance, cols)
    costs = None
    if search:
        costs = relative_weights(np.ones(cols, "f4") if importance is None else importance, size)
    groups = -(-cols // size)
    codes, (scales, zeros) = np.empty((rows, cols), np.uint8), np.empty((2, rows, groups), "f4")
    for band in bands(rows, groups * size):
        codes[band], scales[band], zeros[band] = _quantize_weights(
            weights[band], size, symmetric, costs
        )
    return pack_int4(codes, scales, zeros, group_size=size)


def search_importance(search: bool, importance: Any, inputs: int) -> Floats | None:
    """Check these arguments of `quantize_int4`, and return any importance in float32."""
    checks.choice("search", search, (False, True))
    if importance is None:
        return None
    if not search:
        raise ValueError("importance was given, but only a search uses it; expected search=True")
    return checked_importance(importance, [(inputs,)])


def _quantize_weights(
    weights: Array, size: int, symmetric: bool, costs: Floats | None
) -> tuple[Bytes, Floats, Floats]:
    """Return the codes, scales and zero points of some rows. With `costs`, they are searched."""
    values, is_finite = finite_groups(weights, size)
    above, below = np.abs(values.max(-1, initial=0)), np.abs(values.min(-1, initial=0))
    if symmetric:
        scales = np.maximum(above, below) / np.float32(7.5)
        zeros = np.full_like(scales, 8)
    else:
        # Dividing first keeps a range wider than the largest float finite.
        scales = above / np.float32(15) + below / np.float32(15)
        zeros = np.minimum(np.rint(quotient(below, scales)), 15)
    if costs is not None:
        scales, zeros = _least_error(values, costs, scales, zeros, symmetric)
    codes = (
        _codes(values, scales, zeros)
        .astype(np.uint8)
        .reshape(len(weights), -1)[:, : weights.shape[1]]
    )
    return codes, with_canonical_nan(np.where(is_finite, scales, np.float32(np.nan))), zeros


def _codes(values: Floats, scales: Floats, zeros: Floats) -> Floats:
    return np.clip(np.rint(quotient(values, scales[..., None])) + zeros[..., None], 0, 15)


@np.errstate(over="ignore", invalid="ignore")
def _least_error(
    values: Floats, costs: Floats, scales: Floats, zeros: Floats, symmetric: bool
) -> tuple[Floats, Floats]:
    """Return each group's best scale and zero point, starting from the plain ones.

    A candidate wins only if its error is less than all before it, so a tie goes to the earlier.
    """
    unit = per_unit(np.abs(values).max(-1))[..., None]

    def errors(scale: Floats, zero: Floats) -> Floats:
        decoded = (_codes(values, scale, zero) - zero[..., None]) * scale[..., None]
        differences = (decoded - values) * unit
        # An accumulation adds in order, from the group's first element.
        return np.add.accumulate(differences * differences * costs, axis=-1)[..., -1]

    best_scales, best_zeros, least = scales, zeros, errors(scales, zeros)
    for offset in (0,) if symmetric else SEARCHED_ZERO_OFFSETS:
        for ratio in SEARCHED_SCALE_RATIOS:
            scale, zero = scales * ratio, np.clip(zeros + offset, 0, 15)
            error = errors(scale, zero)
            wins = error < least
            least = np.where(wins, error, least)
            best_scales = np.where(wins, scale, best_scales)
            best_zeros = np.where(wins, zero, best_zeros)
    return best_scales, best_zeros


def pack_int4(
    codes: Array, scales: Array, zeros: Array, *, group_size: int | None = None
) -> Int4Weights:
    """Pack codes that were made elsewhere, with their scales and zero points.

    Args:
        codes: [N, K] integers from 0 to 15.
        scales: [N, groups] scales.
        zeros: [N, groups] zero points, as floats in units of codes. One number stands for all.
        group_size: 32, 64, 128 or 256. By default, the least that gives this many groups.

    Returns:
        The packed weights.
    """
    codes, scales, zeros, size = int4_parts(codes, scales, zeros, group_size)
    packed = pack(codes, CODE_TILE), pack(scales, PARAMETER_TILE), pack(zeros, PARAMETER_TILE)
    return Int4Weights(codes.shape, size, *packed)


def unpack_int4(weights: Int4Weights) -> tuple[Bytes, Floats, Floats]:
    """Undo `pack_int4`.

    Args:
        weights: The packed weights.

    Returns:
        The [N, K] uint8 codes, and the [N, groups] float32 scales and zero points.
    """
    per_group = checked_weights(weights).shape[0], weights.groups
    codes = unpack(weights.data, weights.shape, dtype="uint4").view(np.uint8)
    return codes, unpack(weights.scales, per_group), unpack(weights.zeros, per_group)


@in_default_float_mode
@np.errstate(all="ignore")
def dequantize_int4(weights: Int4Weights) -> Floats:
    """Decode packed weights.

    Args:
        weights: The packed weights.

    Returns:
        The [N, K] float32 values, each (code - zero) * scale.
    """
    codes, scales, zeros = unpack_int4(weights)
    values = np.empty(weights.shape, np.float32)
    for band in bands(*weights.shape):
        group = np.arange(weights.shape[1]) // weights.group_size
        values[band] = (codes[band] - zeros[band, group]) * scales[band, group]
    return with_canonical_nan(values)


@in_default_float_mode
@np.errstate(all="ignore")
def matmul_int4(x: Array, weights: Int4Weights, *, recipe: Int4Recipe = "i16") -> Floats:
    """Multiply activations, quantized to 16 bits, by the transpose of 4-bit weights.

    Args:
        x: [..., K] values in float32, bfloat16 or float16.
        weights: The packed [N, K] weights.
        recipe: "i16" rounds the activations to nearest. "i16:iree" truncates them, as IREE does.

    Returns:
        The float32 product, of shape [..., N].
    """
    x = host_array("x", x)
    float_type(x.dtype, "x's dtype")
    out_shape = int4_product_shape(x.shape, weights, recipe)
    x, size = x.reshape(matrix_shape(x.shape)), weights.group_size
    codes, scales, zeros = unpack_int4(weights)
    y = np.zeros((len(x), len(codes)), np.float32)
    for band in bands(len(x), max(*weights.shape, size) if codes.size else 0):
        y[band] = int4_total(x[band], codes, scales, zeros, size, recipe)
    return with_canonical_nan(y).reshape(out_shape)


def int4_total(
    x: NDArray[Any], codes: Bytes, scales: Floats, zeros: Floats, size: int, recipe: str
) -> Floats:
    """Return the product of rows of x with unpacked weights, group by group in ascending order."""
    a = quantize_activations(x, size, recipe)
    total = np.zeros((len(x), len(codes)), np.float32)
    for g in range(scales.shape[1]):
        w = grouped(codes[:, g * size : (g + 1) * size], size)[:, 0]
        # These integers are below 2^27, so a float64 product is exact in any order.
        dots = a.codes[:, g].astype(np.float64) @ w.T.astype(np.float64)
        scaled = dots.astype(np.int32).astype(np.float32) * a.scales[:, g, None]
        offset = (zeros[:, g] * scales[:, g]) * a.sums[:, g, None]
        total += fma(scaled, scales[:, g], -offset)
    return total


@np.errstate(over="ignore")
def quantize_activations(x: NDArray[Any], group_size: int, recipe: str) -> Activations:
    """Return each group's 16-bit codes, scale and sum.

    A group whose scale is zero has zero codes. Under a subnormal scale a quotient can leave int16,
    and saturates. A group with NaN or Inf has a NaN scale, which makes its row's outputs NaN.
    """
    checks.choice("recipe", recipe, INT4_RECIPES)
    values, is_finite = finite_groups(x, group_size)
    scales = np.abs(values).max(-1) / np.float32(32767)
    to_integer = np.trunc if recipe == "i16:iree" else np.rint
    codes = np.clip(to_integer(quotient(values, scales[..., None])), -32768, 32767).astype("i2")
    if recipe == "i16:iree":
        sums = np.zeros_like(scales)
        for index in range(group_size):
            sums = sums + values[..., index]
    else:
        sums = codes.sum(-1, dtype=np.int32).astype(np.float32) * scales
    return Activations(codes, np.where(is_finite, scales, np.float32(np.nan)), sums)


def grouped(matrix: NDArray[Any], size: int) -> NDArray[Any]:
    """Reshape to [rows, groups, size], padding a short last group with zeros."""
    rows, cols = matrix.shape
    return np.pad(matrix, ((0, 0), (0, -cols % size))).reshape(rows, -(-cols // size), size)


def finite_groups(matrix: NDArray[Any], size: int) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the float32 groups, zeroing any that holds NaN or Inf, and which ones are finite."""
    values = grouped(matrix.astype(np.float32), size)
    is_finite = np.asarray(np.isfinite(values).all(-1))
    return np.where(is_finite[..., None], values, np.float32(0)), is_finite


def quotient(values: Floats, scales: Floats) -> Floats:
    """Divide, giving zero where the scale is zero."""
    return np.divide(values, scales, out=np.zeros_like(values), where=scales != 0)


def int4_product_shape(shape: Sequence[int], weights: Any, recipe: str) -> tuple[int, ...]:
    """Check the arguments of `matmul_int4`, and return the shape of its result."""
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
    codes: Array, scales: Array, zeros: Array, group_size: int | None
) -> tuple[NDArray[Any], Floats, Floats, int]:
    """Check the arguments of `pack_int4`. Return uint4 codes, scales, zeros and the group size."""
    codes = host_array("codes", codes)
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


def _as_float32(argument: str, values: Array) -> Floats:
    values = host_array(argument, values)
    if values.dtype.kind not in "iuf" and values.dtype.name not in (*FLOAT_TYPES, *NIBBLE_TYPES):
        raise TypeError(f"{argument} are {values.dtype.name}; expected floats or integers")
    return values.astype(np.float32, copy=False)
