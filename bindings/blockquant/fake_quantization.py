"""Quantization followed by its inverse: one kernel where the C ABI has one, and otherwise two."""

import blockquant_spec as spec
from blockquant_spec import Recipe
from blockquant_spec._support import checks, importance
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import CastOptions, Importance, Scale
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec.casts.geometry import DIRECTIONS, Direction, Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.casts.stochastic import Rounding

from ._arrays import resolve_input
from ._arrays.base import Stream
from ._native import operands
from ._native.call import Call, check_out, float_format, output_matrix
from ._native.library import CData, lib
from ._native.repeats import repeatable
from .casts import dequantize, quantize
from .plans import Plan


@repeatable
@shares_arguments_with(spec.fake_quantize, quantize)
def fake_quantize(
    x: Array,
    recipe: str | Recipe,
    *,
    direction: Direction = "row",
    scale_layout: ScaleLayoutName = "linear",
    amax: Scale = None,
    encode_scale: Scale = None,
    decode_scale: Scale = None,
    rounding: Rounding = "nearest",
    seed: int | Array = 0,
    offset: int | Array = 0,
    origin: tuple[int, int] = (0, 0),
    member: int = 0,
    hadamard: Direction | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    importance: Importance = None,
    plan: Plan | None = None,
    out: Array = None,
    stream: Stream = None,
    threads: int | None = None,
) -> Array:
    """Round x to the values that a recipe can store, on the device where x lives.

    Along rows one kernel does it, and stores no codes. Another direction, a Hadamard transform,
    square blocks, a tensor scale for each row or a plan makes it a quantization and a
    dequantization.

    Args:
        x: A numpy, torch, CuPy or DLPack array of float32, bfloat16 or float16. All axes but the
            last count as rows.
        out: An array of x's shape and dtype to write to, which does not overlap x. Its rows may
            have gaps between them.

    Returns:
        `dequantize(quantize(x))`, in x's shape, dtype and kind of array.
    """
    options = CastOptions.from_arguments(locals())
    view, backend = resolve_input("x", x, stream)
    float_format("x", view)
    checks.choice("direction", direction, DIRECTIONS)
    (geometry,) = options.cached_geometries(view.shape)
    if plan is not None or not _has_one_kernel(geometry):
        q = quantize(x, **options._asdict())
        return dequantize(q, view.dtype, out=out, stream=stream, threads=threads)

    call = Call("fake_quantize", backend, threads)
    structs = _option_structs(call, options, geometry)
    if out is None:
        out = call.empty(view.shape, view.dtype)
        result = backend.view(out)
    else:
        result = call.output_view("out", out)
    check_out(result, view.shape, view.dtype)
    shape = geometry.rows, geometry.cols
    y, matrix = output_matrix(result, *shape), call.input_matrix("x", view, *shape)
    call.run(lib.bq_fake_quantize, operands.recipe_struct(geometry.recipe), matrix, *structs, y)
    return out


def _has_one_kernel(geometry: Geometry) -> bool:
    is_plain_row = geometry.direction == "row" and geometry.hadamard_signs is None
    return is_plain_row and not (geometry.recipe.square or geometry.recipe.per_line)


def _option_structs(call: Call, options: CastOptions, geometry: Geometry) -> tuple[CData, CData]:
    """Check the options, and return the call's bq_options and bq_quantized."""
    struct, q = operands.new_options(), operands.new_quantized()
    operands.checked_signs(call, options.hadamard, options.hadamard_signs)
    (given,) = options.given_scales((geometry,))
    if given is not None:
        operands.set_given_scale(q, call, given, None)
    elif geometry.recipe.tensor_rule:
        size = lib.bq_workspace_size(0)
        struct.workspace, struct.workspace_bytes = call.workspace(size), size
    (weights,) = importance.by_direction(geometry.recipe, 1, options.importance)
    if weights is not None:
        operands.set_importance(q, call, weights, importance.accepted_shapes(geometry, None))
    if not options.has_default_rounding():
        operands.set_rounding(struct, call, options, (geometry,), None)
    return struct, q
