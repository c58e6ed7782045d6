"""compressed-tensors, which llm-compressor writes, and transformers, vLLM and SGLang load."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

from blockquant_spec import RECIPES

from ..._io.tensor_files import Entry, StoredTensor
from ..experts import Form, block_of
from ..sources import Checkpoint
from ._base import FP8_CACHE, Declaration, Dialect, Layout, QuantizedLayer, Scheme, entry
from ._blocks import BlockLayout
from ._groups import WHOLE
from ._integers import IntegerLayer
from ._pack_quantized import PackedLayout, packed_layer
from ._tiles import TileLayer, TileLayout, tile_layer

_BLOCKS = (
    BlockLayout(
        RECIPES["nvfp4:compressed-tensors"],
        ".weight_packed",
        tensor_scale=".weight_global_scale",
        input_scale=".input_global_scale",
        scalar_shape=(1,),
    ),
    BlockLayout(RECIPES["mxfp4:compressed-tensors"], ".weight_packed"),
    BlockLayout(RECIPES["mxfp6_e2m3:compressed-tensors"], ".weight_packed"),
    BlockLayout(RECIPES["mxfp8:compressed-tensors"], ".weight", "F8_E4M3"),
)
# transformers rounds these scales to the model's dtype, which leaves powers of two as they are.
_FP8 = TileLayout((128, 128), RECIPES["fp8_128x128"], "_scale", ".input_scale")
_SPANNING = ((1, WHOLE), (WHOLE, WHOLE))  # the strategies "channel" and "tensor"
_INT4 = [
    PackedLayout(size, searches=searches, is_strict=size != 128)
    for searches in (False, True)
    for size in (128, 64, 32)
]

_BLOCK_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    methods = ("compressed-tensors",)
    marks = (
        "weight_packed",
        "weight_scale",
        "weight_global_scale",
        "weight_zero_point",
        "weight_g_idx",
    )
    layouts = (*_BLOCKS, _FP8, *_INT4)

    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        if not scales.name.endswith(".weight_scale"):
            return None
        for layout in _BLOCKS:
            if layer := layout.layer_at(self.name, scales, checkpoint):
                return layer
        groups = _arguments(section, "weights")
        sizes = [weights.get("group_size") for weights in groups if weights.get("type") == "int"]
        if packed := packed_layer(self.name, scales, checkpoint, sizes):
            return packed
        prefix, tensors = scales.name.removesuffix("weight_scale"), checkpoint.tensors
        codes, input_scale = tensors.get(f"{prefix}weight"), tensors.get(f"{prefix}input_scale")
        tiles = [
            weights.get("block_structure") or (1, weights.get("group_size"))
            for weights in groups
            if (weights.get("type"), weights.get("num_bits")) == ("float", 8)
        ]
        return tile_layer(self.name, checkpoint, codes, scales, input_scale, tiles)

    def check_config(self, declared: Declaration) -> None:
        if declared.section.get("transform_config"):
            raise declared.error("has a transform_config; rotated weights are not read")
        sparsity = declared.section.get("sparsity_config")
        if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
            raise declared.error(f"stores weights as {sparsity['format']!r}, which is not read")
        for weights in _arguments(declared.section, "weights"):
            kind, bits = weights.get("type"), weights.get("num_bits")
            if kind not in (None, "float") and (kind, bits) != ("int", 4):
                raise declared.error(f"has {bits}-bit {kind} weights; of integers, 4 bits are read")

    def has_static_inputs(self, section: dict[str, Any]) -> bool | None:
        kinds = {inputs.get("dynamic") for inputs in _arguments(section, "input_activations")}
        return True if kinds and kinds <= {False, "local"} else None

    def layout_keeping(self, layer: QuantizedLayer) -> Layout | None:
        layout: Layout
        if isinstance(layer, TileLayer) and (all(layer.tile) or layer.tile in _SPANNING):
            layout = replace(_FP8, tile=layer.tile, recipe=None)
        elif isinstance(layer, IntegerLayer):
            layout = PackedLayout(layer.group_size, layer.is_symmetric())
        else:
            return super().layout_keeping(layer)
        return layout if layout.can_keep(layer) else None

    def experts_as(self, form: Form, model_type: str) -> Literal["matrices", "always"]:
        # transformers gives Llama 4 a module for each expert whenever it sees this dialect.
        return "always" if model_type.startswith("llama4") else "matrices"

    def cache_scale(self, attention: str, letter: str) -> Entry:
        return entry(f"{attention}{letter}_scale", "F32", (1,))

    def config_files(self, scheme: Scheme) -> tuple[dict[str, Any], None]:
        sharing: dict[Hashable, list[str]] = defaultdict(list)
        for module, layout in scheme.layouts.items():
            sharing[layout.storage, module in scheme.static_inputs].append(module)
        # One group takes whatever no other names. transformers needs it first, and not for experts.
        ordered = sorted(sharing.values(), key=lambda group: -sum(not block_of(m) for m in group))
        groups = {}
        for index, modules in enumerate(ordered):
            if index == 0:
                heads = [head for head in scheme.heads if head in modules]
                targets = ["Linear", *map(_literal, heads)]
            else:
                targets = _targets(modules, scheme)
            is_static = modules[0] in scheme.static_inputs
            group = _group(scheme.layouts[modules[0]], is_static, scheme.dynamic_inputs)
            groups[f"group_{index}"] = {"targets": targets, **group}
        formats = {group["format"] for group in groups.values()}
        if scheme.dynamic_inputs and not any(g["input_activations"] for g in groups.values()):
            raise ValueError(
                "only MX and FP8 layers can have dynamic activations, and none is chosen; nvfp4 "
                "activations need --activations static and --calibrate"
            )
        section = {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "ignore": [_literal(name) for name in scheme.ignore],
            "config_groups": groups,
            "kv_cache_scheme": {**FP8_CACHE, "symmetric": True} if scheme.has_fp8_cache else None,
        }
        return section, None


def _arguments(section: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    """List what each group says of its "weights" or its "input_activations"."""
    groups = section.get("config_groups")
    values = groups.values() if isinstance(groups, dict) else ()
    found = (group.get(kind) for group in values if isinstance(group, dict))
    return [arguments if isinstance(arguments, dict) else {} for arguments in found]


def _literal(name: str) -> str:
    """Spell a module's name so that it is not taken for a regex."""
    return f"re:{re.escape(name)}$" if name.startswith("re:") else name


