"""The cases of the transposes and fused ops. Programs are few, since a GPU compiles each."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import ops
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.fusion.tracing import Value

from ..plans import Plan
from .cases import (
    PLANS,
    RAGGED_BOTH_WAYS,
    RAGGED_COLS,
    RAGGED_ROWS,
    Case,
    OpCases,
    any_bits,
    member_sizes,
    normal,
)

_SHAPES = ((256, 384), (131, 202))  # whole tiles, and tails with odd pitches


def bias_relu(x: Value, bias: Value) -> Value:
    return ops.relu(x + bias)


def gelu_backward(gradient: Value, x: Value) -> Value:
    return gradient * ops.dgelu(x)


def gelu_and_gain(x: Value, bias: Value, gain: Value) -> Value:
    """It is not zero where its inputs are, so padding that was evaluated would show."""
    return ops.gelu(x + bias) * gain + 40.0


def other_opcodes(x: Value, k: Value) -> Value:
    below = ops.cast(ops.exp(x), "bfloat16") / (abs(x) - k)
    above = ops.tanh(x) + ops.cast(x * k, "float16") * (x <= 9) + (x == 2) - (x != 3)
    return ops.where(x < 0, below, above)


def _with_a_row(x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    return x, x[0].copy() if len(x) else np.ones(x.shape[1], x.dtype)


def _with_bias_and_gain(shape: tuple[int, ...], dtype: str) -> tuple[NDArray[Any], ...]:
    shapes = shape, shape[-1:], shape[:1] + (1,) * (len(shape) - 1)
    return tuple(normal(own, dtype, seed) for seed, own in enumerate(shapes))


def _transpose_paths() -> Iterator[Case]:
    permutations = [
        ((259, 131), None),
        ((4500, 144), None),  # several bands, the last one short
        ((3, 1), None),
        ((2, 3, 48, 5, 32), (3, 1, 4, 0, 2)),
        ((2, 3, 16, 2, 3, 32), (4, 1, 5, 3, 0, 2)),
        ((5, 7, 48), (1, 0, 2)),
        ((5, 7, 19), (1, 0, 2)),
        ((2, 100, 3), (0, 2, 1)),
    ]
    for (shape, axes), size in itertools.product(permutations, (1, 2, 4, 8)):
        tallest = Plan(tile_rows=512, tile_cols=128 // size, tma_load=False)
        plans = *PLANS["transpose"], tallest, Plan(vector_bytes=size)
        yield Case("transpose", any_bits(shape, f"i{size}"), axes, plans=plans)
    yield Case("transpose", any_bits((304, 272), np.int16), plans=[Plan(tma_store=True)])


def _transpose_fused_paths() -> Iterator[Case]:
    for shape, dtype in ((304, 272), "bfloat16"), ((259, 131), "float32"), ((9, 3), "float16"):
        yield Case("transpose_fused", gelu_and_gain, _with_bias_and_gain(shape, dtype))


def _quantize_fused_paths() -> Iterator[Case]:
    def fused(shape: tuple[int, ...], dtype: str, recipe: str, *more: Plan, **options: Any) -> Case:
        inputs, plans = _with_bias_and_gain(shape, dtype), (*PLANS["quantize_fused"], *more)
        return Case("quantize_fused", gelu_and_gain, inputs, recipe, plans=plans, **options)

    narrow = Plan(chunks_per_thread=2, vector_bytes=2)
    yield fused((130, 272), "bfloat16", "nvfp4", narrow, scale_layout="128x4")
    yield fused((130, 272), "float16", "mxfp4", Plan(chunks_per_thread=8), unquantized=True)
    yield fused((130, 272), "float32", "nvfp4", Plan(tma_load=True), unquantized=True)
    yield fused((3, 11, 45), "float32", "nvfp4:torchao", rounding="stochastic", unquantized=True)
    yield fused((259, 131), "float32", "fp8_128x128", dbias=True, unquantized=True)
    pair: dict[str, Any] = {"direction": ("row", "transpose"), "hadamard": "transpose"}
    yield fused((2, 144, 80), "bfloat16", "nvfp4", **pair)
    wide = Plan(chunks_per_thread=8, tma_store=False)
    yield fused((1184, 384), "bfloat16", "mxfp8", wide, direction=("row", "col"), dbias=True)
    # Enough tiles that a thread block takes several.
    tall = 128 * 1200, 16
    yield fused(tall, "bfloat16", "mxfp8", Plan(tma_load=False), direction="col", dbias=True)

    by_four = Plan(chunks_per_thread=4)
    yield fused((440, 144), "float16", "nvfp4", by_four, dbias=True, **RAGGED_ROWS)
    yield fused((136, 432), "float16", "mxfp6_e3m2", unquantized=True, **RAGGED_COLS)
    yield fused((60000,), "bfloat16", "mxfp8", **RAGGED_BOTH_WAYS)


def _transpose_sweep() -> Iterator[Case]:
    for dtype in (np.uint8, np.int16, np.int32, np.int64):
        for shape in (*_SHAPES, (3, 1000), (2048, 2304)):
            yield Case("transpose", any_bits(shape, dtype))
        for axes in itertools.permutations(range(3)):
            yield Case("transpose", any_bits((6, 80, 144), dtype), axes)
        yield Case("transpose", any_bits((2, 3, 4, 5, 6, 7), dtype), (4, 5, 0, 3, 1, 2))


def _transpose_fused_sweep() -> Iterator[Case]:
    every = np.arange(1 << 16, dtype=np.uint16).view(FLOAT_TYPES["bfloat16"]).reshape(256, 256)
    yield Case("transpose_fused", other_opcodes, (every, 0.3), dtype="float32", plans=())


def _quantize_fused_sweep() -> Iterator[Case]:
    for shape in _SHAPES:
        x = normal(shape, "bfloat16")
        yield Case("quantize_fused", ops.swiglu, x, "mxfp8", unquantized=True, plans=())
        backward = gelu_backward, (x[::-1], x), "mxfp8"
        yield Case("quantize_fused", *backward, direction=("row", "col"), dbias=True, plans=())


CASES = {
    "transpose": OpCases(
        {"transpose": lambda x: Case("transpose", x)}, _transpose_paths, _transpose_sweep
    ),
    "transpose_fused": OpCases(
        {"transpose_fused": lambda x: Case("transpose_fused", bias_relu, _with_a_row(x))},
        _transpose_fused_paths,
        _transpose_fused_sweep,
    ),
    "quantize_fused": OpCases(
        {
            "quantize_fused": lambda x: Case("quantize_fused", bias_relu, _with_a_row(x), "nvfp4"),
            "quantize_fused a group": lambda x: Case(
                "quantize_fused",
                bias_relu,
                _with_a_row(x),
                "mxfp8",
                group_rows=member_sizes(x),
                dbias=True,
                unquantized=True,
            ),
        },
        _quantize_fused_paths,
        _quantize_fused_sweep,
    ),
}
