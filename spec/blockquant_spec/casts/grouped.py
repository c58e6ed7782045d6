"""Grouped quantization: each member is quantized by itself, and the results are laid end to end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, checks
from .._support.cast_arguments import GivenScale
from .._support.float_mode import in_default_float_mode
from ..records.grouped import Grouped
from ..records.quantized import Quantized
from . import recipes
from .geometry import Geometry
from .hadamard import DEFAULT_SIGNS
from .partition import Partition, member_offsets, partition
from .quantize import float_array, quantize_one
from .recipes import Recipe
from .stochastic import MEMBER_LIMIT, random_stream


@in_default_float_mode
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
) -> Any:
    """Quantize each member of x. Returns a Grouped, or two of them for a pair of directions.

    Member i is quantized as by `quantize(..., member=member + i)`. A tensor scale is one number
    for all members or an array with one for each.
    """
    x = float_array(x)
    recipe = recipes.recipe(recipe)
    parts = partition(x.shape, group_rows, group_cols)
    wanted = cast_arguments.geometries(
        recipe, (0, 0), direction, scale_layout, hadamard, hadamard_signs
    )
    given = cast_arguments.given_scales(recipe, len(wanted), amax, encode_scale, decode_scale)
    stream = random_stream(rounding, seed, offset, origin, member)
    if stream is not None:
        checks.integer("member", member, MEMBER_LIMIT - parts.members + 1)
    matrices = parts.split(x, parts.member_shapes(group_rows, group_cols, cumulative))

    results = []
    for geometry, scale in zip(wanted, given, strict=True):
        scales = member_scales(scale, parts.members)
        members = [
            quantize_one(
                matrix,
                geometry.resized(*matrix.shape),
                scales[index],
                stream and stream._replace(member=stream.member + index),
            )
            for index, matrix in enumerate(matrices)
        ]
        results.append(_lay_out(geometry, x.shape, parts, members))
    return tuple(results) if cast_arguments.is_pair(direction) else results[0]


def member_scales(given: GivenScale | None, members: int) -> Sequence[GivenScale | None]:
    """A tensor scale on the host, as one for each member."""
    if given is None:
        return [None] * members
    values = given.value.tolist() if hasattr(given.value, "tolist") else given.value
    if not cast_arguments.is_pair(values):
        values = [values]
    if len(values) not in (1, members):
        raise ValueError(
            f"{given.argument} has {len(values)} entries; expected one, or one for each of "
            f"{members} members"
        )
    scales = [GivenScale(given.argument, value) for value in values]
    return scales if len(scales) == members else scales * members


def _lay_out(
    geometry: Geometry, shape: tuple[int, ...], parts: Partition, members: list[Quantized]
) -> Grouped:
    data_size, scales_size = parts.buffer_sizes(geometry)
    data, data_offsets = _concatenate([q.data for q in members], data_size, "uint8")
    scales, scale_offsets = _concatenate(
        [q.scales for q in members], scales_size, geometry.scales_dtype
    )
    tensor_scale = None
    if geometry.recipe.tensor_rule is not None:
        tensor_scale = np.array([q.tensor_scale for q in members], np.float32)
    rows, cols = (np.array([q.shape[axis] for q in members], np.int64) for axis in (0, 1))
    return Grouped(
        geometry,
        shape,
        parts,
        data,
        scales,
        tensor_scale,
        data_offsets,
        scale_offsets,
        rows,
        cols,
        status=np.zeros((), np.int32),
    )


def _concatenate(
    arrays: list[NDArray[Any]], size: int, dtype: str
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    buffer = np.zeros(size, dtype)
    offsets = member_offsets([array.size for array in arrays], buffer.itemsize)
    for array, start in zip(arrays, offsets, strict=False):
        buffer[start : start + array.size] = array.ravel()
    return buffer, offsets
