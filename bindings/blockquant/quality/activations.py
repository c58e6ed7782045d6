"""Rounds layers' inputs as a server would, where a checkpoint declares that they are quantized."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from blockquant_spec import E4M3, RECIPES, Recipe

from .. import casts
from ..checkpoints.dialects import QuantizedLayer, declaration
from .models import Model
from .products import Place

Rounding = Callable[[torch.Tensor], torch.Tensor]

# The recipe for the inputs of a layer of each format, if its scales are found as they come.
_DYNAMIC = {
    "mxfp4": RECIPES["mxfp4:compressed-tensors"],
    "mxfp6_e2m3": RECIPES["mxfp6_e2m3:compressed-tensors"],
    "mxfp8": RECIPES["mxfp8:compressed-tensors"],
    "fp8_128x128": RECIPES["fp8_1x128:fp32"],
}
_FP8_BY_TOKEN = ("fp8_channel", "fp8_tensor")


class Activations:
    """The rounding of each matrix's inputs.

    Attributes:
        layers: How many layers have one.
    """

    def __init__(self, model: Model, threads: int | None) -> None:
        self._threads = threads
        self._roundings: dict[Place, Rounding] = {}
        self.layers = 0
        declared = declaration(model.checkpoint)
        if declared.dialect and declared.dialect.has_static_inputs(declared.section) is False:
            return
        dynamic = set(_dynamic_inputs(declared.section))
        for layer in model.layers:
            found = {
                place: rounding
                for expert, _ in layer.matrices()
                if (rounding := self._rounding(layer, expert, dynamic))
                for place in model.places_of(layer, expert)
            }
            self._roundings |= found
            self.layers += bool(found)

    def visit(self, place: Place, rows: torch.Tensor) -> torch.Tensor:
        rounding = self._roundings.get(place)
        return rounding(rows.contiguous()).to(rows.dtype) if rounding and len(rows) else rows

    def _rounding(
        self, layer: QuantizedLayer, expert: int, dynamic: set[tuple[Any, Any]]
    ) -> Rounding | None:
        scale = layer.input_scale and float(layer.factor(layer.input_scale, expert, divides=False))
        if scale and layer.format == "nvfp4":
            return self._blocks(RECIPES["nvfp4"], scale * RECIPES["nvfp4"].full_range)
        if scale and layer.format.startswith("fp8"):
            return lambda rows: _fp8(rows, scale)
        recipe = _DYNAMIC.get(layer.format)
        if recipe and (recipe.element.bits, recipe.block) in dynamic:
            return self._blocks(recipe, None)
        if layer.format in _FP8_BY_TOKEN and (8, None) in dynamic:
            return _fp8_by_token
        return None

    def _blocks(self, recipe: Recipe, amax: float | None) -> Rounding:
        def rounding(rows: torch.Tensor) -> torch.Tensor:
            q = casts.quantize(rows, recipe, amax=amax, threads=self._threads)
            return casts.dequantize(q, "float32", threads=self._threads)

        return rounding


def _fp8(rows: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    scaled = (rows.float() / scale).clamp(-E4M3.max_value, E4M3.max_value)
    return scaled.to(torch.float8_e4m3fn).float() * scale


def _fp8_by_token(rows: torch.Tensor) -> torch.Tensor:
    scales = rows.float().abs().amax(dim=1, keepdim=True) / E4M3.max_value
    return _fp8(rows, scales.clamp(min=torch.finfo(torch.float32).tiny))


def _dynamic_inputs(section: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the bits and the block of each float format that a config declares for inputs."""
    if section.get("activation_scheme") == "dynamic":
        yield from ((8, 128), (8, None))
    groups = section.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"input_activations": {"dynamic": True, "type": "float", "num_bits": int(bits)}}:
                block = group["input_activations"].get("group_size")
                yield bits, block if isinstance(block, int) else None
