"""Quantization and its inverse, on the kernels. blockquant_spec defines every result."""

import dataclasses
from typing import Any

import numpy as np

from blockquant_spec import Grouped, Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import float_type
from blockquant_spec.casts.geometry import DIRECTIONS, RUN, Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS

from ._arrays.base import Place, is_on_gpu, locate
from ._native import call_cache, operands
from ._native.library import check, ffi, lib
from ._native.operands import Side
from .dispatch import context
from .grouped_casts import dequantize_members
from .plans import Plan, plan_struct

_NO_OPTIONS = ("nearest", 0, 0, (0, 0), 0)


def quantize(
    x: Any,
    recipe: str | Recipe,
    *,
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
    plan: Plan | None = None,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """Quantize x where it lives. Returns a Quantized, or two of them for a pair of directions."""
    settings = (
        recipe,
        direction,
        scale_layout,
        rounding,
        origin,
        member,
        hadamard,
        hadamard_signs,
        threads,
        plan,
    )
    scalars = (amax, encode_scale, decode_scale, seed, offset, noop, stream)
    if out is not None and call_cache.repeat(x, settings, scalars, out):
        return out

    x, view, place = locate("x", x, stream)
    request = operands.request(
        recipe, view.shape, direction, scale_layout, hadamard, hadamard_signs
    )
    sides = request.sides
    given = cast_arguments.given_scales(
        request.recipe, len(sides), amax, encode_scale, decode_scale
    )
    keep: list[Any] = []
    geometry = sides[0].geometry
    matrix = operands.input_matrix(x, view, place, geometry.rows, geometry.cols, keep)

    options = ffi.NULL
    random = (rounding, seed, offset, origin, member)
    measures = sides[0].has_tensor_scale and (given[0] is None or given[-1] is None)
    if measures or noop is not None or plan is not None or not _are_defaults(random):
        options = operands.options_struct(place, keep, random, noop, 0 if measures else None)
        options.plan = plan_struct(plan)

    results, outputs = targets(request, given, place, out, noop is not None, keep)
    call = context("quantize", place, threads)
    structs = (call, request.recipe_struct, matrix, options, outputs[0], operands.second(outputs))
    check(lib.bq_quantize(*structs))

    if out is not None:
        for result in results:
            result.shape = request.shape
        call_cache.remember(structs, keep, x, view, place, settings, scalars, results)
    return tuple(results) if request.is_pair else results[0]


def amax(
    x: Any,
    *,
    hadamard: str | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """The largest magnitude in x, or in its Hadamard transform in a direction. NaN is skipped.

    The result is a float32 array with no axes, on x's device.
    """
    x, view, place = locate("x", x, stream)
    checks.choice("hadamard", hadamard, (None, *DIRECTIONS))
    signs = checks.integer("hadamard_signs", hadamard_signs, 1 << RUN)
    keep: list[Any] = []
    matrix = operands.input_matrix(x, view, place, *cast_arguments.matrix_shape(view.shape), keep)
    transform = ffi.NULL
    if hadamard is not None:
        transform = operands.new_quantized(DIRECTIONS.index(hadamard), 0, True, signs)
    result = place.empty((), "float32") if out is None else out
    address = place.output_address("out", result, (), "float32")
    check(lib.bq_amax(context("amax", place, threads), matrix, transform, address))
    return result


@in_default_float_mode
def dequantize(
    q: Quantized | Grouped,
    dtype: Any = None,
    *,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """The values that q stands for, in the shape and orientation of the quantized tensor.

    `dtype` defaults to out's, or else to float32. Elements past a group's last member are zero,
    or are left alone in `out`.
    """
    if not isinstance(q, Quantized | Grouped):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized or a Grouped")
    codes, codes_view, place = locate("q.data", q.data, stream)
    name = None if dtype is None else float_type(dtype, "dtype").name
    if out is None:
        out = place.empty(q.shape, name or "float32", zeroed=isinstance(q, Grouped))
    view = place.output_view("out", out)
    if view.shape != q.shape or view.dtype != (name or view.dtype):
        raise ValueError(
            f"out is {view.dtype} of shape {tuple(view.shape)}; expected {name or 'floats'} of "
            f"shape {q.shape}"
        )
    call = context("dequantize", place, threads)
    if isinstance(q, Grouped):
        dequantize_members(call, q, view, place)
        return out

    geometry = q.geometry
    keep: list[Any] = []
    data = place.input_address("q.data", codes, geometry.data_shape, "uint8", keep, codes_view)
    tensor_scale = 0
    if q.tensor_scale_kind is not None:
        scale = q.tensor_scale
        if isinstance(scale, int | float | np.generic) or (place.on_gpu and not is_on_gpu(scale)):
            scale = place.upload(np.array(scale, np.float32))
        tensor_scale = place.input_address("q.tensor_scale", scale, (), "float32", keep)
    scales = place.input_address(
        "q.scales", q.scales, geometry.scales_shape, geometry.scales_dtype, keep
    )
    source = operands.side_of(geometry).struct(data, scales, tensor_scale)
    matrix = operands.output_matrix(view, geometry.rows, geometry.cols)
    check(lib.bq_dequantize(call, operands.recipe_struct(q.recipe), source, matrix))
    return out


def convert_scales(
    q: Quantized,
    scale_layout: str,
    *,
    out: Quantized | None = None,
    stream: Any = None,
    threads: int | None = None,
) -> Quantized:
    """q with its scales in another layout. The codes are shared, not copied.

    `out` is an earlier result: its scales are overwritten, and it then shares q's codes.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized")
    old, view, place = locate("q.scales", q.scales, stream)
    geometry = dataclasses.replace(q.geometry, scale_layout=scale_layout)
    shape, dtype = geometry.scales_shape, geometry.scales_dtype
    if out is None:
        out = Quantized.of(geometry, q.shape, q.data, place.empty(shape, dtype), q.tensor_scale)
    elif not isinstance(out, Quantized) or out.geometry != geometry:
        raise ValueError(f"out is {out!r}; expected {q!r} with scale_layout {scale_layout!r}")
    keep: list[Any] = []
    address = place.input_address("q.scales", old, q.geometry.scales_shape, dtype, keep, view)
    source = operands.side_of(q.geometry).struct(0, address, 0)
    scales = place.output_address("out.scales", out.scales, shape, dtype)
    target = operands.side_of(geometry).struct(0, scales, 0)
    call, recipe = context("convert_scales", place, threads), operands.recipe_struct(q.recipe)
    check(lib.bq_convert_scales(call, recipe, geometry.rows, geometry.cols, source, target))
    out.shape, out.data, out.tensor_scale = q.shape, q.data, q.tensor_scale
    out.unquantized, out.dbias = q.unquantized, q.dbias
    return out


@in_default_float_mode
def targets(
    request: operands.Request, given: Any, place: Place, out: Any, zeroed: bool, keep: list[Any]
) -> tuple[list[Any], list[Any]]:
    """A call's results, new or from `out`, and the bq_quantized of each."""
    sides = request.sides
    if out is None:
        results = [_allocate(side.geometry, request.shape, place, zeroed) for side in sides]
    else:
        results = request.results_in(out, Quantized)
    outputs = [
        _output_struct(side, result, place, operands.scale_source(scale, place, keep))
        for side, result, scale in zip(sides, results, given, strict=False)
    ]
    return results, outputs


def _are_defaults(random: tuple[Any, ...]) -> bool:
    # Comparing an array would synchronize, or fail.
    _, seed, offset, origin, member = random
    return (
        type(seed) is type(offset) is type(member) is int
        and type(origin) is tuple
        and random == _NO_OPTIONS
    )


def _allocate(geometry: Geometry, shape: tuple[int, ...], place: Place, zeroed: bool) -> Quantized:
    data = place.empty(geometry.data_shape, "uint8", zeroed)
    scales = place.empty(geometry.scales_shape, geometry.scales_dtype, zeroed)
    tensor_scale = place.empty((), "float32", zeroed) if geometry.recipe.tensor_rule else None
    return Quantized.of(geometry, shape, data, scales, tensor_scale)


def _output_struct(side: Side, q: Quantized, place: Place, source: tuple[Any, ...]) -> Any:
    geometry, address = side.geometry, place.output_address
    return side.struct(
        address("out.data", q.data, geometry.data_shape, "uint8"),
        address("out.scales", q.scales, geometry.scales_shape, geometry.scales_dtype),
        address("out.tensor_scale", q.tensor_scale, (), "float32") if side.has_tensor_scale else 0,
        source,
    )
