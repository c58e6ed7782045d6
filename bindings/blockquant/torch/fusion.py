"""blockquant's transposes and fused calls, as calls to the operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Grouped, Quantized, Recipe
from blockquant_spec._support import fused_arguments
from blockquant_spec._support.cast_arguments import Sizes
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import FloatType, type_name
from blockquant_spec._support.fused_arguments import Axes, Function, Inputs
from blockquant_spec.fusion.tracing import is_number

from .._graph.arguments import FlatExpression, flatten_groups
from .._graph.outputs import Outputs
from .casts import RunKeywords, checked_tensor, flatten, quantize, run_operator, to_tensor
from .eager import skips_operator
from .operators import ops
from .programs import leaves_of, program_text

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A thread that flushes subnormals would turn a subnormal float32 into zero as it converts it.
_exact_float = in_default_float_mode(float)


class _One(fused_arguments.FusedOne, RunKeywords): ...


class _Pair(fused_arguments.FusedPair, RunKeywords): ...


class _GroupOne(fused_arguments.FusedGroupOne, RunKeywords): ...


class _GroupPair(fused_arguments.FusedGroupPair, RunKeywords): ...


@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[_One]
) -> Quantized: ...
@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[_Pair]
) -> tuple[Quantized, Quantized]: ...
@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[_GroupOne]
) -> Grouped: ...
@overload
def quantize_fused(
    function: Function, inputs: Inputs, recipe: str | Recipe, **options: Unpack[_GroupPair]
) -> tuple[Grouped, Grouped]: ...
@skips_operator(is_fused=True)
@shares_arguments_with(bq.quantize_fused, quantize)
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
    out: Any = None,
    **options: Any,
) -> Any:
    """Do `blockquant.quantize_fused` as an operator. No gradient passes through it.

    Returns:
        A `Quantized` or a `Grouped` of tensors, or a pair of them for a pair of directions.
    """
    expression, shape, device = _flatten_expression(function, inputs, dtype)
    groups = flatten_groups(group_rows, group_cols, cumulative, to_tensor)
    parts = fused_arguments.groups_of(shape, grouped, *groups.sizes(), dbias)
    wanted, flat = flatten(shape if parts is None else (0, 0), device, recipe, options)
    value_type = type_name(expression.dtype) if unquantized else None
    outputs = Outputs(wanted, shape, parts, value_type, bool(dbias))
    fused = (*expression, bool(unquantized), bool(dbias))
    if parts is None:
        return run_operator(
            ops.quantize_fused, ops.quantize_fused_into, outputs, out, *fused, *flat
        )
    create, overwrite = ops.quantize_fused_grouped, ops.quantize_fused_grouped_into
    return run_operator(create, overwrite, outputs, out, *fused, *groups, *flat)


@skips_operator(has_gradient=True)
@shares_arguments_with(bq.transpose)
def transpose(x: Tensor, axes: Axes = None, *, threads: int | None = None) -> Tensor:
    """Do `blockquant.transpose` as an operator.

    Returns:
        A contiguous tensor. Its gradient is the inverse transpose.
    """
    order = fused_arguments.permutation(axes, checked_tensor("x", x).ndim)
    return ops.transpose(x, list(order), threads)


@skips_operator(is_fused=True)
@shares_arguments_with(bq.transpose_fused)
def transpose_fused(
    function: Function,
    inputs: Inputs,
    axes: Axes = None,
    *,
    dtype: FloatType = None,
    threads: int | None = None,
) -> Tensor:
    """Do `blockquant.transpose_fused` as an operator. No gradient passes through it.

    Returns:
        A contiguous tensor.
    """
    expression, shape, _ = _flatten_expression(function, inputs, dtype)
    order = fused_arguments.permutation(axes, len(shape))
    return ops.transpose_fused(*expression, list(order), threads)


def _flatten_expression(
    function: Function, inputs: Inputs, dtype: FloatType
) -> tuple[FlatExpression, tuple[int, ...], torch.device]:
    """Return an operator's first arguments, and the shape and device of the expression's value."""
    tensors: list[Tensor | None] = []
    numbers = []
    for index, value in enumerate(fused_arguments.input_list(inputs)):
        if isinstance(value, Tensor):
            tensors.append(value.detach())
        elif isinstance(value, (torch.SymInt, torch.SymFloat)) or is_number(value):
            tensors.append(None)
            numbers.append(float(value) if isinstance(value, (int, float)) else _exact_float(value))
        else:
            raise TypeError(
                f"inputs[{index}] is a {type(value).__name__}; expected a torch.Tensor or a number"
            )
    shapes = [() if tensor is None else tuple(tensor.shape) for tensor in tensors]
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    dtype = getattr(torch, fused_arguments.result_dtype(shapes, dtypes, dtype))
    text = program_text(function, len(tensors))
    shape = fused_arguments.result_shape(leaves_of(text, len(tensors)), shapes)
    devices = [tensor.device for tensor in tensors if tensor is not None and tensor.ndim]
    return FlatExpression(text, tensors, numbers, dtype), shape, devices[0]
