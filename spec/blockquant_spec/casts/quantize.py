"""Quantization and its inverse, step by step.

`quantize_one` and `dequantize_one` are the definitions. The public functions after them check
their arguments, and apply the definitions to one piece of a large matrix at a time.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, checks
from .._support.arrays import Array, host_array
from .._support.cast_arguments import (
    CastOne,
    CastOptions,
    CastPair,
    Directions,
    GivenScale,
    Importance,
    Scale,
)
from .._support.float_mode import in_default_float_mode
from .._support.floats import (
    Bytes,
    Floats,
    FloatType,
    float_type,
    round_to,
    with_canonical_nan,
)
from .._support.pieces import is_one_piece, pieces, windows
from ..records.grouped import Grouped
from ..records.quantized import Quantized
from . import candidates, scales
from . import hadamard as hadamard_transform
from .bit_packing import pack_codes, unpack_codes
from .geometry import DIRECTIONS, Direction, Geometry, check_hadamard_length
from .hadamard import DEFAULT_SIGNS
from .layouts import ScaleLayoutName, round_up
from .recipes import Recipe
from .stochastic import RandomStream, Rounding

if TYPE_CHECKING:
    from typing_extensions import Unpack


@np.errstate(all="ignore")
def quantize_one(
    x: NDArray[Any],
    geometry: Geometry,
    given: GivenScale | None,
    stream: RandomStream | None,
    importance: Floats | None = None,
) -> Quantized:
    """Quantize x in one direction. These seven steps are the definition of every cast."""
    recipe = geometry.recipe

    # 1. Widen to float32, orient, and transform.
    lines = float_lines(x, geometry.direction, geometry.hadamard_signs)

    # 2. Choose the tensor scale, or one for each line.
    tensor = _tensor_scale(recipe, lines, given, x.dtype)

    # 3. Cut each line into blocks, padding the last with zeros, and find their amaxes.
    padded = np.pad(lines, ((0, 0), (0, -geometry.length % recipe.block)))
    blocks = padded.reshape(geometry.lines, geometry.blocks, recipe.block)
    block_amax = over_tiles(recipe, largest_magnitude(blocks, axis=2))

    # 4. Choose the block scales: by the scale rule, and then among any other candidates.
    stored, factor = candidates.least_error(recipe, blocks, block_amax, tensor, importance, x.dtype)

    # 5. Scale the elements and round them.
    random = None if stream is None else stream.bytes_for(geometry).reshape(blocks.shape)
    codes = element_codes(recipe, blocks, factor[..., np.newaxis], random, x.dtype)

    # 6. Mark the blocks that hold NaN or Inf, if the recipe does.
    if recipe.non_finite == "nan_block":
        is_nan_block = over_tiles(recipe, np.asarray(~np.isfinite(blocks).all(axis=2)))
        stored[is_nan_block] = scales.nan_scale(recipe)
        codes[is_nan_block] = 0

    # 7. Pack.
    codes = codes.reshape(padded.shape)[:, : geometry.length]
    data = pack_codes(codes.T if geometry.direction == "col" else codes, recipe.element.bits)
    stored = stored[:: geometry.lines_per_scale]
    return _assemble(geometry, x.shape, data, stored, _stored_scale(geometry, tensor))


@np.errstate(all="ignore")
def dequantize_one(
    geometry: Geometry, data: Bytes, stored: NDArray[Any], tensor_scale: Any
) -> Floats:
    """Decode packed codes and their [lines, blocks] scales into a float32 matrix."""
    recipe = geometry.recipe

    # 1. Unpack the codes.
    codes = unpack_codes(data, recipe.element.bits, geometry.codes_shape[1])

    # 2. Decode the scales, and give each element that of its block.
    scale = scales.decoded_scales(recipe, stored, np.reshape(tensor_scale, (-1, 1)))
    scale = scale.repeat(geometry.lines_per_scale, axis=0)[: geometry.lines]
    scale = scale.repeat(recipe.block, axis=1)[:, : geometry.length]

    # 3. Decode the elements and multiply.
    lines = recipe.element.decode(codes.T if geometry.direction == "col" else codes) * scale

    # 4. Undo the transform and the orientation.
    if geometry.hadamard_signs is not None:
        lines = hadamard_transform.inverse(lines, geometry.hadamard_signs)
    return lines if geometry.direction == "row" else lines.T


def float_lines(x: NDArray[Any], direction: str, hadamard_signs: int | None) -> Floats:
    """Return x as float32 lines, along which blocks run, after any Hadamard transform."""
    matrix = x.reshape(cast_arguments.matrix_shape(x.shape))
    lines = np.ascontiguousarray(matrix if direction == "row" else matrix.T, np.float32)
    if hadamard_signs is None:
        return lines
    check_hadamard_length(direction, lines.shape[1])
    return round_to(x.dtype, hadamard_transform.transform(lines, hadamard_signs))


def largest_magnitude(values: Floats, axis: int | None = None) -> Any:
    """Return the amax of the values, or along an axis. NaN is skipped."""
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
    if recipe.per_line:
        amaxes: Any = largest_magnitude(lines, axis=1) if given is None else given.value
        return scales.tensor_scale_from_amax(recipe, amaxes[:, np.newaxis], dtype)
    if given is None:
        return scales.tensor_scale_from_amax(recipe, largest_magnitude(lines), dtype)
    value = np.float32(cast_arguments.scale_number(given))
    if given.argument == "amax":
        return scales.tensor_scale_from_amax(recipe, value, dtype)
    return scales.tensor_scale_from_factor(recipe, value)


def _stored_scale(geometry: Geometry, tensor: scales.TensorScale | None) -> Floats | None:
    return tensor and np.array(tensor.stored, np.float32).reshape(geometry.tensor_scale_shape)


def element_codes(
    recipe: Recipe, x: Floats, factor: Floats, random: Bytes | None, dtype: np.dtype[Any]
) -> Bytes:
    """Scale the elements and round them to codes. Zeros get the sign that the recipe says."""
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


@overload
def quantize(x: Array, recipe: str | Recipe, **options: Unpack[CastOne]) -> Quantized: ...
@overload
def quantize(
    x: Array, recipe: str | Recipe, **options: Unpack[CastPair]
) -> tuple[Quantized, Quantized]: ...
@in_default_float_mode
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
) -> Quantized | tuple[Quantized, Quantized]:
    """Quantize x in blocks, each of which shares one scale.

    Args:
        x: A float32, bfloat16 or float16 array. All axes but the last count as rows.
        recipe: A name in `RECIPES`, such as "nvfp4", or a `Recipe`.
        direction: "row" for blocks along the rows, "col" for blocks down the columns, or
            "transpose" for those of "col" with the codes transposed. A pair gives two results.
        scale_layout: How the block scales are stored: "linear"; "128x4", "8x4" or "amd" for
            one-byte scales; or "mn_major" for float32 scales.
        amax: The largest magnitude to derive the tensor scale from, in place of a pass over x.
            It is a number or a one-element array, or a pair of those, one for each direction.
        encode_scale: In place of `amax`, the tensor scale of a recipe that stores an encode factor.
        decode_scale: In place of `amax`, the tensor scale of a recipe that stores a decode factor.
        rounding: How elements are rounded: "nearest" or "stochastic".
        seed: The key of stochastic rounding's random bits, below 2^64.
        offset: A counter below 2^44, such as the training step. Each value gives fresh bits.
        origin: The row and column at which x starts in a larger tensor, so that a shard draws the
            random bits of the whole. Along the block axis it is a multiple of 16.
        member: The index of x within a group, below 2^19. Each member draws its own random bits.
        hadamard: The direction, or directions, in which a 16-point Hadamard transform comes first.
        hadamard_signs: The transform's 16 signs. Element i is negated first if bit i is set.
        importance: For a recipe that searches, what an error costs at each position along the block
            axis, such as each input channel's mean square. A pair has one for each direction.

    Returns:
        A `Quantized` of numpy arrays, or a pair of them for a pair of directions.
    """
    options = CastOptions.from_arguments(locals())
    x = float_input(x)
    wanted = options.geometries(x.shape)
    given, stream = options.given_scales(wanted), options.random_stream()
    options.warn_of_ignored_rounding()
    cast_arguments.checked_signs(hadamard, hadamard_signs)
    weights = options.checked_importance(wanted)
    results = [
        quantize_in_pieces(x, wanted[index], given[index], stream, weights[index])
        for index in range(len(wanted))
    ]
    return cast_arguments.one_or_pair(results)


@in_default_float_mode
def amax(
    x: Array, *, hadamard: Direction | None = None, hadamard_signs: int = DEFAULT_SIGNS
) -> Floats:
    """Find the largest magnitude in x, or in its Hadamard transform. NaN is skipped.

    Args:
        x: A float32, bfloat16 or float16 array. All axes but the last count as rows.
        hadamard: The direction in which to transform x first, or None.
        hadamard_signs: The transform's 16 signs, as in `quantize`.

    Returns:
        A float32 array with no axes.
    """
    x = float_input(x)
    checks.choice("hadamard", hadamard, (None, *DIRECTIONS))
    signs = cast_arguments.checked_signs(hadamard, hadamard_signs)
    rows, cols = cast_arguments.matrix_shape(x.shape)
    if hadamard is not None:
        check_hadamard_length(hadamard, cols if hadamard == "row" else rows)
    largest = _amax_in_pieces(x.reshape(rows, cols), hadamard or "row", signs if hadamard else None)
    return np.asarray(largest, np.float32)


@in_default_float_mode
def dequantize(q: Quantized | Grouped, dtype: FloatType = "float32") -> NDArray[Any]:
    """Decode the values that q stands for, and undo any Hadamard transform.

    Args:
        q: The result of a quantization, in the arrays of any framework.
        dtype: The result's type: float32, bfloat16 or float16.

    Returns:
        A numpy array with the shape and orientation of the tensor that was quantized. Elements
        past a group's last member are zero.
    """
    result_type = float_type("float32" if dtype is None else dtype, "dtype")
    if isinstance(q, Grouped):
        result = np.zeros(q.shape, result_type)
        for view, member in zip(q.partition.split(result, q.member_shapes()), q, strict=True):
            view[...] = dequantize(member, dtype)
        return result
    geometry = _geometry_of(q)
    data, stored = host_array("q.data", q.data), scale_matrix(q)
    result = np.empty((geometry.rows, geometry.cols), result_type)
    with np.errstate(all="ignore"):
        tensor_scale = np.ones(1, np.float32)
        if q.tensor_scale is not None:
            tensor_scale = host_array("q.tensor_scale", q.tensor_scale).astype(np.float32).ravel()
        for piece in pieces(geometry):
            own = tensor_scale[piece.lines if q.recipe.per_line else 0]
            values = dequantize_one(piece.geometry, data[piece.data], stored[piece.scales], own)
            result[piece.elements] = with_canonical_nan(values.astype(result_type))
    return result.reshape(q.shape)


def convert_scales(q: Quantized, scale_layout: ScaleLayoutName) -> Quantized:
    """Store q's block scales in another layout.

    Args:
        q: The result of a quantization.
        scale_layout: The new layout, as in `quantize`.

    Returns:
        A `Quantized` with new scales. It shares q's codes, which are not copied.
    """
    geometry = dataclasses.replace(_geometry_of(q), scale_layout=scale_layout)
    result = _assemble(geometry, q.shape, q.data, scale_matrix(q), q.tensor_scale)
    result.unquantized, result.dbias = q.unquantized, q.dbias
    return result


def scale_matrix(q: Quantized) -> NDArray[Any]:
    """Return q's stored scales as [lines, blocks], whatever their layout."""
    geometry, stored = q.geometry, host_array("q.scales", q.scales)
    return geometry.layout.load(stored, geometry.scale_lines, geometry.blocks)


