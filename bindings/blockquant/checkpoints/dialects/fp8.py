"""FP8 in tiles, as DeepSeek and Qwen publish it, with any MXFP4 experts that come beside it."""

from dataclasses import replace
from typing import Any, Literal

from blockquant_spec import RECIPES

from ..._io.tensor_files import StoredTensor
from ..experts import Form, block_of, form_of_model
from ..sources import Checkpoint
from ._base import Dialect, Layout, QuantizedLayer, Scheme, as_regex
from ._blocks import BlockLayout
from ._tiles import TileLayer, TileLayout, tile_layer

_FP8 = TileLayout((128, 128), RECIPES["fp8_128x128:fp32"], "_scale_inv")

# What follows a module's name in its scales, its codes and its input scale. Whatever their
# names suggest, all the scales multiply.
_NAMES = (
    (".weight_scale_inv", ".weight", (".activation_scale", ".input_scale")),
    ("_scale_inv", "", ("_activation_scale",)),  # a stack of experts
    (".scale", ".weight", ()),  # DeepSeek's own code
    (".qscale_weight", ".weight", (".qscale_act",)),  # Mistral's
)
# Other dialects have this name too, so it counts only under this one's config.
_PER_TENSOR_NAMES = (".weight_scale", ".weight", (".input_scale",))


class Fp8(Dialect):
    name = "fp8"
    methods = ("fp8", "mxfp8")
    marks = ("weight_scale_inv", "proj_scale_inv", "qscale_weight")
    layouts = (_FP8,)
    can_stack = True

    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        known = (*_NAMES, _PER_TENSOR_NAMES) if section else _NAMES
        names = next((names for names in known if scales.name.endswith(names[0])), None)
        if names is None:
            return None
        (suffix, codes, inputs), tensors = names, checkpoint.tensors
        module = scales.name.removesuffix(suffix)
        for recipe, dtype in (("mxfp4", "U8"), ("mxfp8", "F8_E4M3")):
            layout = BlockLayout(RECIPES[recipe], codes, dtype, suffix)
            if layer := layout.layer_at(self.name, scales, checkpoint):
                return layer
        input_scale = next(filter(None, (tensors.get(module + name) for name in inputs)), None)
        tiles = [section.get("weight_block_size")]
        found = tensors.get(module + codes)
        return tile_layer(self.name, checkpoint, found, scales, input_scale, tiles)

    def has_static_inputs(self, section: dict[str, Any]) -> bool | None:
        return {"static": True, "dynamic": False}.get(str(section.get("activation_scheme")))

    def layout_keeping(self, layer: QuantizedLayer) -> Layout | None:
        if not (isinstance(layer, TileLayer) and all(layer.tile)):
            return None
        layout = replace(_FP8, tile=layer.tile, recipe=None)
        return layout if layout.can_keep(layer) else None

    def experts_as(self, form: Form, model_type: str) -> Literal["stacks", "matrices"]:
        # Loaders take these tensors under the dense model's names, so some models need stacks.
        return "stacks" if form_of_model(model_type) else "matrices"

    def config_files(self, scheme: Scheme) -> tuple[dict[str, Any], None]:
        layouts = {m: each for m, each in scheme.layouts.items() if isinstance(each, TileLayout)}
        by_tile = {layout.tile: module for module, layout in layouts.items()}
        if len(by_tile) > 1:
            first, second = list(by_tile.values())[:2]
            raise ValueError(
                f"{first} is {layouts[first].format} and {second} is {layouts[second].format}, "
                f"but {self.name} has one tile for all; choose it with --recipe fp8_128x128"
            )
        # transformers asks about a whole block of experts, and servers about each one.
        blocks = set(map(block_of, scheme.ignore)) - set(map(block_of, layouts))
        ignore = sorted({*scheme.ignore, *filter(None, blocks)})
        section = {
            "quant_method": self.name,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(next(iter(by_tile))),
            "modules_to_not_convert": [as_regex(name) for name in ignore],
        }
        if all(layout.has_powers_of_two for layout in layouts.values()):
            section["scale_fmt"] = "ue8m0"
        return section, None


DIALECT = Fp8()
