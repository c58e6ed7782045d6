"""Turns Python arguments into the structs of blockquant.h.

Functions that take `keep` append the temporary arrays that must outlive the call.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from blockquant_spec import Recipe
from blockquant_spec._support import cast_arguments
from blockquant_spec._support.cast_arguments import GivenScale
from blockquant_spec.casts import recipes, stochastic
from blockquant_spec.casts.geometry import DIRECTIONS, Geometry
from blockquant_spec.casts.grouped import member_scales
from blockquant_spec.casts.layouts import SCALE_LAYOUTS
from blockquant_spec.records.quantized import Described

from .._arrays.base import Place, View, is_on_gpu
from .library import Struct, ffi, lib

_new_matrix = Struct("bq_matrix")
_new_options = Struct("bq_options")
new_quantized = Struct("bq_quantized")

FLOAT_TYPES = {
    "float32": (lib.BQ_FLOAT32, 4),
    "bfloat16": (lib.BQ_BFLOAT16, 2),
    "float16": (lib.BQ_FLOAT16, 2),
}
INDEX_TYPES = {"int32": lib.BQ_INT32, "int64": lib.BQ_INT64}
_FLAG_TYPES = {"float32": lib.BQ_FLOAT32, "bool": lib.BQ_UINT8, "uint8": lib.BQ_UINT8} | INDEX_TYPES
_MEASURED = (lib.BQ_SOURCE_MEASURE, 0, 0, 0.0)


@lru_cache(maxsize=256)
def recipe_struct(recipe: Recipe) -> Any:
    fields = [
        recipe.block if field == "block" else accepted.index(getattr(recipe, field))
        for field, accepted in recipes.CHOICES.items()
    ]
    return Struct("bq_recipe")(*fields)


class Side:
    """What one direction's bq_quantized takes from its geometry, worked out once."""

    def __init__(self, geometry: Geometry) -> None:
        signs = geometry.hadamard_signs
        self.geometry = geometry
        self.layout_fields = (
            DIRECTIONS.index(geometry.direction),
            list(SCALE_LAYOUTS).index(geometry.scale_layout),
            signs is not None,
            signs or 0,
        )
        self.scale_bytes = np.dtype(geometry.scales_dtype).itemsize
        self.data_bytes = math.prod(geometry.data_shape)
        self.scales_bytes = math.prod(geometry.scales_shape) * self.scale_bytes
        self.has_tensor_scale = geometry.recipe.tensor_rule is not None

    def struct(
        self,
        data: int,
        scales: int,
        tensor_scale: int,
        source: tuple[Any, ...] = _MEASURED,
        sizes: tuple[int, int] | None = None,
        offsets: tuple[int, ...] = (),
    ) -> Any:
        """`sizes`, in elements, and `offsets` are a group's."""
        data_bytes, scales_bytes = self.data_bytes, self.scales_bytes
        if sizes is not None:
            data_bytes, scales_bytes = sizes[0], sizes[1] * self.scale_bytes
        return new_quantized(
            *self.layout_fields,
            source[0],
            data,
            data_bytes,
            scales,
            scales_bytes,
            tensor_scale,
            *source[1:],
            *offsets,
        )


side_of = lru_cache(maxsize=1024)(Side)


class Request:
    """The checked options of a quantize call that hold for many calls."""

    def __init__(self, recipe: str | Recipe, shape: tuple[int, ...], *options: Any) -> None:
        self.recipe = recipes.recipe(recipe)
        self.recipe_struct = recipe_struct(self.recipe)
        self.shape = tuple(shape)
        self.sides = [
            Side(each) for each in cast_arguments.geometries(self.recipe, shape, *options)
        ]
        self.is_pair = len(self.sides) == 2

    def results_in(self, out: Any, kind: type[Described]) -> list[Any]:
        """The earlier results in `out`, one for each direction, checked to be of this request."""
        results = out if self.is_pair and cast_arguments.is_pair(out) else [out]
        if len(results) != len(self.sides):
            raise TypeError(f"out is {out!r}; expected a pair of results, one for each direction")
        for result, side in zip(results, self.sides, strict=False):
            if not isinstance(result, kind):
                raise TypeError(f"out is a {type(result).__name__}; expected a {kind.__name__}")
            if result.geometry is not side.geometry and result.geometry != side.geometry:
                raise ValueError(
                    f"out is {result!r}; expected the result of a call with this shape, recipe, "
                    "direction, scale_layout and hadamard"
                )
        return list(results)


_cached_request = lru_cache(maxsize=1024, typed=True)(Request)


def request(*key: Any) -> Request:
    try:
        return _cached_request(*key)
    except TypeError:  # An option is unhashable, or is wrong and will say so again.
        pass
    return Request(*key)


def float_type(argument: str, view: View) -> tuple[int, int]:
    try:
        return FLOAT_TYPES[view.dtype]
    except KeyError:
        message = f"{argument}'s dtype is {view.dtype}; expected float32, bfloat16 or float16"
        raise TypeError(message) from None


