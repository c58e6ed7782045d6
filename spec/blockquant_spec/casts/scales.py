"""From an amax to a stored scale, and from a scale to the values that get rounded.

The formulas that differ between recipes are in rules.py. Here are the steps that they share.
Every arithmetic operator is one float32 operation, rounded to nearest even.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support.checks import lookup
from .._support.floats import LARGEST, LEAST_NORMAL, LEAST_SUBNORMAL, ONE, Bytes, Floats
from . import rules
from .formats import E4M3
from .recipes import Recipe

E8M0_NAN = 0xFF
E4M3_NAN = 0x7F


class TensorScale(NamedTuple):
    """The upper level of a two-level recipe: float32 numbers, or [lines, 1] if it is per line."""

    stored: Any
    encode: Any  # g
    decode: Any  # d


class BlockScales(NamedTuple):
    """The lower level: one entry for each block."""

    stored: NDArray[Any]  # uint8 codes, or float32
    factor: Floats  # multiplies the elements, or divides them if the recipe says so


def tensor_scale_from_amax(recipe: Recipe, amax: Any, dtype: np.dtype[Any]) -> TensorScale:
    """Return the factors that map `amax` to the largest element under the recipe's `bound`."""
    rule = lookup("tensor_rule", recipe.tensor_rule, rules.TENSOR)
    with np.errstate(divide="ignore"):
        factor = np.where(amax == 0, ONE, rule.formula(amax, _terms(recipe, dtype)))
    scale = tensor_scale_from_factor(recipe, factor)
    return scale._replace(stored=amax) if rule.kind == "amax" else scale


def tensor_scale_from_factor(recipe: Recipe, factor: Any) -> TensorScale:
    """Pair the recipe's kind of factor with its reciprocal. It is 1 unless positive and normal."""
    is_normal = (factor >= LEAST_NORMAL) & (factor <= LARGEST)
    factor = np.where(is_normal, factor, ONE).astype(np.float32)[()]
    if recipe.tensor_scale_kind == "decode":
        return TensorScale(factor, encode=ONE / factor, decode=factor)
    return TensorScale(factor, encode=factor, decode=ONE / factor)


def block_scales(
    recipe: Recipe,
    amax: Floats,
    tensor: TensorScale | None,
    dtype: np.dtype[Any],
    stretch: np.float32 | None = None,
) -> BlockScales:
    """Return the scale rule's scales for blocks with these amaxes, and input of this dtype.

    `stretch` multiplies an E4M3 scale before it is rounded.
    """
    terms = _terms(recipe, dtype, *(tensor or ())[1:])
    wanted = lookup("scale_rule", recipe.scale_rule, rules.SCALE).formula(amax, terms)
    return _stored_with_factor(recipe, wanted if stretch is None else wanted * stretch, terms)


def neighbours(
    recipe: Recipe, stored: Bytes, offset: int, tensor: TensorScale | None, dtype: np.dtype[Any]
) -> BlockScales:
    """Return the scales whose codes are `offset` from these, or the nearest that are allowed."""
    codes = stored.astype(np.int32) + offset
    is_e8m0 = recipe.scale_format == "e8m0"
    wanted = codes - 127 if is_e8m0 else E4M3.decode(np.clip(codes, 1, E4M3_NAN - 1))
    return _stored_with_factor(recipe, wanted, _terms(recipe, dtype, *(tensor or ())[1:]))


def _stored_with_factor(recipe: Recipe, wanted: NDArray[Any], terms: rules.Terms) -> BlockScales:
    stored, operand = _SCALE_FORMATS[recipe.scale_format].store(recipe, wanted)
    factor = lookup("apply", recipe.apply, rules.APPLY).formula(operand, terms)
    # The factor is kept finite and nonzero, so that it cannot turn a number into NaN.
    return BlockScales(stored, np.clip(factor, LEAST_SUBNORMAL, LARGEST))


def nan_scale(recipe: Recipe) -> NDArray[Any]:
    """Return the stored scale that makes a whole block decode to NaN."""
    return np.array(_SCALE_FORMATS[recipe.scale_format].nan)


def apply_factor(recipe: Recipe, x: Floats, factor: Floats, dtype: np.dtype[Any]) -> Floats:
    """Bring elements into the format's range."""
    scaled = x / factor if lookup("apply", recipe.apply, rules.APPLY).divides else x * factor
    return _terms(recipe, dtype).work(scaled) if recipe.scale_format == "e8m0" else scaled


def decoded_scales(recipe: Recipe, stored: NDArray[Any], tensor_scale: Any) -> Floats:
    """Return the numbers that multiply the values of each block's codes."""
    s = scale_values(recipe, stored)
    if recipe.tensor_rule is None:
        return s
    return rules.DECODE[recipe.tensor_scale_kind](s, tensor_scale, _terms(recipe, s.dtype))


def scale_values(recipe: Recipe, stored: NDArray[Any]) -> Floats:
    """Return the values of stored block scales, before any tensor scale."""
    return _SCALE_FORMATS[recipe.scale_format].decode(stored)


def _terms(recipe: Recipe, dtype: np.dtype[Any], g: Any = ONE, d: Any = ONE) -> rules.Terms:
    return rules.Terms(recipe.element, recipe.full_range, dtype, recipe.work_dtype == "input", g, d)


def _store_e8m0(recipe: Recipe, exponent: NDArray[Any]) -> tuple[NDArray[Any], Floats]:
    exponent = np.clip(exponent, -127, 127)
    return (exponent + 127).astype(np.uint8), rules.power_of_two(-exponent)


def _decode_e8m0(stored: NDArray[Any]) -> Floats:
    return np.where(stored == E8M0_NAN, np.nan, rules.power_of_two(stored.astype(np.int32) - 127))


def _store_e4m3(recipe: Recipe, wanted: Floats) -> tuple[NDArray[Any], Floats]:
    if recipe.zero_scale == "one":
        wanted = np.where(wanted == 0, ONE, wanted)
    codes = E4M3.encode(np.maximum(np.fmin(wanted, E4M3.max_value), recipe.min_scale))
    if recipe.zero_scale == "eighth":
        codes[codes == 0] = E4M3.encode_scalar(0.125)
    return codes, E4M3.decode(codes)


class _ScaleFormat(NamedTuple):
    # Turns a scale rule's result into the stored scale, and the s or m of the apply rule.
    store: Callable[[Recipe, NDArray[Any]], tuple[NDArray[Any], Floats]]
    decode: Callable[[NDArray[Any]], Floats]
    nan: np.generic


_SCALE_FORMATS = {
    "e8m0": _ScaleFormat(_store_e8m0, _decode_e8m0, np.uint8(E8M0_NAN)),
    "e4m3": _ScaleFormat(_store_e4m3, E4M3.decode, np.uint8(E4M3_NAN)),
    "float32": _ScaleFormat(lambda _, m: (ONE / m, m), np.asarray, np.uint32(2**31 - 1).view("f4")),
}
