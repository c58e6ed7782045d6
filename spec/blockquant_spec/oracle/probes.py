"""Inputs built to tell recipes apart. Random data hides ties, boundaries and operation order."""

from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support import importance
from .._support.float_mode import in_default_float_mode
from .._support.floats import FLOAT_TYPES, ONE, float_type
from ..casts import quantize as casts
from ..casts import scales
from ..casts.formats import E4M3, ElementFormat
from ..casts.recipes import Recipe
from .evidence import ORDINARY_RANGE
from .hypotheses import without_choice

DTYPES = tuple(FLOAT_TYPES)

# The first shape is whole tiles for any kernel, with more than one 128x4 atom each way. The second
# is whole blocks, but fills no tile.
_SHAPE = (256, 256)
_UNTILED_LINES, _UNTILED_BLOCKS = 37, 5

# The significands of an amax at which some E8M0 rule steps up.
_SIGNIFICANDS = (1.0, 1.5, 1.75, 1.875, 1.9375, 127 / 64)

# Tensor amaxes: one that makes both factors exact, and others under which orders of operations
# round apart in each dtype.
_TENSOR_AMAXES = (5.25, 3.296875, 0.2275390625, 57.75)

Array = NDArray[Any]


@in_default_float_mode
def probes(recipe: Recipe, dtypes: Sequence[Any], direction: str = "row") -> dict[str, Array]:
    """Named inputs, such as "ties_bfloat16". The same arguments always give the same inputs."""
    if isinstance(dtypes, str) or not isinstance(dtypes, Sequence) or not dtypes:
        raise TypeError(f"dtypes is {dtypes!r}; expected a list of some of {', '.join(DTYPES)}")
    result = {}
    with np.errstate(all="ignore"):
        for dtype in (float_type(name, "dtypes") for name in dtypes):
            builder = _Builder(recipe, dtype)
            for name, lines in (*builder.ordinary(), *builder.edge_cases()):
                x = lines if direction == "row" else lines.T
                result[f"{name}_{dtype.name}"] = np.ascontiguousarray(x, dtype)
    return result


@in_default_float_mode
def probe_importance(recipe: Recipe, x: Array, direction: str) -> Array:
    """Weights of many sizes for one of the inputs. Some are zero, as is all of the second block."""
    length, random = x.shape[direction == "row"], np.random.default_rng(0)
    weights = np.ldexp(random.uniform(1, 2, length), random.integers(-8, 8, length))
    weights[3::11] = weights[recipe.block : 2 * recipe.block] = 0
    importance.by_direction(recipe, 1, weights)  # This refuses a recipe that does not search.
    return weights.astype(np.float32)


