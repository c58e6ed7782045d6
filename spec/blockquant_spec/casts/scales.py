"""From an amax to a scale, and from a scale to the values that get rounded.

Every arithmetic operator here is one float32 operation, rounded to nearest even. `np.fmin`
returns the bound when the other operand is NaN.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support.floats import (
    EXPONENT_FIELD,
    FLOAT_TYPES,
    LARGEST,
    LEAST_NORMAL,
    LEAST_SUBNORMAL,
    ONE,
    Bytes,
    Floats,
    round_to,
    with_canonical_nan,
)
from .formats import E4M3
from .recipes import Recipe

E8M0_NAN = 0xFF
E4M3_NAN = 0x7F


class TensorScale(NamedTuple):
    """The upper level of a two-level recipe."""

    stored: np.float32
    encode: np.float32  # g
    decode: np.float32  # d


class BlockScales(NamedTuple):
    stored: NDArray[Any]  # uint8 codes, or float32
    factor: Floats  # multiplies the elements, or divides them if the recipe says so


def tensor_scale_from_amax(recipe: Recipe, amax: np.float32, dtype: np.dtype[Any]) -> TensorScale:
    """The factors that map `amax` to the largest element under the largest block scale."""
    full_range = _full_range(recipe)
    if recipe.tensor_rule == "amax/range":
        factor = np.maximum(amax / full_range, LEAST_NORMAL)
    elif recipe.tensor_rule == "(1/amax)*range":
        factor = _work(recipe, dtype, _work(recipe, dtype, ONE / amax) * full_range)
    else:
        factor = np.fmin(full_range / amax, LARGEST)
    scale = tensor_scale_from_factor(recipe, ONE if amax == 0 else np.float32(factor))
    return scale._replace(stored=amax) if recipe.tensor_rule == "amax" else scale


def tensor_scale_from_factor(recipe: Recipe, factor: np.float32) -> TensorScale:
    """A factor that is not a positive normal number is replaced by 1."""
    if not LEAST_NORMAL <= factor <= LARGEST:
        factor = ONE
    if recipe.tensor_scale_kind == "decode":
        return TensorScale(factor, encode=ONE / factor, decode=factor)
    return TensorScale(factor, encode=factor, decode=ONE / factor)


def block_scales(
    recipe: Recipe, amax: Floats, tensor: TensorScale | None, dtype: np.dtype[Any]
) -> BlockScales:
    """The scales of blocks with these amaxes, for input of this dtype."""
    if recipe.scale_format == "e8m0":
        exponent = np.clip(_e8m0_exponent(recipe, amax), -127, 127)
        if recipe.work_dtype == "input" and dtype == np.float16:
            exponent = _float16_exponent(recipe, amax, exponent)
        return BlockScales((exponent + 127).astype(np.uint8), _power_of_two(-exponent))
    if recipe.scale_format == "float32":
        return _float32_scales(recipe, amax, dtype)
    assert tensor is not None
    codes = _e4m3_codes(recipe, amax, tensor, dtype)
    return BlockScales(codes, _two_level_factor(recipe, E4M3.decode(codes), tensor))


def nan_scale(recipe: Recipe) -> NDArray[Any]:
    """The stored scale that makes a whole block decode to NaN."""
    if recipe.scale_format == "float32":
        return with_canonical_nan(np.array(np.nan, np.float32))
    return np.array(E8M0_NAN if recipe.scale_format == "e8m0" else E4M3_NAN, np.uint8)


def apply_factor(recipe: Recipe, x: Floats, factor: Floats, dtype: np.dtype[Any]) -> Floats:
    """Bring elements into the format's range."""
    if recipe.apply.startswith("x/"):
        return x / factor
    if recipe.scale_format == "e8m0":
        return _work(recipe, dtype, x * factor)
    return x * factor


def decoded_scales(recipe: Recipe, stored: NDArray[Any], tensor_scale: np.float32) -> Floats:
    """What multiplies the values of a block's codes."""
    if recipe.scale_format == "float32":
        return stored
    if recipe.scale_format == "e8m0":
        power = _power_of_two(stored.astype(np.int32) - 127)
        return np.where(stored == E8M0_NAN, np.float32(np.nan), power)
    s = E4M3.decode(stored)
    if recipe.tensor_scale_kind == "amax":
        return (s * tensor_scale) * (ONE / _full_range(recipe))
    return s / tensor_scale if recipe.tensor_scale_kind == "encode" else s * tensor_scale


def _full_range(recipe: Recipe) -> np.float32:
    return np.float32(E4M3.max_value * recipe.element.max_value)  # 2688 for NVFP4


def _work(recipe: Recipe, dtype: np.dtype[Any], values: Any) -> Any:
    """Some libraries keep intermediate results in the input's dtype."""
    return round_to(dtype, values) if recipe.work_dtype == "input" else values


def _power_of_two(exponent: NDArray[Any]) -> Floats:
    power: Floats = np.ldexp(ONE, exponent.astype(np.int32))
    return power


