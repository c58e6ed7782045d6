"""AutoAWQ's "gemm" packing. It is only read, since the name also promises a calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec._support.floats import Bytes

from ..._io.tensor_files import BAND_BYTES, StoredTensor
from ..layers import Band
from ..sources import Checkpoint
from ._base import Declaration, Dialect, QuantizedLayer
from ._integers import PER_WORD, IntegerLayer, group_size_of, has_layout, packed_beside

_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output in each nibble of a word
_AHEAD_BYTES = BAND_BYTES // 2


@dataclass(frozen=True, kw_only=True)
class _Layer(IntegerLayer):
    zeros: StoredTensor
    # The columns of words that were read ahead, by their range. The last band takes them away.
    ahead: dict[range, NDArray[np.int32]] = field(default_factory=dict, init=False, compare=False)

    def words_of(self, tensor: StoredTensor, band: Band) -> NDArray[np.int32]:
        """Read several bands' codes at once, since each input's few bytes take a system call."""
        if tensor is not self.origin:
            return super().words_of(tensor, band)
        (width, count), wanted = tensor.shape, band.rows
        held, words = self.ahead.popitem() if self.ahead else (range(0), None)
        if words is None or wanted[0] not in held or wanted[-1] not in held:
            words = None  # The old ones go before the new ones come.
            held = range(wanted[0], count)[: max(len(wanted), _AHEAD_BYTES // (4 * width))]
            words = tensor.runs(4 * held[0], 4 * len(held), 4 * count, width).view(np.int32)
        if wanted.stop < held.stop:
            self.ahead[held] = words
        return words[:, wanted.start - held.start : wanted.stop - held.start].T

    def codes(self, band: Band) -> Bytes:
        return self.along_outputs(self.origin, band, _ORDER)

    def zero_points(self, band: Band) -> Bytes:
        return self.along_outputs(self.zeros, band, _ORDER)


class Awq(Dialect):
    name = "awq"
    methods = ("awq",)
    marks = ("qweight", "qzeros")
    side_file = "quant_config.json"

    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        if not (found := packed_beside(scales, checkpoint)):
            return None
        module, codes, zeros = found
        (groups, rows), width = scales.shape, codes.shape[0]
        words, rest = divmod(rows, PER_WORD)
        if rest or not (has_layout(codes, width, words) and has_layout(zeros, groups, words)):
            return None
        declared = [section.get("group_size"), section.get("q_group_size")]
        return _Layer(
            name=f"{module}.weight",
            whole_shape=(rows, width),
            origin=codes,
            is_transposed=True,
            dialect=self.name,
            scales=scales,
            zeros=zeros,
            group_size=group_size_of(width, groups, declared, scales),
        )

    def section_in(self, side_file: dict[str, Any]) -> Any:
        return side_file if "w_bit" in side_file else None

    def check_config(self, declared: Declaration) -> None:
        declared.expect("bits", 4)
        declared.expect("w_bit", 4)
        declared.expect("version", "gemm")
        declared.expect("format", "gemm")

    def check_tensors(self, others: Sequence[StoredTensor]) -> None:
        for tensor in others:
            if tensor.name.endswith(".scales"):
                raise tensor.error(
                    "divides an activation, which only AWQ's own modules do, so it is not read"
                )


DIALECT = Awq()
