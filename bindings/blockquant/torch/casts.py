"""blockquant's functions, with the same arguments and results, as calls to the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, overload

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Grouped, Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks
from blockquant_spec._support.cast_arguments import CastOptions, Sizes
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec._support.floats import FloatType, float_name
from blockquant_spec.casts.geometry import DIRECTIONS, Direction, Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.layouts import ScaleLayoutName
from blockquant_spec.casts.partition import partition

from .._graph.arguments import FlatOptions, flatten_groups, flatten_options, flatten_storage
from .._graph.outputs import Outputs, check_result
from .._native.repeats import repeatable
from .eager import is_watched, skips_operator
from .operators import ops

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPTION_NAMES = [name for name in CastOptions._fields if name not in ("recipe", "plan", "stream")]


class RunKeywords(TypedDict, total=False):
    """The keywords that say how an operator runs a quantization."""

    noop: bool | Tensor | None
    out: Any
    threads: int | None


class _One(cast_arguments.CastOne, RunKeywords): ...


class _Pair(cast_arguments.CastPair, RunKeywords): ...


class _GroupOne(cast_arguments.GroupOne, RunKeywords): ...


class _GroupPair(cast_arguments.GroupPair, RunKeywords): ...


@overload
def quantize(x: Tensor, recipe: str | Recipe, **options: Unpack[_One]) -> Quantized: ...
@overload
def quantize(
    x: Tensor, recipe: str | Recipe, **options: Unpack[_Pair]
) -> tuple[Quantized, Quantized]: ...
@skips_operator()
@shares_arguments_with(bq.quantize)
def quantize(x: Tensor, recipe: str | Recipe, *, out: Any = None, **options: Any) -> Any:
    """Do `blockquant.quantize` as an operator. No gradient passes through it.

    Args:
        x: A float32, bfloat16 or float16 tensor. All axes but the last count as rows.
        **options: Any other option of `blockquant.quantize` but `plan` and `stream`.

    Returns:
        A `Quantized` of tensors, or a pair of them for a pair of directions.
    """
    x = checked_tensor("x", x).detach()
    wanted, flat = flatten(x.shape, x.device, recipe, options)
    outputs = Outputs(wanted, x.shape)
    return run_operator(ops.quantize, ops.quantize_into, outputs, out, x, *flat)


@shares_arguments_with(quantize)
def fake_quantize(x: Tensor, recipe: str | Recipe, **options: Any) -> Tensor:
    """Round x to the values that a recipe can store, for quantization-aware training.

    Args:
        **options: Any option of `quantize` but `noop` and `out`. It takes only one direction.

    Returns:
        `dequantize(quantize(x))` in x's dtype. The gradient passes straight through, unclipped.
    """
    if is_watched() or type(x) not in (Tensor, torch.nn.Parameter):
        return _fake_quantize(x, recipe, **options)
    if x.requires_grad and torch.is_grad_enabled():
        return _apply_eagerly(x, recipe, options)
    return _repeated_fake_quantize(x, recipe, **options)


def _fake_quantize(x: Tensor, recipe: str | Recipe, **options: Any) -> Tensor:
    wanted, flat = flatten(checked_tensor("x", x).shape, x.device, recipe, options)
    if len(wanted) != 1:
        raise ValueError(f"direction is {options['direction']!r}; fake_quantize takes only one")
    if options.get("noop") is not None:
        raise TypeError("noop was given, but fake_quantize has no earlier result to keep")
    if torch._C._are_functorch_transforms_active():
        return _StraightThrough.apply(x, ops.fake_quantize(x.detach(), *flat))
    return ops.fake_quantize(x, *flat)


_repeated_fake_quantize = repeatable(_fake_quantize)


class _EagerStraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """The identity's gradient, for a call that may skip the operator."""

    @staticmethod
    def forward(context: Any, x: Tensor, recipe: str | Recipe, options: dict[str, Any]) -> Tensor:
        return _repeated_fake_quantize(x, recipe, **options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


# This leaves out the Python part of `apply`, which is slow and serves only torch.func.
_apply_eagerly = super(torch.autograd.Function, _EagerStraightThrough).apply


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """The identity's gradient, for torch.func, which cannot use a custom operator's own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """Save nothing, since the gradient depends on neither the inputs nor the output."""

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@overload
def quantize_grouped(x: Tensor, recipe: str | Recipe, **options: Unpack[_GroupOne]) -> Grouped: ...
@overload
def quantize_grouped(
    x: Tensor, recipe: str | Recipe, **options: Unpack[_GroupPair]
) -> tuple[Grouped, Grouped]: ...
@skips_operator()
@shares_arguments_with(bq.quantize_grouped, quantize)
def quantize_grouped(
    x: Tensor,
    recipe: str | Recipe,
    *,
    group_rows: Sizes = None,
    group_cols: Sizes = None,
    cumulative: bool = False,
    out: Any = None,
    **options: Any,
) -> Any:
    """Do `blockquant.quantize_grouped` as an operator. No gradient passes through it.

    Returns:
        A `Grouped` of tensors, or a pair of them for a pair of directions. Spare capacity is zero,
        or is left alone in `out`.
    """
    x = checked_tensor("x", x).detach()
    wanted, flat = flatten((0, 0), x.device, recipe, options)
    groups = flatten_groups(group_rows, group_cols, cumulative, to_tensor)
    outputs = Outputs(wanted, x.shape, partition(x.shape, *groups.sizes()))
    create, overwrite = ops.quantize_grouped, ops.quantize_grouped_into
    return run_operator(create, overwrite, outputs, out, x, *groups, *flat)


@skips_operator()
@shares_arguments_with(bq.dequantize)
def dequantize(
    q: Quantized | Grouped, dtype: FloatType = torch.float32, *, threads: int | None = None
) -> Tensor:
    """Do `blockquant.dequantize` as an operator.

    Args:
        dtype: The result's type: float32, bfloat16 or float16.

    Returns:
        A tensor with the shape and orientation of the one that was quantized.
    """
    check_result("q", q, Quantized, Grouped)
    dtype = getattr(torch, float_name(dtype, "dtype"))
    data, scales = checked_tensor("q.data", q.data), checked_tensor("q.scales", q.scales)
    tensor_scale = q.tensor_scale
    if tensor_scale is not None:
        tensor_scale = torch.as_tensor(tensor_scale, dtype=torch.float32).detach()
    flat = (data, scales.detach(), tensor_scale, dtype, threads, *flatten_storage(q.shape, q))
    if isinstance(q, Grouped):
        return ops.dequantize_grouped(*flat, q.member_rows, q.member_cols, *q.partition)
    return ops.dequantize(*flat)


@skips_operator()
@shares_arguments_with(bq.convert_scales)
def convert_scales(
    q: Quantized, scale_layout: ScaleLayoutName, *, threads: int | None = None
) -> Quantized:
    """Do `blockquant.convert_scales` as an operator.

    Returns:
        A `Quantized` with new scales. It shares q's codes, which are not copied.
    """
    check_result("q", q, Quantized)
    rows, cols = cast_arguments.matrix_shape(q.shape)
    geometry = Geometry(q.recipe, rows, cols, q.direction, scale_layout, q.hadamard_signs)
    scales = checked_tensor("q.scales", q.scales).detach()
    scales = ops.convert_scales(scales, scale_layout, threads, *flatten_storage(q.shape, q))
    converted = Quantized.of(geometry, q.shape, q.data, scales, q.tensor_scale)
    converted.unquantized, converted.dbias = q.unquantized, q.dbias
    return converted


@skips_operator()
@shares_arguments_with(quantize, bq.amax)
def amax(
    x: Tensor,
    *,
    hadamard: Direction | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    threads: int | None = None,
) -> Tensor:
    """Do `blockquant.amax` as an operator.

    Returns:
        A float32 tensor with no axes.
    """
    if hadamard is not None:
        checks.choice("hadamard", hadamard, DIRECTIONS)
    return ops.amax(checked_tensor("x", x).detach(), hadamard, hadamard_signs, threads)


def checked_tensor(argument: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} is a {type(value).__name__}; expected a torch.Tensor")
    return value


def to_tensor(values: Any, dtype: str | None) -> Tensor | None:
    """Return a tensor, or a sequence as a tensor on the host. Return None for a number or None."""
    if isinstance(values, Tensor):
        return values.detach()
    if not cast_arguments.is_pair(values) and getattr(values, "ndim", 0) == 0:
        return None
    dtype = dtype or (None if len(values) else "int64")
    return torch.tensor(values, dtype=getattr(torch, dtype) if dtype else None, device="cpu")


def flatten(
    shape: Sequence[int], device: torch.device, recipe: str | Recipe, keywords: dict[str, Any]
) -> tuple[tuple[Geometry, ...], FlatOptions]:
    """Check a call's options. Return each result's geometry, and the operator's arguments."""
    for name in keywords:
        if name not in _OPTION_NAMES:
            raise TypeError(f"{name!r} is not an option here; expected {', '.join(_OPTION_NAMES)}")
    noop = keywords.get("noop")
    if noop is not None and not isinstance(noop, Tensor):
        noop = torch.ones((), dtype=torch.uint8, device=device) if noop else None
    options = CastOptions(recipe, **{**keywords, "noop": noop})
    # torch.compile cannot trace through a cache.
    is_traced = torch.compiler.is_compiling()
    wanted = options.geometries(shape) if is_traced else options.cached_geometries(shape)
    return wanted, flatten_options(options, wanted, Tensor, to_tensor)


def run_operator(create: Any, overwrite: Any, outputs: Outputs, out: Any, *arguments: Any) -> Any:
    """Call the operator that makes new results, or the one that overwrites `out`."""
    if out is None:
        return outputs.results_from(create(*arguments))

    def is_stored_as(result: Quantized | Grouped, geometry: Geometry) -> bool:
        # torch.compile can compare plain tuples, but not every dataclass.
        expected = flatten_storage(outputs.shape, geometry)
        return tuple(flatten_storage(result.shape, result)) == tuple(expected)

    arrays = outputs.arrays_of(outputs.checked_out(out, is_stored_as))
    overwrite([checked_tensor("an array of out", array) for array in arrays], *arguments)
    return out
