"""ModelOpt's cases."""

import numpy as np

import blockquant_spec as spec
from support import models
from support.models import F8

from . import EXPERTS, LAYER, Case, named, refused, tiles, turned, weights


def section(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def nvfp4():
    x = weights(40, 128)
    q = spec.quantize(x, "nvfp4:modelopt")
    tensors, values = models.stored_layer(LAYER, q, "modelopt"), spec.dequantize(q)
    written = {"recipe": "nvfp4", "source": named(LAYER, weight=x)}
    values = named(LAYER, weight=values)
    return Case("nvfp4", {"nvfp4": 1}, tensors, values, section("W4A16_NVFP4"), **written)


def mx(name, dtype):
    q = spec.quantize(weights(40, 128), f"{name}:modelopt")
    tensors = named(LAYER, weight=q.data.view(dtype), weight_scale=q.scales)
    values, declared = named(LAYER, weight=spec.dequantize(q)), section(name.upper())
    return Case(name, {name: 1}, tensors, values, declared, needs_config=name == "mxfp8")


def fp8(algorithm, name, tile, shape, module=LAYER, **more):
    codes, scales, values = tiles((200, 256), tile)
    tensors = named(module, weight=codes, weight_scale=scales.reshape(shape))
    if algorithm == "FP8":
        tensors |= named(module, input_scale=np.float32(0.5))
    values, declared = named(module, weight=values), section(algorithm, **more)
    return Case(algorithm, {name: 1}, tensors, values, declared, needs_config=True)


def mixed():
    first, second = (
        nvfp4(),
        fp8("FP8", "fp8_tensor", (200, 256), (), "model.layers.0.mlp.down_proj"),
    )
    tensors, values = first.tensors | second.tensors, first.values | second.values
    formats, declared = first.formats | second.formats, section("MIXED_PRECISION")
    return Case("mixed", formats, tensors, values, declared, needs_config=True)


def stacked(name):
    """Llama 4's stacks keep their outputs last, in codes and in scales."""
    tensors, values = {}, {}
    for stack, shape in (("gate_up_proj", (2, 64, 64)), ("down_proj", (2, 64, 32))):
        if name == "nvfp4":
            q = spec.quantize(weights(*shape), "nvfp4:modelopt")
            codes, scales = (turned(x.reshape(*shape[:2], -1)) for x in (q.data, q.scales.view(F8)))
            parts, product = {"_weight_scale_2": q.tensor_scale}, spec.dequantize(q)
        else:
            codes, scales, product = tiles(shape, (1, shape[2]))
            parts, codes, scales = {}, turned(codes), scales[..., 0]
        parts |= {"": codes, "_weight_scale": scales}
        tensors |= {f"{EXPERTS}.{stack}{suffix}": x for suffix, x in parts.items()}
        values[f"{EXPERTS}.{stack}"] = turned(product)
    declared = section("W4A16_NVFP4" if name == "nvfp4" else "FP8_PER_CHANNEL_PER_TOKEN")
    return Case(f"{name} stacks", {name: 2}, tensors, values, declared, {"model_type": "llama4"})


def mx_stacks():
    """Their blocks run along the last axis, which here is the outputs."""
    tensors, values = {}, {}
    for stack, shape in (("gate_up_proj", (2, 64, 128)), ("down_proj", (2, 64, 64))):
        q, name = spec.quantize(weights(*shape), "mxfp4:modelopt"), f"{EXPERTS}.{stack}"
        tensors[name] = q.data.reshape(*shape[:2], -1)
        tensors[f"{name}_weight_scale"] = q.scales.reshape(*shape[:2], -1)
        values[name] = spec.dequantize(q)
    config = {"model_type": "gpt_oss"}
    return Case("mxfp4 stacks", {"mxfp4": 2}, tensors, values, section("MXFP4"), config)


SMOOTHED = nvfp4().tensors | named(LAYER, pre_quant_scale=np.ones(128, np.float32))
INT4 = named(LAYER, weight=np.zeros((20, 128), "u1"), weight_scale=np.ones((40, 1), "f4"))

CASES = [
    nvfp4(),
    mx("mxfp4", np.uint8),
    mx("mxfp8", F8),
    fp8("FP8", "fp8_tensor", (200, 256), ()),
    fp8("FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel", (1, 256), (200,)),
    fp8("FP8_PB_WO", "fp8_128x128", (128, 128), (2, 1, 2, 1), group_size=128),
    mixed(),
    stacked("nvfp4"),
    stacked("fp8_channel"),
    mx_stacks(),
    refused("smoothed inputs", "pre_quant_scale", SMOOTHED, section("NVFP4_AWQ")),
    refused("int4", "not part of a complete layer", INT4, section("W4A16_AWQ")),
]
