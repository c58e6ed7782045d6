"""One safetensors file: an 8-byte length, a JSON header of that length, then the tensors."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .versions import Version, reading

# The dtypes of arrays, by their names in a safetensors header.
ARRAY_DTYPES: Mapping[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{k}{8 * size}": np.dtype(f"{k.lower()}{size}") for k in "IU" for size in (1, 2, 4, 8)},
}
FLOAT_DTYPES = {name: ARRAY_DTYPES[name] for name in ("F32", "BF16", "F16")}
PICKLE_REFUSAL = "is a pickle, which can run code when it is loaded; save it as safetensors first"
BAND_BYTES = 8 << 20  # how much of a tensor is in memory at once
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LFS_POINTER = b"version https://git-lfs"

_LENGTH_BYTES = 8
_NUMPY_DTYPES = {name: dtype for name, dtype in ARRAY_DTYPES.items() if not name.startswith("F8")}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str  # as the header spells it
    shape: tuple[int, ...]
    nbytes: int
    path: Path
    offset: int  # from the start of the file
    version: Version  # of the file, when its header was read

    @property
    def array_dtype(self) -> np.dtype[Any]:
        """The dtype of `bands`. Types that we do no arithmetic on, FP8 among them, are bytes."""
        return FLOAT_DTYPES.get(self.dtype, np.dtype(np.uint8))

    def read(self) -> NDArray[Any]:
        """Read the whole tensor, in its shape. Types that numpy lacks, such as FP8, are bytes."""
        dtype = _NUMPY_DTYPES.get(self.dtype, self.array_dtype)
        flat = self.runs(0, self.nbytes).reshape(-1).view(dtype)
        # The shape of a packed F4 or F6 tensor counts codes, not bytes.
        return flat.reshape(self.shape) if flat.size == math.prod(self.shape) else flat

    def bands(self, length: int) -> Iterator[NDArray[Any]]:
        """Yield the tensor as flat arrays of `length` elements each, which bounds the memory."""
        step = length * self.array_dtype.itemsize
        for first in range(0, self.nbytes, step):
            yield self.runs(first, min(step, self.nbytes - first))[0].view(self.array_dtype)

    def runs(self, first: int, length: int, pitch: int = 0, count: int = 1) -> NDArray[np.uint8]:
        """Read `count` runs of `length` bytes, `pitch` apart, from the tensor's byte `first` on.

        They are copied, since a mapping would follow a change of the file, or crash if it shrank.
        """
        runs = np.empty((count, length), np.uint8)
        with reading(self.path, self.version) as file:
            for index, run in enumerate(runs):
                file.seek(self.offset + first + index * pitch)
                if file.readinto(run.data) != length:
                    raise self.error("ends early")
        return runs

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {self.name} {cause}")


class Entry(NamedTuple):
    """A tensor that will be written."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Return a file's tensors, in its order, and its metadata. safetensors checks the header."""
    version = Version.of(path)
    with reading(path, version) as file:
        start = file.read(64)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        file.seek(_LENGTH_BYTES)
        text = file.read(length) if length <= MAX_HEADER_BYTES else b""
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            cause = _diagnosis(start, text, version.size) or f"is not valid safetensors: {error}"
            raise CheckpointError(f"{path} {cause}") from None
    header = json.loads(text)
    metadata = header.pop("__metadata__", None) or {}
    tensors = []
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        offset = _LENGTH_BYTES + length + first
        shape = tuple(entry["shape"])
        size = end - first
        tensors.append(StoredTensor(name, entry["dtype"], shape, size, path, offset, version))
    tensors.sort(key=lambda tensor: tensor.offset)
    return {tensor.name: tensor for tensor in tensors}, metadata


def _diagnosis(start: bytes, header: bytes, size: int) -> str | None:
    """Name the cause if a bad file is truncated, a Git LFS pointer or a pickle."""
    expected = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    if size <= _LENGTH_BYTES:
        return f"is truncated: it has {size} bytes"
    if not start.startswith(b"{", _LENGTH_BYTES):
        if start.startswith(LFS_POINTER):
            return "is a Git LFS pointer, not the weights; run `git lfs pull`"
        is_pickle = start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))
        return PICKLE_REFUSAL if is_pickle else "is not a safetensors file"
    if expected <= size:
        try:
            entries = [
                entry for name, entry in json.loads(header).items() if name != "__metadata__"
            ]
            expected += max(entry["data_offsets"][1] for entry in entries)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
    return f"is truncated: it has {size} of {expected} bytes" if size < expected else None


def write_tensors(
    path: Path,
    entries: Sequence[Entry],
    pieces: Iterable[tuple[str, NDArray[Any]]],
    metadata: Mapping[str, str],
) -> None:
    """Write a file without holding it in memory, which the safetensors writer cannot do.

    `pieces` gives each tensor's consecutive parts, under its name. Tensors may interleave.
    """
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    end = 0
    # With the widest elements first, every tensor is aligned and there is no gap.
    for entry in sorted(
        entries, key=lambda entry: -(entry.nbytes // (math.prod(entry.shape) or 1))
    ):
        offsets = [end, end := end + entry.nbytes]
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    cursors = {entry.name: header[entry.name]["data_offsets"][0] for entry in entries}

    with durable_file(path) as file:
        for name, piece in pieces:
            file.seek(_LENGTH_BYTES + len(text) + cursors[name])
            cursors[name] += file.write(piece.reshape(-1).view(np.uint8).data)
        for name, cursor in cursors.items():
            if cursor != header[name]["data_offsets"][1]:
                raise CheckpointError(f"{path}: {name} does not have the size of its shape")
        # The header comes last, so that no reader accepts a file that was cut short.
        file.seek(0)
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)


@contextmanager
def durable_file(path: Path) -> Iterator[Any]:
    """Open a new file, and flush it to the disk when the block ends. A failed write names it."""
    try:
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
