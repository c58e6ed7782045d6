"""One tensor with someone's bytes for it, and what a hypothesis predicts for its blocks."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._support import cast_arguments, importance
from .._support.arrays import Array, bands, to_numpy
from .._support.cast_arguments import GivenScale
from .._support.floats import LARGEST, LEAST_SUBNORMAL, ONE, Bytes, Floats, float_type
from ..casts import candidates, rules, scales
from ..casts import quantize as casts
from ..casts.formats import E4M3
from ..casts.geometry import Geometry
from ..casts.recipes import Recipe
from ..casts.scales import BlockScales, TensorScale
from .hypotheses import Hypothesis, without_choice
from .storage import StoredCodes, StoredScales

ORDINARY_RANGE = (2.0**-100, 2.0**100)
_CHUNK = 1 << 16  # elements whose temporaries stay in the cache


class Options(NamedTuple):
    """What the caller knows of how the bytes were asked for."""

    direction: str = "row"
    scale_layout: str | None = None
    given: GivenScale | None = None
    hadamard_signs: int | None = None
    importance: Array = None


class Mismatches(NamedTuple):
    """Which scales and codes differ from a hypothesis. Both arrays are [lines, blocks]."""

    scales: NDArray[np.bool_]
    codes: Bytes  # how many of the block's codes differ

    @property
    def blocks(self) -> NDArray[np.bool_]:
        return self.scales | (self.codes > 0)


def input_array(x: Array) -> NDArray[Any]:
    """Check the tensor that was quantized, and return it on the host."""
    array, name = to_numpy("x", x)
    if array.itemsize == 1:
        raise TypeError(f"x's dtype is {name}; expected float32, bfloat16 or float16")
    array = array.astype(float_type(array.dtype, "x's dtype"), copy=False)
    if 0 in cast_arguments.matrix_shape(array.shape):
        raise ValueError(f"x has shape {array.shape}; expected at least one element")
    return array


class Evidence:
    """One tensor and someone's bytes for it, cut into blocks that are numbered line by line.

    The tensor stays in its own dtype. Blocks are widened to float32 only as they are compared.
    """

    def __init__(
        self,
        name: str,
        x: Array,
        output: tuple[Array, Array, Array],
        recipe: Recipe,
        options: Options,
    ) -> None:
        x = input_array(x)
        shape = cast_arguments.matrix_shape(x.shape)
        self.name, self.dtype, self.options = name, x.dtype, options
        direction, signs = options.direction, options.hadamard_signs
        self.geometry = Geometry(recipe, *shape, direction, "linear", signs)
        self.codes = StoredCodes(output[0], self.geometry)
        self.scales = StoredScales(output[1], self.geometry)
        self.tensor_scale = _stored_tensor_scale(output[2], self.geometry)
        self.importance = _importance_by_block(options.importance, self.geometry)

        lines = x.reshape(shape) if direction == "row" else x.reshape(shape).T
        if signs is not None:
            # The transform rounds to x's dtype, so that dtype holds its result exactly.
            lines = lines.copy()
            for band in bands(*lines.shape):
                lines[band] = casts.float_lines(lines[band], "row", signs)
        self.x = self._as_blocks(lines)
        self.amax = np.empty(len(self.x), np.float32)
        self.non_finite = np.empty(len(self.x), np.bool_)
        for span in self.chunks():
            # Reducing over the first axis is several times faster than over a short last one.
            values = self.x[span].T.astype(np.float32, order="C")
            self.amax[span] = casts.largest_magnitude(values, axis=0)
            self.non_finite[span] = ~np.isfinite(values).all(axis=0)
        self.line_amax = self.amax.reshape(self.grid).max(axis=1)
        self.tensor_amax = self.line_amax.max()
        self._code_blocks: dict[str, Bytes] = {}
        self._tensors: dict[tuple[Any, ...], TensorScale] = {}

    @property
    def grid(self) -> tuple[int, int]:
        return self.geometry.lines, self.geometry.blocks

    @cached_property
    def ordinary(self) -> NDArray[np.bool_]:
        """The blocks on which every recipe is promised to equal its source."""
        least, largest = (np.float32(limit) for limit in ORDINARY_RANGE)
        in_range = (self.amax == 0) | ((least <= self.amax) & (self.amax <= largest))
        return in_range & ~self.non_finite

    @property
    def is_edge_case(self) -> bool:
        has_tail = self.geometry.length % self.geometry.recipe.block > 0
        return bool(has_tail or self.tensor_amax == 0 or not self.ordinary.all())

    @cached_property
    def tiles(self) -> tuple[Floats, NDArray[np.bool_]]:
        """`amax` and `non_finite` for a square recipe, in which a tile's blocks share them."""
        square = without_choice(self.geometry.recipe).replace(square=True, per_line=False)
        amax = casts.over_tiles(square, self.amax.reshape(self.grid))
        return amax.ravel(), casts.over_tiles(square, self.non_finite.reshape(self.grid)).ravel()

    def chunks(self) -> Iterator[slice]:
        return bands(math.prod(self.grid), self.geometry.recipe.block, _CHUNK)

    def whole_tiles(self, index: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the first block of each tile that holds one of these, and each one's tile."""
        side, blocks = self.geometry.recipe.block, self.geometry.blocks
        first = index - index // blocks % side * blocks
        return np.unique(first, return_inverse=True)

    def code_blocks(self, order: str) -> Bytes:
        if order not in self._code_blocks:
            self._code_blocks[order] = self._as_blocks(self.codes.lines(order))
        return self._code_blocks[order]

    def tensor(self, recipe: Recipe, source: str = "own") -> TensorScale | None:
        """Return the tensor scale that the recipe derives, or the one that `source` names.

        It holds numbers, or arrays with an entry for each line.
        """
        if recipe.tensor_rule is None:
            return None
        key = (recipe.tensor_rule, recipe.work_dtype, recipe.bound, recipe.per_line, source)
        if key not in self._tensors:
            is_amax, value = self._tensor_source(recipe, source)
            self._tensors[key] = (
                scales.tensor_scale_from_amax(recipe, value, self.dtype)
                if is_amax
                else scales.tensor_scale_from_factor(recipe, value)
            )
        return self._tensors[key]

    def tensor_scale_differs(self, recipe: Recipe) -> bool:
        """Whether a tensor scale was stored, and is not the recipe's own."""
        tensor = self.tensor(recipe)
        if tensor is None or self.tensor_scale is None:
            return False
        differs = tensor.stored != self.tensor_scale
        return bool(differs.any() if differs.ndim else differs)

    def compare(self, hypothesis: Hypothesis) -> Mismatches:
        """Compare every block with what the hypothesis predicts."""
        wrong_scales = np.empty(len(self.x), np.bool_)
        wrong_codes = np.zeros(len(self.x), np.uint8)
        for span in self.chunks():
            wrong_scales[span], wrong = Sample(self, span).compare(hypothesis)
            if wrong.any():
                wrong_codes[span] = wrong.sum(axis=1, dtype=np.uint8)
        return Mismatches(wrong_scales.reshape(self.grid), wrong_codes.reshape(self.grid))

    def _tensor_source(self, recipe: Recipe, source: str) -> tuple[bool, Any]:
        """Return whether the tensor scale comes from an amax or else a factor, and its value."""
        stores_amax = recipe.tensor_scale_kind == "amax"
        if source == "one":
            return stores_amax, np.float32(recipe.full_range) if stores_amax else ONE
        if source == "stored":
            return stores_amax, self.tensor_scale
        if recipe.per_line:
            return True, self.line_amax
        if given := self.options.given:
            return given.argument == "amax", np.float32(cast_arguments.scale_number(given))
        return True, self.tensor_amax

    def _as_blocks(self, lines: NDArray[Any]) -> NDArray[Any]:
        block = self.geometry.recipe.block
        if spare := -self.geometry.length % block:
            lines = np.pad(lines, ((0, 0), (0, spare)))
        return lines.reshape(-1, block)


class Sample:
    """Some blocks of one tensor. Predictions for them follow the steps of casts/quantize.py."""

    def __init__(self, evidence: Evidence, where: slice | NDArray[np.intp]) -> None:
        self.evidence, self.where = evidence, where

    @cached_property
    def x(self) -> Floats:
        return self.evidence.x[self.where].astype(np.float32, copy=False)

    @cached_property
    def index(self) -> NDArray[np.intp]:
        where = self.where
        return np.arange(where.start, where.stop) if isinstance(where, slice) else where

    @cached_property
    def exists(self) -> NDArray[np.bool_] | None:
        """False for the elements that pad a line's last block. None if there are none."""
        geometry = self.evidence.geometry
        block = geometry.recipe.block
        if geometry.length % block == 0:
            return None
        starts = self.index % geometry.blocks * block
        return starts[:, np.newaxis] + np.arange(block) < geometry.length

    def tensor(self, recipe: Recipe, source: str = "own") -> TensorScale | None:
        """The evidence's tensor scale. If each line has its own, it has an entry for each block."""
        tensor = self.evidence.tensor(recipe, source)
        if tensor is None or not tensor.encode.ndim:
            return tensor
        lines = self.index // self.evidence.geometry.blocks
        return TensorScale(*(values[lines] for values in tensor))

    def importance(self, hypothesis: Hypothesis) -> Floats | None:
        """The [blocks, block] weights of the hypothesis's search, or None if it has none."""
        weights = self.evidence.importance
        if weights is None or not (hypothesis.weighted and hypothesis.recipe.searches):
            return None
        return weights[self.index % len(weights)]

    def statistics(self, recipe: Recipe) -> tuple[Floats, NDArray[np.bool_]]:
        """Each block's amax, and whether the recipe marks it as NaN."""
        evidence = self.evidence
        amax, non_finite = evidence.tiles if recipe.square else (evidence.amax, evidence.non_finite)
        return amax[self.where], non_finite[self.where] & (recipe.non_finite == "nan_block")

    def observed_scales(self, layout: str) -> NDArray[Any]:
        return self.evidence.scales.matrix(layout).reshape(-1)[self.where]

    def observed_codes(self, order: str) -> Bytes:
        return self.evidence.code_blocks(order)[self.where]

    def expected_scales(self, hypothesis: Hypothesis) -> tuple[NDArray[Any], Floats]:
        """The bits of each stored scale, and the factor that its elements get."""
        recipe = hypothesis.recipe
        amax, marked = self.statistics(recipe)
        if hypothesis.signed_amax:
            amax = np.abs(np.fmax.reduce(self.x, axis=1, initial=0))
        if recipe.candidates == "one":
            tensor = self.tensor(recipe, hypothesis.tensor_source)
            stored, factor = scales.block_scales(recipe, amax, tensor, self.evidence.dtype)
            if hypothesis.unrounded and tensor:
                factor = _unrounded_factor(recipe, amax, tensor, self.evidence.dtype)
        else:
            stored, factor = self._chosen_scales(hypothesis)
        if hypothesis.inverted:
            stored = factor.copy() if recipe.scale_format == "float32" else 254 - stored
        bits = with_offset(scale_bits(stored), hypothesis.offset)
        if hypothesis.rescaled:
            factor = np.ldexp(factor, -hypothesis.offset)
        if hypothesis.zero_block is not None:
            bits[amax == 0] = hypothesis.zero_block
        bits[marked] = scale_bits(scales.nan_scale(recipe))
        return bits, factor

    def expected_codes(self, recipe: Recipe, factor: Floats, truncates: bool = False) -> Bytes:
        x, factor, dtype = self.x, factor[:, np.newaxis], self.evidence.dtype
        if truncates:
            x = _truncated(recipe, scales.apply_factor(recipe, x, factor, dtype))
            factor = np.ones_like(factor)
        codes = casts.element_codes(recipe, x, factor, None, dtype)
        codes[self.statistics(recipe)[1]] = 0
        return codes if self.exists is None else codes * self.exists

    def compare(self, hypothesis: Hypothesis) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which scales, and which codes, are not as the hypothesis has them."""
        bits, factor = self.expected_scales(hypothesis)
        codes = self.expected_codes(hypothesis.recipe, factor, hypothesis.truncates)
        wrong_scales = bits != self.observed_scales(hypothesis.layout)
        return wrong_scales, codes != self.observed_codes(hypothesis.order)

    def _chosen_scales(self, hypothesis: Hypothesis) -> BlockScales:
        """Choose among the candidates, with these blocks, or their tiles, laid side by side."""
        recipe, evidence = hypothesis.recipe, self.evidence
        sample, x = self, self.x[np.newaxis]
        own: slice | NDArray[np.intp] = slice(None)
        if recipe.square:
            first, own = evidence.whole_tiles(self.index)
            index = first + np.arange(recipe.block)[:, np.newaxis] * evidence.geometry.blocks
            sample, x = Sample(evidence, first), evidence.x.take(index, 0, mode="clip").astype("f4")
            x[index >= len(evidence.x)] = 0
        amax = np.tile(sample.statistics(recipe)[0], (len(x), 1))
        tensor = sample.tensor(recipe, hypothesis.tensor_source)
        weights = sample.importance(hypothesis)
        flat = None if weights is None else weights.ravel()
        chosen = candidates.least_error(recipe, x, amax, tensor, flat, evidence.dtype)
        return BlockScales(chosen.stored[0, own], chosen.factor[0, own])


def _unrounded_factor(
    recipe: Recipe, amax: Floats, tensor: TensorScale, dtype: np.dtype[Any]
) -> Floats:
    in_dtype = recipe.work_dtype == "input"
    terms = rules.Terms(recipe.element, recipe.full_range, dtype, in_dtype, *tensor[1:])
    wanted = rules.SCALE[recipe.scale_rule].formula(amax, terms)
    factor = rules.APPLY[recipe.apply].formula(np.fmin(wanted, E4M3.max_value), terms)
    return np.clip(factor, LEAST_SUBNORMAL, LARGEST)


def _truncated(recipe: Recipe, scaled: Floats) -> Floats:
    """Round toward zero. What becomes zero stays just beside it, so that it keeps its sign."""
    values = recipe.element.values
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    below = grid[np.searchsorted(grid, np.abs(scaled), side="right") - 1]
    below = np.where(below == 0, np.fmin(np.abs(scaled), grid[1] / 4), below)
    return np.where(np.isnan(scaled), scaled, np.copysign(below, scaled)).astype(np.float32)


def scale_bits(stored: NDArray[Any]) -> NDArray[Any]:
    """Return stored scales as unsigned integers, so that NaNs compare by their bits."""
    return stored.view(np.uint32) if stored.dtype == np.float32 else stored


def with_offset(bits: NDArray[Any], offset: int) -> NDArray[Any]:
    """Add `offset` to each byte scale, or to each float32 scale's exponent, with wrapping."""
    return bits + bits.dtype.type(offset % 256 if bits.itemsize == 1 else offset % 512 << 23)


def _importance_by_block(given: Array, geometry: Geometry) -> Floats | None:
    (own,) = importance.by_direction(geometry.recipe, 1, given)
    if own is None:
        return None
    weights = importance.checked(own, importance.accepted_shapes(geometry, None))
    block = geometry.recipe.block
    return np.pad(weights, (0, -len(weights) % block)).reshape(-1, block)


def _stored_tensor_scale(value: Any, geometry: Geometry) -> Any:
    """Return one number, or one for each line. A kernel may have either, whatever was asked."""
    recipe, lines = geometry.recipe, geometry.lines
    if value is None:
        return None
    if recipe.tensor_rule is None:
        raise ValueError(f"tensor_scale was given, but {recipe} has none")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return np.float32(value)
    array, name = to_numpy("tensor_scale", value)
    if array.size not in (1, lines) or name not in ("float32", "float64", "bfloat16", "float16"):
        forms = ["a number or one float32", f"one float32 for each of the {lines} lines"]
        raise TypeError(
            f"tensor_scale is {name} of shape {array.shape}; expected {forms[recipe.per_line]}"
        )
    numbers = array.astype(np.float32).ravel()
    return numbers[0] if array.size == 1 else numbers
