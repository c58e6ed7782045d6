"""The meaning of `matmul`'s arguments, shared with every implementation of its interface.

The `describe_` functions turn arguments into small hashable records, and `product` checks those
against each other. So a caller can keep a record of its weights, and cache what `product` returns.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..casts.formats import E2M1, E4M3, E5M2, INT8
from ..casts.partition import Partition
from ..casts.recipes import Recipe
from ..products.matmul_recipes import CPU_RECIPE, MATMUL_RECIPES, MatmulRecipe, Method
from ..records.grouped import Grouped
from ..records.int4_weights import Int4Weights
from ..records.quantized import Quantized
from . import checks
from .arrays import Array
from .floats import float_name, type_name

MAX_SIZE = 1 << 30  # of M, of K, and of experts * N


class Weights(NamedTuple):
    """What a product needs to know of its weights, apart from their bytes."""

    recipe: Recipe | None  # None for int4
    group_size: int | None  # None unless they are int4
    experts: int | None  # None unless they are a Grouped
    outputs: int  # N, of one expert
    inputs: int  # K
    hadamard_signs: int | None


class Activations(NamedTuple):
    """What a product needs to know of x."""

    recipe: Recipe | None  # None for floats
    dtype: str | None  # None for a Quantized
    leading_axes: tuple[int, ...]
    inputs: int  # K
    hadamard_signs: int | None


class ArrayType(NamedTuple):
    """The dtype's name and the shape of an array."""

    dtype: str
    shape: tuple[int, ...]


class Product(NamedTuple):
    """A product whose arguments agree."""

    recipe: MatmulRecipe
    rows: int  # M
    shape: tuple[int, ...]  # of the result
    dtype: str  # of the result
    operand_type: str  # the 16-bit type to which "sm90" and "sm80" decode both operands


def describe_weights(q: Any) -> Weights:
    """Check weights, and describe them.

    No array is read, except the members' sizes of a Grouped that was made from lists of sizes.
    """
    if isinstance(q, Int4Weights):
        weights = Weights(None, q.group_size, None, *q.shape, None)
    elif isinstance(q, Quantized):
        lines, length = q.geometry.lines, q.geometry.length
        weights = Weights(q.recipe, None, None, lines, length, q.hadamard_signs)
    elif isinstance(q, Grouped):
        rows, cols = _member_shape(q)
        lines, length = (rows, cols) if q.direction == "row" else (cols, rows)
        weights = Weights(q.recipe, None, len(q), lines, length, q.hadamard_signs)
    else:
        raise TypeError(
            f"the weights are a {type(q).__name__}; expected a Quantized, Grouped or Int4Weights"
        )
    _check_size("experts * N" if weights.experts else "N", (weights.experts or 1) * weights.outputs)
    _check_size("K", weights.inputs)
    return weights


def describe_x(x: Any) -> Activations:
    """Check x, and describe it."""
    if isinstance(x, Quantized):
        return Activations(x.recipe, None, line_axes(x), x.geometry.length, x.hadamard_signs)
    if not hasattr(x, "dtype"):
        raise TypeError(f"x is a {type(x).__name__}; expected an array of floats or a Quantized")
    dtype, shape = float_name(x.dtype, "x's dtype"), tuple(x.shape)
    if not shape:
        raise ValueError("x has no axes; expected at least one")
    return Activations(None, dtype, shape[:-1], shape[-1], None)


def describe_bias(bias: Array | None) -> ArrayType | None:
    """Check the type of a bias, and describe it."""
    if bias is None:
        return None
    if not hasattr(bias, "dtype"):
        raise TypeError(f"bias is a {type(bias).__name__}; expected an array")
    return ArrayType(float_name(bias.dtype, "bias's dtype"), tuple(bias.shape))


def describe_group_rows(group_rows: Any, cumulative: Any) -> ArrayType | None:
    """Check the types of the experts' row counts, and describe them. A list counts as int64."""
    if type(cumulative) is not bool:
        checks.choice("cumulative", cumulative, (False, True))
    if group_rows is None:
        if cumulative:
            raise ValueError("cumulative is True, but there is no group_rows for it to describe")
        return None
    if isinstance(group_rows, (list, tuple)):
        for count in group_rows:
            if not isinstance(count, (int, np.integer)):
                raise TypeError(f"group_rows holds {count!r}; expected integers")
        return ArrayType("int64", (len(group_rows),))
    if not hasattr(group_rows, "dtype"):
        raise TypeError(f"group_rows is {group_rows!r}; expected a list or an array")
    if (dtype := type_name(group_rows.dtype)) not in ("int32", "int64"):
        raise TypeError(f"group_rows is {dtype}; expected int32 or int64")
    return ArrayType(dtype, tuple(group_rows.shape))