def input_matrix(x: Any, view: View, place: Place, rows: int, cols: int, keep: list[Any]) -> Any:
    """x as rows at one pitch. Only an array that has no such view is copied."""
    dtype, element_bytes = float_type("x", view)
    pitch = 0 if view.strides is None else row_pitch(view, cols, element_bytes)
    if pitch is None:
        keep.append(place.contiguous(x))
        view, pitch = place.view(keep[-1]), 0
    return _new_matrix(dtype, view.address, rows, cols, pitch)


def output_matrix(view: View, rows: int, cols: int) -> Any:
    dtype, element_bytes = float_type("out", view)
    pitch = 0 if view.strides is None else row_pitch(view, cols, element_bytes)
    if pitch is None:
        raise ValueError(f"out has strides {view.strides}; expected contiguous rows at one pitch")
    return _new_matrix(dtype, view.address, rows, cols, pitch)


def row_pitch(view: View, cols: int, element_bytes: int) -> int | None:
    assert view.strides is not None
    if view.shape[-1] != cols or (cols > 1 and view.strides[-1] != element_bytes):
        return None
    pitch = expected = None
    for size, stride in zip(view.shape[-2::-1], view.strides[-2::-1], strict=True):
        if size == 1:
            continue
        if pitch is None:
            pitch = stride
        elif stride != expected:
            return None
        expected = stride * size
    return pitch if pitch is not None and pitch >= cols * element_bytes else None


def scale_source(
    given: GivenScale | None, place: Place, keep: list[Any], members: int | None = None
) -> tuple[Any, ...]:
    """bq_quantized's scale_source, given, given_count and given_value."""
    if given is None:
        return _MEASURED
    source = lib.BQ_SOURCE_AMAX if given.argument == "amax" else lib.BQ_SOURCE_FACTOR
    value = given.value
    if type(value) is float or not is_on_gpu(value):
        if members is None or np.size(value) == 1:
            (only,) = (given,) if members is None else member_scales(given, 1)
            assert only is not None
            return source, 0, 0, cast_arguments.scale_number(only)
        numbers = [
            cast_arguments.scale_number(each) for each in member_scales(given, members) if each
        ]
        with np.errstate(over="ignore"):
            value = place.upload(np.array(numbers, np.float32))
    array, view = place.read(given.argument, value)
    keep.append(array)
    count = math.prod(view.shape)
    if view.dtype != "float32" or count not in (1, members):
        raise TypeError(
            f"{given.argument} is {view.dtype} of shape {tuple(view.shape)}; on a GPU, expected "
            f"one float32{'' if members is None else ', or one for each member'}"
        )
    return source, view.address, count, 0.0


def options_struct(
    place: Place,
    keep: list[Any],
    random: tuple[Any, ...] = ("nearest", 0, 0, (0, 0), 0),
    noop: Any = None,
    workspace_members: int | None = None,
) -> Any:
    """`random` is rounding, seed, offset, origin and member. None members means no workspace."""
    rounding, seed, offset, origin, member = random
    seed_at = offset_at = flag_type = flag_at = workspace_at = workspace_bytes = 0
    if type(seed) is not int and is_on_gpu(seed):
        seed, seed_at = 0, _scalar("seed", seed, ("int64", "uint64"), place, keep).address
    if type(offset) is not int and is_on_gpu(offset):
        offset, offset_at = 0, _scalar("offset", offset, ("int64", "uint64"), place, keep).address
    stream = stochastic.random_stream(rounding, seed, offset, origin, member)
    if isinstance(noop, int | float | np.generic):
        noop = place.upload(np.ones((), np.uint8)) if noop else None
    if noop is not None:
        flag = _scalar("noop", noop, tuple(_FLAG_TYPES), place, keep)
        flag_type, flag_at = _FLAG_TYPES[flag.dtype], flag.address
    if workspace_members is not None:
        workspace_bytes = lib.bq_workspace_size(workspace_members)
        keep.append(place.empty((workspace_bytes // 8,), "int64"))
        workspace_at = place.view(keep[-1]).address
    seed, offset, origin, member = stream or (0, 0, (0, 0), 0)
    return _new_options(
        lib.BQ_NEAREST if stream is None else lib.BQ_STOCHASTIC,
        seed,
        offset,
        seed_at,
        offset_at,
        *origin,
        member,
        flag_type,
        flag_at,
        workspace_at,
        workspace_bytes,
    )


def second(structs: list[Any]) -> Any:
    return structs[1] if len(structs) == 2 else ffi.NULL


def _scalar(
    argument: str, value: Any, dtypes: tuple[str, ...], place: Place, keep: list[Any]
) -> View:
    array, view = place.read(argument, value)
    keep.append(array)
    if view.dtype not in dtypes or math.prod(view.shape) != 1:
        raise TypeError(
            f"{argument} is {view.dtype} of shape {tuple(view.shape)}; expected one element, of "
            f"type {' or '.join(dtypes)}"
        )
    return view
