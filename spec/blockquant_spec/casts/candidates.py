"""Choosing each block's scale among candidates, by the error that each would leave.

Every arithmetic operator is one float32 operation, rounded to nearest even.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._support.floats import ONE, Floats
from . import rules, scales
from .geometry import RUN
from .recipes import Recipe
from .scales import BlockScales, TensorScale


def least_error(
    recipe: Recipe,
    blocks: Floats,
    amax: Floats,
    tensor: TensorScale | None,
    importance: Floats | None,
    dtype: np.dtype[Any],
) -> BlockScales:
    """Return the best candidate for each of [lines, blocks] blocks, whose amaxes are given.

    The first candidate is the scale rule's own. A later one wins only if its error is less than all
    before it. So a tie goes to the earlier, and a block with NaN or Inf keeps the first.
    """
    best = scales.block_scales(recipe, amax, tensor, dtype)
    if recipe.candidates == "one":
        return best
    weights = None if importance is None else relative_weights(importance, recipe.block)
    least = _errors(recipe, blocks, amax, tensor, weights, best)
    for other in _later_candidates(recipe, amax, tensor, best, dtype):
        errors = _errors(recipe, blocks, amax, tensor, weights, other)
        wins = errors < least
        least = np.where(wins, errors, least)
        best = BlockScales(*(np.where(wins, *pair) for pair in zip(other, best, strict=True)))
    return best


def _later_candidates(
    recipe: Recipe,
    amax: Floats,
    tensor: TensorScale | None,
    first: BlockScales,
    dtype: np.dtype[Any],
) -> Iterator[BlockScales]:
    if recipe.candidates == "4over6":
        yield scales.block_scales(recipe, amax, tensor, dtype, stretch=np.float32(6 / 4))
    for offset in rules.CANDIDATES[recipe.candidates]:
        if offset:
            yield scales.neighbours(recipe, first.stored, offset, tensor, dtype)


def relative_weights(importance: Floats, block: int) -> Floats:
    """Return [blocks, block] weights, as shares of each block's largest, or 1 if that is zero."""
    weights = np.pad(importance, (0, -len(importance) % block)).reshape(-1, block)
    largest = weights.max(axis=1, keepdims=True)
    return np.divide(weights, largest, out=np.ones_like(weights), where=largest > 0)


def per_unit(amax: Floats) -> Floats:
    """Return the power of two that brings amax near 1, so that squared errors stay in range."""
    return rules.power_of_two(-np.clip(rules.floor_log2(amax), -126, 126))


def _errors(
    recipe: Recipe,
    x: Floats,
    amax: Floats,
    tensor: TensorScale | None,
    weights: Floats | None,
    candidate: BlockScales,
) -> Floats:
    """Return each block's error under one candidate."""
    # 1. Round each element to the nearest code, ties to even, and take that code's value.
    factor = candidate.factor[..., np.newaxis]
    scaled = x / factor if rules.APPLY[recipe.apply].divides else x * factor
    q = recipe.element.decode(recipe.element.encode(scaled))

    # 2. Subtract the element from what the code stands for.
    tensor_scale = ONE if tensor is None else tensor.stored
    if recipe.candidates == "4over6":
        s = scales.scale_values(recipe, candidate.stored)[..., np.newaxis]
        tensor_amax = np.asarray(tensor_scale)[..., np.newaxis]
        differences = ((q * s) * tensor_amax) / np.float32(recipe.full_range) - x
    else:
        # These are `dequantize`'s values.
        scale = scales.decoded_scales(recipe, candidate.stored, tensor_scale)[..., np.newaxis]
        differences = (q * scale - x) * per_unit(amax)[..., np.newaxis]

    # 3. Apply the norm, and then the weights.
    terms = rules.NORM[recipe.norm](differences)
    if weights is not None:
        terms = terms * weights

    # 4. Add each run of 16 in order. Fold a block's runs, and then a square's lines.
    runs = terms.reshape(*amax.shape, recipe.block // RUN, RUN)
    sums = runs[..., 0]
    for position in range(1, RUN):
        sums = sums + runs[..., position]
    errors = _folded(sums)
    if not recipe.square:
        return errors
    lines, blocks = errors.shape
    padded = np.pad(errors, ((0, -lines % RUN), (0, 0)))
    squares = padded.reshape(len(padded) // RUN, RUN, blocks).transpose(0, 2, 1)
    return _folded(squares).repeat(RUN, axis=0)[:lines]


def _folded(values: Floats) -> Floats:
    """Sum the last axis by adding its second half to its first, until one value is left."""
    while (half := values.shape[-1] // 2) > 0:
        values = values[..., :half] + values[..., half:]
    return values[..., 0]
