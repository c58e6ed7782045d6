"""What becomes of one tensor or layer: it is copied, put into a layout, or written dense.

A step knows its outputs' shapes in advance, and makes their bytes a band of rows at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._io.tensor_files import ARRAY_DTYPES, BAND_BYTES, FLOAT_DTYPES, Entry, StoredTensor
from .dialects import Layout, Pieces, QuantizedLayer, Source, entry
from .layers import NOT_FINITE, DenseLayer, Layer, Worker, is_finite, transposed


class Step(NamedTuple):
    source: StoredTensor  # its shard decides the output's shard
    entries: list[Entry]
    pieces: Callable[[Worker], Pieces]

    def array(self, worker: Worker) -> NDArray[Any]:
        """Return the whole tensor of a step that makes only one."""
        (entry,) = self.entries
        array = np.empty(entry.shape, ARRAY_DTYPES[entry.dtype])
        rest = array.reshape(-1).view(np.uint8)
        for _, piece in self.pieces(worker):
            rest[: piece.nbytes] = piece.reshape(-1).view(np.uint8)
            rest = rest[piece.nbytes :]
        return array


def source_of(layer: Layer, dtype: str, row_multiple: int = 1) -> Source:
    """Prepare to read a layer in bands. `dtype` is for one that has to be decoded."""
    dtype = layer.own_dtype or dtype
    # One band is still in memory while the next is read.
    rows = BAND_BYTES // (2 * layer.shape[-1] * FLOAT_DTYPES[dtype].itemsize)
    return Source(layer, dtype, max(rows // row_multiple, 1) * row_multiple)


def copied(tensor: StoredTensor, target: Entry | None = None) -> Step:
    """Copy a tensor's bytes, under another name and shape if a target is given."""
    name, shape = (target.name, target.shape) if target else (tensor.name, tensor.shape)
    # Other tensors, such as attention masks, may hold infinities on purpose.
    is_weight = tensor.dtype in FLOAT_DTYPES and name.endswith(("weight", ".bias", "_proj"))

    def pieces(worker: Worker) -> Pieces:
        for band in tensor.bands(BAND_BYTES // tensor.array_dtype.itemsize):
            if is_weight and not is_finite(band):
                raise tensor.error(NOT_FINITE)
            yield name, band

    return Step(tensor, [Entry(name, tensor.dtype, shape, tensor.nbytes)], pieces)


def one(beside: StoredTensor, target: Entry) -> Step:
    """Write a float32 scale of 1 into another tensor's shard."""
    return Step(beside, [target], lambda _: iter([(target.name, np.ones(1, np.float32))]))


def stored(
    source: Source, layout: Layout, fused: Sequence[Source], is_kept: bool, has_input_scale: bool
) -> Step:
    """Put a layer into a layout: with the codes that it has if `is_kept`, and else by rounding."""
    layer = source.layer
    entries = layout.entries(layer, source.dtype, is_kept)
    if has_input_scale:
        entries.append(entry(f"{layer.module}{layout.input_scale}", "F32", layout.scalar_shape))

    def pieces(worker: Worker) -> Pieces:
        yield from (layout.kept if is_kept else layout.quantized)(source, fused, worker)
        if layer.name in worker.input_amax:
            yield entries[-1].name, np.array(layout.scale_for(worker.input_amax[layer.name]))
        elif has_input_scale:
            assert isinstance(layer, QuantizedLayer) and layer.input_scale
            expert = layer.matrices()[0].expert
            factor = layer.factor(layer.input_scale, expert, layout.scales_divide)
            yield entries[-1].name, np.array(factor)

    return Step(layer.origin, entries, pieces)


def dense(layer: Layer, dtype: str) -> Step:
    """Write a layer's values as a dense model has them. `dtype` is for one that is decoded."""
    if isinstance(layer, DenseLayer) and layer.window is None:
        return copied(layer.origin)
    source, (*experts, rows, columns) = source_of(layer, dtype), layer.shape
    shape = (*experts, columns, rows) if layer.outputs_last else layer.shape
    target = entry(layer.name, source.dtype, shape[:-1] if layer.name.endswith("bias") else shape)

    def checked(worker: Worker) -> Iterator[NDArray[Any]]:
        for values in source.values(worker):
            if not is_finite(values):
                decoded = f"decodes to NaN or Inf as {values.dtype.name}"
                raise layer.origin.error(NOT_FINITE if layer.own_dtype else decoded)
            yield values

    def pieces(worker: Worker) -> Pieces:
        bands = checked(worker)
        for piece in transposed(bands, rows, worker) if layer.outputs_last else bands:
            yield target.name, piece

    return Step(layer.origin, [target], pieces)
