"""Quantization and its inverse, step by step."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, checks
from .._support.cast_arguments import GivenScale
from .._support.float_mode import in_default_float_mode
from .._support.floats import ONE, Bytes, Floats, float_type, round_to, with_canonical_nan
from ..records.grouped import Grouped
from ..records.quantized import Quantized
from . import hadamard as hadamard_transform
from . import recipes, scales
from .bit_packing import pack_codes
from .geometry import DIRECTIONS, RUN, Geometry, check_hadamard_length
from .hadamard import DEFAULT_SIGNS
from .layouts import round_up
from .recipes import Recipe
from .stochastic import RandomStream, random_stream


@in_default_float_mode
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
) -> Any:
    """Quantize x. Returns a Quantized, or two of them for a pair of directions."""
    x = float_array(x)
    recipe = recipes.recipe(recipe)
    wanted = cast_arguments.geometries(
        recipe, x.shape, direction, scale_layout, hadamard, hadamard_signs
    )
    given = cast_arguments.given_scales(recipe, len(wanted), amax, encode_scale, decode_scale)
    stream = random_stream(rounding, seed, offset, origin, member)
    results = tuple(quantize_one(x, *each, stream) for each in zip(wanted, given, strict=True))
    return results if cast_arguments.is_pair(direction) else results[0]


@in_default_float_mode
def amax(x: Any, *, hadamard: str | None = None, hadamard_signs: int = DEFAULT_SIGNS) -> Floats:
    """The largest magnitude in x, or in its Hadamard transform in a direction. NaN is skipped."""
    x = float_array(x)
    checks.choice("hadamard", hadamard, (None, *DIRECTIONS))
    signs = checks.integer("hadamard_signs", hadamard_signs, 1 << RUN)
    with np.errstate(all="ignore"):
        lines = float_lines(x, hadamard or "row", signs if hadamard else None)
        return np.asarray(largest_magnitude(lines))


@in_default_float_mode
def dequantize(q: Quantized | Grouped, dtype: Any = "float32") -> NDArray[Any]:
    """The values that q stands for, in the shape and orientation of the quantized tensor."""
    result_type = float_type("float32" if dtype is None else dtype, "dtype")
    if isinstance(q, Grouped):
        result = np.zeros(q.shape, result_type)
        for view, member in zip(q.partition.split(result, q.member_shapes()), q, strict=True):
            view[...] = dequantize(member, dtype)
        return result
    geometry = _geometry_of(q)
    recipe = geometry.recipe
    codes = np.asarray(q.codes())
    tensor_scale = ONE if q.tensor_scale is None else np.asarray(q.tensor_scale, "f4").flat[0]
    with np.errstate(all="ignore"):
        scale = scales.decoded_scales(recipe, scale_matrix(q), tensor_scale)
        scale = scale.repeat(geometry.lines_per_scale, axis=0)[: geometry.lines]
        scale = scale.repeat(recipe.block, axis=1)[:, : geometry.length]
        lines = recipe.element.decode(codes.T if q.direction == "col" else codes) * scale
        if q.hadamard_signs is not None:
            lines = hadamard_transform.inverse(lines, q.hadamard_signs)
        matrix = np.ascontiguousarray(lines if q.direction == "row" else lines.T)
        return with_canonical_nan(matrix.astype(result_type)).reshape(q.shape)


def convert_scales(q: Quantized, scale_layout: str) -> Quantized:
    """q with its scales in another layout. The codes are shared, not copied."""
    geometry = dataclasses.replace(_geometry_of(q), scale_layout=scale_layout)
    result = _assemble(geometry, q.shape, q.data, scale_matrix(q), q.tensor_scale)
    result.unquantized, result.dbias = q.unquantized, q.dbias
    return result


def scale_matrix(q: Quantized) -> NDArray[Any]:
    """q's stored scales as [lines, blocks], whatever their layout."""
    geometry = q.geometry
    return geometry.layout.load(np.asarray(q.scales), geometry.scale_lines, geometry.blocks)


def float_array(x: Any) -> NDArray[Any]:
    array = np.asarray(x)
    checks.element_count("x", array.shape)
    return array.astype(float_type(array.dtype, "x's dtype"), copy=False)


