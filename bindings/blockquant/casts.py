"""Quantization and its inverse, on the kernels. blockquant_spec defines every result."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, TypedDict, overload

import blockquant_spec as spec
from blockquant_spec import Grouped, Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import (
    CastOptions,
    Directions,
    Importance,
    Scale,
    Sizes,
)
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import FloatType, float_name
from blockquant_spec.casts.geometry import DIRECTIONS, Direction
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.casts.partition import partition
from blockquant_spec.casts.stochastic import Rounding

from ._arrays import resolve_input
from ._arrays.base import Stream
from ._graph.outputs import check_result
from ._native import operands
from ._native.call import Call, check_out, float_format, output_matrix
from ._native.library import ffi, lib
from ._native.operands import Group
from ._native.quantization import Quantization
from ._native.repeats import repeatable
from .plans import Plan

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RunKeywords(TypedDict, total=False):
    """The keywords that say how the kernels run a quantization."""

    noop: bool | Array | None
    plan: Plan | None
    out: Any
    stream: Stream
    threads: int | None


class _One(cast_arguments.CastOne, RunKeywords): ...


class _Pair(cast_arguments.CastPair, RunKeywords): ...


class _GroupOne(cast_arguments.GroupOne, RunKeywords): ...


class _GroupPair(cast_arguments.GroupPair, RunKeywords): ...


@overload
def quantize(x: Array, recipe: str | Recipe, **options: Unpack[_One]) -> Quantized: ...
@overload
def quantize(
    x: Array, recipe: str | Recipe, **options: Unpack[_Pair]
) -> tuple[Quantized, Quantized]: ...
@repeatable
@shares_arguments_with(spec.quantize)
def quantize(
    x: Array,
    recipe: str | Recipe,
    *,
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
    plan: Plan | None = None,
    out: Quantized | tuple[Quantized, Quantized] | None = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Any:
    """Quantize x in blocks, each of which shares one scale, on the device where x lives.

    The bytes are those of `blockquant_spec.quantize`, whose options all apply. On a GPU, `amax`,
    the scales, `seed` and `offset` may be device arrays, which the kernel reads when it runs.

    Args:
        x: A numpy, torch, CuPy or DLPack array of float32, bfloat16 or float16. All axes but the
            last count as rows.
        noop: A flag, or an array that holds one. If it is not zero when the kernel runs, nothing
            is written.
        plan: A `Plan` that fixes some of the planner's choices on a GPU.
        out: The result of an earlier call with this shape and these options, to fill again.
        stream: A torch or CuPy stream, or its handle. It defaults to the current stream.
        threads: The most CPU threads to use. It defaults to `get_threads()`.

    Returns:
        A `Quantized` in x's kind of array, or a pair of them for a pair of directions.
    """
    options = CastOptions.from_arguments(locals())
    view, backend = resolve_input("x", x, stream)
    float_format("x", view)
    call = Call("quantize", backend, threads)
    job = Quantization(call, options, out, view.shape)
    job.options.plan = job.plan
    if job.measures_amax:
        job.add_workspace(call, lib.bq_workspace_size(0))
    matrix = call.input_matrix("x", view, *cast_arguments.matrix_shape(view.shape))
    call.run(lib.bq_quantize, job.recipe, matrix, job.options, job.first, job.second)
    return job.finish()


@overload
def quantize_grouped(x: Array, recipe: str | Recipe, **options: Unpack[_GroupOne]) -> Grouped: ...
@overload
def quantize_grouped(
    x: Array, recipe: str | Recipe, **options: Unpack[_GroupPair]
) -> tuple[Grouped, Grouped]: ...
@repeatable
@shares_arguments_with(spec.quantize_grouped, quantize)
def quantize_grouped(
    x: Array,
    recipe: str | Recipe,
    *,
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
    plan: Plan | None = None,
    out: Grouped | tuple[Grouped, Grouped] | None = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Any:
    """Quantize each member of a group, such as the tokens of each expert, in one call.

    `group_rows` or `group_cols` gives the members' sizes, and every option of `quantize` applies.
    Sizes on a GPU are read when the kernel runs, and a bad one sets the result's `status`.

    Returns:
        A `Grouped` in x's kind of array, or a pair of them for a pair of directions.
    """
    options = CastOptions.from_arguments(locals())
    view, backend = resolve_input("x", x, stream)
    float_format("x", view)
    call = Call("quantize", backend, threads)
    parts = partition(view.shape, group_rows, group_cols)
    group = Group(parts, group_rows, group_cols, cumulative)
    job = Quantization(call, options, out, view.shape, group)
    job.options.plan = job.plan
    job.add_workspace(call, lib.bq_workspace_size(parts.members))
    matrix = call.input_matrix("x", view, *operands.matrix_shape(view.shape, parts))
    structs = job.recipe, matrix, job.groups, job.options, job.first, job.second
    call.run(lib.bq_quantize_grouped, *structs)
    return job.finish()


@repeatable
@shares_arguments_with(quantize)
def amax(
    x: Array,
    *,
    hadamard: Direction | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    out: Array = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Array:
    """Find the largest magnitude in x, or in its Hadamard transform. NaN is skipped.

    Args:
        hadamard: The direction in which to transform x first, or None.
        out: A float32 array of one element, to write the result to.

    Returns:
        A float32 array with no axes, on x's device.
    """
    view, backend = resolve_input("x", x, stream)
    call, transform = Call("amax", backend, threads), ffi.NULL
    signs = operands.checked_signs(call, hadamard, hadamard_signs)
    if hadamard is not None:
        checks.choice("hadamard", hadamard, (None, *DIRECTIONS))
        direction = DIRECTIONS.index(hadamard)
        transform = operands.new_quantized(direction=direction, hadamard=True, hadamard_signs=signs)
    out, address = call.output("out", out, (), "float32")
    matrix = call.input_matrix("x", view, *cast_arguments.matrix_shape(view.shape))
    call.run(lib.bq_amax, matrix, transform, address)
    return out


@repeatable
@shares_arguments_with(quantize)
@in_default_float_mode
def dequantize(
    q: Quantized | Grouped,
    dtype: FloatType = None,
    *,
    out: Array = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Array:
    """Decode the values that q stands for, and undo any Hadamard transform.

    Args:
        q: The result of a quantization.
        dtype: The result's type: float32, bfloat16 or float16. It defaults to out's, or to float32.
        out: An array of the result's shape to write to. Its rows may have gaps between them.

    Returns:
        An array with the shape and orientation of the tensor that was quantized, on q's device.
        Elements past a group's last member are zero, or are left alone in `out`.
    """
    check_result("q", q, Quantized, Grouped)
    _, backend = resolve_input("q.data", q.data, stream)
    call = Call("dequantize", backend, threads)
    name = None if dtype is None else float_name(dtype, "dtype")
    parts = q.partition if isinstance(q, Grouped) else None
    if out is None:
        out = call.empty(q.shape, name or "float32", zeroed=parts is not None)
        view = backend.view(out)
    else:
        view = call.output_view("out", out)
    check_out(view, q.shape, name)
    matrix = output_matrix(view, *operands.matrix_shape(q.shape, parts))

    recipe, source = operands.recipe_struct(q.recipe), operands.quantized_struct(call, "q", q)
    if isinstance(q, Grouped):
        group = Group(q.partition, q.member_rows, q.member_cols)
        groups = operands.groups_struct(call, group, "q.member")
        size = lib.bq_workspace_size(len(q))
        options = operands.new_options(workspace=call.workspace(size), workspace_bytes=size)
        call.run(lib.bq_dequantize_grouped, recipe, source, groups, options, matrix)
    else:
        call.run(lib.bq_dequantize, recipe, source, matrix)
    return out


@repeatable
@shares_arguments_with(quantize)
def convert_scales(
    q: Quantized,
    scale_layout: ScaleLayoutName,
    *,
    out: Quantized | None = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Quantized:
    """Store q's block scales in another layout.

    Args:
        q: The result of a quantization.
        out: An earlier result in the new layout. Its scales are overwritten, and it takes q's
            other arrays.

    Returns:
        A `Quantized` with new scales. It shares q's codes, which are not copied.
    """
    check_result("q", q, Quantized)
    view, backend = resolve_input("q.scales", q.scales, stream)
    call = Call("convert_scales", backend, threads)
    geometry = dataclasses.replace(q.geometry, scale_layout=scale_layout)
    shape, dtype = geometry.scales_shape, geometry.scales_dtype
    if out is None:
        scales, address = call.output("out.scales", None, shape, dtype)
        out = Quantized.of(geometry, q.shape, q.data, scales, q.tensor_scale)
    elif isinstance(out, Quantized) and out.geometry == geometry:
        address = call.output_address("out.scales", out.scales, shape, dtype)
    else:
        raise ValueError(f"out is {out!r}; expected {q!r} with scale_layout {scale_layout!r}")
    old, target = operands.storage_of(q.geometry), operands.storage_of(geometry).struct(0, address)
    source = old.struct(0, call.input("q.scales", view, q.geometry.scales_shape, dtype))
    call.run(lib.bq_convert_scales, old.recipe, geometry.rows, geometry.cols, source, target)
    out.shape, out.data, out.tensor_scale = q.shape, q.data, q.tensor_scale
    out.unquantized, out.dbias = q.unquantized, q.dbias
    return out