def product(
    x: Activations,
    weights: Weights,
    bias: ArrayType | None,
    dtype: Any,
    recipe: str | None,
    group_rows: ArrayType | None,
) -> Product:
    """Check the arguments against each other. A `recipe` of None is the CPU's."""
    row = checks.lookup("recipe", CPU_RECIPE if recipe is None else recipe, MATMUL_RECIPES)
    result_type = (x.dtype or "bfloat16") if dtype is None else float_name(dtype, "dtype")
    signs = x.hadamard_signs, weights.hadamard_signs
    check_lines_meet(("x", "the weight matrix"), (x.inputs, weights.inputs), signs)
    if (expected := _OPERAND_CHECKS[row.method](x.recipe, weights.recipe)) is not None:
        raise ValueError(
            f"recipe {row.name!r} cannot take x in {x.recipe or x.dtype} with weights in "
            f"{weights.recipe or 'int4'}; expected {expected}"
        )
    _check_group_rows(group_rows, weights.experts)
    _check_bias(bias, weights)
    rows, shape = math.prod(x.leading_axes), (*x.leading_axes, weights.outputs)
    _check_size("M", rows)
    checks.element_count("the result", shape)
    return Product(row, rows, shape, result_type, "float16" if x.dtype == "float16" else "bfloat16")


def expert_rows(group_rows: Any, cumulative: bool, rows: int) -> list[int]:
    """Read and check row counts that are on the host, and return each expert's own count."""
    members = Partition("stacked", len(group_rows), None, 0, rows)
    return [count for count, _ in members.member_shapes(group_rows, None, cumulative)]


def line_axes(q: Quantized) -> tuple[int, ...]:
    """Return the axes that count an operand's lines, which it gives to a product."""
    return q.shape[:-1] if q.direction == "row" else q.shape[-1:]


def check_lines_meet(
    names: tuple[str, str], lengths: tuple[int, int], signs: tuple[int | None, int | None]
) -> None:
    """Raise ValueError unless two operands have one K and one Hadamard transform."""
    if lengths[0] != lengths[1]:
        raise ValueError(
            f"{names[0]} has {lengths[0]} elements along its block axis and {names[1]} has "
            f"{lengths[1]}; expected the same K"
        )
    if signs[0] != signs[1]:
        raise ValueError(
            f"hadamard_signs is {signs[0]} for {names[0]} and {signs[1]} for {names[1]}; "
            "expected the same Hadamard signs, so that the transforms cancel"
        )


def _member_shape(q: Grouped) -> tuple[int, int]:
    rows, cols = q.partition.rows, q.partition.cols
    if rows is not None and cols is not None:
        return rows, cols
    shapes = q.member_shapes() or [(rows or 0, cols or 0)]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"expert 0 has shape {shapes[0]} and expert {index} has {shape}; expected one shape"
            )
    return shapes[0]


def _check_size(name: str, size: int) -> None:
    if size > MAX_SIZE:
        raise ValueError(f"{name} is {size}; the limit is 2^30")


def _check_group_rows(group_rows: ArrayType | None, experts: int | None) -> None:
    if experts is None:
        if group_rows is not None:
            raise ValueError("group_rows was given, but the weights are not a Grouped of experts")
    elif group_rows is None:
        raise ValueError(f"group_rows is None; expected a row count for each of {experts} experts")
    elif group_rows.shape != (experts,):
        raise ValueError(
            f"group_rows has shape {group_rows.shape}; expected {(experts,)}, one for each expert"
        )


def _check_bias(bias: ArrayType | None, weights: Weights) -> None:
    shape = (weights.outputs,) if weights.experts is None else (weights.experts, weights.outputs)
    if bias is not None and bias.shape != shape:
        axes = "[N]" if weights.experts is None else "[experts, N]"
        raise ValueError(f"bias has shape {bias.shape}; expected {shape}, which is {axes}")


def _fp8_blocks(x: Recipe | None, w: Recipe | None) -> str | None:
    if x and w:
        blocks = {(each.block, each.scale_format) for each in (x, w)}
        if blocks == {(128, "float32")} and {x.element, w.element} <= {E4M3, E5M2}:
            return None
    return "FP8 in blocks of 128 with float32 scales on both sides, such as fp8_1x128"


def _block_scaled(x: Recipe | None, w: Recipe | None) -> str | None:
    if x and w:
        blocks = {(each.block, each.scale_format) for each in (x, w)}
        if blocks == {(32, "e8m0")} and INT8 not in (x.element, w.element):
            return None
        if blocks in ({(16, "e4m3")}, {(16, "e8m0")}) and x.element == w.element == E2M1:
            return None
    return "MXFP8, MXFP6 or MXFP4 on both sides, or NVFP4 on both sides"


# Each takes the recipes of x and the weights, where None is floats and int4. It returns None if the
# method can take them, and otherwise says what it takes.
_OPERAND_CHECKS: dict[Method, Callable[[Recipe | None, Recipe | None], str | None]] = {
    "decoded": lambda x, w: None,
    "fp8_blocks": _fp8_blocks,
    "block_scaled": _block_scaled,
    "integer": lambda x, w: None,
}
