"""4-bit integer codes, with a scale and a zero point for each group of a row.

Dialects differ only in how they pack these.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from blockquant_spec import INT8, Int4Weights, Quantized, Recipe
from blockquant_spec._support.floats import Bytes
from blockquant_spec.casts.recipes import CHOICES
from blockquant_spec.records.int4_weights import GROUP_SIZES

from ..._io.tensor_files import FLOAT_DTYPES, StoredTensor
from ...fusion import transpose
from ...int4 import pack_int4
from ...tiling import unpack
from ..layers import Band, Worker, read_rows
from ..sources import Checkpoint
from ._base import INVALID_GROUP_INDEX, Faults, QuantizedLayer
from ._blocks import decoded
from ._groups import WHOLE, Blocks, regroup, regroup_by

PER_WORD = 8  # the codes in an int32
MIDDLE = 8  # the zero point of symmetric codes
IN_ORDER = tuple(range(PER_WORD))


@dataclass(frozen=True, kw_only=True)
class IntegerLayer(QuantizedLayer):
    """A value is (code - zero point) * scale, where both integers are from 0 to 15."""

    format: str = "int4"
    group_size: int  # or WHOLE
    zeros: StoredTensor | None = None
    group_index: StoredTensor | None = None  # the group of each input, if they are not in order

    @property
    def parts(self) -> list[StoredTensor]:
        return [*super().parts, *filter(None, (self.zeros, self.group_index))]

    @property
    def groups(self) -> int:
        """The number of groups in a row."""
        return group_count(self.shape[-1], self.group_size)

    @abstractmethod
    def codes(self, band: Band) -> Bytes:
        """Return a band's codes, one to a byte."""

    @abstractmethod
    def zero_points(self, band: Band) -> Bytes:
        """Return the zero point of each group of a band."""

    def group_scales(self, band: Band) -> NDArray[Any]:
        """Return the scale of each group of a band, in the files' dtype."""
        return self.rows_of(self.scales, band)

    def is_symmetric(self) -> bool:
        return all((self.zero_points(band) == MIDDLE).all() for band in self.matrices())

    def shuffled_groups(self) -> NDArray[Any] | None:
        """Return the group of each input, or None if the groups are consecutive."""
        if self.group_index is None:
            return None
        index, width = self.group_index.read(), self.shape[-1]
        in_order = np.arange(width) // (self.group_size or width)
        # compressed-tensors fills an index that it does not use with -1.
        return None if (index == in_order).all() or (index == -1).all() else index

    def blocks(self, sizes: Sequence[int]) -> Blocks:
        index = self.shuffled_groups()
        if index is None:
            return regroup(self.shape[-1], self.group_size, sizes)
        for _, tensor, message in self._index_faults():
            raise tensor.error(message)
        return regroup_by(index, sizes)

    def input_order(self) -> NDArray[np.intp] | None:
        return self.blocks(GROUP_SIZES).order

    def read(self) -> Int4Weights | list[Int4Weights]:
        blocks, matrices = self.blocks(GROUP_SIZES), []
        for band in self.matrices():
            codes, scales, zeros = self._in_blocks(band, blocks)
            nibbles = codes.view(ml_dtypes.uint4)
            matrices.append(pack_int4(nibbles, scales, zeros, group_size=blocks.size))
        return matrices if len(self.shape) == 3 else matrices[0]

    def values(self, band: Band, dtype: str, worker: Worker) -> NDArray[Any]:
        """Decode each code less its zero point as an INT8 element, whose unit is 1/64.

        Unlike `dequantize_int4`, that cast writes any dtype and runs on a GPU too.
        """
        blocks = self.blocks(CHOICES["block"])
        codes, scales, zeros = self._in_blocks(band, blocks)
        levels = codes - zeros.repeat(blocks.size, axis=1)[:, : codes.shape[1]]
        recipe = Recipe("int8", INT8, blocks.size, "free")
        q = Quantized(recipe, levels.shape, levels, scales.astype(np.float32) * np.float32(64))
        return blocks.scattered(decoded(q, dtype, worker))

    def faults(self) -> Faults:
        yield from super().faults()
        yield from self._index_faults()

    def _in_blocks(self, band: Band, blocks: Blocks) -> tuple[Bytes, NDArray[Any], Bytes]:
        """Return a band's codes in their places, and each block's scale and zero point."""
        zeros = self.zero_points(band).take(blocks.groups, axis=1)
        scales = self.group_scales(band).take(blocks.groups, axis=1)
        return blocks.gathered(self.codes(band), zeros), scales, zeros

    def _index_faults(self) -> Faults:
        index = self.shuffled_groups()
        if self.group_index and index is not None:
            for group in index[(index < 0) | (index >= self.groups)][:1]:
                message = f"names group {group}; expected 0 to {self.groups - 1}"
                yield INVALID_GROUP_INDEX, self.group_index, message

    def along_inputs(self, tensor: StoredTensor, band: Band) -> Bytes:
        """Read a band of a tensor whose words each hold eight inputs of one output, low first."""
        words = self.rows_of(tensor, band)
        tiles, shape = words.view(np.uint8)[:, None, None], (len(words), self.shape[-1])
        return np.asarray(unpack(tiles, shape, dtype="uint4", threads=1)).view(np.uint8)

    def along_outputs(
        self, tensor: StoredTensor, band: Band, order: Sequence[int] = IN_ORDER
    ) -> Bytes:
        """Read a band of a tensor whose words each hold eight outputs, in `order` from bit 0."""
        first, last = band.rows[0] // PER_WORD, band.rows[-1] // PER_WORD
        words = self.words_of(tensor, Band(band.expert, range(first, last + 1)))
        planes = transpose(words[..., None].view(np.uint8), (2, 0, 1), threads=1)
        codes = np.empty((len(words), PER_WORD, words.shape[1]), np.uint8)
        for plane, low, high in zip(planes, order[0::2], order[1::2], strict=True):
            np.bitwise_and(plane, 15, out=codes[:, low])
            np.right_shift(plane, 4, out=codes[:, high])
        rows = codes.reshape(-1, words.shape[1])[band.rows[0] - first * PER_WORD :: band.rows.step]
        return rows[: len(band.rows)]

    def words_of(self, tensor: StoredTensor, band: Band) -> NDArray[np.int32]:
        """Read rows of a tensor that has a row for every eight outputs."""
        height = word_count(self.whole_shape[-2])
        return read_rows(tensor, self.experts, height, band, self.is_transposed)


