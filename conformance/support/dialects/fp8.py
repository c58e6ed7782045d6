"""The cases of FP8 blocks."""

import ml_dtypes
import numpy as np

import blockquant_spec as spec
from support.models import BF16, F8

from . import E8M0, EXPERTS, LAYER, Case, named, refused, tiles, turned, weights

SECTION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def section(*tile, **more):
    return SECTION | {"weight_block_size": list(tile)} | more


def case(name, shape, tile, dtype=np.float32, stored_as=None, suffix="weight_scale_inv", **options):
    codes, scales, values = tiles(shape, tile, dtype)
    tensors = named(LAYER, weight=codes, **{suffix: scales.view(stored_as or dtype)})
    formats = {"fp8_{}x{}".format(*tile): 1}
    return Case(name, formats, tensors, named(LAYER, weight=values), section(*tile), **options)


def written(recipe, arithmetic, **more):
    x = weights(200, 300)
    x[128:, :128] = 0
    q = spec.quantize(x, arithmetic)
    tensors = named(LAYER, weight=q.data.view(F8), weight_scale_inv=q.scales)
    values, source = named(LAYER, weight=spec.dequantize(q)), named(LAYER, weight=x)
    declared = section(128, 128, **more)
    return Case(recipe, {"fp8_128x128": 1}, tensors, values, declared, recipe=recipe, source=source)


def per_tensor(name, scale, input_scale, **options):
    codes, scales, values = tiles((40, 128), (40, 128))
    tensors = named(LAYER, weight=codes, **{scale: scales.reshape(()), input_scale: np.float32(2)})
    declared, values = SECTION | {"activation_scheme": "static"}, named(LAYER, weight=values)
    return Case(name, {"fp8_tensor": 1}, tensors, values, declared, **options)


def with_mxfp4_experts():
    mixed = case("MXFP4 experts", (130, 256), (128, 128), E8M0, suffix="scale")
    for name, shape in (("w1", (32, 128)), ("w3", (32, 128)), ("w2", (128, 32))):
        q = spec.quantize(weights(*shape) * BF16(int(name[1])), "mxfp4")
        module = f"layers.0.ffn.experts.0.{name}"
        mixed.tensors |= named(module, weight=q.data.view("i1"), scale=q.scales.view(E8M0))
        mixed.values |= named(module, weight=spec.dequantize(q))
    mixed.formats["mxfp4"], mixed.config = 3, {"expert_dtype": "fp4"}
    return mixed


def mxfp8():
    q = spec.quantize(weights(40, 128), "mxfp8")
    tensors = named(LAYER, weight=q.data.view(F8), weight_scale_inv=q.scales)
    values = named(LAYER, weight=spec.dequantize(q))
    return Case("MXFP8", {"mxfp8": 1}, tensors, values, section(1, 32))


def stacked(model_type, orient, inner):
    tensors, values = {}, {}
    for name, shape in (("gate_up_proj", (2, 2 * inner, 256)), ("down_proj", (2, 256, inner))):
        codes, scales, product = map(orient, tiles(shape, (128, 128)))
        tensors |= named(EXPERTS, **{name: codes, f"{name}_scale_inv": scales})
        values |= named(EXPERTS, **{name: product})
    name, config = f"{model_type}'s stacks of {inner}", {"model_type": model_type}
    return Case(name, {"fp8_128x128": 2}, tensors, values, section(128, 128), config)


RAGGED = case("ragged edges", (192, 320), (128, 128))
E5M2 = named(LAYER, weight=np.zeros((192, 320), ml_dtypes.float8_e5m2))

CASES = [
    case("whole tiles", (256, 128), (128, 128)),
    RAGGED,
    case("bfloat16 scales", (130, 256), (128, 128), BF16),
    case("E8M0 scales", (130, 256), (128, 128), E8M0),
    case("E8M0 scales as bytes", (130, 256), (128, 128), E8M0, np.uint8),
    case("tiles of 32", (72, 128), (32, 32)),
    case("tiles of one row", (24, 256), (1, 128)),
    case("tiles of 256", (260, 384), (256, 256)),
    case("tiles that no kernel has", (50, 128), (7, 24), needs_config=True),
    per_tensor("Mistral's", "qscale_weight", "qscale_act"),
    per_tensor("transformers' tensor scale", "weight_scale_inv", "activation_scale"),
    per_tensor("AutoFP8", "weight_scale", "input_scale", needs_config=True),
    with_mxfp4_experts(),
    mxfp8(),
    stacked("qwen3_vl_moe", turned, 128),
    stacked("gemma4", np.asarray, 128),
    stacked("qwen3_5_moe", np.asarray, 192),
    written("fp8", "fp8_128x128:fp32"),
    written("fp8_128x128", "fp8_128x128", scale_fmt="ue8m0"),
    refused("another tile", "does not settle the tile as 64 x 64", RAGGED.tensors, section(64, 64)),
    refused("E5M2", "F8_E5M2", RAGGED.tensors | E5M2, RAGGED.section),
]
