"""The real libraries, each as a function from a numpy matrix to (data, scales[, tensor_scale])."""

from functools import partial

import numpy as np
import pytest


def require(module):
    found = pytest.importorskip(module, reason=f"{module} is missing: pip install '.[peers]'")
    if module == "torch":
        found.set_num_threads(1)  # tests run side by side, where its spinning threads collide
    return found


def tensor(x):
    torch = require("torch")
    return torch.tensor(x.view(np.uint8)).view(getattr(torch, x.dtype.name))


def torchao_mx(element, mode):
    torch = require("torch")
    mx = require("torchao.prototype.mx_formats.mx_tensor")
    element_type = {
        "mxfp8": torch.float8_e4m3fn,
        "mxfp8_e5m2": torch.float8_e5m2,
        "mxfp6_e2m3": mx.DTYPE_FP6_E2M3,
        "mxfp6_e3m2": mx.DTYPE_FP6_E3M2,
        "mxfp4": torch.float4_e2m1fn_x2,
    }[element]

    def quantize(x, swizzled=False):
        rule = mx.ScaleCalculationMode[mode.upper()]
        scales, data = mx.to_mx(tensor(x), element_type, 32, rule, is_swizzled_scales=swizzled)
        return data, scales

    return quantize


def torchao_nvfp4():
    nvfp4 = require("torchao.prototype.mx_formats.nvfp4_tensor")

    def quantize(x, two_level=True):
        x = tensor(x)
        tensor_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max()) if two_level else None
        scales, data = nvfp4.nvfp4_quantize(x, 16, tensor_scale)
        return data, scales, tensor_scale

    return quantize


def compressed_tensors(element):
    """Statistics stay in the weight's dtype, as llmcompressor's min-max observer leaves them."""
    quantization = require("compressed_tensors.quantization")
    helpers = require("compressed_tensors.quantization.utils")
    compressors = require("compressed_tensors.compressors")
    preset, storage = {
        "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
        "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
        "mxfp6_e2m3": ("MXFP6A16", "mxfp6-pack-quantized"),
        "mxfp8": ("MXFP8A16", "mxfp8-quantized"),
    }[element]
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    compressor = compressors.BaseCompressor.get_value_from_registry(storage)

    def quantize(x):
        weight = tensor(x)
        groups = weight.unflatten(1, (-1, scheme.weights.group_size))
        state = {"weight": weight}
        if element == "nvfp4":
            state["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
        state["weight_scale"], state["weight_zero_point"] = helpers.calculate_qparams(
            groups.amin(2), groups.amax(2), scheme.weights, state.get("weight_global_scale")
        )
        saved = compressor.compress(state, scheme)
        data = saved["weight" if element == "mxfp8" else "weight_packed"]
        return data, saved["weight_scale"], saved.get("weight_global_scale")

    return quantize


def gguf_mxfp4():
    gguf = require("gguf")

    def quantize(x, repack=True):
        blocks = gguf.quantize(x, gguf.GGMLQuantizationType.MXFP4).reshape(len(x), -1, 17)
        data = blocks[..., 1:]
        if repack:
            codes = np.concatenate([data & 0xF, data >> 4], axis=2)
            data = codes[..., 0::2] | codes[..., 1::2] << 4
        return data, blocks[..., 0]

    return quantize


TORCHAO_DTYPES = ("float32", "bfloat16")
ALL_DTYPES = (*TORCHAO_DTYPES, "float16")

# Each recipe, with what makes its source's function and the dtypes which that takes.
PEERS = {
    **{
        f"{element}:torchao-{mode}": (partial(torchao_mx, element, mode), TORCHAO_DTYPES)
        for element in ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4")
        for mode in ("floor", "ceil", "even", "rceil")
    },
    "nvfp4:torchao": (torchao_nvfp4, TORCHAO_DTYPES),
    **{
        f"{element}:compressed-tensors": (partial(compressed_tensors, element), ALL_DTYPES)
        for element in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8")
    },
    "mxfp4:gguf": (gguf_mxfp4, ALL_DTYPES),
}