def _targets(modules: Sequence[str], scheme: Scheme) -> list[str]:
    """Name modules one by one, but a block's experts by a regex, as transformers needs."""
    targets = set()
    for module in modules:
        if block := block_of(module):
            targets |= {rf"re:{re.escape(name)}(\..*)?$" for name in scheme.names_of(block)}
        else:
            targets |= set(map(_literal, scheme.names_of(module)))
    return sorted(targets)


def _group(layout: Layout, is_static: bool, is_dynamic: bool) -> dict[str, Any]:
    """Describe a layout's weights and activations."""
    weights: dict[str, Any]
    static: dict[str, Any] | None
    if isinstance(layout, BlockLayout):
        recipe, format_name = layout.recipe, _BLOCK_FORMATS[layout.format]
        two_level = recipe.tensor_rule is not None
        weights = {
            "num_bits": recipe.element.bits,
            "type": "float",
            "strategy": "tensor_group" if two_level else "group",
            "group_size": recipe.block,
            "symmetric": True,
            "dynamic": False,
            "scale_dtype": "torch.float8_e4m3fn" if two_level else "torch.uint8",
        }
        static = {**weights, "dynamic": "local"}
        dynamic = None if two_level else {**weights, "dynamic": True}
    elif isinstance(layout, PackedLayout):
        format_name, static, dynamic = "pack-quantized", None, None
        weights = {
            "num_bits": 4,
            "type": "int",
            "strategy": "group" if layout.group_size else "channel",
            "group_size": layout.group_size or None,
            "symmetric": layout.is_symmetric,
            "dynamic": False,
        }
    else:
        assert isinstance(layout, TileLayout)
        format_name, (rows, columns) = "float-quantized", layout.tile
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
        static = {**fp8, "strategy": "tensor"}
        if columns == WHOLE:
            weights = {**fp8, "strategy": "channel" if rows else "tensor"}
            dynamic = {**fp8, "strategy": "token", "dynamic": True}
        else:
            weights = {**fp8, "strategy": "block", "block_structure": [rows, columns]}
            dynamic = {**fp8, "strategy": "group", "group_size": columns, "dynamic": True}
    inputs = static if is_static else dynamic if is_dynamic else None
    return {"format": format_name, "weights": weights, "input_activations": inputs}


DIALECT = CompressedTensors()
