"""The meaning of the argument `importance`, shared with every implementation of `quantize`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..casts.geometry import Geometry
from ..casts.partition import Partition
from ..casts.recipes import Recipe
from .arrays import Array, host_array
from .float_mode import in_default_float_mode
from .floats import Floats


def by_direction(recipe: Recipe, directions: int, importance: Any) -> Sequence[Array | None]:
    """Return the importance of each direction. With two, a pair of arrays holds one for each."""
    if importance is None:
        return (None,) * directions
    if not recipe.searches:
        raise ValueError(
            f"importance was given, but {recipe} does not search its scales; expected a recipe "
            "such as 'nvfp4:search' or 'mxfp4:search'"
        )
    is_listed = directions == 2 and isinstance(importance, (tuple, list)) and len(importance) == 2
    if is_listed and not all(isinstance(each, (int, float, np.generic)) for each in importance):
        return tuple(importance)
    return (importance,) * directions


def accepted_shapes(geometry: Geometry, parts: Partition | None) -> list[tuple[int, ...]]:
    """Return the shapes that one direction's importance may have."""
    if parts is None:
        return [(geometry.length,)]
    length = parts.cols if geometry.direction == "row" else parts.rows
    if length is not None:
        return [(length,), (parts.members, length)]
    if parts.arrangement == "packed":
        raise ValueError("importance was given, but the packed members' lines differ in length")
    return [(parts.capacity,)]


def check_shape(shape: tuple[int, ...], accepted: Sequence[tuple[int, ...]]) -> None:
    """Refuse an importance whose shape is none of these."""
    if shape not in accepted:
        raise ValueError(
            f"importance has shape {shape}; expected {' or '.join(map(str, accepted))}, with one "
            "weight for each position along the block axis"
        )


@in_default_float_mode
def checked(importance: Array | Sequence[float], accepted: Sequence[tuple[int, ...]]) -> Floats:
    """Return weights of one of these shapes as float32 on the host, or refuse them."""
    is_array = hasattr(importance, "dtype")
    given = host_array("importance", importance) if is_array else np.asarray(importance)
    if not np.can_cast(given.dtype, np.longdouble):
        raise TypeError(f"importance is {given.dtype}; expected an array of real numbers")
    check_shape(given.shape, accepted)
    with np.errstate(all="ignore"):
        weights = given.astype(np.float32)
        is_bad = ~np.isfinite(weights) | (given < 0)
    if is_bad.any():
        where = np.argwhere(is_bad)[0].tolist()
        raise ValueError(
            f"importance{where} is {given[tuple(where)]}; expected zero or a positive, finite "
            "float32"
        )
    return np.abs(weights)


def of_members(weights: Floats, geometry: Geometry, parts: Partition, shapes: Any) -> list[Floats]:
    """Return the part of a group's checked importance that belongs to each member."""
    axis = 1 if geometry.direction == "row" else 0
    if (parts.rows, parts.cols)[axis] is not None:
        return list(np.broadcast_to(weights, (parts.members, weights.shape[-1])))
    return np.split(weights, np.cumsum([shape[axis] for shape in shapes], dtype=np.int64))[:-1]
