"""The cases of the quantization ops."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.casts.geometry import DIRECTIONS
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.oracle.hypotheses import arithmetic
from blockquant_spec.oracle.probes import DTYPES, probes

from .cases import (
    RAGGED_BOTH_WAYS,
    RAGGED_COLS,
    RAGGED_ROWS,
    Case,
    OpCases,
    any_bits,
    member_sizes,
    normal,
)

# These recipes get every direction, layout and option. The others get only the row direction.
_MAIN_RECIPES = (*(name for name in spec.RECIPES if ":" not in name), "nvfp4:fast")
_CHOOSING_RECIPES = (
    "nvfp4:4over6",
    "nvfp4:4over6-mse",
    "nvfp4_2d:4over6",
    "nvfp4:search",
    "mxfp4:search",
)
_PAIRS = (("row", "col"), ("row", "transpose"))
_SHAPES = ((256, 384), (131, 203))  # whole tiles, and tails with odd pitches
_LARGE = (2048, 4096)  # enough tiles that a persistent kernel's thread blocks each take several


def _distinct_recipes() -> list[spec.Recipe]:
    firsts = {arithmetic(recipe): recipe for recipe in reversed([*spec.RECIPES.values()])}
    return list(reversed(firsts.values()))


def _layouts(recipe: str) -> tuple[ScaleLayoutName, ...]:
    is_float = spec.recipe(recipe).scale_format == "float32"
    return ("linear", "mn_major") if is_float else ("linear", "128x4", "8x4", "amd")


def _importance(length: int) -> NDArray[np.float32]:
    """Return weights of many sizes, among which one block of 32 has only zeros."""
    weights = np.exp2(4 * np.random.default_rng(0).standard_normal(length))
    weights[32:64] = 0
    return np.asarray(weights, np.float32)


def _quantize_paths() -> Iterator[Case]:
    row_col, row_transpose = _PAIRS
    table: list[tuple[tuple[int, ...], str, dict[str, Any]]] = [
        ((130, 272), "nvfp4", {"scale_layout": "128x4"}),
        ((33, 45), "mxfp6_e2m3", {"rounding": "stochastic", "scale_layout": "8x4"}),
        ((1152, 256), "nvfp4", {"direction": row_transpose, "hadamard": "transpose"}),
        ((1184, 384), "mxfp8", {"direction": row_col, "scale_layout": "128x4"}),
        ((259, 131), "mxfp4:modelopt", {"direction": ("col", "transpose"), "scale_layout": "amd"}),
        ((260, 264), "fp8_128x128", {"direction": row_transpose, "scale_layout": "mn_major"}),
        ((288, 160), "nvfp4_2d", {"direction": row_col, "rounding": "stochastic"}),
        ((440, 136), "nvfp4", {"direction": row_transpose, "scale_layout": "128x4", **RAGGED_ROWS}),
        ((136, 440), "mxfp6_e3m2", {"direction": row_col, **RAGGED_COLS}),
        ((60000,), "mxfp8", {"direction": row_transpose, **RAGGED_BOTH_WAYS}),
        ((37, 8232), "nvfp4_per_row", {"scale_layout": "128x4"}),
        ((440, 136), "nvfp4_per_row:4over6", {"direction": row_transpose, **RAGGED_ROWS}),
        ((33, 200), "nvfp4:search", {"importance": _importance(200)}),
        ((200, 136), "mxfp4:search", {"direction": "col", "importance": _importance(200)}),
        ((152, 136), "nvfp4_2d:4over6", {"direction": row_transpose}),
        # Enough tiles that each thread block's rings wrap.
        ((128 * 1600, 8), "nvfp4", {"direction": row_transpose}),
        # The resident kernel takes the second of these, and the direct kernel the others.
        ((440, 136), "mxfp8", {"direction": row_col, "rounding": "stochastic", **RAGGED_ROWS}),
        ((1100, 2048), "nvfp4", {"scale_layout": "8x4"}),
        ((440, 264), "nvfp4", {"direction": row_transpose, "scale_layout": "128x4", **RAGGED_ROWS}),
        ((259, 136), "mxfp4", {"direction": "transpose", "scale_layout": "amd"}),
        ((1100, 1160), "nvfp4:4over6", {"direction": row_transpose}),
    ]
    dtypes = itertools.cycle(("bfloat16", "float32", "bfloat16", "float16"))
    for (shape, name, options), dtype in zip(table, dtypes, strict=False):
        is_grouped = options.keys() & {"group_rows", "group_cols"}
        function = "quantize_grouped" if is_grouped else "quantize"
        yield Case(function, normal(shape, dtype), name, **options)


def _results_of_paths() -> Iterator[tuple[Any, Any]]:
    """Yield each Quantized or Grouped that `_quantize_paths` makes, with its input's dtype."""
    for case in _quantize_paths():
        for q in case.expected if type(case.expected) is tuple else (case.expected,):
            yield q, case.inputs[0][0].dtype.name


