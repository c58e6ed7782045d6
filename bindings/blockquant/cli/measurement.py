"""What one recipe does to one weight matrix: its error, its size and its speed."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec import Quantized, Recipe

from .._arrays.base import ArrayBackend, transfer
from ..casts import dequantize, quantize
from ..dispatch import last_kernel

_CHUNK_ELEMENTS = 1 << 18  # so that temporaries stay in the cache
_SAMPLED_ROWS = 16
_TIMINGS = 3
_GPU_CALLS_PER_TIMING = 10  # to spread the cost of waiting for the device


@dataclass(frozen=True)
class Measurement:
    signal: float  # the sum of the squares of the weights
    noise: float  # and of the errors
    input_bytes: int
    output_bytes: int
    elements: int
    seconds: float
    kernel: str
    checked_rows: int
    matches_spec: bool

    @property
    def gb_per_s(self) -> float:
        return self.input_bytes / self.seconds / 1e9

    @property
    def snr_db(self) -> float:
        """The signal-to-noise ratio. It is infinite with no error, and NaN if a value is."""
        if self.noise == 0:
            return math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise))


def total(parts: list[Measurement]) -> Measurement:
    """Pool the measurements of several matrices, by adding up all of their numbers."""
    numbers = [field.name for field in fields(Measurement) if field.type in (int, float)]
    sums = {name: sum(getattr(part, name) for part in parts) for name in numbers}
    kernel = ", ".join(sorted({part.kernel for part in parts}))
    return Measurement(**sums, kernel=kernel, matches_spec=all(part.matches_spec for part in parts))


class MatrixBenchmark:
    """Measures recipes on one finite matrix, which it uploads and sums once."""

    def __init__(self, x: NDArray[Any], device: ArrayBackend, threads: int | None) -> None:
        self._x, self._device, self._threads = x, device, threads
        self._uploaded = device.upload(x)
        self._amax, self._signal = 0.0, 0.0
        for rows in self._chunks(1):
            wide = x[rows].astype(np.float32)
            self._amax = max(self._amax, float(spec.amax(wide)))
            self._signal += _sum_of_squares(wide)

    def measure(self, recipe: Recipe, check_all: bool) -> Measurement:
        on_device = quantize(self._uploaded, recipe, threads=self._threads)
        kernel = last_kernel()
        seconds = min(self._time(on_device) for _ in range(_TIMINGS))
        q = transfer(on_device, self._device.download)

        tile = recipe.block if recipe.square else 1
        bands = list(self._chunks(tile) if check_all else self._samples(tile))
        return Measurement(
            signal=self._signal,
            noise=sum(self._noise(q, rows) for rows in self._chunks(tile)),
            input_bytes=self._x.nbytes,
            output_bytes=q.nbytes,
            elements=self._x.size,
            seconds=seconds,
            kernel=kernel,
            checked_rows=sum(rows.stop - rows.start for rows in bands),
            matches_spec=all(self._matches_spec(q, rows) for rows in bands),
        )

    def _time(self, out: Quantized) -> float:
        calls = 1 if self._device.name == "cpu" else _GPU_CALLS_PER_TIMING
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            quantize(self._uploaded, out.recipe, out=out, threads=self._threads)
        self._device.synchronize()
        return (time.perf_counter() - start) / calls

    def _noise(self, q: Quantized, rows: slice) -> float:
        error = dequantize(rows_of(q, rows), threads=1)
        error -= self._x[rows].astype(np.float32, copy=False)
        return _sum_of_squares(error)

    def _matches_spec(self, q: Quantized, rows: slice) -> bool:
        amax = self._amax if q.recipe.tensor_rule and not q.recipe.per_line else None
        ours, expected = rows_of(q, rows), spec.quantize(self._x[rows], q.recipe, amax=amax)
        return (
            ours.data.tobytes() == expected.data.tobytes()
            and ours.scales.tobytes() == expected.scales.tobytes()
            and np.array_equal(ours.tensor_scale, expected.tensor_scale)
        )

    def _chunks(self, tile: int) -> Iterator[slice]:
        rows, cols = self._x.shape
        step = max(_CHUNK_ELEMENTS // cols // tile, 1) * tile
        return (slice(first, min(first + step, rows)) for first in range(0, rows, step))

    def _samples(self, tile: int) -> Iterator[slice]:
        """Choose the rows to check against the spec: whole tiles, spread from first to last."""
        rows = len(self._x)
        tiles = np.linspace(0, (rows - 1) // tile, max(_SAMPLED_ROWS // tile, 2)).round()
        firsts = sorted({int(index) * tile for index in tiles})
        return (slice(first, min(first + tile, rows)) for first in firsts)


def rows_of(q: Quantized, rows: slice) -> Quantized:
    """Return some rows, which must be whole tiles, of a row-wise result with linear scales."""
    data, lines = q.data[rows], q.geometry.lines_per_scale
    scales = q.scales[rows.start // lines : -(-rows.stop // lines)]
    tensor_scale = q.tensor_scale[rows] if q.recipe.per_line else q.tensor_scale
    return Quantized(q.recipe, (len(data), q.shape[-1]), data, scales, tensor_scale)


def _sum_of_squares(values: NDArray[np.float32]) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))
