"""compressed-tensors' "pack-quantized" format with 4 bits, in which it stores integers plus 8."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from blockquant_spec import ops
from blockquant_spec._support.floats import Bytes
from blockquant_spec.records.int4_weights import GROUP_SIZES

from ..._io.tensor_files import FLOAT_DTYPES, Entry, StoredTensor
from ...fusion import transpose_fused
from ...int4 import quantize_int4
from ...tiling import pack, unpack
from ..experts import is_dense_transposed
from ..layers import NOT_FINITE, Band, Layer, Worker, is_finite
from ..sources import Checkpoint
from ._base import Layout, Pieces, QuantizedLayer, Source, entry, width_refusal
from ._blocks import dense_name
from ._integers import (
    MIDDLE,
    PER_WORD,
    IntegerLayer,
    group_count,
    group_size_of,
    has_layout,
    word_count,
)

_CODES, _SCALES = ".weight_packed", ".weight_scale"
_SHAPE, _ZEROS, _INDEX = ".weight_shape", ".weight_zero_point", ".weight_g_idx"

_ROUNDER = 1.5 * 2**23  # Adding it to a small float32 leaves no bits for a fraction.
_LEAST_FLOAT16 = 2.0**-24


@dataclass(frozen=True, kw_only=True)
class PackedLayer(IntegerLayer):
    stored_shape: StoredTensor | None

    @property
    def parts(self) -> list[StoredTensor]:
        return [*super().parts, *filter(None, [self.stored_shape])]

    def codes(self, band: Band) -> Bytes:
        return self.along_inputs(self.origin, band)

    def group_scales(self, band: Band) -> NDArray[Any]:
        return self._per_group(self.scales, band)

    def zero_points(self, band: Band) -> Bytes:
        if self.zeros is None:
            return np.full((len(band.rows), self.groups), MIDDLE, np.uint8)
        if self.zeros.dtype == "I32":
            return self.along_outputs(self.zeros, band)
        # Older releases left them signed and unpacked.
        return (self._per_group(self.zeros, band).view(np.uint8) + np.uint8(MIDDLE)) & np.uint8(15)

    def _per_group(self, tensor: StoredTensor, band: Band) -> NDArray[Any]:
        if math.prod(tensor.shape) == 1:
            return np.tile(tensor.read().reshape(1, 1), (len(band.rows), 1))
        return self.rows_of(tensor, band)


def packed_layer(
    dialect: str, scales: StoredTensor, checkpoint: Checkpoint, declared: Iterable[Any]
) -> PackedLayer | None:
    """Return the layer of these scales, if it is int4. `declared` are the config's group sizes."""
    module = scales.name.removesuffix(_SCALES)
    codes, shape, zeros, index = (
        checkpoint.tensors.get(module + name) for name in (_CODES, _SHAPE, _ZEROS, _INDEX)
    )
    if not (codes and codes.nbytes and len(codes.shape) in (2, 3) and scales.dtype in FLOAT_DTYPES):
        return None
    # Only the stored shape tells four bits from eight.
    if not (shape and shape.dtype in ("I32", "I64") and shape.nbytes):
        return None
    (*experts, rows, _), width = codes.shape, int(shape.read().flat[-1])
    groups = scales.shape[-1] if scales.shape else 1
    has_zeros = zeros is None or has_layout(zeros, *experts, word_count(rows), groups)
    if not (
        has_layout(codes, *experts, rows, word_count(width))
        and (scales.shape == (*experts, rows, groups) or math.prod(scales.shape) == 1)
        and (has_zeros or (zeros and (zeros.dtype, zeros.shape) == ("I8", scales.shape)))
        and (index is None or has_layout(index, width))
    ):
        return None
    return PackedLayer(
        name=dense_name(module, codes.shape),
        whole_shape=(*experts, rows, width),
        origin=codes,
        outputs_last=bool(experts) and is_dense_transposed(checkpoint),
        dialect=dialect,
        scales=scales,
        zeros=zeros,
        group_index=index,
        group_size=group_size_of(width, groups, declared, scales),
        stored_shape=shape,
    )