def float_input(x: Array) -> NDArray[Any]:
    """Return x as a numpy array of an input type. It keeps its byte order, to avoid a copy."""
    array = host_array("x", x)
    float_type(array.dtype, "x's dtype")
    return array


@np.errstate(all="ignore")
def quantize_in_pieces(
    x: NDArray[Any],
    geometry: Geometry,
    given: GivenScale | None,
    stream: RandomStream | None,
    importance: Floats | None = None,
) -> Quantized:
    """Return what `quantize_one` would, with temporaries the size of a piece rather than of x.

    Only the tensor scale depends on all of x, so it is chosen first and given to every piece.
    """
    recipe, dtype = geometry.recipe, float_type(x.dtype, "x's dtype")
    if stream is not None:
        stream.check_covers(geometry)
    if is_one_piece(geometry):
        return quantize_one(x.astype(dtype, copy=False), geometry, given, stream, importance)
    if given is not None:
        cast_arguments.scale_number(given)  # Refuse a bad one before anything is allocated.
    matrix = x.reshape(geometry.rows, geometry.cols)
    line_amaxes = _line_amaxes(matrix, geometry) if recipe.per_line else None
    if line_amaxes is not None:
        given = GivenScale("amax", line_amaxes)
    elif given is None and recipe.tensor_rule is not None:
        largest = _amax_in_pieces(matrix, geometry.direction, geometry.hadamard_signs)
        given = GivenScale("amax", largest)

    data = np.empty(geometry.data_shape, np.uint8)
    stored = np.empty((geometry.scale_lines, geometry.blocks), geometry.scales_dtype)
    for piece in pieces(geometry):
        values = matrix[piece.elements].astype(dtype, copy=False)
        shifted = stream and stream._replace(origin=piece.origin_within(stream.origin))
        scale = given if line_amaxes is None else GivenScale("amax", line_amaxes[piece.lines])
        weights = None if importance is None else importance[piece.positions]
        q = quantize_one(values, piece.geometry, scale, shifted, weights)
        data[piece.data], stored[piece.scales] = q.data, scale_matrix(q)
    tensor = _tensor_scale(recipe, np.empty(0, np.float32), given, dtype)
    return _assemble(geometry, x.shape, data, stored, _stored_scale(geometry, tensor))


