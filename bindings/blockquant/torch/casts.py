"""blockquant's functions, with the same arguments and results, as calls to the operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blockquant_spec import Grouped, Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks
from blockquant_spec._support.floats import float_name
from blockquant_spec.casts.geometry import DIRECTIONS, Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.partition import Partition, partition

from .operators import ops
from .schema import (
    arrays_of,
    each_of,
    flatten_groups,
    flatten_options,
    group_sizes,
    recipe_text,
    results_from,
)


def quantize(x: Tensor, recipe: str | Recipe, *, out: Any = None, **options: Any) -> Any:
    """blockquant.quantize, with every option but `stream`. No gradient passes through it."""
    x = checked_tensor("x", x).detach()
    wanted, flat = flatten_options(x.shape, x.device, recipe, **options)
    if out is None:
        return results_from(ops.quantize(x, *flat), wanted, x.shape)
    ops.quantize_into(earlier_arrays(out, wanted, x.shape), x, *flat)
    return out


def fake_quantize(x: Tensor, recipe: str | Recipe, **options: Any) -> Tensor:
    """dequantize(quantize(x)) in x's dtype. The gradient passes straight through, unclipped."""
    wanted, flat = flatten_options(checked_tensor("x", x).shape, x.device, recipe, **options)
    if len(wanted) != 1:
        raise ValueError(f"direction is {options['direction']!r}; fake_quantize takes only one")
    if options.get("noop") is not None:
        raise TypeError("noop was given, but fake_quantize has no earlier result to keep")
    if torch._C._are_functorch_transforms_active():
        return _StraightThrough.apply(x, ops.fake_quantize(x.detach(), *flat))
    return ops.fake_quantize(x, *flat)


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """torch.func cannot use the gradient that is registered with a custom operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """The gradient depends on neither."""

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def quantize_grouped(
    x: Tensor,
    recipe: str | Recipe,
    *,
    group_rows: Any = None,
    group_cols: Any = None,
    cumulative: bool = False,
    out: Any = None,
    **options: Any,
) -> Any:
    """blockquant.quantize_grouped. Spare capacity is zero, or is left alone in `out`."""
    x = checked_tensor("x", x).detach()
    wanted, flat = flatten_options((0, 0), x.device, recipe, **options)
    groups = flatten_groups(group_rows, group_cols, cumulative)
    parts = partition(x.shape, *group_sizes(*groups[:4]))
    if out is None:
        return results_from(ops.quantize_grouped(x, *groups, *flat), wanted, x.shape, parts)
    ops.quantize_grouped_into(earlier_arrays(out, wanted, x.shape, parts), x, *groups, *flat)
    return out


def dequantize(
    q: Quantized | Grouped, dtype: Any = torch.float32, *, threads: int | None = None
) -> Tensor:
    """blockquant.dequantize."""
    if not isinstance(q, (Quantized, Grouped)):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized or a Grouped")
    dtype = getattr(torch, float_name(dtype, "dtype"))
    data, scales = checked_tensor("q.data", q.data), checked_tensor("q.scales", q.scales)
    tensor_scale = q.tensor_scale
    if tensor_scale is not None:
        tensor_scale = torch.as_tensor(tensor_scale, dtype=torch.float32).detach()
    flat = (data, scales.detach(), tensor_scale, dtype, threads, *_description(q))
    if isinstance(q, Grouped):
        return ops.dequantize_grouped(*flat, q.member_rows, q.member_cols, *q.partition)
    return ops.dequantize(*flat)


def convert_scales(q: Quantized, scale_layout: str, *, threads: int | None = None) -> Quantized:
    """blockquant.convert_scales."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}; expected a Quantized")
    rows, cols = cast_arguments.matrix_shape(q.shape)
    geometry = Geometry(q.recipe, rows, cols, q.direction, scale_layout, q.hadamard_signs)
    scales = checked_tensor("q.scales", q.scales).detach()
    scales = ops.convert_scales(scales, scale_layout, threads, *_description(q))
    converted = Quantized.of(geometry, q.shape, q.data, scales, q.tensor_scale)
    converted.unquantized, converted.dbias = q.unquantized, q.dbias
    return converted


def amax(
    x: Tensor,
    *,
    hadamard: str | None = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    threads: int | None = None,
) -> Tensor:
    """blockquant.amax."""
    if hadamard is not None:
        checks.choice("hadamard", hadamard, DIRECTIONS)
    return ops.amax(checked_tensor("x", x).detach(), hadamard, hadamard_signs, threads)


def checked_tensor(argument: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} is a {type(value).__name__}; expected a torch.Tensor")
    return value


def _description(q: Quantized | Grouped) -> tuple[Any, ...]:
    return list(q.shape), recipe_text(q.recipe), q.direction, q.scale_layout, q.hadamard_signs


def earlier_arrays(
    out: Any,
    wanted: Sequence[Geometry],
    shape: Sequence[int],
    parts: Partition | None = None,
    extras: tuple[bool, ...] = (),
) -> list[Tensor]:
    """The arrays of `out`, checked to be what `results_from` takes with these arguments."""
    results, kind = each_of(out), Quantized if parts is None else Grouped
    if len(results) != len(wanted) or not all(isinstance(q, kind) for q in results):
        raise TypeError(f"out is {out!r}; expected a {kind.__name__} for each direction")
    for q, each in zip(results, wanted, strict=True):
        storage = (each.direction, each.scale_layout, each.hadamard_signs)
        if _description(q) != (list(shape), recipe_text(each.recipe), *storage):
            raise ValueError(
                f"out is {q!r}; expected the result of a call with this shape, recipe, direction, "
                "scale_layout and hadamard"
            )
        if parts is not None and tuple(q.partition) != tuple(parts):
            raise ValueError(f"out is {q!r}; expected {parts.members} {parts.arrangement} members")
    if kind is Grouped and results[0].status is not results[-1].status:
        raise ValueError("out holds results of two calls; expected the pair from one call")
    for index, is_wanted in enumerate(extras):
        name = ("unquantized", "dbias")[index]
        if is_wanted == (getattr(results[0], name) is None):
            raise ValueError(f"out is not from a call with {name}={is_wanted}")
    arrays = arrays_of(results, *extras)
    return [checked_tensor("an array of out", each) for each in arrays]