@dataclass(frozen=True)
class PackedLayout(Layout):
    """Only a symmetric layout rounds. Any other keeps codes that were made elsewhere."""

    group_size: int  # or WHOLE
    is_symmetric: bool = True
    searches: bool = False  # whether each group tries several scales
    is_strict: bool = False

    @property
    def format(self) -> str:
        return "int4"

    @property
    def name(self) -> str:
        size = "" if self.group_size == 128 else f"_g{self.group_size}"
        return f"int4{size}{':search' if self.searches else ''}"

    @property
    def storage(self) -> Hashable:
        return self.format, self.group_size, self.is_symmetric

    def refusal(self, layer: Layer) -> str | None:
        reason = width_refusal(layer, self.group_size or 1)
        fitting = [size for size in GROUP_SIZES[:2] if not width_refusal(layer, size)]
        return f"{reason} (int4_g{fitting[-1]} takes it)" if reason and fitting else reason

    def entries(self, layer: Layer, dtype: str, is_kept: bool) -> list[Entry]:
        (rows, width), module = layer.shape, layer.module
        groups = group_count(width, self.group_size)
        if is_kept and isinstance(layer, IntegerLayer):
            dtype = layer.scales.dtype
        entries = [
            entry(module + _CODES, "I32", (rows, word_count(width))),
            entry(module + _SCALES, dtype, (rows, groups)),
            entry(module + _SHAPE, "I64", (2,)),
        ]
        zeros = entry(module + _ZEROS, "I32", (word_count(rows), groups))
        return entries if self.is_symmetric else [*entries, zeros]

    def quantized(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        layer = source.layer
        for values in source.values(worker):
            codes, scales = self._rounded(values, layer, worker)
            yield layer.module + _CODES, codes
            yield layer.module + _SCALES, scales
        yield layer.module + _SHAPE, np.array(layer.shape, np.int64)

    def _rounded(
        self, values: NDArray[Any], layer: Layer, worker: Worker
    ) -> tuple[Bytes, NDArray[Any]]:
        """Round as compressed-tensors does, with the scale and the quotient in the values' dtype.

        `quantize_int4` gives the scales in float32. Its codes would not suit the rounded ones.
        """
        size, threads = self.group_size, worker.threads
        expert = layer.matrices()[0].expert
        weights = quantize_int4(
            values,
            group_size=size,
            symmetric=True,
            search=self.searches,
            importance=worker.importance.get((layer.name, expert)) if self.searches else None,
            threads=threads,
        )
        scales = unpack(weights.scales, (len(values), weights.groups), threads=threads)
        if not is_finite(scales):
            raise layer.origin.error(NOT_FINITE)
        scales = scales.astype(values.dtype)
        scales[scales == 0] = ml_dtypes.finfo(values.dtype).eps  # type: ignore[no-untyped-call]
        inputs = values.reshape(-1, size), scales.reshape(-1, 1)
        encode = _encoder(values.dtype.name)
        codes = transpose_fused(encode, inputs, (0, 1), dtype="float16", threads=threads)
        pairs = codes.view(np.uint32)
        pairs |= pairs >> 12
        return pairs.astype(np.uint8), scales

    def can_keep(self, layer: QuantizedLayer) -> bool:
        return (
            isinstance(layer, IntegerLayer)
            and layer.group_size == self.group_size
            and not self.refusal(layer)
            and layer.shuffled_groups() is None
            and (not self.is_symmetric or layer.is_symmetric())
        )

    def kept(self, source: Source, fused: Sequence[Source], worker: Worker) -> Pieces:
        layer = source.layer
        assert isinstance(layer, IntegerLayer)
        for band in source.bands():
            yield layer.module + _CODES, _words(layer.codes(band), worker)
            yield layer.module + _SCALES, layer.group_scales(band)
        yield layer.module + _SHAPE, np.array(layer.shape, np.int64)
        if not self.is_symmetric:
            zeros = _words(layer.zero_points(layer.matrices()[0]).T, worker)
            yield layer.module + _ZEROS, np.ascontiguousarray(zeros.T)


@cache
def _encoder(dtype: str) -> Callable[[Any, Any], Any]:
    """Return a fused function whose result, as a float16, has a code for its bit pattern."""

    def encode(x: Any, scale: Any) -> Any:
        quotient = ops.clamp(ops.cast(x / scale, dtype), -MIDDLE, MIDDLE - 1)
        return ((quotient + _ROUNDER) - (_ROUNDER - MIDDLE)) * _LEAST_FLOAT16

    return encode


def _words(codes: Bytes, worker: Worker) -> NDArray[np.int32]:
    """Pack each row's codes eight to a word, low first."""
    tile = 1, word_count(codes.shape[1]) * PER_WORD
    packed: Bytes = pack(codes.view(ml_dtypes.uint4), tile, threads=worker.threads)
    return packed.reshape(len(codes), -1).view(np.int32)