def word_count(codes: int) -> int:
    return -(-codes // PER_WORD)


def group_count(width: int, group_size: int) -> int:
    return -(-width // (group_size or width))


def group_size_of(width: int, groups: int, declared: Iterable[Any], scales: StoredTensor) -> int:
    """Find the size of a group. A short last one hides it, so the config's sizes come first."""
    sizes = [size for size in declared if type(size) is int and size > 0]
    guesses = [1 << power for power in range(20)]
    guesses = [width // groups] if width % groups == 0 else guesses
    for size in sizes or (guesses if groups > 1 else ()):
        if group_count(width, size) == groups:
            return size
    if groups == 1:
        return WHOLE
    expected = f"groups of {' or '.join(map(str, sizes))}" if sizes else "any usual group"
    raise scales.error(f"has {groups} scales for {width} inputs, which does not fit {expected}")


def packed_beside(
    scales: StoredTensor, checkpoint: Checkpoint
) -> tuple[str, StoredTensor, StoredTensor] | None:
    """Return the module, codes and zero points of a tensor that is named like GPTQ's scales.

    AWQ uses the same three names, so only the shapes tell the two apart.
    """
    module, _, suffix = scales.name.rpartition(".")
    if suffix != "scales" or len(scales.shape) != 2 or scales.dtype not in FLOAT_DTYPES:
        return None
    codes, zeros = (checkpoint.tensors.get(f"{module}.{name}") for name in ("qweight", "qzeros"))
    return (module, codes, zeros) if codes and zeros and codes.nbytes and codes.shape else None


def has_layout(tensor: StoredTensor | None, *shape: int) -> bool:
    """Tell whether a tensor is there, and has words of this shape."""
    return tensor is not None and (tensor.dtype, tensor.shape) == ("I32", shape)