@np.errstate(all="ignore")
def quantize_one(
    x: NDArray[Any], geometry: Geometry, given: GivenScale | None, stream: RandomStream | None
) -> Quantized:
    """The definition. Everything else in this package serves these steps."""
    recipe = geometry.recipe
    if stream is not None:
        stream.check_covers(geometry)

    # 1. Widen to float32, orient, and transform.
    lines = float_lines(x, geometry.direction, geometry.hadamard_signs)

    # 2. Choose the tensor scale.
    tensor = _tensor_scale(recipe, lines, given, x.dtype)

    # 3. Cut each line into blocks, padding the last with zeros, and find their amaxes.
    padded = np.pad(lines, ((0, 0), (0, -geometry.length % recipe.block)))
    blocks = padded.reshape(geometry.lines, geometry.blocks, recipe.block)
    block_amax = over_tiles(recipe, largest_magnitude(blocks, axis=2))

    # 4. Choose the block scales.
    stored, factor = scales.block_scales(recipe, block_amax, tensor, x.dtype)

    # 5. Scale the elements and round them.
    random = None if stream is None else stream.bytes_for(geometry).reshape(blocks.shape)
    codes = element_codes(recipe, blocks, factor[..., np.newaxis], random, x.dtype)

    # 6. Mark the blocks that hold NaN or Inf, if the recipe does.
    if recipe.non_finite == "nan_block":
        spoiled = over_tiles(recipe, np.asarray(~np.isfinite(blocks).all(axis=2)))
        stored[spoiled] = scales.nan_scale(recipe)
        codes[spoiled] = 0

    # 7. Pack.
    codes = codes.reshape(padded.shape)[:, : geometry.length]
    data = pack_codes(codes.T if geometry.direction == "col" else codes, recipe.element.bits)
    tensor_scale = None if tensor is None else np.array(tensor.stored, np.float32)
    return _assemble(geometry, x.shape, data, stored[:: geometry.lines_per_scale], tensor_scale)


def float_lines(x: NDArray[Any], direction: str, hadamard_signs: int | None) -> Floats:
    matrix = x.reshape(cast_arguments.matrix_shape(x.shape))
    lines = np.ascontiguousarray(matrix if direction == "row" else matrix.T, np.float32)
    if hadamard_signs is None:
        return lines
    check_hadamard_length(direction, lines.shape[1])
    return round_to(x.dtype, hadamard_transform.transform(lines, hadamard_signs))


def largest_magnitude(values: Floats, axis: int | None = None) -> Any:
    # np.fmax is not enough to skip NaN: C libraries differ on whether it skips a signalling one.
    return np.where(np.isnan(values), 0, np.abs(values)).max(axis=axis, initial=0)


def over_tiles(recipe: Recipe, per_block: NDArray[Any]) -> NDArray[Any]:
    """In a square recipe, give each of [lines, blocks] values the maximum over its tile."""
    if not recipe.square:
        return per_block
    lines, blocks = per_block.shape
    padded = np.pad(per_block, ((0, round_up(lines, recipe.block) - lines), (0, 0)))
    tiles = padded.reshape(len(padded) // recipe.block, recipe.block, blocks).max(axis=1)
    repeated: NDArray[Any] = tiles.repeat(recipe.block, axis=0)[:lines]
    return repeated


def _tensor_scale(
    recipe: Recipe, lines: Floats, given: GivenScale | None, dtype: np.dtype[Any]
) -> scales.TensorScale | None:
    if recipe.tensor_rule is None:
        return None
    if given is None:
        return scales.tensor_scale_from_amax(recipe, largest_magnitude(lines), dtype)
    value = np.float32(cast_arguments.scale_number(given))
    if given.argument == "amax":
        return scales.tensor_scale_from_amax(recipe, value, dtype)
    return scales.tensor_scale_from_factor(recipe, value)


def element_codes(
    recipe: Recipe, x: Floats, factor: Floats, random: Bytes | None, dtype: np.dtype[Any]
) -> Bytes:
    zero = np.float32(0)
    if recipe.zero_sign == "negative_input":
        x = np.where(x == 0, zero, x)
    values = scales.apply_factor(recipe, x, factor, dtype)
    if recipe.zero_sign in ("negative", "not_positive"):
        values = np.where(values == 0, zero if recipe.zero_sign == "negative" else -zero, values)
    codes = recipe.element.encode(values, recipe.ties, random)
    if recipe.zero_sign == "never" and not recipe.element.twos_complement:
        codes[codes == recipe.element.sign_bit] = 0
    return codes


def _assemble(
    geometry: Geometry, shape: tuple[int, ...], data: Any, matrix: NDArray[Any], tensor_scale: Any
) -> Quantized:
    stored = geometry.layout.store(matrix).reshape(geometry.scales_shape)
    return Quantized.of(geometry, shape, data, stored, tensor_scale)


def _geometry_of(q: Quantized) -> Geometry:
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized")
    return q.geometry
