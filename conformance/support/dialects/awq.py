"""AWQ's cases."""

import numpy as np

from . import LAYER, Case, integers, named, refused, turned, words

ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
SECTION = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "GEMM"}


def case(name, shape, size, **options):
    codes, scales, zeros, values = integers(shape, np.arange(shape[1]) // (size % (shape[1] + 1)))
    packed = {"qweight": words(codes.T, ORDER), "qzeros": words(zeros.T, ORDER)}
    tensors, section = named(LAYER, **packed, scales=turned(scales)), SECTION | {"group_size": size}
    return Case(name, {"int4": 1}, tensors, named(LAYER, weight=values), section, **options)


USUAL = case("groups of 128", (72, 256), 128)
ACTIVATION = {"model.layers.0.mlp.act.scales": np.ones(72, np.float16)}

CASES = [
    USUAL,
    case("groups of 16", (40, 128), 16),
    case("whole rows", (8, 384), -1),
    refused("gemv", "version 'gemv'", USUAL.tensors, SECTION | {"version": "gemv"}),
    refused("8 bits", "bits 8; only 4", USUAL.tensors, SECTION | {"bits": 8}),
    refused("another group", "fit groups of 64", USUAL.tensors, SECTION | {"group_size": 64}),
    refused("a scaled activation", "divides an activation", USUAL.tensors | ACTIVATION, SECTION),
]
