"""Turns quantized matrices into the fewest packed products that compute a layer."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import blockquant as bq

from ..layers.packed import PackedMatrix, PackedProduct, SeparateExperts


class Part(NamedTuple):
    """Some rows of a matrix, and the input that each of their columns meets if out of order."""

    q: Any
    input_order: NDArray[np.intp] | None = None


class Rows(NamedTuple):
    """A matrix in parts, and each row's place among theirs if out of order."""

    parts: Sequence[Part]
    order: NDArray[np.intp] | None = None


def packed_matrix(matrix: Rows, inputs: int, device: torch.device) -> PackedProduct:
    """Pack the weights of a linear layer."""
    (matrix,) = _joined([matrix])
    parts = [PackedMatrix(q.to(device), _index(order, device)) for q, order in matrix.parts]
    return PackedProduct(parts, inputs, _index(matrix.order, device))


def packed_experts(matrices: Sequence[Rows], inputs: int, device: torch.device) -> nn.Module:
    """Pack a stack of experts, as one launch for each part if they are all alike."""
    first, *others = matrices = _joined(matrices)
    is_plain = all(part.input_order is None for matrix in matrices for part in matrix.parts)
    if is_plain and all(np.array_equal(other.order, first.order) for other in others):  # type: ignore[arg-type]
        with suppress(TypeError, ValueError):  # `stack` refuses int4, and experts that differ.
            columns = zip(*(matrix.parts for matrix in matrices), strict=True)
            stacks = [bq.stack([part.q for part in parts]) for parts in columns]
            packed = [PackedMatrix(stack.to(device)) for stack in stacks]
            return PackedProduct(packed, inputs, _index(first.order, device))
    return SeparateExperts([packed_matrix(matrix, inputs, device) for matrix in matrices])


def _joined(matrices: Sequence[Rows]) -> Sequence[Rows]:
    """Make one part of each matrix's parts, if that can be done for every matrix."""
    joined = []
    for parts, order in matrices:
        first = parts[0].input_order
        if len(parts) == 1 or not all(np.array_equal(p.input_order, first) for p in parts):  # type: ignore[arg-type]
            return matrices
        try:
            joined.append(Rows([Part(bq.concatenate([part.q for part in parts]), first)], order))
        except ValueError:  # Their formats or tensor scales differ.
            return matrices
    return joined


def _index(order: NDArray[np.intp] | None, device: torch.device) -> Tensor | None:
    return None if order is None else torch.tensor(order, device=device)
