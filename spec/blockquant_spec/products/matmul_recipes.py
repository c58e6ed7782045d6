"""The recipes of `matmul`, as data. A recipe's name keeps its bytes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

# How a recipe turns operands into float32 totals. Each has one function in matmul.py, and one check
# of its operands in _support/matmul_arguments.py.
Method = Literal["decoded", "fp8_blocks", "block_scaled", "integer"]


# The C enum bq_matmul_recipe numbers them in this order, from 1.
MatmulRecipeName = Literal["sm90", "sm80", "i16", "i8", "sm90:fp8", "sm100:mx"]


class MatmulRecipe(NamedTuple):
    """One exact way to multiply. docs/matmul-numerics.md defines each."""

    name: MatmulRecipeName
    method: Method
    unit: str  # a key of mma.UNITS, or for the method "integer" of integer.LARGEST_CODES
    segment: int | None  # the length along K of one chain of steps, or None for all of K


MATMUL_RECIPES: Mapping[str, MatmulRecipe] = MappingProxyType(
    {
        row.name: row
        for row in (
            MatmulRecipe("sm90", "decoded", "sm90", 1024),
            MatmulRecipe("sm80", "decoded", "sm80", 1024),
            MatmulRecipe("sm90:fp8", "fp8_blocks", "sm90", 128),
            MatmulRecipe("sm100:mx", "block_scaled", "sm100", None),
            MatmulRecipe("i16", "integer", "i16", None),
            MatmulRecipe("i8", "integer", "i8", None),
        )
    }
)

# What recipe=None means on a CPU, and so in the spec.
CPU_RECIPE = "i16"
