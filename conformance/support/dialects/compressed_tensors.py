"""compressed-tensors' cases."""

import ml_dtypes
import numpy as np

import blockquant_spec as spec
from support import models
from support.models import BF16, F8

from . import EXPERTS, LAYER, Case, integers, named, refused, tiles, turned, weights, words

NAME = "compressed-tensors"


def section(*groups):
    groups = {f"group_{index}": {"weights": each} for index, each in enumerate(groups)}
    return {"quant_method": NAME, "config_groups": groups}


def int4_group(size, bits=4):
    return {"type": "int", "num_bits": bits, "group_size": size}


def written(recipe, format_name, x, tensors, values):
    values, source = named(LAYER, weight=values), named(LAYER, weight=x)
    name, declared = f"{recipe} of {x.dtype}", {"quant_method": NAME}
    return Case(name, {format_name: 1}, tensors, values, declared, recipe=recipe, source=source)


def blocks(name):
    q = spec.quantize(x := weights(40, 128), f"{name}:{NAME}")
    return written(name, name, x, models.stored_layer(LAYER, q, NAME), spec.dequantize(q))


def fp8_blocks():
    q = spec.quantize(x := weights(200, 256), "fp8_128x128")
    tensors = named(LAYER, weight=q.data.view(F8), weight_scale=q.scales)
    return written("fp8", "fp8_128x128", x, tensors, spec.dequantize(q))


def rounded_int4(recipe, size, dtype):
    """Every operation rounds to the weights' dtype, and a scale of zero becomes its epsilon."""
    x = weights(44, 256, dtype=dtype)
    x[3, :128], x[5, :32] = 0, np.arange(-16, 16).clip(-15) / 16
    groups = x.reshape(44, -1, size)
    scales = np.abs(groups).max(-1, keepdims=True) / dtype(7.5)
    scales[scales == 0] = ml_dtypes.finfo(dtype).eps
    codes = np.rint((groups / scales).astype("f4").clip(-8, 7)).astype(int)
    tensors = packed(LAYER, codes.reshape(x.shape) + 8, scales[..., 0])
    values = codes.astype("f4") * scales.astype("f4")
    return written(recipe, "int4", x, tensors, values.reshape(x.shape))


def packed(module, codes, scales):
    shape = np.array(codes.shape, np.int64)
    return named(module, weight_packed=words(codes), weight_scale=scales, weight_shape=shape)


def int4(name, rows, group_of, zeros=None, has_index=False, module=LAYER):
    """`zeros` stores the zero points, if there are any."""
    shape, size = (rows, len(group_of)), int(np.sum(group_of == 0))
    codes, scales, points, values = integers(shape, group_of, None if zeros else 8, BF16)
    tensors = packed(module, codes, scales)
    tensors |= named(module, weight_zero_point=zeros(points)) if zeros else {}
    tensors |= named(module, weight_g_idx=group_of.astype("i4")) if has_index else {}
    return Case(name, {"int4": 1}, tensors, named(module, weight=values), section(int4_group(size)))


def along_outputs(zeros):
    return turned(words(zeros.T))


def fp8(strategy, name, tile, shape=None, **more):
    codes, scales, values = tiles((200, 256), tile, BF16)
    tensors = named(LAYER, weight=codes, weight_scale=scales.reshape(shape or scales.shape))
    declared = section({"type": "float", "num_bits": 8, "strategy": strategy} | more)
    return Case(f"fp8 by {strategy}", {name: 1}, tensors, named(LAYER, weight=values), declared)


def mixed():
    first = fp8("block", "fp8_128x128", (128, 128), block_structure=[128, 128])
    second = int4("", 24, np.arange(128) // 32, module=f"{EXPERTS}.0.down_proj")
    groups = (case.section["config_groups"]["group_0"]["weights"] for case in (first, second))
    tensors, values = first.tensors | second.tensors, first.values | second.values
    return Case("mixed", first.formats | second.formats, tensors, values, section(*groups))


def stacked():
    tensors, values = {}, {}
    for name, shape in (("gate_up_proj", (3, 64, 128)), ("down_proj", (3, 128, 32))):
        codes, scales, _, product = integers(shape, np.arange(shape[2]) // 32, 8, BF16)
        tensors |= packed(f"{EXPERTS}.{name}", codes, scales)
        values[f"{EXPERTS}.{name}"] = product
    return Case("int4 stacks", {"int4": 2}, tensors, values, section(int4_group(32)))


IN_64 = np.arange(256) // 64
USUAL = int4("int4", 44, IN_64)
INT8 = USUAL.tensors | named(LAYER, weight_packed=np.zeros((44, 64), "i4"))
ROTATED = USUAL.section | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}
SPARSE = USUAL.section | {"sparsity_config": {"format": "sparse-24-bitmask"}}

CASES = [
    *map(blocks, ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8")),
    fp8_blocks(),
    fp8("tensor", "fp8_tensor", (200, 256), (1,)),
    fp8("channel", "fp8_channel", (1, 256)),
    fp8("group", "fp8_1x64", (1, 64), group_size=64),
    fp8("block", "fp8_128x128", (128, 128), block_structure=[128, 128]),
    *(rounded_int4("int4", 128, dtype) for dtype in (BF16, np.float16, np.float32)),
    rounded_int4("int4_g32", 32, BF16),
    USUAL,
    int4("asymmetric int4", 44, IN_64, along_outputs),
    int4("unpacked zero points", 44, IN_64, lambda zeros: (zeros - 8).astype("i1")),
    int4("int4 by channel", 12, np.zeros(100, int), along_outputs),
    int4("actorder", 44, np.random.default_rng(0).permutation(IN_64), has_index=True),
    mixed(),
    stacked(),
    refused("int8", "8-bit int weights", INT8, section(int4_group(64, bits=8))),
    refused("int8 that is not declared", "not part of a complete", INT8, USUAL.section),
    refused("rotated", "transform_config", USUAL.tensors, ROTATED),
    refused("sparse", "sparse-24-bitmask", USUAL.tensors, SPARSE),
]
