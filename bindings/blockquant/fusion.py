"""Transposes and fused calls, on the kernels. blockquant_spec defines every result."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from blockquant_spec import Grouped, Program, Recipe
from blockquant_spec._support import cast_arguments, fused_arguments
from blockquant_spec._support.fused_arguments import Shape
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS

from . import casts, grouped_casts
from ._arrays.base import NumpyPlace, Place, locate
from ._native import operands
from ._native.expressions import Expression, expression, row_major_strides, strided
from ._native.library import Struct, check, ffi, lib
from ._native.operands import FLOAT_TYPES
from .dispatch import context
from .plans import Plan, plan_struct

_new_array = Struct("bq_array")
_new_outputs = Struct("bq_fused_outputs")
_FLOATS_BY_CODE = {code: (name, size) for name, (code, size) in FLOAT_TYPES.items()}


def transpose(
    x: Any,
    axes: Any = None,
    *,
    plan: Plan | None = None,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """A row-major copy of x, whose axis i is x's axis axes[i]. None reverses the axes."""
    x, view, place = locate("x", x, stream)
    fused_arguments.check_element_size(x.dtype)
    fused_arguments.check_rank("x", view.shape)
    order = fused_arguments.permutation(axes, len(view.shape))
    shape, size = tuple(view.shape[axis] for axis in order), x.dtype.itemsize
    keep: list[Any] = []
    address, strides = strided("x", x, view, size, place, keep)
    if out is None:
        # Some of numpy's dtypes, such as strings, cannot be made from their names.
        out = place.empty(shape, x.dtype if isinstance(place, NumpyPlace) else view.dtype)
    check(
        lib.bq_transpose(
            context("transpose", place, threads),
            _new_array(size, address, len(shape), tuple(view.shape), strides),
            ffi.new("int32_t[6]", order),
            place.output_address("out", out, shape, view.dtype),
            math.prod(shape) * size,
            plan_struct(plan),
        )
    )
    return out


