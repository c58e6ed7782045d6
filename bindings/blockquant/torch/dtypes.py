"""Codes and scales as torch's own small dtypes. Nothing here copies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockquant_spec import FORMATS, Grouped, Quantized, Recipe
from blockquant_spec._support import cast_arguments
from blockquant_spec.casts import recipes
from blockquant_spec.casts.geometry import Direction, Geometry
from blockquant_spec.casts.layouts import ScaleLayoutName

from .._graph.outputs import check_result
from .casts import checked_tensor

# A format that torch has no type for stays packed bytes.
_DTYPES = dict.fromkeys(FORMATS, torch.uint8) | {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
    "int8": torch.int8,
    "e8m0": torch.float8_e8m0fnu,
    "float32": torch.float32,
}


def views(q: Quantized | Grouped) -> tuple[Tensor, Tensor]:
    """View codes and scales as torch's dtypes for their formats, such as float8_e4m3fn.

    Args:
        q: A result that is held in tensors.

    Returns:
        `q.data` and `q.scales`, with their own shapes and memory.
    """
    check_result("q", q, Quantized, Grouped)
    return (
        checked_tensor("q.data", q.data).view(_DTYPES[q.recipe.element.name]),
        checked_tensor("q.scales", q.scales).view(_DTYPES[q.recipe.scale_format]),
    )


def from_views(
    recipe: str | Recipe,
    shape: Sequence[int],
    data: Tensor,
    scales: Tensor,
    tensor_scale: Tensor | float | None = None,
    direction: Direction = "row",
    scale_layout: ScaleLayoutName = "linear",
    hadamard_signs: int | None = None,
) -> Quantized:
    """Wrap tensors of torch's small dtypes as a `Quantized`. This undoes `views`.

    Args:
        recipe: A name in `RECIPES`, or a `Recipe`.
        shape: The shape of the tensor that was quantized.
        data: The codes, in their format's dtype or as uint8.
        scales: The block scales, likewise.
        tensor_scale: A number or one float32, if the recipe has a tensor scale. If each line has
            its own, a float32 tensor of them.
        direction: The direction of the blocks, as in `quantize`.
        scale_layout: The layout of the scales, as in `quantize`.
        hadamard_signs: The signs of the Hadamard transform, or None if there was none.

    Returns:
        A `Quantized` that shares the tensors' memory.
    """
    recipe = recipes.recipe(recipe)
    data = _stored("data", data, recipe, recipe.element.name)
    scales = _stored("scales", scales, recipe, recipe.scale_format)
    storage = (direction, scale_layout, hadamard_signs)
    if torch.compiler.is_compiling():
        # The constructor's checks take a lock, which cannot be traced. Each kernel repeats them.
        rows, cols = cast_arguments.matrix_shape(shape)
        geometry = Geometry(recipe, rows, cols, *storage)
        return Quantized.of(geometry, tuple(shape), data, scales, tensor_scale)
    return Quantized(recipe, shape, data, scales, tensor_scale, *storage)


def scaled_mm_operands(qa: Quantized, qb: Quantized) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """View two FP8 operands with blocks of 128 as the arguments of `torch._scaled_mm`.

    Args:
        qa: The left operand: "fp8_1x128" with "mn_major" scales, or "fp8_128x128".
        qb: The right operand, likewise. At most one of the two has 128x128 blocks.

    Returns:
        Both operands' codes, and then their scales. The product is that of `scaled_matmul`, which
        for two "row" operands is A @ B.T.
    """
    (a, a_scales), (b, b_scales) = _gemm_operand("qa", qa), _gemm_operand("qb", qb)
    if qa.recipe.square and qb.recipe.square:
        raise ValueError("qa and qb both have 128x128 blocks; cuBLAS needs 1x128 in at least one")
    if a.shape[1] != b.shape[1] or qa.hadamard_signs != qb.hadamard_signs:
        raise ValueError(
            f"qa is {qa!r} and qb is {qb!r}; expected block axes of one length, and the same "
            "hadamard_signs"
        )
    return a, b.t(), a_scales, b_scales.t()


def _gemm_operand(argument: str, q: Quantized) -> tuple[Tensor, Tensor]:
    """Return [lines, length] codes and [lines or tiles, blocks] scales, strided for cuBLAS."""
    check_result(argument, q, Quantized)
    recipe, geometry = q.recipe, q.geometry
    if (recipe.scale_format, recipe.block, recipe.element.has_nan) != ("float32", 128, True):
        raise ValueError(f"{argument}'s recipe is {recipe}; expected fp8_1x128 or fp8_128x128")
    layout = "linear" if recipe.square else "mn_major"
    if q.direction == "col" or q.scale_layout != layout:
        raise ValueError(
            f"{argument} is {q!r}; expected direction 'row' or 'transpose', and scale_layout "
            f"{layout!r}"
        )
    # cuBLAS reads scales at a pitch that is a multiple of 16 bytes, and torch passes no pitch.
    if recipe.square and geometry.blocks % 4:
        raise ValueError(
            f"{argument} has {geometry.blocks} blocks along its block axis; with 128x128 blocks, "
            "expected a multiple of 4 (512 elements)"
        )
    if not recipe.square and geometry.lines % 4:
        raise ValueError(f"{argument} has {geometry.lines} lines; expected a multiple of 4")
    data, scales = views(q)
    return data, scales if recipe.square else scales.t()


def _stored(argument: str, tensor: Tensor, recipe: Recipe, format_name: str) -> Tensor:
    own = _DTYPES[format_name]
    stored = torch.float32 if format_name == "float32" else torch.uint8
    if checked_tensor(argument, tensor).dtype not in (own, stored):
        raise TypeError(f"{argument} is {tensor.dtype}; expected {own} for {recipe}")
    return tensor.view(stored)
