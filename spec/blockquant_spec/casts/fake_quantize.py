"""Quantization followed by its inverse."""

from typing import Any

from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array
from .._support.cast_arguments import Importance, Scale
from .._support.docstrings import shares_arguments_with
from .._support.floats import float_name
from .geometry import DIRECTIONS, Direction
from .hadamard import DEFAULT_SIGNS
from .layouts import ScaleLayoutName
from .quantize import dequantize, float_input, quantize
from .recipes import Recipe
from .stochastic import Rounding


@shares_arguments_with(quantize)
def fake_quantize(
    x: Array,
    recipe: str | Recipe,
    *,
    direction: Direction = "row",
    scale_layout: ScaleLayoutName = "linear",
    amax: Scale = None,
    encode_scale: Scale = None,
    decode_scale: Scale = None,
    rounding: Rounding = "nearest",
    seed: int | Array = 0,
    offset: int | Array = 0,
    origin: tuple[int, int] = (0, 0),
    member: int = 0,
    hadamard: Direction | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    importance: Importance = None,
) -> NDArray[Any]:
    """Round x to the values that a recipe can store.

    Args:
        direction: "row", "col" or "transpose", as in `quantize`. A pair is not taken.
        scale_layout: A layout that `quantize` would take. It does not change the result.

    Returns:
        `dequantize(quantize(x))`, as a numpy array of x's shape and dtype.
    """
    options = dict(locals())
    checks.choice("direction", direction, DIRECTIONS)
    options["x"] = x = float_input(x)
    return dequantize(quantize(**options), float_name(x.dtype, "x's dtype"))