def _dequantize_paths() -> Iterator[Case]:
    for q, dtype in _results_of_paths():
        case = Case("dequantize", q, dtype)
        case.takes_out = isinstance(q, spec.Quantized)  # A group leaves the rest of `out` alone.
        yield case


def _fake_quantize_paths() -> Iterator[Case]:
    table: list[tuple[tuple[int, ...], str, dict[str, Any]]] = [
        ((130, 272), "nvfp4", {}),
        ((33, 45), "mxfp6_e2m3", {"rounding": "stochastic"}),
        ((37, 8232), "mxfp4", {}),
        ((131, 203), "nvfp4", {"amax": np.array(3.1, np.float32)}),
        ((260, 264), "fp8_1x128", {}),
        ((33, 200), "nvfp4:search", {"importance": _importance(200)}),
    ]
    dtypes = itertools.cycle(("bfloat16", "float32", "bfloat16", "float16"))
    for (shape, name, options), dtype in zip(table, dtypes, strict=False):
        yield Case("fake_quantize", normal(shape, dtype), name, **options)


def _amax_paths() -> Iterator[Case]:
    for case in _quantize_paths():
        yield Case("amax", case.inputs[0][0])


def _convert_scales_paths() -> Iterator[Case]:
    for q, _ in _results_of_paths():
        if isinstance(q, spec.Quantized):
            yield Case("convert_scales", q, "linear")


def _hard_inputs(recipe: spec.Recipe) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the oracle's probes and every 16-bit pattern, each with its name."""
    yield from probes(recipe, DTYPES).items()
    for dtype in ("bfloat16", "float16"):
        every = np.arange(1 << 16, dtype=np.uint16).view(FLOAT_TYPES[dtype])
        yield f"every_{dtype}", every.reshape(256, 256)


def _quantize_sweep() -> Iterator[Case]:
    for recipe in _distinct_recipes():
        for note, x in _hard_inputs(recipe):
            yield Case("quantize", x, recipe.name, note=note)
            if recipe.name in _MAIN_RECIPES or note.startswith("ties"):
                yield Case("quantize", x.T.copy(), recipe.name, direction="transpose", note=note)

    for name, dtype in itertools.product(_MAIN_RECIPES, DTYPES):
        layouts = _layouts(name)
        whole, ragged = (normal(shape, dtype) for shape in _SHAPES)
        for x, direction, layout in itertools.product((whole, ragged), ("row", *_PAIRS), layouts):
            if layout in layouts[:2] or (x is ragged and dtype == "bfloat16"):
                yield Case("quantize", x, name, direction=direction, scale_layout=layout)
        random: dict[str, Any] = {
            "rounding": "stochastic",
            "seed": 2**63 + 7,
            "offset": 3,
            "origin": (128, 256),
        }
        for direction in ("row", _PAIRS[1]):
            yield Case("quantize", ragged, name, direction=direction, **random)
            yield Case("quantize", whole, name, direction=direction, hadamard=direction)
        if spec.recipe(name).tensor_rule and not spec.recipe(name).per_line:
            yield Case("quantize", whole, name, amax=np.array(3.1, np.float32))
        for x, sizes in (
            (whole, {"group_rows": np.array([128, 0, 1, 94], np.int32)}),
            (whole, {"group_cols": np.array([33, 256, 0], np.int64)}),
            (whole.reshape(4, 64, -1), {}),
        ):
            options: dict[str, Any] = {"direction": _PAIRS[1], "scale_layout": layouts[1], **sizes}
            yield Case("quantize_grouped", x, name, **options)

    for name, dtype in itertools.product(_CHOOSING_RECIPES, DTYPES):
        x = normal(_SHAPES[1], dtype)
        weights = map(_importance, x.shape[::-1]) if spec.recipe(name).searches else (None, None)
        for direction, importance in zip(("row", "transpose"), weights, strict=True):
            yield Case("quantize", x, name, direction=direction, importance=importance)

    large = normal(_LARGE, "bfloat16")
    yield Case("quantize", large, "mxfp8", scale_layout="128x4")
    yield Case("quantize", large, "nvfp4", direction=_PAIRS[1], scale_layout="128x4")


