"""Transposes, and the calls that take an expression in place of an array."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, fused_arguments
from .._support.arrays import Array, host_array
from .._support.cast_arguments import CastOptions, Sizes
from .._support.docstrings import shares_arguments_with
from .._support.float_mode import in_default_float_mode
from .._support.floats import Floats, FloatType, with_canonical_nan
from .._support.fused_arguments import (
    Axes,
    Function,
    FusedGroupOne,
    FusedGroupPair,
    FusedOne,
    FusedPair,
    Inputs,
)
from ..casts.grouped import quantize_grouped
from ..casts.quantize import quantize
from ..casts.recipes import Recipe
from ..records.grouped import Grouped
from ..records.quantized import Quantized
from .evaluation import evaluate, evaluate_unrounded, rounded

if TYPE_CHECKING:
    from typing_extensions import Unpack

DBIAS_BAND = 128
DBIAS_PARTIALS = 16


def transpose(x: Array, axes: Axes = None) -> NDArray[Any]:
    """Copy x with its axes in another order.

    Args:
        x: An array of up to six axes, with elements of 1, 2, 4 or 8 bytes.
        axes: The input's axis that becomes each axis of the result. None reverses the axes.

    Returns:
        A row-major numpy array.
    """
    array = host_array("x", x)
    fused_arguments.check_element_size(array.dtype)
    fused_arguments.check_rank("x", array.shape)
    native = array.dtype.newbyteorder("=")
    return array.transpose(fused_arguments.permutation(axes, array.ndim)).astype(native, order="C")


@shares_arguments_with(transpose)
def transpose_fused(
    function: Function, inputs: Inputs, axes: Axes = None, *, dtype: FloatType = None
) -> NDArray[Any]:
    """Transpose the value of an expression: `transpose(evaluate(function, inputs), axes)`.

    Args:
        function: An elementwise function over `ops`, or the `Program` that `trace` made of one.
        inputs: Its arguments: float arrays that broadcast together, and numbers.
        dtype: The type that the value is rounded to. It defaults to that of the arrays, or to
            float32 if they differ.

    Returns:
        A row-major numpy array.
    """
    return transpose(evaluate(function, inputs, dtype=dtype), axes)


@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[FusedOne]
) -> Quantized: ...
@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[FusedPair]
) -> tuple[Quantized, Quantized]: ...
@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[FusedGroupOne]
) -> Grouped: ...
@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[FusedGroupPair]
) -> tuple[Grouped, Grouped]: ...
@shares_arguments_with(transpose_fused, quantize_grouped)
@in_default_float_mode
def quantize_fused(
    function: Function,
    inputs: Inputs,
    recipe: str | Recipe,
    *,
    dtype: FloatType = None,
    unquantized: bool = False,
    dbias: bool = False,
    grouped: bool = False,
    group_rows: Sizes = None,
    group_cols: Sizes = None,
    cumulative: bool = False,
    **options: Any,
) -> Any:
    """Quantize the value x of an expression: `quantize(evaluate(function, inputs), recipe)`.

    With `grouped` or with sizes, it is `quantize_grouped` of that value.

    Args:
        unquantized: Whether to keep the value itself, as the result's `unquantized`.
        dbias: Whether to sum the value's columns in float32, into the result's `dbias`.
        grouped: Whether a value of shape [members, rows, cols] is a group, though it has no sizes.
        **options: Any option of `quantize`.

    Returns:
        A `Quantized` or a `Grouped`, or a pair of them for a pair of directions. A pair shares its
        `unquantized` and `dbias`.
    """
    # Refuse bad options before the expression is evaluated, which may take a lot of memory.
    inspect.signature(quantize).bind(inputs, recipe, **options)
    record = CastOptions(recipe, **options)
    wanted, stream = record.geometries((0, 0)), record.random_stream()
    for geometry, given in zip(wanted, record.given_scales(wanted), strict=True):
        if stream is not None:
            stream.check_covers(geometry)
        if given is not None and isinstance(given.value, (int, float)):
            cast_arguments.scale_number(given)
    values, name = evaluate_unrounded(function, inputs, dtype)
    parts = fused_arguments.groups_of(values.shape, grouped, group_rows, group_cols, dbias)
    x = rounded(values, name)
    if parts is None:
        result = quantize(x, recipe, **options)
        sums = column_sums(values.reshape(cast_arguments.matrix_shape(x.shape))) if dbias else None
        for q in cast_arguments.as_sequence(result):
            q.unquantized, q.dbias = x if unquantized else None, sums
        return result

    result = quantize_grouped(
        x, recipe, group_rows=group_rows, group_cols=group_cols, cumulative=cumulative, **options
    )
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
    results = [dataclasses.replace(g, **extras) for g in cast_arguments.as_sequence(result)]
    return cast_arguments.one_or_pair(results)


@np.errstate(all="ignore")
def column_sums(matrix: Floats) -> Floats:
    """Sum the columns for dbias, in an order that any division among threads can follow.

    In each band of 128 rows, partial sum k adds the rows that equal k modulo 16. The band adds its
    partial sums, and the result adds the bands. Every sum ascends from +0.
    """
    width = matrix.shape[1]
    if width == 0:  # There may still be 2^42 rows.
        return np.zeros(0, np.float32)

    def total(rows: Iterable[Floats]) -> Floats:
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
