"""Moves arrays to and from a backend, and surrounds them with guard bytes."""

import ml_dtypes
import numpy as np
import pytest

from support import fences

GUARD = 256
POISON = 0xA5


class Device:
    name = ""
    fence = None  # the side on which every array touches a guard page: "start" or "end"

    def kernels(self, op):
        """The rows of this backend's table that this machine can run."""
        import blockquant as bq

        rows = [k for k in bq.kernels() if (k.op, k.backend, k.runnable) == (op, self.name, True)]
        assert rows, f"no {self.name} kernel for {op} can run"
        return rows


class Host(Device):
    name = "cpu"

    def put(self, array):
        return fences.copy(array, self.fence) if self.fence else np.array(array)

    def get(self, array):
        return np.asarray(array)

    def window(self, buffer, start, dtype, shape, strides):
        return np.ndarray(shape, dtype, buffer, start, strides)

    def usable_offset(self, offset, itemsize):
        return offset


class Gpu(Device):
    name = "cuda"

    def __init__(self, torch):
        self.torch = torch

    def put(self, array):
        array = np.array(array, order="C")
        signed = self.torch.from_numpy(array.view(f"i{array.itemsize}"))
        return signed.cuda().view(getattr(self.torch, array.dtype.name))

    def get(self, array):
        if array.dtype == self.torch.bfloat16:
            return array.view(self.torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
        return array.cpu().numpy()

    def window(self, buffer, start, dtype, shape, strides):
        typed = buffer.view(getattr(self.torch, dtype.name))
        steps = [stride // dtype.itemsize for stride in strides]
        return typed.as_strided(shape, steps, start // dtype.itemsize)

    def usable_offset(self, offset, itemsize):
        return offset * itemsize


def gpu_or_skip():
    import blockquant as bq

    rows = [k for k in bq.kernels() if k.backend == "cuda"]
    if not rows:
        pytest.skip("no GPU kernels: the library was built without nvcc")
    if not any(k.runnable for k in rows):
        pytest.skip(f"no GPU: {rows[0].reason}")
    torch = pytest.importorskip("torch", reason="the GPU tests hold their arrays in torch")
    if not torch.cuda.is_available():
        pytest.skip("the GPU tests need a CUDA build of torch")
    return Gpu(torch)


class Guarded:
    """An array on a device, inside a buffer whose other bytes must not change.

    Without `values` it starts as poison. `offset` misaligns it, and `gap` elements follow each row.
    On a device with a fence, a guard page takes the place of the bytes on that side.
    """

    def __init__(self, device, shape, dtype, values=None, offset=0, gap=0, poison=POISON):
        dtype = np.dtype(dtype)
        strides, size = [], dtype.itemsize
        for axis, count in enumerate(reversed(shape)):
            strides.insert(0, size)
            size *= max(count, 1) + (gap if axis == 0 else 0)
        self._device = device
        start = GUARD + device.usable_offset(offset, dtype.itemsize)
        start = 0 if device.fence == "start" else start
        end = (start + size + GUARD) // 16 * 16
        if device.fence == "end":
            last = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
            end = start + (0 if 0 in shape else last + dtype.itemsize)
        self._placement = start, dtype, shape, strides
        self._initial = np.full(end, poison, np.uint8)
        if values is not None:
            self._inside(self._initial)[...] = values
        self._buffer = device.put(self._initial)
        self.array = device.window(self._buffer, *self._placement)

    @classmethod
    def holding(cls, device, values, **placement):
        """An input. Its guards are large numbers, which would spoil any amax that read them."""
        return cls(device, values.shape, values.dtype, values, poison=0x7B, **placement)

    def read(self):
        """The array's values, once the guards are seen to be whole."""
        now = self._device.get(self._buffer).copy()
        values = self._inside(now).copy()
        self._inside(now)[...] = self._inside(self._initial)
        touched = np.flatnonzero(now != self._initial) - self._placement[0]
        assert touched.size == 0, f"bytes outside the array were written, at offsets {touched[:8]}"
        return values

    def assert_untouched(self):
        assert np.array_equal(self._device.get(self._buffer), self._initial), "it was written to"

    def _inside(self, buffer):
        return Host().window(buffer, *self._placement)


def assert_same_bits(got, want, what):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    got, want = (array.view(f"u{array.itemsize}") for array in (got, want))
    wrong = np.argwhere(got != want)
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {want.size} differ; the first, at {first}, is "
            f"{int(got[first]):#x} rather than {int(want[first]):#x}"
        )


def captured(torch, call):
    """A CUDA graph of the call, after one call to warm up, and the captured call's result."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