def _e8m0_exponent(recipe: Recipe, a: Floats) -> NDArray[Any]:
    """The scale's exponent before it is clamped."""
    element = recipe.element
    largest = np.float32(element.max_value)
    match recipe.scale_rule:
        case "floor":
            return _floor_log2(a) - element.max_exponent
        case "ceil":
            return _ceil_log2(a) - element.max_exponent
        case "even":
            return _floor_log2(a, rounded_to_bits=element.mantissa_bits) - element.max_exponent
        case "even1":
            return _floor_log2(a, rounded_to_bits=1) - element.max_exponent
        case "floor_log":
            exponent = np.where(a < LEAST_NORMAL, _floor_log2(a), np.floor(_log2f(a)))
            return exponent - element.max_exponent
        case "rfloor":
            return _floor_log2(a / largest)
        case "rceil":
            return _ceil_log2(a / largest)
        case "rceil_log":
            ratio = a / largest
            return np.where(ratio < LEAST_NORMAL, _ceil_log2(ratio), np.ceil(_log2f(ratio)))
        case _:  # rceil_reciprocal
            return _ceil_log2(a * (ONE / largest))


def _float16_exponent(recipe: Recipe, a: Floats, exponent: NDArray[Any]) -> NDArray[Any]:
    """Done in float16, an even rule rounds a subnormal amax up to 2^-14, or else to zero.

    A scale of zero is then replaced by 1.
    """
    if recipe.scale_rule not in ("even", "even1"):
        return exponent
    bits = recipe.element.mantissa_bits if recipe.scale_rule == "even" else 1
    rounds_up = a >= 2.0**-14 - 2.0 ** (-15 - bits)
    return np.where(rounds_up, np.maximum(exponent, -14 - recipe.element.max_exponent), 0)


def _floor_log2(values: Floats, rounded_to_bits: int | None = None) -> NDArray[Any]:
    """Exact for normal values, -127 below them and 128 for Inf.

    With `rounded_to_bits`, the significand is first rounded half up to that many fraction bits.
    """
    half = 0 if rounded_to_bits is None else 1 << (22 - rounded_to_bits)
    return ((values.view(np.uint32) + np.uint32(half)) >> 23).astype(np.int32) - 127


def _ceil_log2(values: Floats) -> NDArray[Any]:
    """Exact from 2^-127 up, -127 below that and 128 for Inf."""
    floor = _floor_log2(values)
    return floor + (values > _power_of_two(floor))


def _log2f(values: Floats) -> Floats:
    """A correctly rounded float32 log2. Near a power of two it lands on the integer."""
    return np.log2(values.astype(np.float64)).astype(np.float32)


def _e4m3_codes(recipe: Recipe, a: Floats, tensor: TensorScale, dtype: np.dtype[Any]) -> Bytes:
    g, d, largest = tensor.encode, tensor.decode, np.float32(recipe.element.max_value)
    r = ONE / largest
    match recipe.scale_rule:
        case "a*(g*r)":
            wanted = a * (g * r)
        case "(a*r)*g":
            wanted = (a * r) * g
        case "(a/max)*g":
            wanted = _work(recipe, dtype, a / largest) * g
        case "(a/max)/d":
            wanted = _work(recipe, dtype, a / largest) / d
        case _:
            wanted = a / (largest * d)
    if recipe.zero_scale == "one":
        wanted = np.where(wanted == 0, ONE, wanted)
    codes = E4M3.encode(np.maximum(np.fmin(wanted, E4M3.max_value), recipe.min_scale))
    if recipe.zero_scale == "eighth":
        codes = np.where(codes == 0, E4M3.encode(np.array([0.125], np.float32)), codes)
    return codes


def _two_level_factor(recipe: Recipe, s: Floats, tensor: TensorScale) -> Floats:
    g, d = tensor.encode, tensor.decode
    match recipe.apply:
        case "x*(1/(s*d))":
            factor = ONE / (s * d)
        case "x*(1/(s*d or 1e8))":
            factor = ONE / np.where(s * d == 0, np.float32(1e8), s * d)
        case "x*(g/s)":
            factor = g / s
        case "x*bf16(g/s)":
            bfloat16 = FLOAT_TYPES["bfloat16"]
            factor = round_to(bfloat16, np.fmin(g / s, _largest_finite(bfloat16)))
        case "x/(s*d)":
            factor = s * d
        case _:
            factor = s / g
    # A finite, nonzero factor cannot turn a number into NaN.
    return np.clip(factor, LEAST_SUBNORMAL, LARGEST)


def _float32_scales(recipe: Recipe, a: Floats, dtype: np.dtype[Any]) -> BlockScales:
    factor = np.float32(recipe.element.max_value) / a
    factor = np.where(np.isinf(factor), _largest_finite(dtype), factor)
    factor = np.where((a == 0) | np.isinf(a), ONE, np.maximum(factor, LEAST_NORMAL))
    if recipe.scale_rule == "power_of_two":
        factor = (factor.view(np.uint32) & EXPONENT_FIELD).view(np.float32)
    return BlockScales(ONE / factor, factor)


def _largest_finite(dtype: np.dtype[Any]) -> np.float32:
    return np.float32(np.nextafter(dtype.type(np.inf), dtype.type(0)))
