"""A product's operands as lines along K, which are brought to the host and decoded in bands."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._support.arrays import Array, host_array, indices
from .._support.cast_arguments import matrix_shape
from .._support.floats import ONE, Floats
from ..casts import scales
from ..casts.bit_packing import unpack_codes
from ..casts.formats import E4M3
from ..records.int4_weights import Int4Weights
from ..records.quantized import Quantized
from .exact_product import nearest
from .int4 import unpack_int4

# E4M3 scales are divided by this before they meet the codes, and the tensor's factor repays it. A
# kernel can then decode two weights with one multiplication, and NVFP4 stays exact in both types.
E4M3_SCALE_DIVISOR = np.float32(128)


class FloatLines:
    """An array of floats, whose leading axes count as lines."""

    def __init__(self, argument: str, x: Array) -> None:
        self.values = host_array(argument, x).reshape(matrix_shape(x.shape))

    def floats(self, lines: slice) -> Floats:
        """Return some lines in float32."""
        return self.values[lines].astype(np.float32)

    def decoded(self, lines: slice, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return some lines in a 16-bit type."""
        return self.values[lines].astype(dtype)

    def factors(self, lines: slice, divisor: np.float32) -> np.float32:
        """Return 1, since there is no tensor scale."""
        return ONE


class BlockLines:
    """A Quantized, in any direction and scale layout."""

    def __init__(self, argument: str, q: Quantized) -> None:
        self.geometry = geometry = q.geometry
        self.recipe = q.recipe
        bits, width = q.recipe.element.bits, geometry.codes_shape[1]
        codes = unpack_codes(host_array(argument, q.data), bits, width)
        self.codes = codes.T if q.direction == "col" else codes
        stored = host_array(argument, q.scales)
        self.scales = geometry.layout.load(stored, geometry.scale_lines, geometry.blocks)
        has_scale = q.tensor_scale is not None
        self.tensor_scale = host_array(argument, q.tensor_scale).ravel() if has_scale else None

    def elements(self, lines: slice) -> Floats:
        """Return the values of the codes of some lines."""
        return self.recipe.element.decode(self.codes[lines])

    def stored_scales(self, lines: slice) -> Floats:
        """Return the [lines, blocks] values of their block scales."""
        stored = self.scales[np.arange(lines.start, lines.stop) // self.geometry.lines_per_scale]
        return scales.scale_values(self.recipe, stored)

    def block_scales(self, lines: slice) -> Floats:
        """Return `stored_scales`, in which Inf counts as NaN."""
        values = self.stored_scales(lines)
        return np.where(np.isfinite(values), values, np.float32(np.nan))

    def per_element(self, per_block: NDArray[Any]) -> NDArray[Any]:
        """Repeat each block's entry for each of its elements."""
        return per_block.repeat(self.recipe.block, 1)[:, : self.geometry.length]

    def floats(self, lines: slice) -> Floats:
        """Return each code times its block's scale, rounded to float32."""
        return self.elements(lines) * self.per_element(self.block_scales(lines))

    def decoded(self, lines: slice, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return each code times its block's scale, rounded to float32 and then to `dtype`."""
        divisor = E4M3_SCALE_DIVISOR if self.recipe.scale_format == "e4m3" else ONE
        scale = self.per_element(self.block_scales(lines) / divisor)
        return (self.elements(lines) * scale).astype(dtype)

    def factors(self, lines: slice, divisor: np.float32) -> Any:
        """Return the lines' tensor scales as multipliers, for E4M3 scales divided by `divisor`."""
        if self.tensor_scale is None:
            return ONE
        tensor_scale = self.tensor_scale[lines if self.recipe.per_line else 0]
        unit_scale = E4M3.encode(np.ones(1))
        return scales.decoded_scales(self.recipe, unit_scale, tensor_scale) * divisor


class Int4Lines:
    """Int4Weights."""

    def __init__(self, weights: Int4Weights) -> None:
        self.codes, self.scales, self.zeros = unpack_int4(weights)
        self.group_size = weights.group_size

    def decoded(self, lines: slice, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return (code - zero) * scale, with both parameters and both results rounded to `dtype`.

        A group whose lowest or highest level is not finite is all NaN.
        """
        zeros, scale = (
            each[lines, :, None].astype(dtype).astype(np.float64)
            for each in (self.zeros, self.scales)
        )
        levels = nearest(nearest(np.arange(16) - zeros, dtype) * scale, dtype)
        levels[~np.isfinite(levels[..., [0, 15]]).all(axis=-1)] = np.nan
        codes = self.codes[lines]
        line, column = indices(*codes.shape)
        return np.asarray(levels.astype(dtype)[line, column // self.group_size, codes])

    def factors(self, lines: slice, divisor: np.float32) -> np.float32:
        """Return 1, since there is no tensor scale."""
        return ONE


Operand: TypeAlias = FloatLines | BlockLines | Int4Lines


def operand(argument: str, source: Array | Quantized | Int4Weights) -> Operand:
    """Return the lines of an operand of any kind. Errors name `argument`."""
    if isinstance(source, Int4Weights):
        return Int4Lines(source)
    return (BlockLines if isinstance(source, Quantized) else FloatLines)(argument, source)
