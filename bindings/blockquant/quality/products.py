"""Sees the inputs of each product with a model's weights, and can replace them.

A hook on a module would miss the experts of a stack, and models that read a layer's weight without
calling the layer. So products are caught as torch makes them, and a weight is known by its address.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = {torch.nn.functional.linear, torch.Tensor.__matmul__} | {
    getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("matmul", "mm", "bmm")
}


class Place(NamedTuple):
    """One matrix of a model. A parameter that is not a stack has only expert 0."""

    parameter: str
    expert: int


class Products(TorchFunctionMode):  # type: ignore[misc]
    """Within its block, `visit` gets each matrix's inputs as rows, and returns the rows to use."""

    def __init__(self, module: Any, visit: Callable[[Place, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._visit = visit
        self._places = {
            _identity(matrix): Place(name, expert)
            for name, weight in module.named_parameters()
            if weight.ndim in (2, 3)
            for expert, matrix in enumerate(weight if weight.ndim == 3 else [weight])
        }

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _PRODUCTS and len(args) >= 2 and min(args[0].ndim, args[1].ndim) >= 2:
            left, right, *others = args
            if self._holds_weights(right):
                left = self._visited(right, left)
            elif self._holds_weights(left):
                right = self._visited(left, right.mT).mT
            args = left, right, *others
        return function(*args, **kwargs or {})

    def _holds_weights(self, operand: torch.Tensor) -> bool:
        return _identity(operand) in self._places

    def _visited(self, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if weight.ndim == 2:
            rows = self._visit(self._places[_identity(weight)], x.flatten(0, -2))
            return rows.reshape(x.shape)
        if weight.ndim == 3 and weight.shape[:-2] == x.shape[:-2]:
            return torch.stack(list(map(self._visited, weight, x)))
        return x


def _identity(matrices: torch.Tensor) -> tuple[int, int]:
    """Tell the first of some matrices from any other, and from a part of itself."""
    return matrices.data_ptr(), matrices.shape[-2] * matrices.shape[-1]
