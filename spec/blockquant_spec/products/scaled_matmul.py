"""`scaled_matmul`, the oracle for a GEMM: it decodes the operands and assembles the result.

exact_product.py defines the product, and error_bound.py how far a float32 GEMM may be from it.
"""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, bands, to_numpy
from .._support.float_mode import in_default_float_mode
from .._support.floats import (
    FloatType,
    float_type,
    with_canonical_nan,
)
from .._support.matmul_arguments import check_lines_meet, line_axes
from ..records.quantized import Quantized
from .error_bound import float32_error
from .exact_product import Doubles, Estimate, Lines, nearest
from .operands import BlockLines

# The product is made in tiles of at most this many lines of each operand, with at most this many
# elements in those lines. That bounds the memory, since an element takes eight bytes there.
_TILE_LINES, _TILE_ELEMENTS = 512, 1 << 21


class ScaledProduct(np.ndarray[Any, Any]):
    """The array that `scaled_matmul` returns: the exact product, rounded once.

    Attributes:
        bound: The most that each element of a GEMM may differ from it, as float64. Slices, copies
            and results of arithmetic have none.
    """

    bound: Doubles

    @in_default_float_mode
    def admits(self, result: Array) -> NDArray[np.bool_]:
        """Compare a GEMM's result with the product.

        Args:
            result: An array of the product's shape and dtype, of any framework and on any device.

        Returns:
            Which elements are within the bound. Where the product is NaN, only NaN is.
        """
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


@in_default_float_mode
@np.errstate(all="ignore")
def scaled_matmul(qa: Quantized, qb: Quantized, dtype: FloatType = "float32") -> ScaledProduct:
    """Sum the products along each operand's block axis exactly, and round once.

    For two "row" operands that is A @ B.T.

    Args:
        qa: The left operand, in any recipe, direction and scale layout, on any device.
        qb: The right operand. Its block axis and its Hadamard signs must be those of `qa`.
        dtype: The result's type: float32, bfloat16 or float16.

    Returns:
        The product, whose axes are qa's other axes and then qb's. Its `bound` holds for a GEMM that
        scales, multiplies and adds in float32, to nearest and in any order, and rounds to `dtype`.
    """
    result_type = float_type(dtype, "dtype")
    _check_operands(qa, qb)
    a, b = _Operand("qa", qa), _Operand("qb", qb)
    sizes = qa.geometry.lines, qb.geometry.lines
    result, bound = np.zeros(sizes, result_type), np.zeros(sizes)
    width = max(qa.geometry.length, _TILE_ELEMENTS // _TILE_LINES) if result.size else 0
    for rows in bands(sizes[0], width, _TILE_ELEMENTS):
        a_values, a_lines = a.decode(rows)
        for cols in bands(sizes[1], width, _TILE_ELEMENTS):
            b_values, b_lines = b.decode(cols)
            estimate = Estimate(a_lines, b_lines)
            rounded = estimate.rounded(result_type)

            # Rounding is monotonic, so the GEMM's result lies between those of the two extremes.
            error = float32_error(estimate, qa.recipe, qb.recipe)
            high, low = (nearest(estimate.total + step, result_type) for step in (error, -error))
            bound[rows, cols] = np.where(high == low, 0, np.fmax(high - rounded, rounded - low))

            if not (np.isfinite(a_values).all() and np.isfinite(b_values).all()):
                special = _signs(a_values) @ _signs(b_values).T
                rounded = np.where(np.isfinite(special), rounded, special)
                bound[rows, cols][~np.isfinite(special)] = 0
            result[rows, cols] = with_canonical_nan(rounded.astype(result_type))
    product = result.reshape(line_axes(qa) + line_axes(qb)).view(ScaledProduct)
    product.bound = bound.reshape(product.shape)
    return product


def _check_operands(qa: Quantized, qb: Quantized) -> None:
    for argument, q in (("qa", qa), ("qb", qb)):
        if not isinstance(q, Quantized):
            raise TypeError(f"{argument} is a {type(q).__name__}; expected a Quantized")
    checks.element_count("the product", (qa.geometry.lines, qb.geometry.lines))
    lengths = qa.geometry.length, qb.geometry.length
    check_lines_meet(("qa", "qb"), lengths, (qa.hadamard_signs, qb.hadamard_signs))


class _Operand(BlockLines):
    """An operand whose lines are decoded exactly, as they are needed."""

    def __init__(self, argument: str, q: Quantized) -> None:
        super().__init__(argument, q)
        self.exact_factor = Fraction(1)
        if self.tensor_scale is None:
            return
        numbers, kind = self.tensor_scale.astype(np.float64), q.tensor_scale_kind
        is_bad = ~np.isfinite(numbers) | (numbers < 0) | ((numbers == 0) & (kind == "encode"))
        if is_bad.any():
            raise ValueError(
                f"{argument}.tensor_scale is {numbers[is_bad][0]}; expected a finite scale"
            )
        # This has none of the roundings of `rules.DECODE`. A line's own amax goes into its values,
        # which float64 still holds exactly.
        number = Fraction(1 if q.recipe.per_line else numbers[0])
        if kind == "amax":
            number /= Fraction(q.recipe.full_range)
        self.exact_factor = 1 / number if kind == "encode" else number

    def decode(self, lines: slice) -> tuple[Doubles, Lines]:
        """Return each code times its block scale, and the same with zeros for NaN and Inf."""
        scale = self.per_element(self.stored_scales(lines))
        values = np.multiply(self.elements(lines), scale, dtype=np.float64)
        if self.recipe.per_line and self.tensor_scale is not None:
            values *= self.tensor_scale[lines, np.newaxis]
        return values, Lines(np.where(np.isfinite(values), values, 0), self.exact_factor)


def _signs(values: Doubles) -> Doubles:
    """Keep only signs, NaN and Inf, which is enough to decide which sums are NaN or infinite."""
    return np.where(np.isfinite(values), np.sign(values), values)
