"""Transposes and fused calls, on the kernels. blockquant_spec defines every result."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, overload

import blockquant_spec as spec
from blockquant_spec import Grouped, Quantized, Recipe
from blockquant_spec._support import fused_arguments
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import (
    CastOptions,
    Directions,
    Importance,
    Scale,
    Sizes,
)
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec._support.floats import FloatType
from blockquant_spec._support.fused_arguments import Axes, Function, Inputs, Shape
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.casts.stochastic import Rounding

from ._arrays import resolve_input
from ._arrays.base import Stream
from ._arrays.numpy import NumpyBackend
from ._graph.programs import traced_first
from ._native import expressions
from ._native.call import FLOAT_FORMATS, Call
from ._native.library import CData, Struct, check, ffi, lib
from ._native.operands import Group
from ._native.quantization import Quantization
from ._native.repeats import repeatable
from .casts import RunKeywords, quantize
from .plans import Plan, plan_struct

if TYPE_CHECKING:
    from typing_extensions import Unpack

_new_array, _new_outputs = Struct("bq_array"), Struct("bq_fused_outputs")


class _RunKeywords(RunKeywords, total=False):
    prepare: bool


class _One(fused_arguments.FusedOne, _RunKeywords): ...


class _Pair(fused_arguments.FusedPair, _RunKeywords): ...


class _GroupOne(fused_arguments.FusedGroupOne, _RunKeywords): ...


class _GroupPair(fused_arguments.FusedGroupPair, _RunKeywords): ...


@repeatable
@shares_arguments_with(spec.transpose, quantize)
def transpose(
    x: Array,
    axes: Axes = None,
    *,
    plan: Plan | None = None,
    out: Array = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Array:
    """Copy x with its axes in the order `axes`, or reversed, on the device where x lives.

    Args:
        out: A contiguous array of the result's shape and dtype, to write to.

    Returns:
        A row-major array of x's kind.
    """
    view, backend = resolve_input("x", x, stream)
    call, c_plan, dtype = Call("transpose", backend, threads), plan_struct(plan), view.array.dtype
    fused_arguments.check_element_size(dtype)
    fused_arguments.check_rank("x", view.shape)
    order = fused_arguments.permutation(axes, len(view.shape))
    shape, size = tuple([view.shape[axis] for axis in order]), dtype.itemsize
    if out is None and isinstance(backend, NumpyBackend):
        # Some of numpy's dtypes, such as strings, cannot be made from their names.
        out = call.empty(shape, dtype if view.is_plain else dtype.newbyteorder("="))
        address = backend.address(out)
    else:
        out, address = call.output("out", out, shape, view.dtype)
    if view.dtype.startswith("complex"):  # A signature does not show a lazy conjugate.
        call.prevent_repeats()
    source = _new_array(
        element_bytes=size,
        data=expressions.strided_address(call, view, size),
        rank=len(shape),
        shape=view.shape,
        strides=expressions.element_strides(view, size),
    )
    call.run(lib.bq_transpose, source, _axes(order), address, math.prod(shape) * size, c_plan)
    return out


@traced_first
@repeatable
@shares_arguments_with(spec.transpose_fused, transpose)
def transpose_fused(
    function: Function,
    inputs: Inputs,
    axes: Axes = None,
    *,
    dtype: FloatType = None,
    prepare: bool = False,
    plan: Plan | None = None,
    out: Array = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Array:
    """Transpose the value of `function(*inputs)`, which is never written in its own orientation.

    Args:
        prepare: Whether only to check the call and compile its kernel. The result is not written.

    Returns:
        A row-major array, of the kind and on the device of the first input that has an axis.
    """
    x = expressions.Expression("transpose_fused", function, inputs, dtype, stream, threads)
    order, c_plan = fused_arguments.permutation(axes, len(x.shape)), plan_struct(plan)
    out, address = x.call.output("out", out, tuple([x.shape[axis] for axis in order]), x.dtype)
    run = lib.bq_prepare_transpose_fused if prepare else lib.bq_transpose_fused
    x.call.run(run, x.struct(), _axes(order), address, out.nbytes, c_plan, writes=not prepare)
    return out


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
@traced_first
@repeatable
@shares_arguments_with(spec.quantize_fused, quantize, transpose_fused)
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
    direction: Directions = "row",
    scale_layout: ScaleLayoutName = "linear",
    amax: Scale = None,
    encode_scale: Scale = None,
    decode_scale: Scale = None,
    rounding: Rounding = "nearest",
    seed: int | Array = 0,
    offset: int | Array = 0,
    origin: tuple[int, int] = (0, 0),
    member: int = 0,
    hadamard: Directions | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    importance: Importance = None,
    noop: bool | Array | None = None,
    prepare: bool = False,
    plan: Plan | None = None,
    out: Any = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Any:
    """Quantize x, the value of `function(*inputs)`, without writing x to memory.

    It takes the options of `quantize`, or with `grouped` or with sizes, of `quantize_grouped`.

    Returns:
        A `Quantized` or a `Grouped`, or a pair of them for a pair of directions. A pair shares its
        `unquantized` and `dbias`.
    """
    options = CastOptions.from_arguments(locals())
    x = expressions.Expression("quantize_fused", function, inputs, dtype, stream, threads)
    call, dbias = x.call, bool(dbias)
    parts = fused_arguments.groups_of(x.shape, grouped, group_rows, group_cols, dbias)
    group = Group(parts, group_rows, group_cols, cumulative) if parts else None
    job = Quantization(call, options, out, x.shape, group, x.dtype if unquantized else None, dbias)
    extras = _new_outputs(**job.extras) if job.extras else ffi.NULL
    struct = x.struct()
    if parts and parts.arrangement == "packed":
        _flatten(struct, call, threads)
    if dbias or parts or job.measures_amax:
        size = ffi.new("int64_t *")
        check(lib.bq_fused_workspace_size(struct, job.groups, dbias, size))
        job.add_workspace(call, size[0])
    run = lib.bq_prepare_quantize_fused if prepare else lib.bq_quantize_fused
    structs = job.recipe, struct, job.groups, job.options, job.first, job.second, extras, job.plan
    call.run(run, *structs, writes=not prepare)
    return job.finish()


def _axes(order: Shape) -> CData:
    return ffi.new("int32_t[6]", order)


def _flatten(expression: CData, call: Call, threads: int | None) -> None:
    """Give a bq_expression one axis, since packed members lie in one row.

    An input whose elements are not evenly spaced along that row, as when it is broadcast along one
    axis of several, is first written out in full.
    """
    rank, shape = expression.rank, tuple(expression.shape[0 : expression.rank])
    count, dense = math.prod(shape), expressions.row_major_strides(shape)
    long_axes = [axis for axis in range(rank) if shape[axis] > 1] if count else []
    for entry in expression.inputs[0 : expression.input_count]:
        strides: Shape = tuple(entry.strides)
        step = strides[long_axes[-1]] if long_axes else 0
        if any(strides[axis] != dense[axis] * step for axis in long_axes):
            dtype = next(name for name, known in FLOAT_FORMATS.items() if known.code == entry.dtype)
            size, copying = FLOAT_FORMATS[dtype].itemsize, Call("transpose", call.backend, threads)
            source = _new_array(
                element_bytes=size, data=entry.data, rank=rank, shape=shape, strides=strides
            )
            copy, entry.data = copying.output("out", None, shape, dtype)
            copying.run(
                lib.bq_transpose,
                source,
                _axes(tuple(range(rank))),
                entry.data,
                copy.nbytes,
                ffi.NULL,
            )
            call.inputs.append(copy)
            step = 1
        entry.strides[0] = step
    expression.rank, expression.shape[0] = 1, count
