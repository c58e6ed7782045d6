"""Finds which rows of a checkpoint's quantized layers make up each parameter of a model.

transformers renames, joins, splits and reorders tensors as it loads them. We give its own
converters narrow tensors of row numbers in place of the weights, and read off where each row went.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import core_model_loading as loading

from ...checkpoints.dialects import QuantizedLayer
from ...checkpoints.experts import Restacked
from ...checkpoints.layers import Band, Layer
from ...checkpoints.loaders.meta_model import routes_of
from ..layers import experts, linear
from .selection import rewritten_weights

# A row's two labels are 2r and 2r + 1, so that anything done along the row shows.
_LABELS = 2


class Matrix(NamedTuple):
    """A matrix whose rows are those of some quantized layers, one after another."""

    parts: list[QuantizedLayer]
    order: NDArray[np.intp] | None = None  # each row's place among those, unless they are in order


class Destination(NamedTuple):
    """Where some of the files' layers go."""

    layers: list[Layer]
    # For each parameter that they fill, its matrix or each expert's. None if they must be decoded.
    parameters: dict[str, list[Matrix]] | None


def destinations(
    model: Any, layers: Mapping[str, Layer], dense_names: Sequence[str]
) -> Iterator[Destination]:
    """Follow every layer into a model that is on the meta device.

    A layer that the model has no place for fills no parameter.
    """
    names = sorted([*layers, *dense_names], key=loading.dot_natural_key)
    sources: dict[str | None, dict[str, str | None]] = {}
    converters: dict[str | None, Any] = {}
    for name, target, converter, pattern in routes_of(model, names):
        sources.setdefault(target, {})[name] = pattern
        converters.setdefault(target, converter)

    dense = _needed_dense(model)
    for target, patterns in sources.items():
        own = [layers[name] for name in patterns if name in layers]
        if not own:
            continue
        if target is None:
            yield Destination(own, {})
            continue
        converter = converters[target]
        if len(own) < len(patterns) or (converter is None and len(own) > 1):
            found = None
        elif converter is None or len(own[0].shape) == 3:
            found = _as_it_is(own, target, converter)
        else:
            found = _converted(own, patterns, target, copy.deepcopy(converter), model)
        is_turned = own[0].outputs_last
        fits = found and all(_fits(model, name, each, is_turned) for name, each in found.items())
        yield Destination(own, found if fits and not dense.intersection(found or ()) else None)


def _needed_dense(model: Any) -> set[str]:
    """Name the parameters that are tied to others, or that the model writes to."""
    tied, rewritten = model.all_tied_weights_keys, rewritten_weights(model)
    written = (name for name, parameter in model.named_parameters() if id(parameter) in rewritten)
    return {*tied, *tied.values(), *written}


def _as_it_is(layers: list[Layer], target: str, converter: Any) -> dict[str, list[Matrix]] | None:
    """Place a layer whole. A transpose changes nothing, since its rows are always its outputs."""
    operations = converter.operations if converter else []
    if len(layers) > 1 or not all(isinstance(each, loading.Transpose) for each in operations):
        return None
    (layer,) = layers
    if isinstance(layer, QuantizedLayer):
        return {target: [Matrix([layer.part(layer.name, band)]) for band in layer.matrices()]}
    assert isinstance(layer, Restacked)
    members: Any = layer.members
    if not all(isinstance(member, QuantizedLayer) for own in members for member in own):
        return None
    rows, count = np.arange(layer.shape[1]), len(members[0])
    order = rows.reshape(count, -1).T.ravel() if layer.is_interleaved and count > 1 else None
    return {target: [Matrix(own, order) for own in members]}


def _converted(
    layers: list[Any], patterns: dict[str, str | None], target: str, converter: Any, model: Any
) -> dict[str, list[Matrix]] | None:
    starts = np.cumsum([0, *(layer.shape[0] for layer in layers)])
    labels = torch.arange(_LABELS * starts[-1], device="cpu").view(-1, _LABELS)
    for layer, own in zip(layers, labels.split(np.diff(starts).tolist()), strict=True):
        converter.add_tensor(target, layer.name, patterns[layer.name], own)
    try:
        results = converter.convert(target, model=model, config=model.config)
    except Exception:  # It needs the weights' own width, so it does more than move their rows.
        return None
    found = {}
    for name, result in results.items():
        moved: Tensor = result[0] if isinstance(result, list) else result
        module = model.get_submodule(name.rpartition(".")[0])
        if moved.ndim == 3 and experts.stacks_of(module) and experts.has_outputs_last(module):
            moved = moved.mT
        rows = moved[..., :1] // _LABELS
        if moved.ndim not in (2, 3) or not torch.equal(moved, labels[rows[..., 0]]):
            return None
        matrices = rows.reshape(-1, moved.shape[-2]).numpy()
        found[name] = [_matrix_of(own, layers, starts) for own in matrices]
    return found


def _matrix_of(rows: NDArray[Any], layers: list[QuantizedLayer], starts: NDArray[Any]) -> Matrix:
    """Return the matrix that has these rows of all the layers, numbered through."""
    owners = np.searchsorted(starts, rows, side="right") - 1
    parts, order, taken = [], np.empty(len(rows), np.intp), 0
    for owner in dict.fromkeys(owners.tolist()):
        own = rows[owners == owner] - starts[owner]
        step = max(1, int(np.gcd.reduce(own - own.min())))
        window = range(own.min(), own.max() + 1, step)
        parts.append(layers[owner].part(layers[owner].name, Band(0, window)))
        order[owners == owner] = taken + (own - window.start) // step
        taken += len(window)
    return Matrix(parts, None if np.array_equal(order, np.arange(taken)) else order)


def _fits(model: nn.Module, name: str, matrices: list[Matrix], is_turned: bool) -> bool:
    """Tell whether a parameter has these matrices' shape, and belongs to a module that we run.

    `is_turned` says that the files took the matrices for a linear layer's of [K, N].
    """
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    shape = tuple(getattr(module, attribute).shape)
    if attribute in experts.stacks_of(module):
        count, *shape = shape  # type: ignore[assignment]
        shape = tuple(shape[::-1] if experts.has_outputs_last(module) else shape)
    elif attribute == "weight" and linear.outputs_last(module) == is_turned:
        count, shape = 1, shape[::-1] if is_turned else shape
    else:
        return False
    return count == len(matrices) and all(
        (_height(matrix), part.shape[-1]) == shape for matrix in matrices for part in matrix.parts
    )


def _height(matrix: Matrix) -> int:
    parts, order = matrix
    return sum(part.shape[0] for part in parts) if order is None else len(order)
