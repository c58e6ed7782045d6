"""A weight in a checkpoint, dense or quantized, which is read a band of rows at a time."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._arrays.base import ArrayBackend
from .._io.tensor_files import FLOAT_DTYPES, StoredTensor
from ..fusion import transpose

_Layer = TypeVar("_Layer", bound="Layer")

NOT_FINITE = "holds NaN or Inf"

_DTYPES: Mapping[str, np.dtype[Any]] = {
    **FLOAT_DTYPES,
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}


@dataclass
class Worker:
    """Where the kernels run, and what they have found out on the way."""

    device: ArrayBackend
    threads: int | None
    # What fused siblings ask of each other, such as an amax, by the question and the layer's name.
    known: dict[tuple[str, str], Any] = field(default_factory=dict)
    # The modules of which each remark holds. A remark is the rest of a sentence about them.
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # What calibration has found, as `Calibration` describes it.
    importance: Mapping[tuple[str, int], NDArray[np.float32]] = field(default_factory=dict)
    input_amax: Mapping[str, float] = field(default_factory=dict)


class Band(NamedTuple):
    """Some rows of one matrix. A layer that is not a stack has only expert 0."""

    expert: int
    rows: range


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """A matrix of N outputs and K inputs, or a stack of them with one for each expert."""

    name: str  # of the tensor that a dense model has for it
    whole_shape: tuple[int, ...]  # [N, K] or [experts, N, K], whatever the files' orientation
    origin: StoredTensor  # its values or its codes. Errors name it, and it decides the shard
    is_transposed: bool = False  # whether the files have the outputs last
    outputs_last: bool = False  # whether a dense model has
    window: Band | None = None  # the part of the whole that this layer is, if not all of it

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.window.rows), self.whole_shape[-1]) if self.window else self.whole_shape

    @property
    def experts(self) -> int:
        """The number of matrices in the files."""
        return math.prod(self.whole_shape[:-2])

    @property
    def own_dtype(self) -> str | None:
        """The dtype of its values in the files, or None if they have to be decoded."""
        return None

    def part(self: _Layer, name: str, window: Band) -> _Layer:
        """Return some rows of one expert as a layer of their own."""
        return replace(self, name=name, window=window, outputs_last=False)

    def matrices(self) -> list[Band]:
        rows = range(self.whole_shape[-2])
        return [self.window] if self.window else [Band(n, rows) for n in range(self.experts)]

    def bands(self, height: int) -> Iterator[Band]:
        for expert, rows in self.matrices():
            for first in range(0, len(rows), height):
                yield Band(expert, rows[first : first + height])

    @abstractmethod
    def values(self, band: Band, dtype: str, worker: Worker) -> NDArray[Any]:
        """Return a band's values on the host. `dtype` is spelt as in a safetensors header."""

    def rows_of(self, tensor: StoredTensor, band: Band) -> NDArray[Any]:
        """Read a band of one of the layer's tensors that has a line for each output."""
        return read_rows(tensor, self.experts, self.whole_shape[-2], band, self.is_transposed)


@dataclass(frozen=True, kw_only=True)
class DenseLayer(Layer):
    @classmethod
    def of(cls, tensor: StoredTensor) -> "DenseLayer":
        return cls(name=tensor.name, whole_shape=tensor.shape, origin=tensor)

    @property
    def own_dtype(self) -> str:
        return self.origin.dtype

    def values(self, band: Band, dtype: str, worker: Worker) -> NDArray[Any]:
        return self.rows_of(self.origin, band).astype(FLOAT_DTYPES[dtype], copy=False)


def read_rows(
    tensor: StoredTensor, experts: int, height: int, band: Band, is_transposed: bool = False
) -> NDArray[Any]:
    """Read rows of a tensor that holds `experts` matrices of `height` rows, or their transposes."""
    dtype, rows = _dtype_of(tensor), band.rows
    size, span = tensor.nbytes // experts, rows[-1] + 1 - rows[0]
    start = band.expert * size
    if not is_transposed:
        pitch = size // height
        lines = tensor.runs(start + rows[0] * pitch, span * pitch).reshape(span, pitch)
        return np.ascontiguousarray(lines[:: rows.step]).view(dtype)
    pitch = height * dtype.itemsize
    if span == height:
        lines = tensor.runs(start, size).reshape(-1, pitch)
    else:
        first, length = start + rows[0] * dtype.itemsize, span * dtype.itemsize
        lines = tensor.runs(first, length, pitch, size // pitch)
    return np.ascontiguousarray(transpose(lines.view(dtype), threads=1)[:: rows.step])


def transposed(
    bands: Iterable[NDArray[Any]], height: int, worker: Worker
) -> Iterator[NDArray[Any]]:
    """Yield the transpose of each matrix of `height` rows. They share one buffer."""
    matrix, done = None, 0
    for band in bands:
        if matrix is None:
            matrix = np.empty((band.shape[1], height), band.dtype)
        matrix[:, done : done + len(band)] = transpose(band, threads=worker.threads)
        done = (done + len(band)) % height
        if not done:
            yield matrix


def is_finite(x: NDArray[Any]) -> bool:
    """Tell whether a float array holds neither NaN nor Inf.

    It compares bit patterns, which is many times faster than np.isfinite and allocates nothing.
    """
    signed, unsigned = (np.dtype(f"{kind}{x.itemsize}") for kind in "iu")
    infinities = np.array([np.inf, -np.inf], x.dtype)
    return bool(
        x.view(signed).max(initial=0) < infinities.view(signed)[0]
        and x.view(unsigned).max(initial=0) < infinities.view(unsigned)[1]
    )


def _dtype_of(tensor: StoredTensor) -> np.dtype[Any]:
    return _DTYPES.get(tensor.dtype, np.dtype(np.uint8))
