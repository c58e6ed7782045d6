"""The result of quantizing: bytes, and what is needed to read them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._support import checks
from .._support.cast_arguments import matrix_shape
from .._support.float_mode import default_float_mode
from .._support.floats import FLOAT_TYPES, type_name
from ..casts import recipes
from ..casts.bit_packing import unpack_codes
from ..casts.geometry import RUN, Geometry
from ..casts.recipes import Recipe


class HasGeometry:
    """The read-only attributes that a geometry gives to whatever holds it."""

    geometry: Geometry

    @property
    def recipe(self) -> Recipe:
        return self.geometry.recipe

    @property
    def direction(self) -> str:
        return self.geometry.direction

    @property
    def scale_layout(self) -> str:
        return self.geometry.scale_layout

    @property
    def hadamard_signs(self) -> int | None:
        return self.geometry.hadamard_signs

    @property
    def tensor_scale_kind(self) -> str | None:
        """What `tensor_scale` holds: "amax", "encode", "decode", or None if there is none."""
        return self.recipe.tensor_scale_kind


Described = HasGeometry  # the name by which the bindings import it


class Quantized(HasGeometry):
    """Codes and scales in arrays of any kind (numpy, torch, CuPy), on any device.

    `shape` is the shape of the tensor that was quantized, whatever the direction.
    `hadamard_signs` is None unless that tensor was transformed first.
    `nibble_order` describes the given `data`; the attribute always has the low nibble first.
    """

    # What `quantize_fused` was asked for besides.
    unquantized: Any = None
    dbias: Any = None

    def __init__(
        self,
        recipe: str | Recipe,
        shape: Sequence[int],
        data: Any,
        scales: Any,
        tensor_scale: Any = None,
        direction: str = "row",
        scale_layout: str = "linear",
        hadamard_signs: int | None = None,
        *,
        nibble_order: str = "low_first",
    ) -> None:
        if not isinstance(shape, Iterable):
            raise TypeError(f"shape is {shape!r}; expected a sequence of integers")
        if hadamard_signs is not None:
            hadamard_signs = checks.integer("hadamard_signs", hadamard_signs, 1 << RUN)
        self.shape = tuple(checks.integer("shape", size, 1 << 63) for size in shape)
        checks.element_count("the tensor", self.shape)
        rows, cols = matrix_shape(self.shape)
        geometry = Geometry(
            recipes.recipe(recipe), rows, cols, direction, scale_layout, hadamard_signs
        )
        self.geometry = geometry
        self.data = self._checked("data", data, "uint8", geometry.data_shape)
        self.data = self.packed(nibble_order)  # the swap is its own inverse
        self.scales = self._checked("scales", scales, geometry.scales_dtype, geometry.scales_shape)
        self.tensor_scale = self._checked_tensor_scale(tensor_scale)

    @classmethod
    def of(
        cls, geometry: Geometry, shape: tuple[int, ...], data: Any, scales: Any, tensor_scale: Any
    ) -> "Quantized":
        """Wrap arrays that were made for this geometry, without checking them again."""
        q = cls.__new__(cls)
        q.geometry, q.shape = geometry, shape
        q.data, q.scales, q.tensor_scale = data, scales, tensor_scale
        return q

    def __repr__(self) -> str:
        signs = "" if self.hadamard_signs is None else f", hadamard_signs={self.hadamard_signs:#x}"
        return (
            f"Quantized({self.recipe.name!r}, shape={self.shape}, direction={self.direction!r}, "
            f"scale_layout={self.scale_layout!r}{signs})"
        )

    @property
    def nbytes(self) -> int:
        tensor_scale_bytes = 0 if self.tensor_scale is None else 4
        return int(self.data.nbytes + self.scales.nbytes + tensor_scale_bytes)

    def codes(self) -> Any:
        """One code per byte, oriented like `data`."""
        return unpack_codes(self.data, self.recipe.element.bits, self.geometry.codes_shape[1])

    def packed(self, nibble_order: str) -> Any:
        """`data` itself for "low_first", or a copy with each byte's first 4-bit code on top."""
        checks.choice("nibble_order", nibble_order, ("low_first", "high_first"))
        if nibble_order == "low_first":
            return self.data
        if (element := self.recipe.element).bits != 4:
            raise ValueError(
                f"nibble_order is 'high_first', but {element} codes have {element.bits} bits; "
                "expected 'low_first'"
            )
        return self.data << 4 | self.data >> 4

    def _checked(self, argument: str, array: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        if not hasattr(array, "dtype"):
            raise TypeError(f"{argument} is a {type(array).__name__}; expected a {dtype} array")
        if type_name(array.dtype) != dtype:
            raise TypeError(f"{argument} is {type_name(array.dtype)}; expected {dtype}")
        if tuple(array.shape) != shape:
            raise ValueError(
                f"{argument} has shape {tuple(array.shape)}; expected {shape} for {self!r}"
            )
        return array

    def _checked_tensor_scale(self, value: Any) -> Any:
        if self.tensor_scale_kind is None:
            if value is not None:
                raise ValueError(f"tensor_scale was given, but {self.recipe} has none")
            return None
        if value is None:
            raise ValueError(
                f"tensor_scale is None, but {self.recipe} needs one, of kind "
                f"{self.tensor_scale_kind!r}"
            )
        if isinstance(value, (int, float, np.integer, np.floating, FLOAT_TYPES["bfloat16"].type)):
            with default_float_mode():
                return np.array(value, np.float32)
        if type_name(getattr(value, "dtype", None)) != "float32" or math.prod(value.shape) != 1:
            raise TypeError(f"tensor_scale is {value!r}; expected a number or one float32")
        return value
