"""FP8 codes with one scale for each tile, which may be a block, a row or the whole matrix."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import RECIPES, Grouped, Quantized, Recipe
from blockquant_spec.casts.recipes import CHOICES

from ..._io.tensor_files import FLOAT_DTYPES, Entry, StoredTensor
from ..experts import has_outputs_last
from ..layers import Band, Layer, Worker, read_rows, transposed
from ..sources import Checkpoint
from ._base import Layout, Pieces, QuantizedLayer, Source, entry
from ._blocks import FloatLayer, dense_name, in_memory, rounded
from ._groups import WHOLE, Blocks, regroup

Tile = tuple[int, int]

_E8M0_DTYPES = ("F8_E8M0", "U8")
_E8M0_VALUES = np.append(np.ldexp(np.float32(1), np.arange(-127, 128)), np.float32(np.nan))
_ROWS = RECIPES["fp8_1x128:fp32"]


@dataclass(frozen=True, kw_only=True)
class TileLayer(FloatLayer):
    tile: Tile

    def grid(self, band: Band) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """Return the rows of scales that a band touches, and which of them each of its rows has."""
        height = self.tile[0] or self.whole_shape[-2]
        index = np.asarray(band.rows) // height
        count = -(-self.whole_shape[-2] // height)
        if math.prod(self.scales.shape) == 1:
            scales = self.scales.read().reshape(1, 1)
        else:
            wanted = Band(band.expert, range(index[0], index[-1] + 1))
            scales = read_rows(self.scales, self.experts, count, wanted, self.is_transposed)
        is_e8m0 = self.scales.dtype in _E8M0_DTYPES
        return _E8M0_VALUES[scales] if is_e8m0 else scales.astype(np.float32), index - index[0]

    def band(self, band: Band) -> Quantized:
        """Give each block of a row its tile's scale, which makes any tile one that kernels take."""
        blocks = self.blocks()
        (grid, rows), codes = self.grid(band), blocks.gathered(self.rows_of(self.origin, band))
        recipe = _ROWS if blocks.size == _ROWS.block else _ROWS.replace(block=blocks.size)
        return Quantized(recipe, codes.shape, codes, grid[:, blocks.groups].take(rows, axis=0))

    def values(self, band: Band, dtype: str, worker: Worker) -> NDArray[Any]:
        return self.blocks().scattered(super().values(band, dtype, worker))

    def blocks(self) -> Blocks:
        return regroup(self.shape[-1], self.tile[1], CHOICES["block"])

    def input_order(self) -> NDArray[np.intp] | None:
        return self.blocks().order

    def read(self) -> Quantized | Grouped:
        square = RECIPES["fp8_128x128:fp32"]
        if self.tile != (square.block, square.block) or not self.has_whole_tiles:
            return super().read()
        members = [
            Quantized(square, self.shape[-2:], self.rows_of(self.origin, band), self.grid(band)[0])
            for band in self.matrices()
        ]
        return in_memory(members, len(self.shape) == 3)

    def negative_count(self, scales: NDArray[Any]) -> int:
        with np.errstate(invalid="ignore"):
            return int(np.count_nonzero(scales < 0))

    @property
    def has_whole_tiles(self) -> bool:
        """Whether the layer, which may be part of a stack, begins and goes on as its tiles do."""
        rows = self.matrices()[0].rows
        return self.tile[0] <= 1 or (rows.step == 1 and rows.start % self.tile[0] == 0)