class _Builder:
    def __init__(self, recipe: Recipe, dtype: np.dtype[Any]) -> None:
        self._recipe, self._dtype = recipe, dtype
        self._random = np.random.default_rng(0)
        self._limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        # The exponents stay far enough inside the range for any significand and `_nudged`.
        least, largest = (int(np.log2(limit)) for limit in ORDINARY_RANGE)
        self._exponents = (-14, 14) if dtype == np.float16 else (least + 1, largest - 2)

    def ordinary(self) -> Iterator[tuple[str, Array]]:
        recipe = self._recipe
        if recipe.tensor_rule:
            for index, amax in enumerate(_TENSOR_AMAXES):
                yield f"ties{index}", self._at_ties(self._two_level_amaxes(_SHAPE, amax))
        else:
            yield "ties", self._at_ties(self._boundary_amaxes(_SHAPE, -4, 4))
        yield "range", self._at_ties(self._boundary_amaxes(_SHAPE, *self._exponents))
        yield "normal", self._normal(_SHAPE)
        yield "untiled", self._normal((_UNTILED_LINES, _UNTILED_BLOCKS * recipe.block))

    def edge_cases(self) -> Iterator[tuple[str, Array]]:
        shape, limits = (128, 128), self._limits
        yield "tail", self._normal((33, 2 * self._recipe.block + 6))
        yield "odd_width", self._normal((3, self._recipe.block + 1))
        yield "all_zero", np.zeros(shape)
        for name, value in (("nan", np.nan), ("inf", np.inf)):
            x = self._normal(shape)
            x[::9, 5], x[1::9, 70], x[2] = value, -value, value
            yield name, x
        if self._dtype != np.float16:
            falling = 2.0 ** -self._random.integers(0, 28, (shape[0], 1))
            uniform = self._random.uniform(-1, 1, shape)
            yield "tiny", uniform * falling * float(limits.smallest_normal) * 2**20
            yield "huge", uniform * falling * float(limits.max)

    def _normal(self, shape: tuple[int, int]) -> Array:
        return self._random.standard_normal(shape)

    def _grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        return shape[0], shape[1] // self._recipe.block

    def _boundary_amaxes(self, shape: tuple[int, int], least: int, largest: int) -> Array:
        grid = self._grid(shape)
        exponents = self._random.integers(least, largest, grid, endpoint=True)
        if self._recipe.square:
            # A tile's blocks share an exponent, or all but its largest would round to zero.
            exponents = exponents[:: self._recipe.block].repeat(self._recipe.block, axis=0)
        return self._nudged(self._random.choice(_SIGNIFICANDS, grid) * 2.0**exponents)

    def _two_level_amaxes(self, shape: tuple[int, int], tensor_amax: float) -> Array:
        """Blocks whose E4M3 scale is a tie, or is exact, or underflows."""
        targets = np.concatenate([_grid_and_ties(E4M3), 2.0 ** -np.arange(10.0, 14.0)])
        bound, per_line = self._recipe.bound, self._recipe.per_line
        amaxes = self._random.choice(targets[(targets > 0) & (targets <= bound)], self._grid(shape))
        largest = np.full((shape[0], 1), tensor_amax)
        if per_line:
            # Neighbouring lines differ in their amax, and some are all zero.
            largest *= np.resize([1, 0.5, 0.125, 0.75, 0.25, 0, 0.625], largest.shape)
        amaxes = np.minimum(self._nudged(amaxes / bound * largest), largest.astype(self._dtype))
        leading = slice(None if per_line else 1)
        amaxes[leading, :1] = largest[leading]
        return amaxes

    def _at_ties(self, amaxes: Array) -> Array:
        """Blocks with these amaxes, whose other elements scale to ties, codes and zeros."""
        recipe, random = self._recipe, self._random
        amaxes = amaxes.astype(np.float64)[..., np.newaxis]
        amaxes[5::16, 1::3] = 0
        shape = (*amaxes.shape[:2], recipe.block)
        flat = amaxes.repeat(recipe.block, 2).reshape(shape[0], -1)
        unchosen = without_choice(recipe)
        q = casts.quantize(flat.astype(self._dtype), unchosen)
        tensor_scale = ONE if q.tensor_scale is None else q.tensor_scale.reshape(-1, 1)
        scale = scales.decoded_scales(recipe, casts.scale_matrix(q), tensor_scale)
        scale = scale.repeat(q.geometry.lines_per_scale, axis=0)[..., np.newaxis]

        x = self._nudged(random.choice(_grid_and_ties(recipe.element), shape) * scale)
        x = np.where(random.random(shape) < 1 / 32, 0, x.astype(np.float64))
        # The least number underflows when it is scaled down, which tests the sign of zero.
        x = np.where(random.random(shape) < 1 / 64, float(self._limits.smallest_subnormal), x)
        x = np.minimum(x, amaxes)
        np.put_along_axis(x, random.integers(recipe.block, size=amaxes.shape), amaxes, axis=2)
        return (x * random.choice([-1.0, 1.0], shape)).reshape(shape[0], -1)

    def _nudged(self, magnitudes: Array) -> Array:
        """Round to the dtype, then move half of the values by an ulp or two."""
        bits = magnitudes.astype(self._dtype).view(f"i{self._dtype.itemsize}")
        steps = self._random.choice([-2, -1, -1, 0, 0, 0, 0, 0, 0, 1, 1, 2], bits.shape)
        return np.maximum(bits + steps, 0).astype(bits.dtype).view(self._dtype)


def _grid_and_ties(element: ElementFormat) -> Array:
    """The format's magnitudes, and three copies of each midpoint."""
    grid = element.values[: element.sign_bit].astype(np.float64)
    grid = grid[np.isfinite(grid)]
    return np.concatenate([grid, *[(grid[:-1] + grid[1:]) / 2] * 3])
