"""One record of each kind, and their comparison."""

from dataclasses import replace

import numpy as np

import blockquant_spec as spec
from blockquant_spec._support.arrays import host_array
from blockquant_spec.records.description import taken_apart
from support.devices import assert_same_bits

X = np.random.default_rng(0).standard_normal((48, 96), np.float32).astype("bfloat16")
RECORDS = {
    "nvfp4": spec.quantize(X, "nvfp4:modelopt", scale_layout="128x4"),
    "transposed": spec.quantize(X, "nvfp4", direction="transpose", hadamard="transpose"),
    "composed": spec.quantize(X.reshape(2, 24, 96), replace(spec.recipe("mxfp4"), ties="away")),
    "per row": spec.quantize(X, "nvfp4_per_row"),
    "float scales": spec.quantize(X, "fp8_1x128", scale_layout="mn_major"),
    "empty": spec.quantize(X[:0], "mxfp8"),
    "fused": spec.quantize_fused(lambda x: x * x, [X], "mxfp8", unquantized=True, dbias=True),
    "experts": spec.quantize_grouped(X.reshape(3, 16, 96), "nvfp4"),
    "ragged": spec.quantize_grouped(X, "mxfp8", group_rows=[7, 0, 30]),
    "int4": spec.quantize_int4(X, group_size=32),
}


def assert_same_record(got, want):
    (description, arrays), (wanted, wanted_arrays) = taken_apart(got), taken_apart(want)
    assert description == wanted
    for name, array, expected in zip(description.arrays, arrays, wanted_arrays, strict=True):
        assert_same_bits(host_array(name, array), host_array(name, expected), name)
