"""The meaning of `quantize`'s arguments, shared with every implementation of its interface."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from ..casts import recipes
from ..casts.geometry import DIRECTIONS, RUN, Direction, Geometry
from ..casts.hadamard import DEFAULT_SIGNS
from ..casts.layouts import ScaleLayoutName
from ..casts.partition import Partition
from ..casts.recipes import Recipe
from ..casts.stochastic import RandomStream, Rounding, random_stream
from . import checks, importance
from .arrays import Array
from .float_mode import in_default_float_mode
from .floats import LARGEST, LEAST_NORMAL, Floats

DirectionPair: TypeAlias = tuple[Direction, Direction] | list[Direction]
Directions: TypeAlias = Direction | DirectionPair
# A number or an array, or one of those for each direction or member.
Scale: TypeAlias = float | Array | None
# A weight for each position along the block axis, or such weights for each direction or member.
Importance: TypeAlias = Array | Sequence[Any] | None
# The size of each member, or the one size of all members.
Sizes: TypeAlias = Sequence[int] | Array | int | None

_LEAST_FACTOR, _LARGEST_FACTOR = float(LEAST_NORMAL), float(LARGEST)
_CALLED_THROUGH = ("blockquant", "blockquant_spec", "torch")


class GivenScale(NamedTuple):
    """The caller's own tensor scale for one direction."""

    argument: str  # "amax", "encode_scale" or "decode_scale"
    value: Scale


class CastOptions(NamedTuple):
    """The options of one quantization, as the caller gave them. The methods check them.

    Every front end gathers its arguments into this record first, and passes only the record on.
    `blockquant_spec.quantize` describes the fields.
    """

    recipe: str | Recipe
    direction: Directions = "row"
    scale_layout: ScaleLayoutName = "linear"
    amax: Scale = None
    encode_scale: Scale = None
    decode_scale: Scale = None
    rounding: Rounding = "nearest"
    seed: int | Array = 0
    offset: int | Array = 0
    origin: tuple[int, int] = (0, 0)
    member: int = 0
    hadamard: Directions | None = None
    hadamard_signs: int = DEFAULT_SIGNS
    importance: Importance = None
    # These say how the kernels run the call, so the spec does not have them.
    noop: bool | Array | None = None
    plan: Any = None
    stream: Any = None
    threads: int | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "CastOptions":
        """Pick the options out of a function's `locals()`. Those that it lacks are None."""
        return cls._make(map(arguments.get, cls._fields))

    def geometries(self, shape: Sequence[int]) -> tuple[Geometry, ...]:
        """Return the geometry of each direction's result, for an input of this shape."""
        stored_as = self.direction, self.scale_layout, self.hadamard, self.hadamard_signs
        return geometries(self.recipe, shape, *stored_as)

    def cached_geometries(self, shape: Sequence[int]) -> tuple[Geometry, ...]:
        """Return `geometries(shape)`, from a cache unless something in them cannot be hashed."""
        # A tensor hashes by its identity, so the signs must be an int before they go in a key.
        signs = checks.integer("hadamard_signs", self.hadamard_signs, 1 << RUN)
        stored_as: Any = self.direction, self.scale_layout, self.hadamard, signs
        try:
            return _cached_geometries(self.recipe, tuple(shape), *stored_as)
        except TypeError:  # The key cannot be hashed, or an option is wrong and will say so again.
            pass
        return self.geometries(shape)

    def given_scales(self, wanted: Sequence[Geometry]) -> tuple[GivenScale | None, ...]:
        """Return the caller's tensor scale for each of these results, or None to measure it."""
        recipe = wanted[0].recipe
        return given_scales(recipe, len(wanted), self.amax, self.encode_scale, self.decode_scale)

    def checked_importance(
        self, wanted: Sequence[Geometry], parts: Partition | None = None
    ) -> list[Floats | None]:
        """Return the importance for each of these results on the host, or None if it has none."""
        given = importance.by_direction(wanted[0].recipe, len(wanted), self.importance)
        return [
            None if own is None else importance.checked(own, importance.accepted_shapes(g, parts))
            for g, own in zip(wanted, given, strict=True)
        ]

    def random_stream(self) -> RandomStream | None:
        """Return the source of random bits, or None for rounding to nearest."""
        return random_stream(self.rounding, self.seed, self.offset, self.origin, self.member)

    def has_default_rounding(self) -> bool:
        """Tell quickly that no option of rounding was given, so that none needs a check."""
        # The types come first, since comparing an array would launch a kernel or fail.
        return (
            type(self.seed) is type(self.offset) is type(self.member) is int
            and not (self.seed or self.offset or self.member)
            and type(self.origin) is tuple
            and (self.rounding, self.origin) == ("nearest", (0, 0))
        )

    def warn_of_ignored_rounding(self) -> None:
        """Warn of a seed or offset that will not be used. Call this once they have been checked.

        `origin` and `member` say where x lies, which a caller may well state for any rounding.
        """
        if self.rounding == "nearest":
            for name, value in (("seed", self.seed), ("offset", self.offset)):
                if not isinstance(value, (int, np.integer)) or value:
                    _warn(f"{name} is ignored without rounding='stochastic'")


