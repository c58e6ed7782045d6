"""Transposes, and the calls that take an expression in place of an array."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, checks, fused_arguments
from .._support.float_mode import in_default_float_mode
from .._support.floats import Floats, with_canonical_nan
from ..casts.grouped import quantize_grouped
from ..casts.quantize import quantize
from ..casts.recipes import Recipe
from .evaluation import evaluate, evaluate_unrounded, rounded
from .tracing import Program

DBIAS_BAND = 128
DBIAS_PARTIALS = 16


def transpose(x: Any, axes: Any = None) -> NDArray[Any]:
    """A row-major copy of x, whose axis i is x's axis axes[i]. None reverses the axes."""
    array = np.asarray(x)
    fused_arguments.check_element_size(array.dtype)
    fused_arguments.check_rank("x", array.shape)
    checks.element_count("x", array.shape)
    native = array.dtype.newbyteorder("=")
    return array.transpose(fused_arguments.permutation(axes, array.ndim)).astype(native, order="C")


def transpose_fused(
    function: Callable[..., Any] | Program, inputs: Any, axes: Any = None, *, dtype: Any = None
) -> NDArray[Any]:
    return transpose(evaluate(function, inputs, dtype=dtype), axes)


@in_default_float_mode
def quantize_fused(
    function: Callable[..., Any] | Program,
    inputs: Any,
    recipe: str | Recipe,
    *,
    dtype: Any = None,
    unquantized: bool = False,
    dbias: bool = False,
    grouped: bool = False,
    group_rows: Any = None,
    group_cols: Any = None,
    cumulative: bool = False,
    **options: Any,
) -> Any:
    """`quantize(evaluate(function, inputs), recipe, **options)`.

    With `grouped` or with sizes, it is `quantize_grouped`. `unquantized` and `dbias` ask for the
    attributes of those names, which the two results of a pair share.
    """
    values, name = evaluate_unrounded(function, inputs, dtype)
    parts = fused_arguments.groups_of(values.shape, grouped, group_rows, group_cols, dbias)
    x = rounded(values, name)
    if parts is None:
        result = quantize(x, recipe, **options)
        sums = column_sums(values.reshape(cast_arguments.matrix_shape(x.shape))) if dbias else None
        for q in result if cast_arguments.is_pair(result) else [result]:
            q.unquantized, q.dbias = x if unquantized else None, sums
        return result

    sizes = {"group_rows": group_rows, "group_cols": group_cols, "cumulative": cumulative}
    result = quantize_grouped(x, recipe, **sizes, **options)
    shapes = parts.member_shapes(group_rows, group_cols, cumulative)
    extras: dict[str, Any] = {}
    if unquantized:
        extras["unquantized"] = np.zeros_like(x)
        views = parts.split(extras["unquantized"], shapes)
        for view, member in zip(views, parts.split(x, shapes), strict=True):
            view[...] = member
    if dbias:
        rows = [column_sums(member) for member in parts.split(values, shapes)]
        extras["dbias"] = np.array(rows, np.float32).reshape(parts.members, parts.cols or 0)
    if cast_arguments.is_pair(result):
        return tuple(dataclasses.replace(g, **extras) for g in result)
    return dataclasses.replace(result, **extras)


@np.errstate(all="ignore")
def column_sums(matrix: Floats) -> Floats:
    """dbias, in an order that threads and warps can follow however the work is divided."""
    width = matrix.shape[1]

    def total(rows: Any) -> Floats:
        running = np.zeros(width, np.float32)
        for row in rows:
            running += row
        return running

    bands = (matrix[top : top + DBIAS_BAND] for top in range(0, len(matrix), DBIAS_BAND))
    return with_canonical_nan(
        total(
            total(total(band[k::DBIAS_PARTIALS]) for k in range(DBIAS_PARTIALS)) for band in bands
        )
    )