def transpose_fused(
    function: Callable[..., Any] | Program,
    inputs: Any,
    axes: Any = None,
    *,
    dtype: Any = None,
    prepare: bool = False,
    plan: Plan | None = None,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """The transpose of an expression, which is never written in its own orientation.

    With `prepare`, the call is checked and compiled but not run, and its result is not written.
    """
    keep: list[Any] = []
    x = expression(function, inputs, dtype, stream, keep)
    order = fused_arguments.permutation(axes, len(x.shape))
    shape = tuple(x.shape[axis] for axis in order)
    if out is None:
        out = x.place.empty(shape, x.dtype)
    check(
        (lib.bq_prepare_transpose_fused if prepare else lib.bq_transpose_fused)(
            context("transpose_fused", x.place, threads),
            x.struct,
            ffi.new("int32_t[6]", order),
            x.place.output_address("out", out, shape, x.dtype),
            math.prod(shape) * FLOAT_TYPES[x.dtype][1],
            plan_struct(plan),
        )
    )
    return out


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
    direction: Any = "row",
    scale_layout: str = "linear",
    amax: Any = None,
    encode_scale: Any = None,
    decode_scale: Any = None,
    rounding: str = "nearest",
    seed: Any = 0,
    offset: Any = 0,
    origin: tuple[int, int] = (0, 0),
    member: int = 0,
    hadamard: Any = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    noop: Any = None,
    prepare: bool = False,
    plan: Plan | None = None,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """`quantize` of an expression, or with `grouped` or with sizes, `quantize_grouped`.

    `unquantized` and `dbias` ask for the attributes of those names, which a pair shares. With
    `prepare`, the call is checked and compiled but not run, and its result is not written.
    """
    keep: list[Any] = []
    x = expression(function, inputs, dtype, stream, keep)
    place, zeroed = x.place, noop is not None
    parts = fused_arguments.groups_of(x.shape, grouped, group_rows, group_cols, dbias)
    shape = x.shape if parts is None else (0, 0)
    request = operands.request(recipe, shape, direction, scale_layout, hadamard, hadamard_signs)
    given = cast_arguments.given_scales(
        request.recipe, len(request.sides), amax, encode_scale, decode_scale
    )
    if parts is None:
        groups, sums_shape = ffi.NULL, x.shape[-1:]
        results, sides = casts.targets(request, given, place, out, zeroed, keep)
    else:
        sums_shape = (parts.members, parts.cols or 0)
        sizes = (group_rows, group_cols, cumulative)
        groups, results, sides = grouped_casts.targets(
            request, given, place, out, zeroed, keep, x.shape, parts, sizes
        )
        if parts.arrangement == "packed":
            _flatten(x, threads, keep)

    has_spare = parts is not None and None in (parts.rows, parts.cols)
    wanted = {
        "unquantized": (x.shape, x.dtype, zeroed or has_spare) if unquantized else None,
        "dbias": (sums_shape, "float32", zeroed) if dbias else None,
    }
    if out is None and (unquantized or dbias):
        extras = {name: each and place.empty(*each) for name, each in wanted.items()}
        results = [_with_extras(result, extras) for result in results]
    outputs = _outputs_struct(results[0], wanted, place)

    options = operands.options_struct(place, keep, (rounding, seed, offset, origin, member), noop)
    if dbias or parts is not None or (request.sides[0].has_tensor_scale and None in given):
        _add_workspace(options, x, groups, bool(dbias), keep)
    call = context("quantize_fused", place, threads)
    structs = (request.recipe_struct, x.struct, groups, options, sides[0], operands.second(sides))
    run = lib.bq_prepare_quantize_fused if prepare else lib.bq_quantize_fused
    check(run(call, *structs, outputs, plan_struct(plan)))

    if parts is None:
        for q in results:
            q.shape = request.shape
    return tuple(results) if request.is_pair else results[0]


def _with_extras(result: Any, extras: dict[str, Any]) -> Any:
    if isinstance(result, Grouped):
        return dataclasses.replace(result, **extras)
    vars(result).update(extras)
    return result


def _outputs_struct(result: Any, wanted: dict[str, Any], place: Place) -> Any:
    fields = []
    for name, described in wanted.items():
        array = getattr(result, name)
        if (array is None) != (described is None):
            raise ValueError(f"out is not from a call with {name}={described is not None}")
        if described is None:
            fields += [0, 0]
            continue
        shape, dtype, _ = described
        address = place.output_address(f"out.{name}", array, shape, dtype)
        fields += [address, math.prod(shape) * FLOAT_TYPES[dtype][1]]
    return _new_outputs(*fields)


def _add_workspace(options: Any, x: Expression, groups: Any, dbias: bool, keep: list[Any]) -> None:
    size = ffi.new("int64_t[1]")
    check(lib.bq_fused_workspace_size(x.struct, groups, dbias, int(ffi.cast("uintptr_t", size))))
    keep.append(x.place.empty((size[0] // 8,), "int64"))
    options.workspace, options.workspace_bytes = x.place.view(keep[-1]).address, size[0]


def _flatten(x: Expression, threads: int | None, keep: list[Any]) -> None:
    """Packed members lie in one row, so an input that has no stride along it is written out."""
    struct, place, count = x.struct, x.place, math.prod(x.shape)
    rank, dense = len(x.shape), row_major_strides(x.shape)
    long_axes = [axis for axis in range(rank) if x.shape[axis] > 1] if count else []
    for each in struct.inputs[0 : struct.input_count]:
        strides: Shape = tuple(each.strides)
        step = strides[long_axes[-1]] if long_axes else 0
        if any(strides[axis] != dense[axis] * step for axis in long_axes):
            dtype, size = _FLOATS_BY_CODE[each.dtype]
            keep.append(place.empty(x.shape, dtype))
            source = _new_array(size, each.data, rank, x.shape, strides)
            each.data, step = place.view(keep[-1]).address, 1
            call, order = context("transpose", place, threads), ffi.new("int32_t[]", [*range(rank)])
            check(lib.bq_transpose(call, source, order, each.data, count * size, ffi.NULL))
        each.strides[0] = step
    struct.rank, struct.shape[0] = 1, count
