"""The matrix product, on the kernels. blockquant_spec defines every result."""

from functools import lru_cache
from typing import cast, get_args

import numpy as np

import blockquant_spec as spec
from blockquant_spec import Quantized
from blockquant_spec._support import matmul_arguments as arguments
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec._support.floats import FloatType, float_name
from blockquant_spec.products.matmul_recipes import MatmulRecipeName

from ._arrays import is_on_gpu, resolve_input
from ._arrays.base import Stream
from ._native import operands
from ._native.call import Call, check_out, output_matrix
from ._native.library import CData, Struct, check, lib
from ._native.repeats import repeatable
from .casts import quantize
from .plans import MatmulPlan, plan_struct
from .prepacking import PackedWeights, Unpacked, packed_by

_RECIPES = (None, *get_args(MatmulRecipeName))

_new_args = Struct("bq_matmul_args")
_checked_product = lru_cache(maxsize=1024)(arguments.product)


@repeatable
@shares_arguments_with(spec.matmul, quantize)
def matmul(
    x: Array | Quantized,
    w: PackedWeights | Unpacked,
    bias: Array | None = None,
    dtype: FloatType | None = None,
    recipe: MatmulRecipeName | None = None,
    group_rows: Array | None = None,
    cumulative: bool = False,
    out: Array = None,
    stream: Stream = None,
    threads: int | None = None,
    *,
    plan: MatmulPlan | None = None,
) -> Array:
    """Compute x @ w.T + bias. A row's bits depend neither on the other rows nor on N.

    Args:
        w: The [N, K] weights, on x's device. Weights that are not `PackedWeights` are packed again
            in each call.
        recipe: The arithmetic. None is `matmul_recipe(x)`, which is the only one that a GPU takes.
        group_rows: For experts only: how many of x's rows meet each one, in order. Rows past the
            last expert's give +0. Counts on a GPU cannot be refused, so if they are negative or
            exceed x, the whole result is NaN.
        out: An array of the result's shape to write to, whose type is then the default `dtype`.
            Its rows may have gaps between them.
        plan: How a GPU divides the work. The result never depends on it.

    Returns:
        The product, of shape [..., N], as an array of x's kind.
    """
    if isinstance(x, spec.Grouped):
        raise TypeError("x is a Grouped; expected floats or one Quantized, with group_rows")
    is_quantized = isinstance(x, Quantized)
    view, backend = resolve_input(
        "x.data" if is_quantized else "x", x.data if is_quantized else x, stream
    )
    call = Call("matmul", backend, threads)
    args = _new_args(plan=plan_struct(plan, MatmulPlan), planned=call.overrides.planned_matmul)
    weights = w._described if isinstance(w, PackedWeights) else arguments.describe_weights(w)
    out_view = None if out is None else call.output_view("out", out)
    if dtype is not None:
        dtype = float_name(dtype, "dtype")
    elif out_view is not None:
        dtype = float_name(out_view.dtype, "out's dtype")
    bias_view = None if bias is None else call.view("bias", bias)
    product = _checked_product(
        arguments.describe_x(x if is_quantized else view),
        weights,
        arguments.describe_bias(bias_view),
        dtype,
        recipe if recipe is None or isinstance(recipe, str) else repr(recipe),
        arguments.describe_group_rows(group_rows, cumulative),
    )
    args.recipe = _RECIPES.index(recipe)
    if group_rows is not None:
        _set_group_rows(args, call, group_rows, cumulative, product.rows)
    if out_view is None:
        out = call.empty(product.shape, product.dtype)
        out_view = backend.view(out)
    check_out(out_view, product.shape, product.dtype)

    # A struct does not keep alive those that it points to, so each of them has a name.
    args.out = result = output_matrix(out_view, product.rows, weights.outputs)
    if bias_view is not None:
        experts = 1 if weights.experts is None else weights.experts
        args.bias = biases = call.input_matrix("bias", bias_view, experts, result.cols)  # noqa: F841
    if isinstance(x, Quantized):
        args.x_recipe = x_recipe = operands.recipe_struct(x.recipe)  # noqa: F841
        args.x_quantized = activations = operands.quantized_struct(call, "x", x)
    else:
        args.x = activations = call.input_matrix("x", view, product.rows, weights.inputs)  # noqa: F841
    if w.device != backend.name:
        raise ValueError(f"the weights are on {w.device}; expected {backend.name}, where x is")
    if not isinstance(w, PackedWeights):
        w = packed_by(Call("prepack", backend, threads), w)
    args.weights = w._struct
    if (size := lib.bq_matmul_workspace_size(call.context, args)) > 0:
        args.workspace, args.workspace_bytes = call.workspace(size), size
    call.run(lib.bq_matmul, args)
    return out


def matmul_recipe(x: Array | Quantized) -> MatmulRecipeName:
    """Name the arithmetic that `matmul` uses by default where x is.

    Args:
        x: An array or a `Quantized`. Only its device matters.

    Returns:
        "sm90" on Hopper and Blackwell, "sm80" on Ampere and Ada, and "i16" on a CPU. Given to
        `blockquant_spec.matmul` as `recipe`, it makes the spec give that device's bytes.
    """
    _, backend = resolve_input("x", x.data if isinstance(x, Quantized) else x, None)
    code = lib.bq_default_matmul_recipe(Call("matmul", backend, None).context)
    check(lib.BQ_UNSUPPORTED if code < 0 else lib.BQ_OK)
    return cast(MatmulRecipeName, _RECIPES[code])


def _set_group_rows(
    args: CData, call: Call, group_rows: Array, cumulative: bool, rows: int
) -> None:
    """Point a bq_matmul_args at the row counts, which are checked if the host can read them."""
    args.cumulative = bool(cumulative)
    if not is_on_gpu("group_rows", group_rows):
        group_rows = np.array(arguments.expert_rows(group_rows, cumulative, rows), np.int64)
        args.cumulative = False
    args.group_rows, args.group_rows_dtype = operands.member_sizes(
        call, "group_rows", group_rows, len(group_rows)
    )
