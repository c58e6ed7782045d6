"""Packed 4-bit weights, in memory and in a file. The layout is the same on every CPU."""

import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, host_array
from .._support.checks import MAX_ELEMENTS
from .._support.files import replacing
from .base import HasArrays
from .devices import device_of, moved

GROUP_SIZES = (32, 64, 128, 256)
CODE_TILE = (32, 8)
PARAMETER_TILE = (32, 1)

FORMAT = "blockquant.int4"
FORMAT_VERSION = 1

_ARRAYS = ("data", "scales", "zeros")
_CACHE_LINE = 64


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weights(HasArrays):
    """An [N, K] matrix whose element is (code - zero) * scale, with one such pair for each group.

    The constructor takes arrays from any device and holds them as numpy arrays, which are copied if
    they do not start on a cache line. `to` gives weights whose arrays are on a GPU.

    Attributes:
        shape: N and K.
        group_size: How many neighbours in a row make a group. A row's last group may be shorter.
        data: The codes, as pack(codes, (32, 8)).
        scales: The [N, groups] float32 scales, packed in tiles of (32, 1).
        zeros: The zero points, likewise.
    """

    shape: tuple[int, int]
    group_size: int
    data: Array
    scales: Array
    zeros: Array

    _ARRAYS = _ARRAYS
    __iter__ = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", weights_shape("shape", self.shape))
        object.__setattr__(self, "group_size", checked_group_size(self.group_size))
        for name, layout in zip(_ARRAYS, array_layouts(self.shape, self.group_size), strict=True):
            object.__setattr__(self, name, _checked_aligned(name, getattr(self, name), *layout))

    @classmethod
    def empty(cls, shape: tuple[int, int], group_size: int) -> "Int4Weights":
        """Return weights of this shape and group size, whose arrays are yet to be written."""
        layouts = array_layouts(shape, group_size)
        return cls(shape, group_size, *(_empty_aligned(*layout) for layout in layouts))

    @classmethod
    def of(
        cls, shape: tuple[int, int], group_size: int, data: Array, scales: Array, zeros: Array
    ) -> "Int4Weights":
        """Wrap arrays that were made for this shape. On a GPU they stay there, unchecked."""
        if device_of(data) == "cpu":
            return cls(shape, group_size, data, scales, zeros)
        weights = cls.__new__(cls)
        vars(weights).update(shape=shape, group_size=group_size)
        vars(weights).update(data=data, scales=scales, zeros=zeros)
        return weights

    def __getitem__(self, index: slice) -> "Int4Weights":
        """Return a copy of a range of the rows."""
        from .rows import int4_rows_of

        return int4_rows_of(self, index)

    def to(self, device: Any) -> "Int4Weights":
        """Move the arrays to a device. If they are already there they are shared, not copied.

        Args:
            device: "cpu", "cuda", a name such as "cuda:1", or a torch.device.

        Returns:
            The weights there. On a GPU they hold torch tensors, or CuPy arrays if these are CuPy's
            or torch is not installed. On the CPU they hold numpy arrays, as the CPU kernels need.
        """
        return self.of(self.shape, self.group_size, **moved(self, _ARRAYS, device))

    @property
    def groups(self) -> int:
        """The number of groups in a row."""
        return -(-self.shape[1] // self.group_size)

    @property
    def nbytes(self) -> int:
        """The bytes of the three arrays together."""
        return int(self.data.nbytes + self.scales.nbytes + self.zeros.nbytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights as a numpy .npz archive.

        Args:
            path: The file's exact name. An existing file is replaced only by a complete one.
        """
        with replacing(path) as partial, partial.open("xb") as file:
            np.savez(
                file,
                format=FORMAT,
                version=np.int64(FORMAT_VERSION),
                shape=np.array(self.shape, np.int64),
                group_size=np.int64(self.group_size),
                data=host_array("data", self.data),
                scales=host_array("scales", self.scales),
                zeros=host_array("zeros", self.zeros),
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Int4Weights":
        """Read weights that `save` wrote.

        Args:
            path: The archive. One that is damaged or of another version raises ValueError.

        Returns:
            The weights.
        """
        with open(path, "rb") as file:
            try:
                if not zipfile.is_zipfile(file):
                    raise ValueError("it is not a whole .npz archive")
                file.seek(0)
                with np.load(file, allow_pickle=False) as archive:
                    return cls._from_archive(archive)
            except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"cannot load {os.fspath(path)} as Int4Weights: {error}") from None

    @classmethod
    def _from_archive(cls, archive: Any) -> "Int4Weights":
        def field(name: str) -> NDArray[Any]:
            if name not in archive:
                raise ValueError(f"it has no {name!r} field")
            return np.asarray(archive[name])

        checks.choice("format", field("format").tolist(), (FORMAT,))
        version = field("version").tolist()
        if version != FORMAT_VERSION:
            raise ValueError(f"version is {version!r}; this release reads {FORMAT_VERSION}")
        return cls(field("shape").tolist(), field("group_size").tolist(), *map(field, _ARRAYS))

    def __reduce__(self) -> tuple[Any, ...]:
        build = Int4Weights if self.device == "cpu" else Int4Weights.of
        return build, (self.shape, self.group_size, self.data, self.scales, self.zeros)

    def __repr__(self) -> str:
        return f"Int4Weights(shape={self.shape}, group_size={self.group_size})"


def weights_shape(argument: str, shape: Sequence[int]) -> tuple[int, int]:
    """Check a shape of weights, and return it as two ints."""
    if len(shape) != 2:
        raise ValueError(f"{argument} is {tuple(shape)}; expected two axes, [outputs, inputs]")
    rows, cols = (checks.integer(f"a size in {argument}", n, MAX_ELEMENTS + 1) for n in shape)
    checks.element_count("the matrix of weights", (rows, cols))
    return rows, cols


def checked_group_size(group_size: Any) -> int:
    """Check a group size, and return it as an int."""
    size = int(group_size) if isinstance(group_size, np.integer) else group_size
    checks.choice("group_size", size, GROUP_SIZES)
    return size


def checked_weights(weights: Any) -> Int4Weights:
    """Return `weights`, or raise TypeError if they are not Int4Weights."""
    if not isinstance(weights, Int4Weights):
        raise TypeError(
            f"weights is a {type(weights).__name__}; expected the Int4Weights that quantize_int4 "
            "or pack_int4 returns"
        )
    return weights


def array_layouts(shape: tuple[int, int], group_size: int) -> list[tuple[tuple[int, ...], str]]:
    """Return the shape and dtype of each of data, scales and zeros."""
    (rows, cols), (height, width) = shape, CODE_TILE
    panels = -(-rows // height)
    parameters = (panels, -(-cols // group_size), *PARAMETER_TILE), "float32"
    return [((panels, -(-cols // width), height, width // 2), "uint8"), parameters, parameters]


def _empty_aligned(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _CACHE_LINE, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def _checked_aligned(
    argument: str, array: Array, shape: tuple[int, ...], dtype: str
) -> NDArray[Any]:
    array = host_array(argument, array)
    if array.dtype.name != dtype or array.shape != shape:
        raise ValueError(
            f"{argument} is {array.dtype.name} of shape {array.shape}; expected {dtype} of shape "
            f"{shape}"
        )
    if array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % _CACHE_LINE == 0:
        return array
    copy = _empty_aligned(shape, dtype)
    copy[...] = array
    return copy
