"""Weights in the order that `matmul` reads them."""

import math
import sys
from typing import Any

import numpy as np

from blockquant_spec import Grouped, Int4Weights, Quantized, Recipe
from blockquant_spec._support import matmul_arguments
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec.casts.partition import member_offsets
from blockquant_spec.records.int4_weights import array_layouts

from ._arrays import resolve_input
from ._arrays.base import ArrayBackend, Stream
from ._graph.outputs import Outputs
from ._graph.weights import weights_storage
from ._native import operands
from ._native.call import Call
from ._native.library import CData, Struct, check, ffi, lib
from ._native.signatures import BUFFERS
from .casts import quantize

Unpacked = Quantized | Grouped | Int4Weights

_new_prepacked = Struct("bq_prepacked")


class PackedWeights:
    """Weights that `prepack` has arranged for `matmul` on one kind of device.

    The arrangement is a cache, which may change between versions. So a pickle or a copy holds the
    unpacked weights, and packs them again.

    Attributes:
        shape: (N, K), or (experts, N, K).
        recipe: The `Recipe` of the weights, or None for int4.
        device: Where they are: "cpu", or a GPU such as "cuda:0".
        nbytes: The bytes that they take.
    """

    def __init__(self, q: Unpacked, call: Call, data: Array = None) -> None:
        """Allocate room for q, unless `data` is that room. Programs call `prepack` instead."""
        self._described = weights = matmul_arguments.describe_weights(q)
        self.shape: tuple[int, ...] = (weights.outputs, weights.inputs)
        if weights.experts is not None:
            self.shape = (weights.experts, *self.shape)
        self.recipe: Recipe | None = weights.recipe
        self.device: str = call.backend.name

        # The struct does not keep its recipe alive.
        self._recipe_struct = operands.recipe_struct(self.recipe) if self.recipe else None
        self._struct = struct = _new_prepacked(
            backend=lib.BQ_CUDA if call.overrides.card else call.context.backend,
            group_size=weights.group_size or 0,
            experts=1 if weights.experts is None else weights.experts,
            rows=weights.outputs,
            cols=weights.inputs,
            hadamard=weights.hadamard_signs is not None,
            hadamard_signs=weights.hadamard_signs or 0,
        )
        if self._recipe_struct:
            struct.recipe = self._recipe_struct
        size = ffi.new("int64_t *")
        check(lib.bq_prepacked_size(struct, size))
        self.nbytes: int = size[0]
        self._data, struct.data = call.output("the packed weights", data, (self.nbytes,), "uint8")
        struct.data_bytes = self.nbytes

        self._storage = weights_storage(q)
        # Layers of one shape and format share their prepared calls. A string keeps its hash, and an
        # interned one is compared by its address.
        self._layout = sys.intern(repr((self._storage, self.device, struct.backend)))
        self._outputs = None
        if not isinstance(q, Int4Weights):
            parts = q.partition if isinstance(q, Grouped) else None
            self._outputs = Outputs([q.geometry], q.shape, parts)

    def __repr__(self) -> str:
        name = self.recipe.name if self.recipe else "int4"
        return f"PackedWeights({name!r}, shape={self.shape}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return prepack, (self.unpack(),)

    @shares_arguments_with(quantize)
    def unpack(self, *, stream: Stream = None, threads: int | None = None) -> Unpacked:
        """Undo `prepack`.

        Args:
            self: The packed weights.

        Returns:
            Weights of the class, direction, scale layout and bytes that were packed.
        """
        _, backend = resolve_input("the packed weights", self._data, stream)
        call, weights = Call("unprepack", backend, threads), self._described
        q: Unpacked
        if self._outputs:
            q = self._empty_result(self._outputs, call)
            call.run(lib.bq_unprepack, self._struct, operands.quantized_struct(call, "q", q))
        else:
            shape, group_size = (weights.outputs, weights.inputs), weights.group_size or 0
            q = _empty_int4(backend, shape, group_size)
            call.run(lib.bq_unprepack_int4, self._struct, operands.int4_struct(call, q))
        return q

    def _empty_result(self, outputs: Outputs, call: Call) -> Quantized | Grouped:
        known = self._member_table(outputs) if outputs.parts else {}
        arrays = [
            call.backend.upload(known[array.name])
            if array.name in known
            else call.backend.empty(array.shape, array.dtype, zeroed=outputs.parts is not None)
            for array in outputs.specs()
        ]
        return outputs.results_from(arrays)

    def _member_table(self, outputs: Outputs) -> dict[str, Array]:
        """Return a group's offsets and sizes, which follow from its experts' one shape."""
        experts, rows, cols = self.shape
        if outputs.geometries[0].direction != "row":
            rows, cols = cols, rows
        member = outputs.geometries[0].resized(rows, cols)
        scale_bytes = np.dtype(member.scales_dtype).itemsize
        return {
            "data_offsets": member_offsets([math.prod(member.data_shape)] * experts, 1),
            "scale_offsets": member_offsets(
                [math.prod(member.scales_shape)] * experts, scale_bytes
            ),
            "member_rows": np.full(experts, rows, np.int64),
            "member_cols": np.full(experts, cols, np.int64),
        }


BUFFERS[PackedWeights] = "{0}._layout", "{0}._struct.data"


def _empty_int4(backend: ArrayBackend, shape: tuple[int, int], group_size: int) -> Int4Weights:
    if not backend.on_gpu:
        return Int4Weights.empty(shape, group_size)
    arrays = (backend.empty(*layout) for layout in array_layouts(shape, group_size))
    return Int4Weights.of(shape, group_size, *arrays)


@shares_arguments_with(quantize)
def prepack(q: Unpacked, *, stream: Stream = None, threads: int | None = None) -> PackedWeights:
    """Arrange weights for `matmul`, on the device where they are.

    Args:
        q: The [N, K] weights: a `Quantized` in any direction and scale layout, a `Grouped` whose
            experts have one shape, or `Int4Weights`. One of direction "col" or "transpose" stands
            for the transpose of the matrix that was quantized.

    Returns:
        The packed weights, which share no memory with q.
    """
    matmul_arguments.describe_weights(q)
    _, backend = resolve_input("q.data", q.data, stream)
    return packed_by(Call("prepack", backend, threads), q)


def already_packed(like: Unpacked, data: Array) -> PackedWeights:
    """Wrap the bytes that `prepack` made, on this kind of device, of weights like these."""
    _, backend = resolve_input("the packed weights", data, None)
    return PackedWeights(like, Call("prepack", backend, None), data)


def packed_by(call: Call, q: Unpacked) -> PackedWeights:
    """Prepack weights, which must be on the call's device."""
    source: CData
    if isinstance(q, Int4Weights):
        function, source = lib.bq_prepack_int4, operands.int4_struct(call, q)
    else:
        function, source = lib.bq_prepack, operands.quantized_struct(call, "q", q)
    packed = PackedWeights(q, call)
    call.run(function, source, packed._struct)
    return packed
