"""The operators in torch.ops.blockquant. Each has a kernel, and a fake that only gives shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Grouped, Quantized
from blockquant_spec._support import cast_arguments, checks
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.partition import Partition, partition

from .schema import (
    GROUPS,
    OPTIONS,
    Options,
    arrays_of,
    each_of,
    group_sizes,
    recipe_from,
    results_from,
)

_DESCRIPTION = "SymInt[] shape, str recipe, str direction, str scale_layout, int? hadamard_signs"
_QUANTIZED = (
    f"Tensor data, Tensor scales, Tensor? tensor_scale, ScalarType dtype, int? threads, "
    f"{_DESCRIPTION}"
)


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    mutated = ("out",) if "(a!)" in schema else ()
    operator = torch.library.custom_op(
        f"blockquant::{name}", kernel, mutates_args=mutated, schema=schema
    )
    operator.register_fake(fake)
    return operator


def _quantize(x: Tensor, *options: Any) -> list[Tensor]:
    return arrays_of(each_of(bq.quantize(x, **Options(*options).keywords())))


def quantize_shapes(x: Tensor, *options: Any) -> list[Tensor]:
    arrays = []
    for geometry in Options(*options).geometries(x.shape):
        arrays += [x.new_empty(geometry.data_shape, dtype=torch.uint8), _empty_scales(x, geometry)]
        if geometry.recipe.tensor_rule is not None:
            arrays.append(x.new_empty((), dtype=torch.float32))
    return arrays


def _quantize_into(out: list[Tensor], x: Tensor, *flat: Any) -> None:
    options = Options(*flat)
    results = results_from(out, options.geometries(x.shape), x.shape)
    bq.quantize(x, out=results, **options.keywords())


def _fake_quantize(x: Tensor, *flat: Any) -> Tensor:
    options = Options(*flat)
    return bq.dequantize(bq.quantize(x, **options.keywords()), x.dtype, threads=options.threads)


def _straight_through(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient, *[None] * len(Options._fields)


def group_arguments(*flat: Any) -> tuple[Any, Any, bool, Options]:
    """From GROUPS and OPTIONS. A symbolic size that all members share becomes a constant."""
    fixed = [None if size is None else int(size) for size in flat[2:4]]
    return *group_sizes(*flat[:2], *fixed), flat[4], Options(*flat[5:])


def _quantize_grouped(x: Tensor, *flat: Any) -> list[Tensor]:
    checks.element_count("x", x.shape)
    out = zeroed_group(x, *flat)
    _quantize_grouped_into(out, x, *flat)
    return out


def zeroed_group(x: Tensor, *flat: Any) -> list[Tensor]:
    """Kernels leave spare capacity alone, but an operator's result must follow from its inputs."""
    rows, cols, _, options = group_arguments(*flat)
    parts = partition(x.shape, rows, cols)
    members = parts.members
    buffers: list[tuple[Any, str]] = []
    for geometry in options.geometries((0, 0)):
        data_size, scales_size = parts.buffer_sizes(geometry)
        buffers += [((data_size,), "uint8"), ((scales_size,), geometry.scales_dtype)]
        if geometry.recipe.tensor_rule is not None:
            buffers.append(((members,), "float32"))
        buffers += [((members + 1,), "int64")] * 2
    buffers += [((members,), "int64"), ((members,), "int64"), ((), "int32")]
    return [x.new_zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in buffers]


def _quantize_grouped_into(out: list[Tensor], x: Tensor, *flat: Any) -> None:
    rows, cols, cumulative, options = group_arguments(*flat)
    results = results_from(out, options.geometries((0, 0)), x.shape, partition(x.shape, rows, cols))
    sizes = {"group_rows": rows, "group_cols": cols, "cumulative": cumulative}
    bq.quantize_grouped(x, out=results, **sizes, **options.keywords())


def _geometry(shape: Sequence[int], recipe: str, *storage: Any) -> Geometry:
    return Geometry(recipe_from(recipe), *cast_arguments.matrix_shape(shape), *storage)


def _dequantize(
    data: Tensor,
    scales: Tensor,
    tensor_scale: Tensor | None,
    dtype: torch.dtype,
    threads: int | None,
    shape: Sequence[int],
    *description: Any,
) -> Tensor:
    q = Quantized.of(_geometry(shape, *description), tuple(shape), data, scales, tensor_scale)
    return bq.dequantize(q, dtype, threads=threads)


def _dequantize_shape(data: Tensor, *rest: Any) -> Tensor:
    _, _, dtype, _, shape = rest[:5]
    return data.new_empty(shape, dtype=dtype)


def _dequantize_grouped(*flat: Any) -> Tensor:
    data, scales, tensor_scale, dtype, threads, shape, *description = flat[:10]
    member_rows, member_cols, *parts = flat[10:]
    arrays = (data, scales, tensor_scale, None, None, member_rows, member_cols, None)
    g = Grouped(_geometry((0, 0), *description), tuple(shape), Partition(*parts), *arrays)
    return bq.dequantize(g, dtype, threads=threads)


def _convert_scales(scales: Tensor, layout: str, threads: int | None, *description: Any) -> Tensor:
    q = Quantized.of(_geometry(*description), tuple(description[0]), None, scales, None)
    return bq.convert_scales(q, layout, threads=threads).scales


def _convert_scales_shape(scales: Tensor, layout: str, _: int | None, *description: Any) -> Tensor:
    shape, recipe, direction, _, signs = description
    return _empty_scales(scales, _geometry(shape, recipe, direction, layout, signs))


def _amax(x: Tensor, hadamard: str | None, signs: int, threads: int | None) -> Tensor:
    return bq.amax(x, hadamard=hadamard, hadamard_signs=signs, threads=threads)


def _empty_scales(beside: Tensor, geometry: Geometry) -> Tensor:
    return beside.new_empty(geometry.scales_shape, dtype=getattr(torch, geometry.scales_dtype))


define("quantize", f"(Tensor x, {OPTIONS}) -> Tensor[]", _quantize, quantize_shapes)
define(
    "quantize_into",
    f"(Tensor(a!)[] out, Tensor x, {OPTIONS}) -> ()",
    _quantize_into,
    lambda *_: None,
)
define(
    "fake_quantize",
    f"(Tensor x, {OPTIONS}) -> Tensor",
    _fake_quantize,
    lambda x, *_: x.new_empty(x.shape),
).register_autograd(_straight_through)
define(
    "quantize_grouped",
    f"(Tensor x, {GROUPS}, {OPTIONS}) -> Tensor[]",
    _quantize_grouped,
    zeroed_group,
)
define(
    "quantize_grouped_into",
    f"(Tensor(a!)[] out, Tensor x, {GROUPS}, {OPTIONS}) -> ()",
    _quantize_grouped_into,
    lambda *_: None,
)
define("dequantize", f"({_QUANTIZED}) -> Tensor", _dequantize, _dequantize_shape)
define(
    "dequantize_grouped",
    f"({_QUANTIZED}, Tensor member_rows, Tensor member_cols, str arrangement, SymInt members, "
    "SymInt? rows, SymInt? cols, SymInt capacity) -> Tensor",
    _dequantize_grouped,
    _dequantize_shape,
)
define(
    "convert_scales",
    f"(Tensor scales, str new_layout, int? threads, {_DESCRIPTION}) -> Tensor",
    _convert_scales,
    _convert_scales_shape,
)
define(
    "amax",
    "(Tensor x, str? hadamard, int hadamard_signs, int? threads) -> Tensor",
    _amax,
    lambda x, *_: x.new_empty((), dtype=torch.float32),
)

ops = torch.ops.blockquant
