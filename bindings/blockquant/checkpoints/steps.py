"""What becomes of one tensor or layer: it is copied, quantized, repacked or decoded.

A step knows its outputs' shapes in advance, and makes their bytes a band of rows at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import Quantized, Recipe

from .. import casts
from .._arrays.base import ArrayBackend, transfer
from .._io.tensor_files import BAND_BYTES, FLOAT_DTYPES, Entry, StoredTensor
from .dialects import GPT_OSS, Layout, QuantizedLayer, scalar_of
from .inspection import is_finite, nan_scale_count

Pieces = Iterator[tuple[str, NDArray[Any]]]

_NOT_FINITE = "holds NaN or Inf"


@dataclass
class Worker:
    """Where the kernels run. It keeps each weight's amax, which fused siblings ask for again."""

    device: ArrayBackend
    threads: int | None
    _amaxes: dict[str, float] = field(default_factory=dict)

    def amax(self, tensor: StoredTensor) -> float:
        if tensor.name not in self._amaxes:
            bands = map(self.device.upload, _row_bands(tensor))
            amax = max(float(casts.amax(band, threads=self.threads)) for band in bands)
            if math.isinf(amax):
                raise tensor.error(_NOT_FINITE)
            self._amaxes[tensor.name] = amax
        return self._amaxes[tensor.name]


class Step(NamedTuple):
    source: StoredTensor  # its shard decides the output's shard
    entries: list[Entry]
    pieces: Callable[[Worker], Pieces]


def copied(tensor: StoredTensor, name: str | None = None) -> Step:
    name = name or tensor.name
    # Other tensors, such as attention masks, may hold infinities on purpose.
    is_weight = tensor.dtype in FLOAT_DTYPES and name.endswith(("weight", ".bias", "_proj"))

    def pieces(worker: Worker) -> Pieces:
        for band in tensor.bands(BAND_BYTES // tensor.array_dtype.itemsize):
            if is_weight and not is_finite(band):
                raise tensor.error(_NOT_FINITE)
            yield name, band

    return Step(tensor, [Entry(name, tensor.dtype, tensor.shape, tensor.nbytes)], pieces)


def quantized(
    weight: StoredTensor, layout: Layout, recipe: Recipe, fused: Sequence[StoredTensor]
) -> Step:
    """Quantize a weight. `fused` are those that share its tensor scale, itself among them."""
    entries = layout.entries(weight.name.removesuffix("weight"), weight.shape)

    def pieces(worker: Worker) -> Pieces:
        device = worker.device
        amax = max(map(worker.amax, fused)) if layout.tensor_scale else None
        for band in _row_bands(weight):
            q = casts.quantize(device.upload(band), recipe, amax=amax, threads=worker.threads)
            q = transfer(q, device.download)
            # The recipe gives a NaN scale to exactly the blocks that are not finite.
            if nan_scale_count(q.scales, recipe.scale_format):
                raise weight.error(_NOT_FINITE)
            yield entries[0].name, q.data
            yield entries[1].name, q.scales
        if layout.tensor_scale:
            yield entries[2].name, q.tensor_scale

    return Step(weight, entries, pieces)


def repacked(layer: QuantizedLayer, layout: Layout) -> Step:
    """Move a layer to the other dialect, which keeps its bytes but inverts its tensor scales."""
    entries = layout.entries(layer.prefix, layer.shape)
    if layer.input_scale:
        entries.append(layout.scalar(f"{layer.prefix}{layout.input_scale}"))

    def pieces(worker: Worker) -> Pieces:
        for part, entry in zip(layer.parts[:2], entries, strict=False):
            yield from copied(part, entry.name).pieces(worker)
        for part, entry in zip(layer.parts[2:], entries[2:], strict=True):
            yield entry.name, np.array(reciprocal(part))

    return Step(layer.codes, entries, pieces)


def reciprocal(tensor_scale: StoredTensor) -> np.float32:
    return np.float32(1) / scalar_of(tensor_scale)


def decoded(layer: QuantizedLayer, dtype: str) -> Step:
    """Decode a layer. A dense gpt-oss model holds each expert transposed, as [inputs, outputs]."""
    *experts, rows, columns = layer.shape
    array_dtype = FLOAT_DTYPES[dtype]
    nbytes = math.prod(layer.shape) * array_dtype.itemsize
    is_transposed = layer.layout.dialect == GPT_OSS
    if is_transposed:
        entry = Entry(layer.prefix, dtype, (*experts, columns, rows), nbytes)
    else:
        entry = Entry(f"{layer.prefix}weight", dtype, layer.shape, nbytes)

    def pieces(worker: Worker) -> Pieces:
        device = worker.device
        for q in layer.bands(rows if is_transposed else _band_rows(columns, array_dtype)):
            if is_transposed:
                q = Quantized(q.recipe, (columns, rows), q.data, q.scales, direction="transpose")
            values = casts.dequantize(
                transfer(q, device.upload), array_dtype, threads=worker.threads
            )
            values = device.download(values)
            if not is_finite(values):
                raise layer.codes.error(f"decodes to NaN or Inf as {array_dtype.name}")
            yield entry.name, values

    return Step(layer.codes, [entry], pieces)


def _band_rows(columns: int, dtype: np.dtype[Any]) -> int:
    return max(BAND_BYTES // (columns * dtype.itemsize), 1)


def _row_bands(matrix: StoredTensor) -> Iterator[NDArray[Any]]:
    columns = matrix.shape[1]
    for band in matrix.bands(_band_rows(columns, matrix.array_dtype) * columns):
        yield band.reshape(-1, columns)
