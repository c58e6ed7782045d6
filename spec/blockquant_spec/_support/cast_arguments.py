"""The meaning of `quantize`'s arguments, shared with every implementation of its interface."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..casts.geometry import DIRECTIONS, RUN, Geometry
from ..casts.recipes import Recipe
from . import checks
from .float_mode import in_default_float_mode
from .floats import LARGEST, LEAST_NORMAL

_LEAST_FACTOR, _LARGEST_FACTOR = float(LEAST_NORMAL), float(LARGEST)


class GivenScale(NamedTuple):
    """The caller's own tensor scale for one direction."""

    argument: str  # "amax", "encode_scale" or "decode_scale"
    value: Any


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Leading axes act as rows."""
    if len(shape) == 0:
        raise ValueError("x has no axes; expected at least one")
    return math.prod(shape[:-1]), shape[-1]


def is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def geometries(
    recipe: Recipe,
    shape: Sequence[int],
    direction: Any,
    scale_layout: str,
    hadamard: Any,
    hadamard_signs: Any,
) -> tuple[Geometry, ...]:
    """One geometry for each direction that is asked for."""
    directions = tuple(direction) if is_pair(direction) else (direction,)
    for each in directions:
        checks.choice("direction", each, DIRECTIONS)
    if is_pair(direction) and (len(directions) != 2 or directions[0] == directions[1]):
        raise ValueError(f"direction is {direction!r}; a pair names two different directions")
    transformed = () if hadamard is None else hadamard if is_pair(hadamard) else (hadamard,)
    if any(each not in directions for each in transformed):
        raise ValueError(
            f"hadamard is {hadamard!r}; expected None, or directions among those asked for: "
            f"{direction!r}"
        )
    signs = checks.integer("hadamard_signs", hadamard_signs, 1 << RUN)
    rows, cols = matrix_shape(shape)
    return tuple(
        Geometry(recipe, rows, cols, each, scale_layout, signs if each in transformed else None)
        for each in directions
    )


def given_scales(
    recipe: Recipe, directions: int, amax: Any, encode_scale: Any, decode_scale: Any
) -> tuple[GivenScale | None, ...]:
    """One entry per direction; None asks for a pass over x. With two, a tuple gives one each."""
    if encode_scale is None and decode_scale is None:
        if amax is None:
            return (None,) * directions
        argument, value = "amax", amax
    elif amax is not None or (encode_scale is not None and decode_scale is not None):
        raise ValueError("amax, encode_scale and decode_scale exclude each other; give at most one")
    elif encode_scale is None:
        argument, value = "decode_scale", decode_scale
    else:
        argument, value = "encode_scale", encode_scale

    kind = recipe.tensor_scale_kind
    if kind is None:
        raise ValueError(f"{argument} was given, but {recipe} has no tensor scale")
    if argument not in ("amax", f"{kind}_scale"):
        accepted = "amax" if kind == "amax" else f"amax or {kind}_scale"
        raise ValueError(
            f"{argument} was given, but {recipe} takes {accepted}; converting it would be inexact"
        )
    if directions == 2 and is_pair(value):
        if len(value) != 2:
            raise ValueError(
                f"{argument} has {len(value)} entries; expected one per direction, each a number "
                "or an array"
            )
        return tuple(None if each is None else GivenScale(argument, each) for each in value)
    return (GivenScale(argument, value),) * directions


def scale_number(given: GivenScale) -> float:
    """The value of a scale that lives on the host, checked, as a number that rounds to float32."""
    argument, value = given
    if type(value) is not float:
        is_scalar = math.prod(getattr(value, "shape", ())) == 1 and hasattr(value, "__float__")
        if not is_scalar or isinstance(value, (bool, complex, np.complexfloating)):
            raise TypeError(f"{argument} is {value!r}; expected a number or a one-element array")
        value = _only_element(value) if hasattr(value, "item") else float(value)
    if argument == "amax":
        if not value >= 0:
            raise ValueError(f"amax is {value}; expected zero or more")
    elif not _LEAST_FACTOR <= value <= _LARGEST_FACTOR:
        raise ValueError(f"{argument} is {value}; expected a positive, finite, normal float32")
    return abs(value)


@in_default_float_mode
def _only_element(array: Any) -> float:
    return float(array.item())
