"""The cases of the quantization ops."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.casts.geometry import DIRECTIONS
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.oracle.hypotheses import arithmetic
from blockquant_spec.oracle.probes import DTYPES, probes

from .cases import Case, any_bits, case, normal

# These recipes get every direction, layout and option. The others get only the row direction.
_MAIN_RECIPES = (*(name for name in spec.RECIPES if ":" not in name), "nvfp4:fast")
_PAIRS = (("row", "col"), ("row", "transpose"))
_SHAPES = ((256, 384), (131, 203))  # whole tiles, and tails with odd pitches
_LARGE = (2048, 4096)  # enough tiles that a persistent kernel's thread blocks recipe take several


def _distinct_recipes() -> list[spec.Recipe]:
    return list({arithmetic(recipe): recipe for recipe in [*spec.RECIPES.values()][::-1]}.values())[
        ::-1
    ]


def _layouts(recipe: str) -> tuple[ScaleLayoutName, ...]:
    is_float = spec.recipe(recipe).scale_format == "float32"
    return ("linear", "mn_major") if is_float else ("linear", "128x4", "8x4", "amd")


def quantize_cases() -> Iterator[Case]:
    for recipe in _distinct_recipes():
        inputs = probes(recipe, DTYPES)
        for dtype in ("bfloat16", "float16"):
            every = np.arange(1 << 16, dtype=np.uint16).view(FLOAT_TYPES[dtype])
            inputs[f"every_{dtype}"] = every.reshape(256, 256)
        for note, x in inputs.items():
            yield case("quantize", x, recipe.name, note=note)
            if recipe.name in _MAIN_RECIPES or note.startswith("ties"):
                yield case("quantize", x.T.copy(), recipe.name, direction="transpose", note=note)

    for name, dtype in itertools.product(_MAIN_RECIPES, DTYPES):
        layouts = _layouts(name)
        whole, ragged = (normal(shape, dtype) for shape in _SHAPES)
        for x, direction, layout in itertools.product((whole, ragged), ("row", *_PAIRS), layouts):
            if layout in layouts[:2] or (x is ragged and dtype == "bfloat16"):
                yield case("quantize", x, name, direction=direction, scale_layout=layout)
        random = {"rounding": "stochastic", "seed": 2**63 + 7, "offset": 3, "origin": (128, 256)}
        for direction in ("row", _PAIRS[1]):
            yield case("quantize", ragged, name, direction=direction, **random)
            yield case("quantize", whole, name, direction=direction, hadamard=direction)
        if spec.recipe(name).tensor_rule:
            yield case("quantize", whole, name, amax=np.array(3.1, np.float32))
        for x, sizes in (
            (whole, {"group_rows": np.array([128, 0, 1, 94], np.int32)}),
            (whole, {"group_cols": np.array([33, 256, 0], np.int64)}),
            (whole.reshape(4, 64, -1), {}),
        ):
            options = {"direction": _PAIRS[1], "scale_layout": layouts[1], **sizes}
            yield case("quantize_grouped", x, name, **options)

    large = normal(_LARGE, "bfloat16")
    yield case("quantize", large, "mxfp8", scale_layout="128x4")
    yield case("quantize", large, "nvfp4", direction=_PAIRS[1], scale_layout="128x4")


def _with_any_bytes(name: str, shape: tuple[int, int], **options: Any) -> spec.Quantized:
    """Return a result of random bytes, so that codes meet scales that no quantizer gives them."""
    q = spec.quantize(normal(shape, "float32"), name, **options)
    q.data = any_bits(q.data.shape, np.uint8)
    q.scales = any_bits(q.scales.shape, q.scales.dtype, seed=1)
    return q


def dequantize_cases() -> Iterator[Case]:
    for recipe, dtype in itertools.product(_distinct_recipes(), DTYPES):
        yield case("dequantize", _with_any_bytes(recipe.name, _SHAPES[0]), dtype)
    for name, direction in itertools.product(_MAIN_RECIPES, DIRECTIONS):
        for shape, layout in itertools.product(_SHAPES, _layouts(name)):
            q = spec.quantize(
                normal(shape, "float32"), name, direction=direction, scale_layout=layout
            )
            yield case("dequantize", q, "bfloat16")
        x = normal(_SHAPES[0], "bfloat16")
        yield case("dequantize", spec.quantize(x, name, direction=direction, hadamard=direction))
    yield case("dequantize", spec.quantize(normal(_LARGE, "bfloat16"), "nvfp4"), "bfloat16")


def amax_cases() -> Iterator[Case]:
    for note, x in probes(spec.recipe("nvfp4"), DTYPES).items():
        yield case("amax", x, note=note)
    for dtype, hadamard in itertools.product(DTYPES, ("row", "col")):
        yield case("amax", normal(_SHAPES[0], dtype), hadamard=hadamard)
    for shape, corner in itertools.product((*_SHAPES, _LARGE), (0, -1)):
        x = normal(shape, "bfloat16")
        x[corner, corner] = -1000
        yield case("amax", x, note=f"the largest at [{corner}, {corner}]")


def convert_scales_cases() -> Iterator[Case]:
    names = ("nvfp4", "mxfp8_2d", "fp8_1x128", "fp8_128x128")
    for name, shape, direction in itertools.product(names, _SHAPES, DIRECTIONS):
        for source, target in itertools.product(_layouts(name), repeat=2):
            q = _with_any_bytes(name, shape, direction=direction, scale_layout=source)
            yield case("convert_scales", q, target)
