"""The exact product of two block-scaled operands, and how far a float32 GEMM may be from it."""

import math
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import to_numpy
from .._support.float_mode import in_default_float_mode
from .._support.floats import LARGEST, LEAST_SUBNORMAL, ONE, float_type, with_canonical_nan
from ..casts import scales
from ..casts.formats import E4M3
from ..casts.quantize import scale_matrix
from ..records.quantized import Quantized

Doubles = NDArray[np.float64]

_FLOAT32_UNIT, _FLOAT64_UNIT = 2.0**-24, 2.0**-53

# Roundings that a term may meet before it is added: four to decode each operand, as `dequantize`
# does at worst, and the product. Scaling partial sums instead takes no more.
_TERM_ROUNDINGS = 9

# Every finite value of an operand is a multiple of 2^-165: an E5M2 step under the least scale.
_INTEGER_SHIFT = 165


class ScaledProduct(np.ndarray[Any, Any]):
    """The rounded product. `bound` has the most that each element of a GEMM may differ from it.

    Slices, copies and results of arithmetic have no bound.
    """

    bound: Doubles

    @in_default_float_mode
    def admits(self, result: Any) -> NDArray[np.bool_]:
        """Which elements of a GEMM's result are within the bound. An exact NaN must meet NaN."""
        if not hasattr(self, "bound"):
            raise TypeError("a slice or a copy of a product has no bound; expected the whole")
        observed, name = to_numpy("result", result)
        if name != self.dtype.name:
            raise TypeError(
                f"result is {name}; expected {self.dtype.name}, the dtype given to scaled_matmul"
            )
        if observed.shape != self.shape:
            raise ValueError(f"result has shape {observed.shape}; expected {self.shape}")
        observed, exact = observed.astype(np.float64), np.asarray(self).astype(np.float64)
        with np.errstate(invalid="ignore"):
            same = (observed == exact) | (np.isnan(observed) & np.isnan(exact))
            # Where partial sums may overflow, they may do so both ways and give NaN.
            return same | (np.abs(observed - exact) <= self.bound) | np.isinf(self.bound)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)


class _Operand(NamedTuple):
    values: Doubles  # [lines, length]: code times block scale, which float64 holds exactly
    factor: Fraction  # the tensor scale, as a multiplier
    shape: tuple[int, ...]  # of the lines
    largest_code: float


@in_default_float_mode
@np.errstate(all="ignore")
def scaled_matmul(qa: Quantized, qb: Quantized, dtype: Any = "float32") -> ScaledProduct:
    """The sum over each operand's block axis of their products, rounded once to `dtype`.

    For two "row" operands that is A @ B.T. The bound holds for a GEMM that scales, multiplies
    and adds in float32, to nearest and in any order, and then rounds to `dtype`.
    """
    result_type = float_type(dtype, "dtype")
    if isinstance(qa, Quantized) and isinstance(qb, Quantized):
        checks.element_count("the product", (qa.geometry.lines, qb.geometry.lines))
    a, b = _operand("qa", qa), _operand("qb", qb)
    if a.values.shape[1] != b.values.shape[1]:
        raise ValueError(
            f"qa has {a.values.shape[1]} elements along its block axis and qb has "
            f"{b.values.shape[1]}; expected the same number ({qa!r}, {qb!r})"
        )
    if qa.hadamard_signs != qb.hadamard_signs:
        raise ValueError(
            f"hadamard_signs is {qa.hadamard_signs} for qa and {qb.hadamard_signs} for qb; "
            "expected the same, so that the transforms cancel"
        )
    finite_a, finite_b = (
        np.where(np.isfinite(operand.values), operand.values, 0) for operand in (a, b)
    )
    factor = a.factor * b.factor
    is_power_of_two = all(
        (operand.factor.numerator * operand.factor.denominator).bit_count() == 1
        for operand in (a, b)
    )

    # All terms of a sum are multiples of `quantum`, so sums below 2^53 quanta are exact.
    total, magnitude = finite_a @ finite_b.T, np.abs(finite_a) @ np.abs(finite_b).T
    quantum = np.outer(_quantum(finite_a), _quantum(finite_b))
    length = finite_a.shape[1]
    doubt = np.where(magnitude < quantum * 2.0**52, 0, 2 * (length + 1) * _FLOAT64_UNIT * magnitude)
    multiplier = float(factor)
    total, magnitude, quantum, doubt = (
        array * multiplier for array in (total, magnitude, quantum, doubt)
    )
    if not is_power_of_two:
        doubt += 8 * _FLOAT64_UNIT * np.abs(total)
    total += 0.0  # an exact zero is +0

    rounded = _nearest(total + doubt, result_type)
    unsure = _nearest(total - doubt, result_type).view(np.int64) != rounded.view(np.int64)
    _settle(rounded, unsure, finite_a, finite_b, factor, result_type)

    # No partial sum, in any order, exceeds the total of the terms of one sign.
    reach = (magnitude + np.abs(total)) / 2 * (1 + 2.0**-20) + doubt
    terms = np.minimum.outer(*(np.count_nonzero(values, axis=1) for values in (finite_a, finite_b)))
    growth = np.expm1((np.maximum(terms - 1, 0) + _TERM_ROUNDINGS) * _FLOAT32_UNIT)
    error = _FLOAT32_UNIT * (np.maximum(terms - 1, 0) * reach + _TERM_ROUNDINGS * magnitude)
    # An underflow loses up to half the least number, which later factors then multiply.
    least = float(LEAST_SUBNORMAL) * a.largest_code * b.largest_code
    sums = np.add.outer(
        *(np.abs(v).sum(axis=1) * float(o.factor) for v, o in ((finite_a, a), (finite_b, b)))
    )
    error = error * (1 + growth) + least * (terms + sums) * (magnitude > 0) + doubt
    # Float32 may hold every partial sum exactly, unless a tensor scale rounds, as an amax's does.
    if is_power_of_two and "amax" not in (qa.tensor_scale_kind, qb.tensor_scale_kind):
        error[(reach < quantum * 2.0**24) & (quantum >= least)] = 0
    error[reach + error > float(LARGEST)] = np.inf

    # Rounding is monotonic, so the GEMM's result lies between those of the two extremes.
    high, low = _nearest(total + error, result_type), _nearest(total - error, result_type)
    bound = np.where(high == low, 0, np.fmax(high - rounded, rounded - low))

    if not (np.isfinite(a.values).all() and np.isfinite(b.values).all()):
        special = _signs(a.values) @ _signs(b.values).T
        rounded = np.where(np.isfinite(special), rounded, special)
        bound = np.where(np.isfinite(special), bound, 0)
    shape = (*a.shape, *b.shape)
    product = with_canonical_nan(rounded.astype(result_type)).reshape(shape).view(ScaledProduct)
    product.bound = bound.reshape(shape)
    return product


