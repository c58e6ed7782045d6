"""The shapes of one quantized matrix."""

from dataclasses import dataclass, replace
from functools import cached_property

from .._support import checks
from .bit_packing import packed_width
from .layouts import BLOCK_MAJOR, SCALE_LAYOUTS, ScaleLayout
from .recipes import Recipe

DIRECTIONS = ("row", "col", "transpose")
RUN = 16  # neighbours along the block axis that share a Hadamard transform or a Philox call


@dataclass(frozen=True)
class Geometry:
    """A line is a row for direction "row" and a column otherwise; blocks run along lines."""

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
        return replace(self, rows=rows, cols=cols)

    @property
    def lines(self) -> int:
        return self.rows if self.direction == "row" else self.cols

    @property
    def length(self) -> int:
        return self.cols if self.direction == "row" else self.rows

    @property
    def blocks(self) -> int:
        return -(-self.length // self.recipe.block)

    @property
    def lines_per_scale(self) -> int:
        """Square tiles store a float32 scale once, but repeat a byte scale for each line."""
        shared = self.recipe.square and self.recipe.scale_format == "float32"
        return self.recipe.block if shared else 1

    @property
    def scale_lines(self) -> int:
        return -(-self.lines // self.lines_per_scale)

    @property
    def layout(self) -> ScaleLayout:
        if (self.direction, self.scale_layout) == ("col", "linear"):
            return BLOCK_MAJOR
        return SCALE_LAYOUTS[self.scale_layout]

    @property
    def codes_shape(self) -> tuple[int, int]:
        return (self.cols, self.rows) if self.direction == "transpose" else (self.rows, self.cols)

    @cached_property
    def data_shape(self) -> tuple[int, int]:
        height, width = self.codes_shape
        return height, packed_width(width, self.recipe.element.bits)

    @cached_property
    def scales_shape(self) -> tuple[int, ...]:
        lines, blocks = self.layout.padded(self.scale_lines, self.blocks)
        if self.scale_layout == "mn_major" or self.layout is BLOCK_MAJOR:
            return blocks, lines
        return (lines, blocks) if self.scale_layout == "linear" else (lines * blocks,)

    @cached_property
    def scales_dtype(self) -> str:
        return "float32" if self.recipe.scale_format == "float32" else "uint8"


def check_hadamard_length(direction: str, length: int) -> None:
    if length % RUN:
        axis = "columns" if direction == "row" else "rows"
        raise ValueError(
            f"hadamard in direction {direction!r} needs a multiple of {RUN} {axis}; got {length}"
        )
