"""Grouped quantization: each member is quantized by itself, and the results are laid end to end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from .._support import cast_arguments, checks
from .._support.arrays import Array
from .._support.cast_arguments import (
    CastOptions,
    Directions,
    GivenScale,
    GroupOne,
    GroupPair,
    Importance,
    Scale,
    Sizes,
)
from .._support.docstrings import shares_arguments_with
from .._support.float_mode import in_default_float_mode
from .._support.importance import of_members
from ..records.grouped import Grouped, laid_out
from .hadamard import DEFAULT_SIGNS
from .layouts import ScaleLayoutName
from .partition import partition
from .quantize import float_input, quantize, quantize_in_pieces
from .recipes import Recipe
from .stochastic import MEMBER_LIMIT, Rounding

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def quantize_grouped(x: Array, recipe: str | Recipe, **options: Unpack[GroupOne]) -> Grouped: ...
@overload
def quantize_grouped(
    x: Array, recipe: str | Recipe, **options: Unpack[GroupPair]
) -> tuple[Grouped, Grouped]: ...
@shares_arguments_with(quantize)
@in_default_float_mode
def quantize_grouped(
    x: Array,
    recipe: str | Recipe,
    *,
    group_rows: Sizes = None,
    group_cols: Sizes = None,
    cumulative: bool = False,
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
) -> Grouped | tuple[Grouped, Grouped]:
    """Quantize each member of a group, such as the tokens of each expert, by itself.

    Member i is quantized as by `quantize(..., member=member + i)`, whose options all apply. A
    tensor scale is one number for all members, or an array with one for each. Likewise
    `importance` is [length] or [members, length], unless the members' lines differ in length. Then
    it has a weight for each position along that axis of x.

    Args:
        x: The members, in float32, bfloat16 or float16. Without sizes, it is [members, rows, cols].
        group_rows: The rows of each member, for members that are stacked in a matrix x.
        group_cols: The columns of each member, for members that lie side by side in a matrix x.
            With `group_rows` too, x holds row-major members back to back, and one of the two may
            be a single integer.
        cumulative: Whether the sizes are running totals, which give the end of each member.

    Returns:
        A `Grouped` of numpy arrays, or a pair of them for a pair of directions.
    """
    options = CastOptions.from_arguments(locals())
    x = float_input(x)
    parts = partition(x.shape, group_rows, group_cols)
    wanted = options.geometries((0, 0))
    given, stream = options.given_scales(wanted), options.random_stream()
    options.warn_of_ignored_rounding()
    cast_arguments.checked_signs(hadamard, hadamard_signs)
    if stream is not None:
        checks.integer("member", member, MEMBER_LIMIT - parts.members + 1)
    shapes = parts.member_shapes(group_rows, group_cols, cumulative)
    matrices, weights = parts.split(x, shapes), options.checked_importance(wanted, parts)

    results = []
    for geometry, scale, whole in zip(wanted, given, weights, strict=True):
        scales = member_scales(scale, parts.members)
        own = None if whole is None else of_members(whole, geometry, parts, shapes)
        members = [
            quantize_in_pieces(
                matrix,
                geometry.resized(*matrix.shape),
                scales[index],
                stream and stream._replace(member=stream.member + index),
                None if own is None else own[index],
            )
            for index, matrix in enumerate(matrices)
        ]
        results.append(laid_out(geometry, x.shape, parts, members, x))
    return cast_arguments.one_or_pair(results)


def member_scales(given: GivenScale | None, members: int) -> Sequence[GivenScale | None]:
    """Return a tensor scale that the host can read as one for each member."""
    if given is None:
        return [None] * members
    scale: Any = given.value
    values = cast_arguments.as_sequence(scale.tolist() if hasattr(scale, "tolist") else scale)
    if len(values) not in (1, members):
        raise ValueError(
            f"{given.argument} has {len(values)} entries; expected one, or one for each of "
            f"{members} members"
        )
    scales = [GivenScale(given.argument, value) for value in values]
    return scales if len(scales) == members else scales * members