def _operand(argument: str, q: Quantized) -> _Operand:
    if not isinstance(q, Quantized):
        raise TypeError(f"{argument} is a {type(q).__name__}; expected a Quantized")
    geometry, recipe = q.geometry, q.recipe
    data, stored = (to_numpy(argument, array)[0] for array in (q.data, q.scales))
    q = Quantized.of(geometry, q.shape, data, stored, q.tensor_scale)
    factor = Fraction(1)
    if recipe.tensor_rule is None:
        scale = scales.decoded_scales(recipe, scale_matrix(q), ONE)
    else:
        scale = E4M3.decode(scale_matrix(q))
        number = to_numpy(argument, q.tensor_scale)[0].item()
        if not 0 <= number < math.inf or (number == 0 and recipe.tensor_scale_kind == "encode"):
            raise ValueError(f"{argument}.tensor_scale is {number}; expected a finite scale")
        factor = Fraction(number)
        if recipe.tensor_scale_kind == "encode":
            factor = 1 / factor
        elif recipe.tensor_scale_kind == "amax":
            factor /= Fraction(E4M3.max_value * recipe.element.max_value)
    scale = scale.repeat(geometry.lines_per_scale, axis=0)[: geometry.lines]
    scale = scale.repeat(recipe.block, axis=1)[:, : geometry.length]
    codes = q.codes().T if q.direction == "col" else q.codes()
    values = recipe.element.decode(codes).astype(np.float64) * scale
    shape = q.shape[:-1] if q.direction == "row" else q.shape[-1:]
    return _Operand(values, factor, shape, max(recipe.element.max_value, 2))


def _quantum(values: Doubles) -> Doubles:
    """For each line, the largest power of two that divides all of its values."""
    fraction, exponent = np.frexp(values)
    significand = (fraction * 2.0**53).astype(np.int64)
    lowest_bit = np.ldexp((significand & -significand).astype(np.float64), exponent - 53)
    return lowest_bit.min(axis=1, where=values != 0, initial=2.0**200)


def _signs(values: Doubles) -> Doubles:
    """Enough of each value to decide which products are NaN or infinite."""
    return np.where(np.isfinite(values), np.sign(values), values)


def _step(values: Any, dtype: np.dtype[Any]) -> Any:
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, limits.minexp) - limits.nmant)


def _nearest(values: Any, dtype: np.dtype[Any]) -> Any:
    """Round float64 to `dtype` once. A cast to bfloat16 may round twice, through float32."""
    step = _step(values, dtype)
    return (np.rint(values / step) * step).astype(dtype).astype(np.float64)


def _settle(
    rounded: Doubles,
    unsure: NDArray[np.bool_],
    a: Doubles,
    b: Doubles,
    factor: Fraction,
    dtype: np.dtype[Any],
) -> None:
    """Redo, in integers, the elements that lie too near a rounding boundary for float64."""

    @cache
    def integers(of_a: bool, line: int) -> list[int]:
        return [int(value) for value in np.ldexp((a if of_a else b)[line], _INTEGER_SHIFT).tolist()]

    for row, col in np.argwhere(unsure).tolist():
        total = sum(map(int.__mul__, integers(True, row), integers(False, col)))
        exact = Fraction(total, 1 << 2 * _INTEGER_SHIFT) * factor
        step = float(_step(float(exact), dtype))
        nearest = math.copysign(round(exact / Fraction(step)) * step, exact)
        rounded[row, col] = _nearest(np.float64(nearest), dtype)