@dataclass(frozen=True)
class TileLayout(Layout):
    """Scales are float32, and a stack has the dense model's orientation.

    A layout with no recipe only keeps codes that were made elsewhere.
    """

    tile: Tile
    recipe: Recipe | None
    scales: str  # follows the name of the codes, which is the dense tensor's
    input_scale: str | None = None
    scalar_shape: tuple[int, ...] = (1,)
    is_strict: bool = False

    @property
    def name(self) -> str:
        return self.recipe.name if self.recipe else self.format

    @property
    def short_name(self) -> str:
        return "fp8"

    @property
    def format(self) -> str:
        return format_of(self.tile)

    @property
    def row_multiple(self) -> int:
        return self.tile[0] or 1

    @property
    def storage(self) -> Hashable:
        return self.tile

    @property
    def has_powers_of_two(self) -> bool:
        return self.recipe is not None and self.recipe.scale_rule == "power_of_two"

    def with_recipe(self, recipe: Recipe) -> Layout | None:
        if (recipe.element, recipe.scale_format, recipe.square) != (_ROWS.element, "float32", True):
            return None
        return replace(self, tile=(recipe.block, recipe.block), recipe=recipe, is_strict=True)

    def entries(self, layer: Layer, dtype: str, is_kept: bool) -> list[Entry]:
        experts, matrix, step = layer.shape[:-2], layer.shape[-2:], -1 if layer.outputs_last else 1
        grid = (*experts, *grid_of(matrix, self.tile)[::step])
        if self.tile == (WHOLE, WHOLE) and not experts:
            grid = self.scalar_shape
        return [
            entry(layer.name, "F8_E4M3", (*experts, *matrix[::step])),
            entry(layer.name + self.scales, "F32", grid),
        ]

    def quantized(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        assert self.recipe is not None
        scales = []

        def codes(recipe: Recipe) -> Iterator[NDArray[Any]]:
            for q in rounded(source, recipe, None, worker):
                scales.append(q.scales)
                yield q.data

        return self._pieces(source.layer, codes(self.recipe), scales, worker)

    def can_keep(self, layer: QuantizedLayer) -> bool:
        if not isinstance(layer, TileLayer) or layer.tile != self.tile or not layer.has_whole_tiles:
            return False
        grids = (layer.grid(band)[0] for band in layer.matrices())
        return not self.has_powers_of_two or all((np.frexp(g)[0] == 0.5).all() for g in grids)

    def kept(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        layer = source.layer
        assert isinstance(layer, TileLayer)
        codes = (layer.rows_of(layer.origin, band) for band in source.bands())
        scales = (grid[np.unique(rows)] for grid, rows in map(layer.grid, layer.matrices()))
        return self._pieces(layer, codes, scales, worker)

    def _pieces(
        self,
        layer: Layer,
        codes: Iterable[NDArray[Any]],
        scales: Iterable[NDArray[Any]],
        worker: Worker,
    ) -> Pieces:
        """Name the bands of codes, and when they have ended those of scales."""
        heights = layer.shape[-2], grid_of(layer.shape[-2:], self.tile)[0]
        for suffix, bands, height in zip(("", self.scales), (codes, scales), heights, strict=True):
            for piece in transposed(bands, height, worker) if layer.outputs_last else bands:
                yield layer.name + suffix, piece


def tile_layer(
    dialect: str,
    checkpoint: Checkpoint,
    codes: StoredTensor | None,
    scales: StoredTensor,
    input_scale: StoredTensor | None,
    declared: Iterable[Any],
) -> TileLayer | None:
    """Return the FP8 layer of these tensors, if they are one. `declared` are the config's tiles."""
    if codes is None or codes.dtype != "F8_E4M3" or len(codes.shape) not in (2, 3):
        return None
    if not codes.nbytes or scales.dtype not in (*FLOAT_DTYPES, *_E8M0_DTYPES):
        return None
    is_transposed = len(codes.shape) == 3 and has_outputs_last(checkpoint, codes.name)
    *experts, rows, columns = codes.shape
    tiles = [tuple(tile) for tile in declared if _is_tile(tile)]
    grid = _stored_grid(scales.shape, codes.shape, is_transposed)
    if grid is None:
        return None
    if is_transposed:
        rows, columns, grid = columns, rows, grid[::-1]
    tile = _tile_of((rows, columns), grid, tiles, scales)
    return TileLayer(
        name=dense_name(codes.name.removesuffix(".weight"), codes.shape),
        whole_shape=(*experts, rows, columns),
        origin=codes,
        is_transposed=is_transposed,
        outputs_last=is_transposed,
        dialect=dialect,
        format=format_of(tile),
        scales=scales,
        input_scale=input_scale,
        tile=tile,
    )


def format_of(tile: Tile) -> str:
    names = {(WHOLE, WHOLE): "fp8_tensor", (1, WHOLE): "fp8_channel"}
    return names.get(tile) or "fp8_{}x{}".format(*(side or "all" for side in tile))


def grid_of(shape: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // (side or size)) for size, side in zip(shape, tile, strict=True))


def _is_tile(value: Any) -> bool:
    is_pair = isinstance(value, (list, tuple)) and len(value) == 2
    return is_pair and all(type(side) is int and 0 < side < 1 << 31 for side in value)


def _stored_grid(
    scales: tuple[int, ...], codes: tuple[int, ...], is_transposed: bool
) -> tuple[int, ...] | None:
    """Return the rows and columns of one matrix's scales, however their tensor spells them."""
    if math.prod(scales) == 1:
        return 1, 1
    if len(codes) == 3:
        if scales[0] != codes[0]:
            return None
        scales = scales[1:]
    if len(scales) == 4 and scales[1::2] == (1, 1):  # ModelOpt keeps an axis for each tile's side.
        return scales[0::2]
    if len(scales) < 2:
        return (1, math.prod(scales)) if is_transposed else (math.prod(scales), 1)
    return scales if len(scales) == 2 else None


def _tile_of(shape: Tile, grid: tuple[int, ...], declared: list[Any], scales: StoredTensor) -> Tile:
    """Find the tile. A ragged edge hides it from the shapes, so the config comes first."""
    fitting = {tile for tile in declared if grid_of(shape, tile) == grid}
    # Tiles that differ only along an axis which they both span are the same.
    if len({tuple(map(min, shape, tile)) for tile in fitting}) == 1:
        return min(fitting)
    if grid in ((1, 1), (shape[0], 1)):
        return (WHOLE if grid[0] == 1 else 1), WHOLE
    if not declared:
        # Of the powers of two, only one gives a count above 1.
        guesses = [(128, 128), *((1 << a, 1 << b) for a in range(11) for b in range(11))]
        guesses.sort(key=lambda tile: tile[0] != tile[1])
        for tile in guesses:
            if grid_of(shape, tile) == grid:
                return tile
    expected = " or ".join(f"{rows} x {columns}" for rows, columns in declared)
    cause = f"which does not settle the tile as {expected}" if declared else "and no tile is given"
    raise scales.error(f"has shape {list(scales.shape)} for a weight of {list(shape)}, {cause}")
