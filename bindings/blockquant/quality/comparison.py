"""Runs two models over the same windows, and with them any mixtures of the two."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from .activations import Activations
from .kinds import Kind
from .models import Model
from .products import Products
from .scores import Score


def compare(
    source: Model,
    quantized: Model,
    activations: Activations | None,
    kinds: Sequence[Kind],
    windows: Iterable[list[int]],
) -> tuple[Score, list[Score]]:
    """Score the quantized model, and the source with each kind of layer taken from that model."""
    whole, by_kind = Score(), [Score() for _ in kinds]
    parameters = [_parameters(quantized, kind) for kind in kinds]
    # A weight is known by its address, so its inputs are rounded in whichever model holds it.
    rounding = None
    if activations and activations.layers:
        rounding = Products(quantized.module, activations.visit)
    for window in windows:
        expected = _logits(source, window, None)
        whole.add(expected, _logits(quantized, window, rounding), window)
        for score, names in zip(by_kind, parameters, strict=True):
            with _borrowing(source, quantized, names):
                score.add(expected, _logits(source, window, rounding), window)
    return whole, by_kind


def _logits(model: Model, window: list[int], rounding: Products | None) -> torch.Tensor:
    with rounding or nullcontext():
        logits = model.run(window).logits[0]
    if not logits.amax(dim=1).isfinite().all():
        raise ValueError(f"{model.checkpoint.path} predicts NaN or Inf when run in {model.dtype}")
    return logits


def _parameters(model: Model, kind: Kind) -> set[str]:
    return {place.parameter for layer in kind.layers for place in model.places_of(layer, 0)}


@contextmanager
def _borrowing(model: Model, lender: Model, names: Collection[str]) -> Iterator[None]:
    own = {name: model.module.get_parameter(name).data for name in names}
    try:
        for name in names:
            model.module.get_parameter(name).data = lender.module.get_parameter(name).data
        yield
    finally:
        for name, data in own.items():
            model.module.get_parameter(name).data = data
