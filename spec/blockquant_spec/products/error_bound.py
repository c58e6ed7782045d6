"""How far from the exact product a GEMM can be, if it rounds to nearest in float32.

The GEMM may add in any order. An accumulator that truncates, as some tensor cores' do, or that is
narrower than float32, is outside this bound.
"""

import numpy as np

from .._support.floats import LARGEST, LEAST_SUBNORMAL
from ..casts.recipes import Recipe
from .exact_product import Doubles, Estimate

_FLOAT32_UNIT = 2.0**-24

# Roundings that a term may meet before it is added: four to decode each operand, as `dequantize`
# does at worst, and the product. Scaling partial sums instead takes no more.
_TERM_ROUNDINGS = 9


def float32_error(product: Estimate, a_recipe: Recipe, b_recipe: Recipe) -> Doubles:
    """Return the most that each of a GEMM's float32 sums can differ from `product.total`."""
    operands, recipes, magnitude = (product.a, product.b), (a_recipe, b_recipe), product.magnitude

    # No partial sum, in any order, exceeds the total of the terms of one sign.
    max_partial_sum = (magnitude + np.abs(product.total)) / 2 * (1 + 2.0**-20) + product.f64_error
    terms = np.minimum.outer(*(np.count_nonzero(lines.values, axis=1) for lines in operands))
    additions = np.maximum(terms - 1, 0)
    error = _FLOAT32_UNIT * (additions * max_partial_sum + _TERM_ROUNDINGS * magnitude)
    error *= np.exp((additions + _TERM_ROUNDINGS) * _FLOAT32_UNIT)  # errors compound

    # An underflow loses up to half the least number, which later factors then multiply.
    least = float(LEAST_SUBNORMAL) * np.prod([max(r.element.max_value, 2) for r in recipes])
    sums = np.add.outer(*(np.abs(x.values).sum(axis=1) * float(x.factor) for x in operands))
    error += least * (terms + sums) * (magnitude > 0) + product.f64_error

    # Float32 may hold every partial sum exactly, unless a tensor scale rounds, as an amax's does.
    if product.has_exact_factors and all(r.tensor_scale_kind != "amax" for r in recipes):
        error[(max_partial_sum < product.quantum * 2.0**24) & (product.quantum >= least)] = 0
    error[max_partial_sum + error > float(LARGEST)] = np.inf
    return error