class OneDirection(TypedDict, total=False):
    """The keyword with which a quantization returns one result."""

    direction: Direction


class TwoDirections(TypedDict):
    """The keyword with which a quantization returns a pair."""

    direction: DirectionPair


class CastKeywords(TypedDict, total=False):
    """The keywords of `quantize` other than `direction`, which decides the type of its result."""

    scale_layout: ScaleLayoutName
    amax: Scale
    encode_scale: Scale
    decode_scale: Scale
    rounding: Rounding
    seed: int | Array
    offset: int | Array
    origin: tuple[int, int]
    member: int
    hadamard: Directions | None
    hadamard_signs: int
    importance: Importance


class GroupKeywords(CastKeywords, total=False):
    """The keywords of `quantize_grouped`, other than `direction`."""

    group_rows: Sizes
    group_cols: Sizes
    cumulative: bool


# The overloads of every front end take their keywords from these.
class CastOne(CastKeywords, OneDirection): ...


class CastPair(CastKeywords, TwoDirections): ...


class GroupOne(GroupKeywords, OneDirection): ...


class GroupPair(GroupKeywords, TwoDirections): ...


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the rows and columns of a tensor, all of whose leading axes count as rows."""
    if len(shape) == 0:
        raise ValueError("x has no axes; expected at least one")
    return math.prod(shape[:-1]), shape[-1]


def is_pair(value: object) -> bool:
    """Tell whether a value has the form that gives one item for each direction."""
    return isinstance(value, (tuple, list))


def as_sequence(value: Any) -> Sequence[Any]:
    """Return a pair as it is, and a single item in a tuple."""
    return value if is_pair(value) else (value,)


def one_or_pair(results: Sequence[Any]) -> Any:
    """Return a call's results as its caller gets them. This undoes `as_sequence`."""
    return results[0] if len(results) == 1 else tuple(results)


def geometries(
    recipe: str | Recipe,
    shape: Sequence[int],
    direction: Directions,
    scale_layout: ScaleLayoutName,
    hadamard: Directions | None,
    hadamard_signs: int,
) -> tuple[Geometry, ...]:
    """Check the options that decide how results are stored, and return each one's geometry."""
    recipe, directions = recipes.recipe(recipe), as_sequence(direction)
    for name in directions:
        checks.choice("direction", name, DIRECTIONS)
    if is_pair(direction) and (len(directions) != 2 or directions[0] == directions[1]):
        raise ValueError(f"direction is {direction!r}; a pair names two different directions")
    transformed = () if hadamard is None else as_sequence(hadamard)
    if any(name not in directions for name in transformed):
        raise ValueError(
            f"hadamard is {hadamard!r}; expected None, or directions among those asked for: "
            f"{direction!r}"
        )
    signs = checks.integer("hadamard_signs", hadamard_signs, 1 << RUN)
    rows, cols = matrix_shape(shape)
    return tuple(
        Geometry(recipe, rows, cols, name, scale_layout, signs if name in transformed else None)
        for name in directions
    )


_cached_geometries = lru_cache(maxsize=1024)(geometries)


def checked_signs(hadamard: Directions | None, hadamard_signs: int) -> int:
    """Return `hadamard_signs` as an int, with a warning if no transform will use them."""
    signs = checks.integer("hadamard_signs", hadamard_signs, 1 << RUN)
    if not hadamard and signs != DEFAULT_SIGNS:
        _warn("hadamard_signs is ignored without hadamard, which names the directions to transform")
    return signs


def given_scales(
    recipe: Recipe, directions: int, amax: Scale, encode_scale: Scale, decode_scale: Scale
) -> tuple[GivenScale | None, ...]:
    """Return the caller's tensor scale for each direction, or None where x must be measured.

    With two directions, a tuple or a list holds one scale for each.
    """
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
    if recipe.per_line:
        raise ValueError(f"{argument} was given, but {recipe} finds each line's amax itself")
    if argument not in ("amax", f"{kind}_scale"):
        accepted = "amax" if kind == "amax" else f"amax or {kind}_scale"
        raise ValueError(
            f"{argument} was given, but {recipe} takes {accepted}; converting it would be inexact"
        )
    if directions == 2 and isinstance(value, (tuple, list)):
        if len(value) != 2:
            raise ValueError(
                f"{argument} has {len(value)} entries; expected one per direction, each a number "
                "or an array"
            )
        return tuple(None if scale is None else GivenScale(argument, scale) for scale in value)
    return (GivenScale(argument, value),) * directions


def scale_number(given: GivenScale) -> float:
    """Check a scale that the host can read, and return a number that rounds to its float32."""
    argument = given.argument
    value: Any = given.value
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
def _only_element(array: Array) -> float:
    return float(array.item())


def _warn(message: str) -> None:
    """Attribute the warning to the user's line, however many of our layers lie in between."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _CALLED_THROUGH:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)
