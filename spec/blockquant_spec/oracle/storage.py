"""Foreign arrays, and the ways in which their bytes can be read as codes and scales."""

import math
from itertools import accumulate
from operator import mul
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support.arrays import Array, to_numpy
from .._support.floats import Bytes
from ..casts.bit_packing import unpack_codes
from ..casts.formats import ElementFormat
from ..casts.geometry import Geometry
from ..casts.layouts import BLOCK_MAJOR, SCALE_LAYOUTS, ScaleLayout

_SWIZZLE = SCALE_LAYOUTS["128x4"].formula


def _atom(i: int, b: int, B: int) -> int:
    """Return the index of block b in the first line of line i's 128x4 atom."""
    return i // 128 * 128 * B + b // 4 * 512 + b % 4


# Arrangements that no consumer expects, each with its description for the report.
STRAY_LAYOUTS = {
    "transposed": (BLOCK_MAJOR, "the scale matrix is transposed"),
    "padded": (
        ScaleLayout(128, 4, SCALE_LAYOUTS["linear"].formula),
        "the scales are linear, but padded to multiples of 128 lines and 4 blocks",
    ),
    "128x4, atoms by column": (
        ScaleLayout(128, 4, lambda i, b, L, B: b // 4 * 4 * L + _SWIZZLE(i, b % 4, L, 4)),
        "the 128x4 atoms follow each other down the lines, not along them",
    ),
    "128x4, plain atoms": (
        ScaleLayout(128, 4, lambda i, b, L, B: _atom(i, b, B) + i % 128 * 4),
        "each 128x4 atom is row-major, without the 32x4 interleave",
    ),
    "128x4, 4x32 atoms": (
        ScaleLayout(128, 4, lambda i, b, L, B: _atom(i, b, B) + i % 4 * 128 + i % 128 // 4 * 4),
        "each 128x4 atom splits its lines by line % 4, not by line % 32",
    ),
}

# For direction "col", "linear" is block-major like the untransposed data, so these two turn over.
_STRAY_FOR_COLUMNS = {
    "transposed": SCALE_LAYOUTS["linear"],
    "padded": ScaleLayout(128, 4, BLOCK_MAJOR.formula),
}

NIBBLE_ORDERS = {
    "low_first": "the even element is in the low nibble",
    "high_first": "the even element is in the high nibble, not the low one",
    "halves": "byte j of a block holds elements j and j + block/2 (as GGUF does), not neighbours",
}


class StoredCodes:
    """Someone's `data`, as [lines, length] codes under each nibble order."""

    def __init__(self, data: Array, geometry: Geometry) -> None:
        self._geometry = geometry
        element = geometry.recipe.element
        array, name = to_numpy("data", data)
        _check_byte_type("data", array, name, element.name)
        height, width = geometry.codes_shape
        # FP6 often comes one code to a byte. FP4 may too, but only in its own dtype, since
        # otherwise packed data of the wrong size could pass.
        may_be_unpacked = element.bits == 6 or array.dtype == ml_dtypes.float4_e2m1fn
        is_narrow_type = array.dtype.name[:6] in ("float4", "float6")
        is_packed = _has_rows(array, *geometry.data_shape) and not is_narrow_type
        if not is_packed and not (may_be_unpacked and _has_rows(array, height, width)):
            raise ValueError(
                f"data has shape {array.shape}; expected {geometry.data_shape} bytes "
                f"({_packing(element)}) for {_subject(geometry)}"
            )
        self._bits = element.bits if is_packed else 8
        self._bytes = array.view(np.uint8).reshape(height, -1)
        self.orders = ["low_first"]
        if self._bits == 4:
            self.orders.append("high_first")
            if geometry.direction != "col" and width % geometry.recipe.block == 0:
                self.orders.append("halves")

    def lines(self, order: str) -> Bytes:
        codes = self._unpacked(order)
        return codes.T if self._geometry.direction == "col" else codes

    def dirty_padding(self, order: str) -> int:
        """How many rows end in spare bits that are not zero."""
        used = self._geometry.codes_shape[1] * self._bits % 8
        last = self._bytes[:, -1]
        spare = last & 0xF if order == "high_first" else last >> used
        return int(np.count_nonzero(spare)) if used else 0

    def _unpacked(self, order: str) -> Bytes:
        height, width = self._geometry.codes_shape
        if self._bits != 4:
            return self._bytes if self._bits == 8 else unpack_codes(self._bytes, self._bits, width)
        low, high = self._bytes & 0xF, self._bytes >> 4
        if order == "halves":
            half = self._geometry.recipe.block // 2
            pairs = np.stack([low.reshape(-1, half), high.reshape(-1, half)], axis=1)
        else:
            pairs = np.stack([low, high] if order == "low_first" else [high, low], axis=2)
        return pairs.reshape(height, -1)[:, :width]


class StoredScales:
    """Someone's `scales`, as a [lines, blocks] matrix of bits under each layout of that size."""

    def __init__(self, scales: Array, geometry: Geometry) -> None:
        self._geometry = geometry
        array, name = to_numpy("scales", scales)
        known = {"linear": geometry.layout}
        if geometry.scales_dtype == "float32":
            if name != "float32":
                raise TypeError(f"scales is {name}; expected float32 for {geometry.recipe}")
            self._flat = array.astype(np.float32).ravel().view(np.uint32)
            known["mn_major"] = SCALE_LAYOUTS["mn_major"]
        else:
            _check_byte_type("scales", array, name, geometry.recipe.scale_format)
            self._flat = array.ravel().view(np.uint8)
            known |= {key: SCALE_LAYOUTS[key] for key in ("128x4", "8x4", "amd")}
        stray = {key: layout for key, (layout, _) in STRAY_LAYOUTS.items()}
        if geometry.direction == "col":
            stray |= _STRAY_FOR_COLUMNS
        layouts = (known | stray).items()
        self.layouts = {key: layout for key, layout in layouts if self._size(layout) == array.size}
        if not self.layouts:
            others = ", ".join(
                f"{self._size(layout)} in layout {key!r}"
                for key, layout in known.items()
                if key != "linear"
            )
            raise ValueError(
                f"scales has shape {array.shape}; expected {geometry.scales_shape} for "
                f"{_subject(geometry)}, or a size of {others}"
            )
        self._cache: dict[str, NDArray[Any]] = {}

    def matrix(self, layout: str) -> NDArray[Any]:
        if layout not in self._cache:
            geometry = self._geometry
            matrix = self._load(layout).repeat(geometry.lines_per_scale, axis=0)
            self._cache[layout] = matrix[: geometry.lines]
        return self._cache[layout]

    def dirty_padding(self, layout: str) -> int:
        """How many scales of the padding are not zero."""
        geometry = self._geometry
        if self._flat.size == geometry.scale_lines * geometry.blocks:
            return 0
        return int(np.count_nonzero(self._flat) - np.count_nonzero(self._load(layout)))

    def _load(self, layout: str) -> NDArray[Any]:
        geometry = self._geometry
        return self.layouts[layout].load(self._flat, geometry.scale_lines, geometry.blocks)

    def _size(self, layout: ScaleLayout) -> int:
        return math.prod(layout.padded(self._geometry.scale_lines, self._geometry.blocks))


def _check_byte_type(argument: str, array: NDArray[Any], name: str, format_name: str) -> None:
    is_own_type = name.startswith("float") and format_name in name
    if array.itemsize != 1 or not (is_own_type or name in ("uint8", "int8")):
        raise TypeError(
            f"{argument} is {name}; expected the {format_name.upper()} bytes, as uint8 or as a "
            "one-byte type of that format"
        )


def _has_rows(array: NDArray[Any], height: int, width: int) -> bool:
    """Return whether the array holds this matrix, flat or with axes that keep its rows whole."""
    splits = array.ndim == 1 or height in accumulate(array.shape, mul, initial=1)
    return array.size == height * width and splits


def _packing(element: ElementFormat) -> str:
    return {
        4: "two codes to a byte",
        6: "four codes to three bytes; one code to a byte is accepted too",
        8: "one code to a byte",
    }[element.bits]


def _subject(geometry: Geometry) -> str:
    return (
        f"{geometry.rows} x {geometry.cols} values in {geometry.recipe}, "
        f"direction {geometry.direction!r}"
    )
