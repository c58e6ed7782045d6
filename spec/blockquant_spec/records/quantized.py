"""The result of quantizing: bytes, and what is needed to read them."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, TypeVar, cast, get_args

import numpy as np

from .._support import checks
from .._support.arrays import Array
from .._support.cast_arguments import matrix_shape
from .._support.float_mode import default_float_mode
from .._support.floats import FLOAT_TYPES, type_name
from ..casts import recipes
from ..casts.bit_packing import unpack_codes
from ..casts.geometry import RUN, Direction, Geometry
from ..casts.layouts import ScaleLayoutName
from ..casts.recipes import Recipe
from ..casts.rules import TensorScaleKind
from .base import HasArrays
from .devices import moved

_Record = TypeVar("_Record", bound="HasBytes")

NibbleOrder = Literal["low_first", "high_first"]


class HasGeometry:
    """The read-only attributes that a geometry gives to whatever holds it."""

    geometry: Geometry

    @property
    def recipe(self) -> Recipe:
        """The recipe that made the bytes."""
        return self.geometry.recipe

    @property
    def direction(self) -> Direction:
        """The axis along which blocks run, and whether the codes are transposed."""
        return cast(Direction, self.geometry.direction)

    @property
    def scale_layout(self) -> ScaleLayoutName:
        """The arrangement of the scales."""
        return cast(ScaleLayoutName, self.geometry.scale_layout)

    @property
    def hadamard_signs(self) -> int | None:
        """The signs of the Hadamard transform that came first, or None if there was none."""
        return self.geometry.hadamard_signs

    @property
    def tensor_scale_kind(self) -> TensorScaleKind | None:
        """What `tensor_scale` holds: "amax", "encode", "decode", or None if there is none."""
        return self.recipe.tensor_scale_kind


class HasBytes(HasGeometry, HasArrays):
    """A record of block-scaled codes and their scales."""

    _ARRAYS: ClassVar[tuple[str, ...]] = ("data", "scales", "tensor_scale", "unquantized", "dbias")

    def to(self: _Record, device: Any) -> _Record:
        """Move every array to a device. One that is already there is shared, not copied.

        Args:
            device: "cpu", "cuda", a name such as "cuda:1", or a torch.device.

        Returns:
            A record of the same class. On a GPU it holds torch tensors, or CuPy arrays if these
            are CuPy's or torch is not installed. On the CPU tensors stay tensors, and any other
            array becomes numpy's.
        """
        record = copy.copy(self)
        vars(record).update(moved(self, self._ARRAYS, device))
        return record


class Quantized(HasBytes):
    """Codes and scales in arrays of any kind (numpy, torch, CuPy), on any device.

    `quantize` returns one. Construct one to wrap bytes that were made elsewhere, which are checked
    for their shapes and dtypes, and are not copied. Each argument but the last is an attribute too.

    Args:
        recipe: A recipe or its name.
        shape: The shape of the tensor that was quantized, whatever the direction.
        data: The packed codes, as a uint8 matrix. docs/layouts.md gives its shape.
        scales: The block scales, as uint8, or as float32 if the recipe has such scales.
        tensor_scale: A number or one float32, of the recipe's `tensor_scale_kind`, or else None.
            A recipe that is `per_line` has an array, with one float32 for each line.
        direction: Blocks run along rows for "row", and otherwise along columns. With "transpose"
            the codes are stored transposed.
        scale_layout: The arrangement of `scales`.
        hadamard_signs: The signs of the transform that came first, or None if there was none.
        nibble_order: The order of 4-bit codes in the given `data`. The attribute always has the
            first code in the low nibble, so "high_first" makes a copy.

    Attributes:
        unquantized: The expression's value if `quantize_fused` was asked for it, and else None.
        dbias: Its float32 column sums, likewise.
    """

    unquantized: Array = None
    dbias: Array = None

    def __init__(
        self,
        recipe: str | Recipe,
        shape: Sequence[int],
        data: Array,
        scales: Array,
        tensor_scale: Array = None,
        direction: Direction = "row",
        scale_layout: ScaleLayoutName = "linear",
        hadamard_signs: int | None = None,
        *,
        nibble_order: NibbleOrder = "low_first",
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
        cls,
        geometry: Geometry,
        shape: tuple[int, ...],
        data: Array,
        scales: Array,
        tensor_scale: Array,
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

    def __getitem__(self, index: int | slice) -> "Quantized":
        """Return a range of the first axis, or one entry of it, with the values that it has here.

        Where a block spans rows, the cuts must lie between blocks. Arrays are views if they can be.
        """
        from .rows import rows_of

        return rows_of(self, index)

    # Otherwise Python would iterate by index, and unpack a matrix of two rows as if it were a pair.
    __iter__ = None

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, the scales and the tensor scale together."""
        tensor_scale_bytes = 0 if self.tensor_scale is None else 4
        tensor_scale_bytes *= math.prod(self.geometry.tensor_scale_shape)
        return int(self.data.nbytes + self.scales.nbytes + tensor_scale_bytes)

    def codes(self) -> Array:
        """Return the codes one to a byte, oriented like `data` and on its device."""
        return unpack_codes(self.data, self.recipe.element.bits, self.geometry.codes_shape[1])

    def packed(self, nibble_order: NibbleOrder) -> Array:
        """Return the packed codes in either order of nibbles.

        Args:
            nibble_order: Which nibble holds a byte's first code. "high_first" needs 4-bit codes.

        Returns:
            `data` itself for "low_first", and otherwise a copy.
        """
        checks.choice("nibble_order", nibble_order, get_args(NibbleOrder))
        if nibble_order == "low_first":
            return self.data
        if (element := self.recipe.element).bits != 4:
            raise ValueError(
                f"nibble_order is 'high_first', but {element} codes have {element.bits} bits; "
                "expected 'low_first'"
            )
        return self.data << 4 | self.data >> 4

    def _checked(self, argument: str, array: Array, dtype: str, shape: tuple[int, ...]) -> Array:
        if not hasattr(array, "dtype"):
            raise TypeError(f"{argument} is a {type(array).__name__}; expected a {dtype} array")
        if type_name(array.dtype) != dtype:
            raise TypeError(f"{argument} is {type_name(array.dtype)}; expected {dtype}")
        if tuple(array.shape) != shape:
            raise ValueError(
                f"{argument} has shape {tuple(array.shape)}; expected {shape} for {self!r}"
            )
        return array

    def _checked_tensor_scale(self, value: Any) -> Array:
        if self.tensor_scale_kind is None:
            if value is not None:
                raise ValueError(f"tensor_scale was given, but {self.recipe} has none")
            return None
        if value is None:
            raise ValueError(
                f"tensor_scale is None, but {self.recipe} needs one, of kind "
                f"{self.tensor_scale_kind!r}"
            )
        if self.recipe.per_line:
            return self._checked("tensor_scale", value, "float32", self.geometry.tensor_scale_shape)
        if isinstance(value, (int, float, np.integer, np.floating, FLOAT_TYPES["bfloat16"].type)):
            with default_float_mode():
                return np.array(value, np.float32)
        if type_name(getattr(value, "dtype", None)) != "float32" or math.prod(value.shape) != 1:
            raise TypeError(f"tensor_scale is {value!r}; expected a number or one float32")
        return value
