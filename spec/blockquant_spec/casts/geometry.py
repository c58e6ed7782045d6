"""The shapes of one quantized matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from .._support import checks
from .bit_packing import packed_width
from .layouts import BLOCK_MAJOR, SCALE_LAYOUTS, ScaleLayout
from .recipes import Recipe

Direction = Literal["row", "col", "transpose"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)

# A run is this many neighbours in a line, which share a Hadamard transform or a Philox call.
RUN = 16


@dataclass(frozen=True)
class Geometry:
    """Derives the shapes of codes and scales from a recipe, a matrix's size and a direction.

    A line is a row for direction "row", and a column otherwise. Blocks run along lines.
    """

    recipe: Recipe
    rows: int
    cols: int
    direction: str = "row"
    scale_layout: str = "linear"
    hadamard_signs: int | None = None

    def __post_init__(self) -> None:
        checks.choice("direction", self.direction, DIRECTIONS)
        checks.choice("scale_layout", self.scale_layout, SCALE_LAYOUTS)
        is_float = self.recipe.scale_format == "float32"
        if self.scale_layout != "linear" and is_float != (self.scale_layout == "mn_major"):
            accepted = "'mn_major'" if is_float else "'128x4', '8x4' or 'amd'"
            raise ValueError(
                f"scale_layout is {self.scale_layout!r}, but {self.recipe} has "
                f"{self.recipe.scale_format} scales; expected 'linear' or {accepted}"
            )
        if self.hadamard_signs is not None:
            checks.integer("hadamard_signs", self.hadamard_signs, 1 << RUN)
            check_hadamard_length(self.direction, self.length)

    def resized(self, rows: int, cols: int) -> "Geometry":
        """Return the geometry of another size of matrix with the same options."""
        return replace(self, rows=rows, cols=cols)

    @property
    def lines(self) -> int:
        """The number of lines."""
        return self.rows if self.direction == "row" else self.cols

    @property
    def length(self) -> int:
        """The number of elements in a line."""
        return self.cols if self.direction == "row" else self.rows

    @property
    def blocks(self) -> int:
        """The number of blocks in a line, counting a partial one."""
        return -(-self.length // self.recipe.block)

    @property
    def lines_per_scale(self) -> int:
        """The lines that share a stored scale. Only a square tile's float32 scale is shared."""
        shared = self.recipe.square and self.recipe.scale_format == "float32"
        return self.recipe.block if shared else 1

    @property
    def scale_lines(self) -> int:
        """The number of lines of stored scales."""
        return -(-self.lines // self.lines_per_scale)

    @property
    def layout(self) -> ScaleLayout:
        """The index formula of the scales."""
        if (self.direction, self.scale_layout) == ("col", "linear"):
            return BLOCK_MAJOR
        return SCALE_LAYOUTS[self.scale_layout]

    @property
    def codes_shape(self) -> tuple[int, int]:
        """The shape of the codes before they are packed."""
        return (self.cols, self.rows) if self.direction == "transpose" else (self.rows, self.cols)

    @cached_property
    def data_shape(self) -> tuple[int, int]:
        """The shape of the packed codes, in bytes."""
        height, width = self.codes_shape
        return height, packed_width(width, self.recipe.element.bits)

    @cached_property
    def scales_shape(self) -> tuple[int, ...]:
        """The shape of the stored scales, padding included. A swizzled layout is flat."""
        lines, blocks = self.layout.padded(self.scale_lines, self.blocks)
        if self.scale_layout == "mn_major" or self.layout is BLOCK_MAJOR:
            return blocks, lines
        return (lines, blocks) if self.scale_layout == "linear" else (lines * blocks,)

    @property
    def tensor_scale_shape(self) -> tuple[int, ...]:
        """The shape of the tensor scale, if the recipe has one."""
        return (self.lines,) if self.recipe.per_line else ()

    @cached_property
    def scales_dtype(self) -> str:
        """The name of the stored scales' dtype."""
        return "float32" if self.recipe.scale_format == "float32" else "uint8"


def check_hadamard_length(direction: str, length: int) -> None:
    """Raise ValueError unless a line of this length is whole runs."""
    if length % RUN:
        axis = "columns" if direction == "row" else "rows"
        raise ValueError(
            f"hadamard in direction {direction!r} needs a multiple of {RUN} {axis}; got {length}"
        )
