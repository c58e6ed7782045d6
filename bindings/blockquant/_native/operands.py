"""Turns the options and results of a cast into the structs of blockquant.h."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from blockquant_spec import Grouped, Int4Weights, Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks, importance
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import CastOptions, Directions, GivenScale, Sizes
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec.casts import recipes
from blockquant_spec.casts.geometry import DIRECTIONS, Geometry
from blockquant_spec.casts.grouped import member_scales
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.layouts import SCALE_LAYOUTS
from blockquant_spec.casts.partition import Partition
from blockquant_spec.casts.stochastic import MEMBER_LIMIT, random_stream

from .._arrays import backend_of, is_on_gpu
from .._arrays.base import View
from .._arrays.numpy import NumpyBackend
from .call import Call, Shape
from .library import CData, Struct, lib

new_options, new_quantized = Struct("bq_options"), Struct("bq_quantized")
_new_groups, _new_int4_weights = Struct("bq_groups"), Struct("bq_int4_weights")

_COUNTER_TYPES = ("int64", "uint64")
_INDEX_TYPES = {"int32": lib.BQ_INT32, "int64": lib.BQ_INT64}
_FLAG_TYPES = {"float32": lib.BQ_FLOAT32, "bool": lib.BQ_UINT8, "uint8": lib.BQ_UINT8}
_FLAG_TYPES |= _INDEX_TYPES


class Group(NamedTuple):
    """The arguments that divide an operand into members."""

    parts: Partition
    rows: Sizes
    cols: Sizes
    cumulative: bool = False


@lru_cache(maxsize=256)
def recipe_struct(recipe: Recipe) -> CData:
    """Return a recipe's bq_recipe. Each C enum numbers a field's values in the spec's order."""
    codes = {name: values.index(getattr(recipe, name)) for name, values in recipes.CHOICES.items()}
    return Struct("bq_recipe")(**codes | {"block": recipe.block})


class Storage:
    """The fields of a bq_quantized that follow from a geometry, worked out once."""

    def __init__(self, geometry: Geometry, sizes: tuple[int, int] | None = None) -> None:
        """A group gives `sizes`, which are the elements of its `data` and of its `scales`."""
        self.data_shape = (sizes[0],) if sizes else geometry.data_shape
        self.scales_shape = (sizes[1],) if sizes else geometry.scales_shape
        self.geometry, self.recipe = geometry, recipe_struct(geometry.recipe)
        self.scale_bytes = np.dtype(geometry.scales_dtype).itemsize
        self.data_bytes = math.prod(self.data_shape)
        self.scales_bytes = math.prod(self.scales_shape) * self.scale_bytes
        self.template = new_quantized(
            direction=DIRECTIONS.index(geometry.direction),
            scale_layout=list(SCALE_LAYOUTS).index(geometry.scale_layout),
            hadamard=geometry.hadamard_signs is not None,
            hadamard_signs=geometry.hadamard_signs or 0,
            data_bytes=self.data_bytes,
            scales_bytes=self.scales_bytes,
        )

    def struct(self, data: int, scales: int, tensor_scale: int = 0) -> CData:
        """Return a new bq_quantized with these addresses."""
        struct = new_quantized.copy(self.template)
        struct.data, struct.scales, struct.tensor_scale = data, scales, tensor_scale
        return struct


storage_of = lru_cache(maxsize=1024)(Storage)


def quantized_struct(call: Call, name: str, q: Quantized | Grouped) -> CData:
    """Return the bq_quantized of an input. Errors call it `name`."""
    geometry, scale, is_group = q.geometry, q.tensor_scale, isinstance(q, Grouped)
    sizes = (math.prod(q.data.shape), math.prod(q.scales.shape)) if is_group else None
    storage = storage_of(geometry, sizes)
    data = call.input(f"{name}.data", q.data, storage.data_shape, "uint8")
    scales = call.input(f"{name}.scales", q.scales, storage.scales_shape, geometry.scales_dtype)
    if not q.tensor_scale_kind:
        return storage.struct(data, scales)
    if scale is not None and not is_group and not q.recipe.per_line:
        is_on_host = call.backend.on_gpu and not is_on_gpu(f"{name}.tensor_scale", scale)
        if is_on_host or isinstance(scale, (int, float, np.generic)):
            scale = call.upload(np.array(scale, np.float32))
    shape = geometry.tensor_scale_shape
    if isinstance(q, Grouped):
        shape = (q.partition.tensor_scale_count(geometry),)
    return storage.struct(data, scales, call.input(f"{name}.tensor_scale", scale, shape, "float32"))


def int4_struct(call: Call, weights: Int4Weights) -> CData:
    """Return the bq_int4_weights of weights that are on the call's device."""
    if weights.device != call.backend.name:
        raise ValueError(f"the weights are on {weights.device}; expected {call.backend.name}")
    backend = backend_of(weights.data)
    address = NumpyBackend.buffer_address if backend in (None, NumpyBackend) else backend.address
    return _new_int4_weights(
        version=lib.BQ_INT4_LAYOUT_VERSION,
        rows=weights.shape[0],
        cols=weights.shape[1],
        group_size=weights.group_size,
        data=address(weights.data),
        data_bytes=weights.data.nbytes,
        scales=address(weights.scales),
        zeros=address(weights.zeros),
        scales_bytes=weights.scales.nbytes,
    )


def checked_signs(call: Call, hadamard: Directions | None, hadamard_signs: int) -> int:
    """Return the signs as an int. Each call that ignores them warns, so it cannot be replayed."""
    signs = cast_arguments.checked_signs(hadamard, hadamard_signs)
    if signs != DEFAULT_SIGNS and not hadamard:
        call.prevent_repeats()
    return signs


