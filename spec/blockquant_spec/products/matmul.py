"""`matmul`: the order in which each recipe sums along K, and the epilogue that they share.

Every operator on float32 here is one operation, rounded to nearest even.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support import matmul_arguments as arguments
from .._support.arrays import Array, host_array
from .._support.float_mode import in_default_float_mode
from .._support.floats import FLOAT_TYPES, ONE, Floats, FloatType, with_canonical_nan
from .._support.matmul_arguments import Product
from ..casts.formats import E2M1, E4M3
from ..fusion.fma import fma
from ..records.grouped import Grouped
from ..records.int4_weights import Int4Weights
from ..records.quantized import Quantized
from .integer import integer_total
from .matmul_recipes import MatmulRecipeName, Method
from .mma import UNITS, Inputs, chains, exponents, tiles
from .operands import E4M3_SCALE_DIVISOR, BlockLines, Operand, operand

_E8M0_MIN_EXPONENT = -127


@in_default_float_mode
@np.errstate(all="ignore")
def matmul(
    x: Array | Quantized,
    q: Quantized | Grouped | Int4Weights,
    bias: Array | None = None,
    dtype: FloatType | None = None,
    recipe: MatmulRecipeName | None = None,
    group_rows: Array | None = None,
    cumulative: bool = False,
) -> NDArray[Any]:
    """Compute x @ q.T + bias, with the bits that docs/matmul-numerics.md defines.

    A quantized operand is its lines, with K along its blocks. So one of direction "col" or
    "transpose" stands for the transpose of the matrix that was quantized.

    Args:
        x: [..., K] values in float32, bfloat16 or float16, or a Quantized.
        q: The [N, K] weights. A Grouped holds experts, which must have one shape.
        bias: [N] values in any of the three float types, or [experts, N] for experts.
        dtype: The result's type. By default it is x's, or bfloat16 for a quantized x.
        recipe: "i16", "i8", "sm90", "sm80", "sm90:fp8" or "sm100:mx". None is "i16", as on a CPU.
        group_rows: For experts only: how many of x's rows meet each one, in order. Rows past the
            last expert's give +0.
        cumulative: Whether `group_rows` holds the row at which each expert's rows end.

    Returns:
        The product, of shape [..., N].
    """
    weights = arguments.describe_weights(q)
    product = arguments.product(
        arguments.describe_x(x),
        weights,
        arguments.describe_bias(bias),
        dtype,
        recipe,
        arguments.describe_group_rows(group_rows, cumulative),
    )
    counts = [product.rows]
    if group_rows is not None:
        counts = arguments.expert_rows(group_rows, cumulative, product.rows)
    y = np.zeros((product.rows, weights.outputs), FLOAT_TYPES[product.dtype])
    if y.size:
        x_lines = operand("x", x)
        biases = None if bias is None else host_array("bias", bias).reshape(-1, weights.outputs)
        ends = itertools.accumulate(counts)
        for expert, (count, end) in enumerate(zip(counts, ends, strict=True)):
            if count:
                w = operand("q", q[expert] if isinstance(q, Grouped) else q)
                own_bias = None if biases is None else biases[expert].astype(np.float32)
                _multiply(product, x_lines, w, weights.inputs, own_bias, y, range(end - count, end))
    return y.reshape(product.shape)


def _multiply(
    product: Product,
    x: Operand,
    w: Operand,
    length: int,
    bias: Floats | None,
    y: NDArray[Any],
    span: range,
) -> None:
    """Write a span of y's rows, from those rows of x and one matrix of weights."""
    method = _METHODS[product.recipe.method]

    def epilogue(total: Floats, rows: slice, cols: slice) -> NDArray[Any]:
        x_factors = np.reshape(x.factors(rows, method.divisor), (-1, 1))
        result = (total * w.factors(cols, method.divisor)) * x_factors
        return with_canonical_nan((result if bias is None else result + bias[cols]).astype(y.dtype))

    if length == 0:
        rows = slice(span.start, span.stop)
        y[rows] = epilogue(np.zeros(1, np.float32), rows, slice(None))
        return
    for band, cols in itertools.product(*tiles(len(span), y.shape[1], length)):
        rows = slice(span.start + band.start, span.start + band.stop)
        y[rows, cols] = epilogue(method.total(product, x, rows, w, cols), rows, cols)


def _decoded(product: Product, x: Operand, rows: slice, w: Operand, cols: slice) -> Floats:
    """Decode both sides to 16 bits. Each segment is a chain from zero; they are added in order."""
    recipe, dtype = product.recipe, FLOAT_TYPES[product.operand_type]
    a, b = Inputs.of(x.decoded(rows, dtype)), Inputs.of(w.decoded(cols, dtype))
    segments = chains(UNITS[recipe.unit]["16-bit"], a, b, recipe.segment)
    total: Floats = np.zeros_like(segments[0])
    for segment in segments:
        total = total + segment
    return total


def _fp8_blocks(product: Product, x: BlockLines, rows: slice, w: BlockLines, cols: slice) -> Floats:
    """Each block's codes are a chain from zero, which is scaled as it is added to the total."""
    a, b = _codes(x, rows), _codes(w, cols)
    blocks = chains(UNITS[product.recipe.unit]["FP8"], a, b, product.recipe.segment)
    x_scales, w_scales = x.block_scales(rows).T[:, :, None], w.block_scales(cols).T[:, None, :]
    total: Floats = np.zeros_like(blocks[0])
    for block, x_scale, w_scale in zip(blocks, x_scales, w_scales, strict=True):
        if x.recipe.square or w.recipe.square:
            total = fma(block, x_scale * w_scale, total)
        else:
            total = fma(block * x_scale, w_scale, total)
    return total


def _block_scaled(
    product: Product, x: BlockLines, rows: slice, w: BlockLines, cols: slice
) -> Floats:
    """All of K is one chain, of instructions that apply the block scales themselves."""
    kind = "mxf4" if x.recipe.element == w.recipe.element == E2M1 else "mxf8f6f4"
    a, b = _scaled_codes(x, rows, kind), _scaled_codes(w, cols, kind)
    return np.asarray(chains(UNITS[product.recipe.unit][kind], a, b, product.recipe.segment)[0])


def _codes(side: BlockLines, lines: slice) -> Inputs:
    values, least = side.elements(lines), side.recipe.element.min_exponent
    return Inputs.with_exponents(values.astype(np.float64), exponents(values, least))


def _scaled_codes(side: BlockLines, lines: slice, kind: str) -> Inputs:
    """A scale's sign is ignored. Its exponent replaces the code's in mxf4, and else adds to it."""
    codes, scales = _codes(side, lines), np.abs(side.block_scales(lines))
    least = E4M3.min_exponent if side.recipe.scale_format == "e4m3" else _E8M0_MIN_EXPONENT
    exponent = side.per_element(exponents(scales, least))
    values = codes.values * side.per_element(scales)
    return Inputs.with_exponents(values, exponent if kind == "mxf4" else exponent + codes.exponents)


class _Method(NamedTuple):
    # Returns the float32 totals of some lines of x with some lines of the weights. K is not 0.
    total: Callable[[Product, Any, slice, Any, slice], Floats]
    divisor: np.float32 = ONE  # what it divides E4M3 scales by


_METHODS: dict[Method, _Method] = {
    "decoded": _Method(_decoded, E4M3_SCALE_DIVISOR),
    "fp8_blocks": _Method(_fp8_blocks),
    "block_scaled": _Method(_block_scaled),
    "integer": _Method(lambda product, *sides: integer_total(product.recipe.unit, *sides)),
}
