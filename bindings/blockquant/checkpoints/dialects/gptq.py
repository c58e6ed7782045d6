"""AutoGPTQ's and GPTQModel's packing. It is only read, since the name promises a calibration."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockquant_spec._support.floats import Bytes

from ..._io.tensor_files import StoredTensor
from ..layers import Band
from ..roles import is_conv1d
from ..sources import Checkpoint
from ._base import Declaration, Dialect, Faults, QuantizedLayer
from ._integers import (
    MIDDLE,
    PER_WORD,
    IntegerLayer,
    group_size_of,
    has_layout,
    packed_beside,
    word_count,
)

_FORMAT_KEYS = ("checkpoint_format", "format")


@dataclass(frozen=True, kw_only=True)
class _Layer(IntegerLayer):
    zeros: StoredTensor
    zero_offset: int  # The first version of the format stores each zero point less 1.
    is_declared_symmetric: bool

    def codes(self, band: Band) -> Bytes:
        return self.along_inputs(self.origin, band)

    def zero_points(self, band: Band) -> Bytes:
        return (self.along_outputs(self.zeros, band) + np.uint8(self.zero_offset)) & np.uint8(15)

    def faults(self) -> Faults:
        yield from super().faults()
        if self.is_declared_symmetric:
            zeros = self.zero_points(self.matrices()[0])
            if (zeros == MIDDLE - 1 + 2 * self.zero_offset).all():
                message = (
                    f"gives every group the zero point {zeros.flat[0]}, and not {MIDDLE}, so the "
                    "config probably names the wrong checkpoint_format"
                )
                yield "shifted_zero_points", self.zeros, message


class Gptq(Dialect):
    name = "gptq"
    methods = ("gptq",)
    marks = ("qweight", "qzeros", "g_idx")
    side_file = "quantize_config.json"

    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        if not (found := packed_beside(scales, checkpoint)):
            return None
        module, codes, zeros = found
        index = checkpoint.tensors.get(f"{module}.g_idx")
        (groups, rows), width = scales.shape, codes.shape[0] * PER_WORD
        if not (
            has_layout(codes, codes.shape[0], rows)
            and has_layout(zeros, groups, word_count(rows))
            and (index is None or has_layout(index, width))
        ):
            return None
        is_shuffled = section.get("desc_act") and not section.get("static_groups") and groups > 1
        if is_shuffled and index is None:
            raise codes.error("has no g_idx, without which desc_act's groups are unknown")
        formats = [str(section.get(key)).lower() for key in _FORMAT_KEYS]
        return _Layer(
            name=f"{module}.weight",
            whole_shape=(rows, width),
            origin=codes,
            is_transposed=True,
            outputs_last=is_conv1d(checkpoint, module),
            dialect=self.name,
            scales=scales,
            zeros=zeros,
            group_index=index,
            group_size=group_size_of(width, groups, _group_sizes(section), scales),
            zero_offset=0 if "gptq_v2" in formats else 1,
            is_declared_symmetric=bool(section.get("sym", True)),
        )

    def section_in(self, side_file: dict[str, Any]) -> Any:
        return side_file if "bits" in side_file else None

    def check_config(self, declared: Declaration) -> None:
        declared.expect("bits", 4)
        for key in _FORMAT_KEYS:
            declared.expect(key, "gptq", "gptq_v2")
        declared.expect("is_marlin_format", False)
        if declared.section.get("rotation") or declared.section.get("adapter"):
            raise declared.error("has a rotation or an adapter, which is not read")


def _group_sizes(section: dict[str, Any]) -> list[Any]:
    """List the config's group size, and those that its `dynamic` gives to some layers."""
    dynamic = section.get("dynamic")
    parts = [section, *(dynamic.values() if isinstance(dynamic, dict) else ())]
    return [part.get("group_size") for part in parts if isinstance(part, dict)]


DIALECT = Gptq()
