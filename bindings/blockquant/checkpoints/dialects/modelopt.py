"""NVIDIA's ModelOpt, which TensorRT-LLM and vLLM load. NVFP4 is written; MX and FP8 are read."""

import re
from dataclasses import replace
from typing import Any

from blockquant_spec import RECIPES, __version__

from ..._io.tensor_files import Entry, StoredTensor
from ..sources import Checkpoint
from ._base import FP8_CACHE, Dialect, QuantizedLayer, Scheme, entry
from ._blocks import BlockLayout
from ._tiles import tile_layer

_NVFP4 = BlockLayout(
    RECIPES["nvfp4:modelopt"], ".weight", tensor_scale=".weight_scale_2", input_scale=".input_scale"
)
_READ = (
    _NVFP4,
    BlockLayout(RECIPES["mxfp4:modelopt"], ".weight", input_scale=".input_scale"),
    BlockLayout(RECIPES["mxfp8:modelopt"], ".weight", "F8_E4M3", input_scale=".input_scale"),
)
# A stack is a parameter, whose scales are its siblings: gate_up_proj_weight_scale, and so on.
_READ_STACKS = [
    replace(
        layout,
        codes="",
        scales="_weight_scale",
        tensor_scale=layout.tensor_scale and "_weight_scale_2",
        input_scale="_input_scale",
    )
    for layout in _READ
]
_WEIGHTS_ONLY = "W4A16_NVFP4"


class ModelOpt(Dialect):
    name = "modelopt"
    methods = ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
    own_key = "quant_algo"
    marks = ("weight_scale", "weight_scale_2", "pre_quant_scale", "svdquant_lora_a")
    side_file = "hf_quant_config.json"
    layouts = (_NVFP4,)

    def layer_at(
        self, scales: StoredTensor, checkpoint: Checkpoint, section: dict[str, Any]
    ) -> QuantizedLayer | None:
        if not scales.name.endswith("weight_scale"):
            return None
        prefix, tensors = scales.name.removesuffix("weight_scale"), checkpoint.tensors
        is_stack = prefix.endswith("_")
        name = prefix[:-1] if is_stack else f"{prefix}weight"
        for layout in _READ_STACKS if is_stack else _READ:
            for is_transposed in (False, True) if is_stack else (False,):
                if layer := layout.layer_at(self.name, scales, checkpoint, is_transposed):
                    # A stack always lies as the dense one does. ModelOpt runs MX blocks along its
                    # last axis even if that is the outputs, and then only decoding makes sense.
                    return replace(layer, outputs_last=is_transposed)
        input_scale = tensors.get(f"{prefix}input_scale")
        side = section.get("group_size")
        tiles = [(side, side)] if section.get("quant_algo") == "FP8_PB_WO" else []
        return tile_layer(self.name, checkpoint, tensors.get(name), scales, input_scale, tiles)

    def section_in(self, side_file: dict[str, Any]) -> Any:
        return side_file.get("quantization")

    def has_static_inputs(self, section: dict[str, Any]) -> bool | None:
        return {"NVFP4": True, "FP8": True, _WEIGHTS_ONLY: False}.get(
            str(section.get("quant_algo"))
        )

    def cache_scale(self, attention: str, letter: str) -> Entry:
        return entry(f"{attention}{letter}_proj.{letter}_scale", "F32", ())

    def config_files(self, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any]]:
        if scheme.dynamic_inputs:
            raise ValueError("nvfp4 activations need a calibrated scale, so they cannot be dynamic")
        if 0 < len(scheme.static_inputs) < len(scheme.layouts):
            without = min(scheme.layouts.keys() - scheme.static_inputs)
            raise ValueError(
                f"{min(scheme.static_inputs)} and {without} differ in having an input scale"
            )
        algorithm = "NVFP4" if scheme.static_inputs else _WEIGHTS_ONLY
        producer = {"name": "blockquant", "version": __version__}
        block = _NVFP4.recipe.block
        # Loaders take these names as globs.
        ignore = [re.sub(r"[*?[]", r"[\g<0>]", name) for name in scheme.ignore]
        quantization = {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8" if scheme.has_fp8_cache else None,
            "group_size": block,
            "exclude_modules": ignore,
        }
        values = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": block}
        group = {"targets": ["Linear"], "weights": values}
        if scheme.static_inputs:
            group["input_activations"] = values
        section = {
            "quant_method": self.name,
            "quant_algo": algorithm,
            "producer": producer,
            "ignore": ignore,
            "config_groups": {"group_0": group},
        }
        if scheme.has_fp8_cache:
            section["kv_cache_scheme"] = FP8_CACHE
        return section, {"producer": producer, "quantization": quantization}


DIALECT = ModelOpt()
