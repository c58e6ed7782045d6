"""The cases of the transposes and fused ops. Programs are few, since a GPU compiles each."""

import itertools
from collections.abc import Iterator

import numpy as np

from blockquant_spec import ops
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.fusion.tracing import Value

from .cases import Case, any_bits, case, normal

_SHAPES = ((256, 384), (131, 202))  # whole tiles, and tails with odd pitches


def bias_relu(x: Value, bias: Value) -> Value:
    return ops.relu(x + bias)


def gelu_backward(gradient: Value, x: Value) -> Value:
    return gradient * ops.dgelu(x)


def other_opcodes(x: Value, k: Value) -> Value:
    below = ops.cast(ops.exp(x), "bfloat16") / (abs(x) - k)
    above = ops.tanh(x) + ops.cast(x * k, "float16") * (x <= 9) + (x == 2) - (x != 3)
    return ops.where(x < 0, below, above)


def transpose_cases() -> Iterator[Case]:
    for dtype in (np.uint8, np.int16, np.int32, np.int64):
        for shape in (*_SHAPES, (3, 1000), (2048, 2304)):
            yield case("transpose", any_bits(shape, dtype))
        for axes in itertools.permutations(range(3)):
            yield case("transpose", any_bits((6, 80, 144), dtype), axes)
        yield case("transpose", any_bits((2, 3, 4, 5, 6, 7), dtype), (4, 5, 0, 3, 1, 2))


def transpose_fused_cases() -> Iterator[Case]:
    every = np.arange(1 << 16, dtype=np.uint16).view(FLOAT_TYPES["bfloat16"]).reshape(256, 256)
    yield case("transpose_fused", other_opcodes, (every, 0.3), dtype="float32")
    for shape, dtype in zip(_SHAPES, ("bfloat16", "float16"), strict=True):
        yield case("transpose_fused", bias_relu, (normal(shape, dtype), normal(shape[1:], dtype)))


def quantize_fused_cases() -> Iterator[Case]:
    for shape in _SHAPES:
        x, bias = normal(shape, "bfloat16"), normal(shape[1:], "bfloat16")
        yield case("quantize_fused", bias_relu, (x, bias), "nvfp4", scale_layout="128x4")
        yield case("quantize_fused", ops.swiglu, x, "mxfp8", unquantized=True)
        backward = ("quantize_fused", gelu_backward, (x[::-1], x), "mxfp8")
        yield case(*backward, direction=("row", "col"), dbias=True)
        yield case(*backward, dbias=True, group_rows=np.array([129, 0, 2], np.int32))