def set_rounding(
    struct: CData, call: Call, options: CastOptions, wanted: Sequence[Geometry], members: int | None
) -> None:
    """Check the options of rounding for these results, and put them in a bq_options."""
    seed, offset = options.seed, options.offset
    if type(seed) is not int and is_on_gpu("seed", seed):
        seed, struct.seed_at = 0, _scalar(call, "seed", seed, _COUNTER_TYPES).address
    if type(offset) is not int and is_on_gpu("offset", offset):
        offset, struct.offset_at = 0, _scalar(call, "offset", offset, _COUNTER_TYPES).address
    stream = random_stream(options.rounding, seed, offset, options.origin, options.member)
    options.warn_of_ignored_rounding()
    if stream is None and (struct.seed_at or struct.offset_at or seed or offset):
        call.prevent_repeats()  # It has warned.
    if stream is not None:
        checks.integer("member", stream.member, MEMBER_LIMIT + 1 - (members or 1))
        for geometry in wanted:
            stream.check_covers(geometry)
        struct.rounding, struct.seed, struct.offset = lib.BQ_STOCHASTIC, stream.seed, stream.offset
        (struct.origin_row, struct.origin_col), struct.member = stream.origin, stream.member


def set_noop(struct: CData, call: Call, noop: bool | Array) -> None:
    """Point a bq_options at the flag that makes the kernel write nothing."""
    if isinstance(noop, int | float | np.generic):
        noop = call.upload(np.ones((), np.uint8)) if noop else None
    if noop is not None:
        flag = _scalar(call, "noop", noop, tuple(_FLAG_TYPES))
        struct.noop, struct.noop_dtype = flag.address, _FLAG_TYPES[flag.dtype]


@in_default_float_mode  # The scale is rounded to float32 here.
def set_given_scale(struct: CData, call: Call, given: GivenScale, members: int | None) -> None:
    """Check the caller's tensor scale, and put it or its address in a bq_quantized."""
    name = given.argument
    value: Any = given.value
    struct.scale_source = lib.BQ_SOURCE_AMAX if name == "amax" else lib.BQ_SOURCE_FACTOR
    if type(value) is float or not is_on_gpu(name, value):
        is_one = members is None or np.size(value) == 1
        scales = [given] if members is None else member_scales(given, 1 if is_one else members)
        numbers = [cast_arguments.scale_number(scale) for scale in scales if scale]
        if is_one:
            struct.given_value = numbers[0]
            return
        with np.errstate(over="ignore"):
            value = call.upload(np.array(numbers, np.float32))
    view = call.view(name, value)
    count = math.prod(view.shape)
    if view.dtype != "float32" or count not in (1, members):
        raise TypeError(
            f"{name} is {view.dtype} of shape {view.shape}; on a GPU, expected "
            f"one float32{'' if members is None else ', or one for each member'}"
        )
    struct.given, struct.given_count = call.read(view).address, count


def set_importance(struct: CData, call: Call, given: Any, shapes: Sequence[Shape]) -> None:
    """Check an importance that must have one of these shapes, and put it in a bq_quantized.

    Its values are checked on the host. While a graph is captured they cannot be read, so then the
    kernel reads the array in place.
    """
    call.prevent_repeats()
    if is_on_gpu("importance", given) and call.backend.is_capturing():
        view = call.view("importance", given)
        importance.check_shape(view.shape, shapes)
    else:
        view = call.view("importance", call.upload(importance.checked(given, shapes)))
    struct.importance = call.input("importance", view, view.shape, "float32")
    struct.importance_count = math.prod(view.shape)


def groups_struct(call: Call, group: Group, prefix: str = "group") -> CData:
    """Return a group's bq_groups. Errors call its sizes `<prefix>_rows` and `<prefix>_cols`."""
    parts, rows, cols, cumulative = group
    struct = _new_groups(members=parts.members, rows=parts.rows or 0, cols=parts.cols or 0)
    struct.cumulative = bool(cumulative)
    struct.arrangement = getattr(lib, f"BQ_{parts.arrangement.upper()}")
    for axis, fixed, sizes in (("row", parts.rows, rows), ("col", parts.cols, cols)):
        if fixed is None:
            address, dtype = member_sizes(call, f"{prefix}_{axis}s", sizes, parts.members)
            setattr(struct, f"{axis}_sizes", address)
            setattr(struct, f"{axis}_sizes_dtype", dtype)
    return struct


def matrix_shape(shape: tuple[int, ...], parts: Partition | None) -> tuple[int, int]:
    """Return the rows and columns of an operand's bq_matrix. Packed members lie in one row."""
    is_packed = parts is not None and parts.arrangement == "packed"
    return (1, math.prod(shape)) if is_packed else cast_arguments.matrix_shape(shape)


def member_sizes(call: Call, argument: str, sizes: Array, members: int) -> tuple[int, int]:
    """Return the address and the bq_dtype of the members' sizes along one axis."""
    if not is_on_gpu(argument, sizes):
        listed = sizes.tolist() if hasattr(sizes, "tolist") else sizes
        sizes = call.upload(np.array(listed, np.int64))
    view = call.view(argument, sizes)
    if view.dtype not in _INDEX_TYPES:
        raise TypeError(f"{argument} is {view.dtype}; on a GPU, expected int32 or int64")
    return call.input(argument, view, (members,), view.dtype), _INDEX_TYPES[view.dtype]


def _scalar(call: Call, argument: str, value: Array, dtypes: tuple[str, ...]) -> View:
    view = call.view(argument, value)
    if view.dtype not in dtypes or math.prod(view.shape) != 1:
        raise TypeError(
            f"{argument} is {view.dtype} of shape {view.shape}; expected one element, of "
            f"type {' or '.join(dtypes)}"
        )
    return call.read(view)
