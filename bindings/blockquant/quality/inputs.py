"""Measures the inputs of a model's layers over a text."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from .models import Model
from .products import Place, Products

# A few tokens say little of an expert's channels, so each channel starts as if it had seen this
# many tokens of the median channel's size.
_PRIOR_TOKENS = 8


@dataclass
class Inputs:
    """What one matrix has been multiplied by."""

    tokens: torch.Tensor
    squares: torch.Tensor  # each channel's sum
    amax: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor) -> "Inputs":
        # Llama 4 gives every token to every expert, as zeros if it is not routed there.
        tokens = rows.any(dim=1).sum()
        return cls(tokens, rows.float().square().sum(dim=0).double(), rows.abs().amax().float())

    def __add__(self, other: "Inputs") -> "Inputs":
        amax = torch.maximum(self.amax, other.amax)
        return Inputs(self.tokens + other.tokens, self.squares + other.squares, amax)

    def importance(self) -> NDArray[np.float32]:
        """Estimate each channel's mean square."""
        squares, tokens = self.squares.cpu().numpy(), int(self.tokens)
        prior = _PRIOR_TOKENS * np.median(squares) / tokens
        return ((squares + prior) / (tokens + _PRIOR_TOKENS)).astype(np.float32)


def measure_inputs(model: Model, windows: Iterable[list[int]]) -> dict[str, dict[int, Inputs]]:
    """Return the inputs of each parameter's matrices, but for those that no token reached."""
    seen: dict[Place, Inputs] = {}

    def visit(place: Place, rows: torch.Tensor) -> torch.Tensor:
        if len(rows):
            new = Inputs.of(rows)
            seen[place] = seen[place] + new if place in seen else new
        return rows

    products = Products(model.module, visit)
    for window in windows:
        with products:
            model.run(window)
    result: dict[str, dict[int, Inputs]] = defaultdict(dict)
    for place, inputs in seen.items():
        if not inputs.squares.isfinite().all():
            raise ValueError(
                f"{model.checkpoint.path} cannot be calibrated: in {model.dtype}, the inputs of "
                f"{place.parameter} overflow or hold NaN"
            )
        if inputs.tokens:
            result[place.parameter][place.expert] = inputs
    return dict(result)
