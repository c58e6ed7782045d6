"""Grouped quantization and its inverse, on the kernels."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from blockquant_spec import Grouped, Recipe
from blockquant_spec._support import cast_arguments
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.partition import Partition, partition

from ._arrays.base import Place, View, is_on_gpu, locate
from ._native import operands
from ._native.library import Struct, check, lib
from ._native.operands import Side
from .dispatch import context
from .plans import Plan, plan_struct

_new_groups = Struct("bq_groups")
_ARRANGEMENTS = {
    "stacked": lib.BQ_STACKED,
    "side_by_side": lib.BQ_SIDE_BY_SIDE,
    "packed": lib.BQ_PACKED,
}
_buffer_sizes = lru_cache(maxsize=256)(Partition.buffer_sizes)


def quantize_grouped(
    x: Any,
    recipe: str | Recipe,
    *,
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
    plan: Plan | None = None,
    out: Any = None,
    stream: Any = None,
    threads: int | None = None,
) -> Any:
    """Quantize each member of x. Returns a Grouped, or two of them for a pair of directions.

    Sizes on a GPU are read when the kernel runs, and a bad one sets the result's `status`.
    """
    x, view, place = locate("x", x, stream)
    shape = tuple(view.shape)
    parts = partition(shape, group_rows, group_cols)
    request = operands.request(recipe, (0, 0), direction, scale_layout, hadamard, hadamard_signs)
    sides = request.sides
    given = cast_arguments.given_scales(
        request.recipe, len(sides), amax, encode_scale, decode_scale
    )
    keep: list[Any] = []
    matrix = operands.input_matrix(x, view, place, *_matrix_shape(shape, parts), keep)
    random = (rounding, seed, offset, origin, member)
    options = operands.options_struct(place, keep, random, noop, parts.members)
    options.plan = plan_struct(plan)

    sizes = (group_rows, group_cols, cumulative)
    groups, results, structs = targets(
        request, given, place, out, noop is not None, keep, shape, parts, sizes
    )
    call, second = context("quantize", place, threads), operands.second(structs)
    check(
        lib.bq_quantize_grouped(
            call, request.recipe_struct, matrix, groups, options, structs[0], second
        )
    )
    return tuple(results) if request.is_pair else results[0]


@in_default_float_mode
def targets(
    request: operands.Request,
    given: Any,
    place: Place,
    out: Any,
    zeroed: bool,
    keep: list[Any],
    shape: tuple[int, ...],
    parts: Partition,
    sizes: tuple[Any, Any, bool],
) -> tuple[Any, list[Any], list[Any]]:
    """A call's bq_groups, its results, new or from `out`, and the bq_quantized of each."""
    sides = request.sides
    group_rows, group_cols, cumulative = sizes
    _check_host_sizes(parts, group_rows, group_cols, cumulative, sides)
    row_sizes = _sizes("group_rows", group_rows, parts.rows, place, keep)
    col_sizes = _sizes("group_cols", group_cols, parts.cols, place, keep)
    if out is None:
        results = _allocate([side.geometry for side in sides], shape, parts, place, zeroed)
    else:
        results = request.results_in(out, Grouped)
        _check_earlier_results(results, shape, parts)
    structs = [
        _output_struct(side, g, place, operands.scale_source(scale, place, keep, parts.members))
        for side, g, scale in zip(sides, results, given, strict=True)
    ]
    first = results[0]
    outputs = (
        place.output_address("out.member_rows", first.member_rows, (parts.members,), "int64"),
        place.output_address("out.member_cols", first.member_cols, (parts.members,), "int64"),
        place.output_address("out.status", first.status, (), "int32"),
    )
    groups = _groups_struct(parts, cumulative, row_sizes, col_sizes, outputs)
    return groups, results, structs


def dequantize_members(call: Any, g: Grouped, out: View, place: Place) -> None:
    parts, geometry = g.partition, g.geometry
    keep: list[Any] = []
    sizes = math.prod(g.data.shape), math.prod(g.scales.shape)
    data = place.input_address("q.data", g.data, sizes[:1], "uint8", keep)
    scales = place.input_address("q.scales", g.scales, sizes[1:], geometry.scales_dtype, keep)
    tensor_scale = 0
    if g.tensor_scale_kind is not None:
        shape = (parts.members,)
        tensor_scale = place.input_address("q.tensor_scale", g.tensor_scale, shape, "float32", keep)
    source = operands.side_of(geometry).struct(data, scales, tensor_scale, sizes=sizes)
    row_sizes = _sizes("q.member_rows", g.member_rows, parts.rows, place, keep, parts.members)
    col_sizes = _sizes("q.member_cols", g.member_cols, parts.cols, place, keep, parts.members)
    groups = _groups_struct(parts, False, row_sizes, col_sizes)
    options = operands.options_struct(place, keep, workspace_members=parts.members)
    matrix = operands.output_matrix(out, *_matrix_shape(g.shape, parts))
    recipe = operands.recipe_struct(g.recipe)
    check(lib.bq_dequantize_grouped(call, recipe, source, groups, options, matrix))