def _line_amaxes(matrix: NDArray[Any], geometry: Geometry) -> Floats:
    dtype, amaxes = float_type(matrix.dtype, "x's dtype"), np.zeros(geometry.lines, np.float32)
    for piece in pieces(geometry):
        part = matrix[piece.elements].astype(dtype, copy=False)
        lines = float_lines(part, geometry.direction, geometry.hadamard_signs)
        amaxes[piece.lines] = np.maximum(amaxes[piece.lines], largest_magnitude(lines, axis=1))
    return amaxes


@np.errstate(all="ignore")
def _amax_in_pieces(matrix: NDArray[Any], direction: str, hadamard_signs: int | None) -> float:
    dtype = float_type(matrix.dtype, "x's dtype")
    parts = (matrix[window].astype(dtype, copy=False) for window in windows(*matrix.shape))
    maxima = (largest_magnitude(float_lines(part, direction, hadamard_signs)) for part in parts)
    return float(max(maxima, default=0))


def _assemble(
    geometry: Geometry,
    shape: tuple[int, ...],
    data: Array,
    matrix: NDArray[Any],
    tensor_scale: Array,
) -> Quantized:
    """Store a [lines, blocks] matrix of scales in the geometry's layout, beside the codes."""
    stored = geometry.layout.store(matrix).reshape(geometry.scales_shape)
    return Quantized.of(geometry, shape, data, stored, tensor_scale)


def _geometry_of(q: Quantized) -> Geometry:
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized")
    return q.geometry
