"""The meaning of a fused call's arguments, shared with every implementation of its interface."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..casts.partition import Partition, partition
from ..fusion.tracing import Leaf, Program
from . import checks
from .arrays import Array
from .cast_arguments import (
    CastKeywords,
    GroupKeywords,
    OneDirection,
    Sizes,
    TwoDirections,
    as_sequence,
)
from .floats import FloatType, float_name

MAX_AXES = 6
MAX_INPUTS = 8
MAX_SCALARS = 16

Shape = tuple[int, ...]
# A Python function over `ops`, or the program that `trace` made from one.
Function: TypeAlias = Callable[..., Any] | Program
# The function's arguments, which are arrays and numbers. A single one needs no tuple.
Inputs: TypeAlias = Array | Sequence[Array | float]
Axes: TypeAlias = Sequence[int] | None


class _ExpressionKeywords(CastKeywords, total=False):
    dtype: FloatType
    unquantized: bool
    dbias: bool


class FusedKeywords(_ExpressionKeywords, total=False):
    """The keywords with which `quantize_fused` returns a Quantized, other than `direction`."""

    grouped: Literal[False]
    group_rows: None
    group_cols: None


class FusedGroupKeywords(_ExpressionKeywords, GroupKeywords, total=False):
    """The keywords with which `quantize_fused` returns a Grouped, other than `direction`."""

    grouped: bool


# The overloads of every front end take their keywords from these.
class FusedOne(FusedKeywords, OneDirection): ...


class FusedPair(FusedKeywords, TwoDirections): ...


class FusedGroupOne(FusedGroupKeywords, OneDirection): ...


class FusedGroupPair(FusedGroupKeywords, TwoDirections): ...


class Window(NamedTuple):
    """The part of an argument that a leaf reads, from column `start` on. A scalar has shape ()."""

    argument: int
    start: int
    shape: Shape


class Signature(NamedTuple):
    """The shape and dtype of an expression's value, and what it reads."""

    shape: Shape
    dtype: str
    windows: tuple[Window, ...]  # one for each leaf


def input_list(inputs: Inputs) -> Sequence[Any]:
    """Return the inputs as a sequence, since a single one need not be in a tuple."""
    return as_sequence(inputs)


def signature(
    program: Program, shapes: Sequence[Shape], dtypes: Sequence[str], dtype: FloatType = None
) -> Signature:
    """Check a program against its arguments, of which those with no axes are scalars."""
    name = result_dtype(shapes, dtypes, dtype)
    for leaves in program.splits:
        _check_split([_window(leaf, shapes).shape for leaf in sorted(leaves)])
    windows = tuple(_window(leaf, shapes) for leaf in program.leaves)
    arrays = {window for window in windows if window.shape}
    check_counts(len(arrays), len(set(windows) - arrays))
    shape = result_shape(program.leaves, shapes)
    check_rank("the result", shape)
    checks.element_count("the result", shape)
    return Signature(shape, name, windows)


def result_dtype(shapes: Sequence[Shape], dtypes: Sequence[FloatType], dtype: FloatType) -> str:
    """Return the name of `dtype`, or else of the arrays' common dtype, or else "float32"."""
    names = [
        float_name(name, f"the dtype of inputs[{index}]")
        for index, (shape, name) in enumerate(zip(shapes, dtypes, strict=True))
        if shape
    ]
    if not names:
        raise ValueError("inputs has no array; expected at least one, with at least one axis")
    if dtype is None:
        return names[0] if len(set(names)) == 1 else "float32"
    return float_name(dtype, "dtype")


def result_shape(leaves: Sequence[Leaf], shapes: Sequence[Shape]) -> Shape:
    """Return the shape of the value. No size is hashed, so torch's symbolic sizes work too."""
    return _broadcast([_window(leaf, shapes).shape for leaf in leaves])


def check_counts(arrays: int, scalars: int) -> None:
    if arrays > MAX_INPUTS:
        raise ValueError(
            f"the expression reads {arrays} arrays, counting each half; the limit is {MAX_INPUTS}"
        )
    if scalars > MAX_SCALARS:
        raise ValueError(f"the expression reads {scalars} scalars; the limit is {MAX_SCALARS}")


def check_rank(name: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_AXES:
        raise ValueError(f"{name} has {len(shape)} axes; the limit is {MAX_AXES}")


def check_element_size(dtype: Any) -> None:
    if dtype.itemsize not in (1, 2, 4, 8) or getattr(dtype, "hasobject", False):
        raise TypeError(f"x's dtype is {dtype}; expected plain elements of 1, 2, 4 or 8 bytes")


def permutation(axes: Axes, rank: int) -> Shape:
    """Check and normalize `axes`. None reverses them, and negative ones count from the end."""
    if axes is None:
        return tuple(reversed(range(rank)))
    if not isinstance(axes, (tuple, list, range, np.ndarray)):
        raise TypeError(f"axes is {axes!r}; expected a sequence of integers, or None")
    if len(axes) == rank:
        order = tuple(checks.integer("an entry of axes", axis, rank, -rank) % rank for axis in axes)
        if len(set(order)) == rank:
            return order
    raise ValueError(f"axes is {axes!r}; expected each of the {rank} axes once")


def groups_of(
    shape: Shape, grouped: bool, group_rows: Sizes, group_cols: Sizes, dbias: bool
) -> Partition | None:
    """Return how a fused call's result is divided into members, or None if it is not."""
    if not shape:
        raise ValueError("the expression reads no array; expected a result with at least one axis")
    if not grouped and group_rows is None and group_cols is None:
        return None
    parts = partition(shape, group_rows, group_cols)
    if dbias and parts.cols is None:
        raise ValueError(
            "dbias needs members of one width, but group_cols lets their widths vary; expected "
            "None or an integer"
        )
    return parts


def _broadcast(shapes: list[Shape]) -> Shape:
    """Broadcast shapes together.

    numpy's own function raises one error for shapes that clash and for a result that is too large.
    """
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        others = [size for size in sizes if size != 1]
        if any(size != others[0] for size in others[1:]):
            raise ValueError(f"the inputs have shapes {shapes}, which do not broadcast")
        result.append(others[0] if others else 1)
    return tuple(result[::-1])


def _window(leaf: Leaf, shapes: Sequence[Shape]) -> Window:
    """Return what a leaf reads. A last axis of size 1 is broadcast over both halves."""
    start, shape = 0, tuple(shapes[leaf.argument])
    for half in leaf.halves:
        if shape and shape[-1] != 1:
            shape = (*shape[:-1], shape[-1] // 2)
            start += half * shape[-1]
    return Window(leaf.argument, start, shape)


def _check_split(shapes: list[Shape]) -> None:
    widths = {shape[-1] for shape in shapes if shape} - {1}
    if len(widths) != 1 or widths.pop() % 2:
        raise ValueError(
            f"halves are taken of inputs of shapes {shapes}; expected them to broadcast to a last "
            "axis of even size"
        )