def _matrix_shape(shape: tuple[int, ...], parts: Partition) -> tuple[int, int]:
    return (
        (1, parts.capacity) if parts.arrangement == "packed" else cast_arguments.matrix_shape(shape)
    )


def _check_host_sizes(
    parts: Partition, rows: Any, cols: Any, cumulative: bool, sides: list[Side]
) -> None:
    """Sizes that the host can read get an error now rather than a status later."""
    if is_on_gpu(rows) or is_on_gpu(cols):
        return
    shapes = parts.member_shapes(rows, cols, cumulative)
    for side in sides:
        if side.geometry.hadamard_signs is not None:
            for shape in set(shapes):
                side.geometry.resized(*shape)


def _sizes(
    argument: str,
    sizes: Any,
    fixed: int | None,
    place: Place,
    keep: list[Any],
    members: int | None = None,
) -> tuple[int, int]:
    """The address and the dtype of one axis's sizes."""
    if fixed is not None:
        return 0, 0
    if not is_on_gpu(sizes):
        sizes = place.upload(
            np.array(sizes.tolist() if hasattr(sizes, "tolist") else sizes, np.int64)
        )
    array, view = place.read(argument, sizes)
    keep.append(array)
    if view.dtype not in operands.INDEX_TYPES:
        raise TypeError(f"{argument} is {view.dtype}; on a GPU, expected int32 or int64")
    if members is not None and view.shape != (members,):
        raise ValueError(f"{argument} has shape {tuple(view.shape)}; expected ({members},)")
    return view.address, operands.INDEX_TYPES[view.dtype]


def _groups_struct(
    parts: Partition,
    cumulative: bool,
    row_sizes: tuple[int, int],
    col_sizes: tuple[int, int],
    outputs: tuple[int, ...] = (),
) -> Any:
    return _new_groups(
        _ARRANGEMENTS[parts.arrangement],
        parts.members,
        bool(cumulative),
        parts.rows or 0,
        parts.cols or 0,
        row_sizes[0],
        col_sizes[0],
        row_sizes[1],
        col_sizes[1],
        *outputs,
    )


def _allocate(
    geometries: list[Geometry], shape: tuple[int, ...], parts: Partition, place: Place, zeroed: bool
) -> list[Grouped]:
    """The two results of a pair share their sizes and their status."""
    members = parts.members
    rows, cols = (place.empty((members,), "int64", zeroed) for _ in range(2))
    status = place.empty((), "int32", zeroed)
    results = []
    for geometry in geometries:
        data_size, scales_size = _buffer_sizes(parts, geometry)
        data = place.empty((data_size,), "uint8", zeroed)
        scales = place.empty((scales_size,), geometry.scales_dtype, zeroed)
        tensor_scale = None
        if geometry.recipe.tensor_rule is not None:
            tensor_scale = place.empty((members,), "float32", zeroed)
        data_offsets, scale_offsets = (
            place.empty((members + 1,), "int64", zeroed) for _ in range(2)
        )
        arrays = (data, scales, tensor_scale, data_offsets, scale_offsets, rows, cols, status)
        results.append(Grouped(geometry, shape, parts, *arrays))
    return results


def _check_earlier_results(
    results: list[Grouped], shape: tuple[int, ...], parts: Partition
) -> None:
    for g in results:
        if (g.shape, g.partition) != (shape, parts):
            raise ValueError(
                f"out is {g!r}; expected the result for {parts.members} {parts.arrangement} "
                f"members in shape {shape}"
            )
        if g.status is not results[0].status:
            raise ValueError("out holds results of two calls; expected the pair from one call")


def _output_struct(side: Side, g: Grouped, place: Place, source: tuple[Any, ...]) -> Any:
    address, members = place.output_address, len(g)
    sizes = _buffer_sizes(g.partition, side.geometry)
    tensor_scale = 0
    if side.has_tensor_scale:
        tensor_scale = address("out.tensor_scale", g.tensor_scale, (members,), "float32")
    return side.struct(
        address("out.data", g.data, sizes[:1], "uint8"),
        address("out.scales", g.scales, sizes[1:], side.geometry.scales_dtype),
        tensor_scale,
        source,
        sizes,
        (
            address("out.data_offsets", g.data_offsets, (members + 1,), "int64"),
            address("out.scale_offsets", g.scale_offsets, (members + 1,), "int64"),
        ),
    )
