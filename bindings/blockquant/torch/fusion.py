"""blockquant's transposes and fused calls, as calls to the operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blockquant_spec import Program, Recipe
from blockquant_spec._support import fused_arguments
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec.fusion.tracing import is_number

from .casts import checked_tensor, earlier_arrays
from .fused_operators import ops
from .programs import leaves_of, program_text
from .schema import flatten_groups, flatten_options, group_sizes, results_from

_exact = in_default_float_mode(float)  # a thread that flushes would lose a subnormal float32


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
    out: Any = None,
    **options: Any,
) -> Any:
    """blockquant.quantize_fused. No gradient passes through it."""
    expression, shape, device = _flatten_expression(function, inputs, dtype)
    extras = (bool(unquantized), bool(dbias))
    groups = flatten_groups(group_rows, group_cols, cumulative)
    rows, cols = group_sizes(*groups[:4])
    parts = fused_arguments.groups_of(shape, grouped, rows, cols, dbias)
    wanted, flat = flatten_options(shape if parts is None else (0, 0), device, recipe, **options)
    if parts is None:
        create, overwrite, groups = ops.quantize_fused, ops.quantize_fused_into, ()
    else:
        create, overwrite = ops.quantize_fused_grouped, ops.quantize_fused_grouped_into
    flat = (*expression, *extras, *groups, *flat)
    if out is None:
        return results_from(create(*flat), wanted, shape, parts, *extras)
    overwrite(earlier_arrays(out, wanted, shape, parts, extras), *flat)
    return out


def transpose(x: Tensor, axes: Any = None, *, threads: int | None = None) -> Tensor:
    """blockquant.transpose. Its gradient is the inverse transpose."""
    order = fused_arguments.permutation(axes, checked_tensor("x", x).ndim)
    return ops.transpose(x, list(order), threads)


def transpose_fused(
    function: Callable[..., Any] | Program,
    inputs: Any,
    axes: Any = None,
    *,
    dtype: Any = None,
    threads: int | None = None,
) -> Tensor:
    """blockquant.transpose_fused. No gradient passes through it."""
    expression, shape, _ = _flatten_expression(function, inputs, dtype)
    return ops.transpose_fused(
        *expression, list(fused_arguments.permutation(axes, len(shape))), threads
    )


def _flatten_expression(
    function: Callable[..., Any] | Program, inputs: Any, dtype: Any
) -> tuple[tuple[Any, ...], tuple[int, ...], torch.device]:
    """An operator's first arguments, and the shape and device of the expression's value."""
    tensors: list[Tensor | None] = []
    numbers = []
    for index, each in enumerate(fused_arguments.input_list(inputs)):
        if isinstance(each, Tensor):
            tensors.append(each.detach())
        elif isinstance(each, (torch.SymInt, torch.SymFloat)) or is_number(each):
            tensors.append(None)
            numbers.append(float(each) if isinstance(each, (int, float)) else _exact(each))
        else:
            raise TypeError(
                f"inputs[{index}] is a {type(each).__name__}; expected a torch.Tensor or a number"
            )
    shapes = [() if each is None else tuple(each.shape) for each in tensors]
    dtypes = [None if each is None else each.dtype for each in tensors]
    dtype = getattr(torch, fused_arguments.result_dtype(shapes, dtypes, dtype))
    text = program_text(function, len(tensors))
    shape = fused_arguments.result_shape(leaves_of(text, len(tensors)), shapes)
    devices = [each.device for each in tensors if each is not None and each.ndim]
    return (text, tensors, numbers, dtype), shape, devices[0]