def _with_any_bytes(name: str, shape: tuple[int, int], **options: Any) -> spec.Quantized:
    """Return a result of random bytes, so that codes meet scales that no quantizer gives them."""
    q = spec.quantize(normal(shape, "float32"), name, **options)
    q.data = any_bits(q.data.shape, np.uint8)
    q.scales = any_bits(q.scales.shape, q.scales.dtype, seed=1)
    return q


def _dequantize_sweep() -> Iterator[Case]:
    for recipe, dtype in itertools.product(_distinct_recipes(), DTYPES):
        yield Case("dequantize", _with_any_bytes(recipe.name, _SHAPES[0]), dtype)
    for name, direction in itertools.product(_MAIN_RECIPES, DIRECTIONS):
        for shape, layout in itertools.product(_SHAPES, _layouts(name)):
            q = spec.quantize(
                normal(shape, "float32"), name, direction=direction, scale_layout=layout
            )
            yield Case("dequantize", q, "bfloat16")
        x = normal(_SHAPES[0], "bfloat16")
        yield Case("dequantize", spec.quantize(x, name, direction=direction, hadamard=direction))
    yield Case("dequantize", spec.quantize(normal(_LARGE, "bfloat16"), "nvfp4"), "bfloat16")


def _fake_quantize_sweep() -> Iterator[Case]:
    for recipe in _distinct_recipes():
        if recipe.square or recipe.per_line:  # These take the kernels of two other ops.
            continue
        for note, x in _hard_inputs(recipe):
            if recipe.name in _MAIN_RECIPES or note.startswith("ties"):
                yield Case("fake_quantize", x, recipe.name, note=note)
        x = normal(_SHAPES[1], "bfloat16")
        yield Case("fake_quantize", x, recipe.name, rounding="stochastic", origin=(128, 256))
    yield Case("fake_quantize", normal(_LARGE, "bfloat16"), "mxfp4")


def _amax_sweep() -> Iterator[Case]:
    for note, x in probes(spec.recipe("nvfp4"), DTYPES).items():
        yield Case("amax", x, note=note)
    for dtype, hadamard in itertools.product(DTYPES, ("row", "col")):
        yield Case("amax", normal(_SHAPES[0], dtype), hadamard=hadamard)
    for shape, corner in itertools.product((*_SHAPES, _LARGE), (0, -1)):
        x = normal(shape, "bfloat16")
        x[corner, corner] = -1000
        yield Case("amax", x, note=f"the largest at [{corner}, {corner}]")


def _convert_scales_sweep() -> Iterator[Case]:
    names = ("nvfp4", "mxfp8_2d", "fp8_1x128", "fp8_128x128")
    for name, shape, direction in itertools.product(names, _SHAPES, DIRECTIONS):
        for source, target in itertools.product(_layouts(name), repeat=2):
            q = _with_any_bytes(name, shape, direction=direction, scale_layout=source)
            yield Case("convert_scales", q, target)


CASES = {
    "quantize": OpCases(
        {
            "quantize": lambda x: Case("quantize", x, "nvfp4", scale_layout="128x4"),
            "quantize columns": lambda x: Case("quantize", x, "mxfp8", direction="col"),
            "quantize a pair": lambda x: Case(
                "quantize", x, "mxfp6_e2m3", direction=("row", "transpose"), rounding="stochastic"
            ),
            "quantize_grouped": lambda x: Case(
                "quantize_grouped", x, "nvfp4", group_rows=member_sizes(x), direction="transpose"
            ),
        },
        _quantize_paths,
        _quantize_sweep,
    ),
    "dequantize": OpCases(
        {
            "dequantize": lambda x: Case("dequantize", spec.quantize(x, "nvfp4"), "bfloat16"),
            "dequantize a group": lambda x: Case(
                "dequantize",
                spec.quantize_grouped(x, "fp8_1x128", group_rows=member_sizes(x), direction="col"),
            ),
        },
        _dequantize_paths,
        _dequantize_sweep,
    ),
    "fake_quantize": OpCases(
        {"fake_quantize": lambda x: Case("fake_quantize", x, "nvfp4")},
        _fake_quantize_paths,
        _fake_quantize_sweep,
    ),
    "amax": OpCases({"amax": lambda x: Case("amax", x)}, _amax_paths, _amax_sweep),
    "convert_scales": OpCases(
        {"convert_scales": lambda x: Case("convert_scales", spec.quantize(x, "mxfp8"), "128x4")},
        _convert_scales_paths,
        _convert_scales_sweep,
    ),
}
