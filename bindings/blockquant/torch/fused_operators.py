"""The operators for transposes and fused calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Program, trace
from blockquant_spec._support import checks, fused_arguments
from blockquant_spec.casts.partition import partition
from blockquant_spec.fusion.program_text import program_from

from .operators import define, group_arguments, quantize_shapes, zeroed_group
from .schema import GROUPS, OPTIONS, Options, arrays_of, each_of, results_from

_EXPRESSION = "str program, Tensor?[] tensors, float[] numbers, ScalarType dtype"
_FUSED = f"{_EXPRESSION}, bool unquantized, bool dbias"


class _Expression(NamedTuple):
    """The arguments in _EXPRESSION, read."""

    program: Program
    inputs: list[Any]
    dtype: torch.dtype

    @classmethod
    def of(
        cls, text: str, tensors: list[Tensor | None], numbers: list[float], dtype: torch.dtype
    ) -> "_Expression":
        """Each None among the tensors stands for the next of the numbers."""
        gaps = sum(each is None for each in tensors)
        if gaps != len(numbers):
            raise ValueError(f"there are {len(numbers)} numbers; the tensors leave room for {gaps}")
        rest = iter(numbers)
        inputs = [next(rest) if each is None else each for each in tensors]
        return cls(trace(program_from(text), len(inputs)), inputs, dtype)

    def stand_in(self) -> Tensor:
        """A tensor with the shape, dtype and device of the value, in the memory of one element."""
        shapes = [tuple(getattr(each, "shape", ())) for each in self.inputs]
        shape = fused_arguments.result_shape(self.program.leaves, shapes)
        if not shape:
            raise ValueError("the expression reads no array; expected a result with an axis")
        if all(type(size) is int for size in shape):
            checks.element_count("the result", shape)
        first = next(each for each, own in zip(self.inputs, shapes, strict=True) if own)
        return first.new_empty((), dtype=self.dtype).expand(shape)

    def quantize(self, extras: Sequence[bool], **options: Any) -> Any:
        options |= {"dtype": self.dtype, "unquantized": extras[0], "dbias": extras[1]}
        return bq.quantize_fused(self.program, self.inputs, **options)


def _quantize_fused(*flat: Any) -> list[Tensor]:
    expression, extras, options = _Expression.of(*flat[:4]), flat[4:6], Options(*flat[6:])
    return arrays_of(each_of(expression.quantize(extras, **options.keywords())), *extras)


def _quantize_fused_shapes(*flat: Any) -> list[Tensor]:
    x, (unquantized, dbias) = _Expression.of(*flat[:4]).stand_in(), flat[4:6]
    arrays = quantize_shapes(x, *flat[6:])
    if unquantized:
        arrays.append(x.new_empty(x.shape))
    if dbias:
        arrays.append(x.new_empty(x.shape[-1:], dtype=torch.float32))
    return arrays


def _quantize_fused_into(out: list[Tensor], *flat: Any) -> None:
    expression, extras, options = _Expression.of(*flat[:4]), flat[4:6], Options(*flat[6:])
    shape = expression.stand_in().shape
    results = results_from(out, options.geometries(shape), shape, None, *extras)
    expression.quantize(extras, out=results, **options.keywords())


def _quantize_fused_grouped(*flat: Any) -> list[Tensor]:
    out = _zeroed_fused_group(*flat)
    _quantize_fused_grouped_into(out, *flat)
    return out


def _zeroed_fused_group(*flat: Any) -> list[Tensor]:
    x, (unquantized, dbias) = _Expression.of(*flat[:4]).stand_in(), flat[4:6]
    arrays = zeroed_group(x, *flat[6:])
    if unquantized:
        arrays.append(x.new_zeros(x.shape))
    if dbias:
        parts = partition(x.shape, *group_arguments(*flat[6:])[:2])
        arrays.append(x.new_zeros((parts.members, parts.cols or 0), dtype=torch.float32))
    return arrays


def _quantize_fused_grouped_into(out: list[Tensor], *flat: Any) -> None:
    expression, extras = _Expression.of(*flat[:4]), flat[4:6]
    rows, cols, cumulative, options = group_arguments(*flat[6:])
    shape = expression.stand_in().shape
    parts = partition(shape, rows, cols)
    results = results_from(out, options.geometries((0, 0)), shape, parts, *extras)
    sizes = {"grouped": True, "group_rows": rows, "group_cols": cols, "cumulative": cumulative}
    expression.quantize(extras, out=results, **sizes, **options.keywords())


def _transpose(x: Tensor, axes: Sequence[int], threads: int | None) -> Tensor:
    return bq.transpose(x, axes, threads=threads)


def _transpose_shape(x: Tensor, axes: Sequence[int], threads: int | None) -> Tensor:
    return x.new_empty([x.shape[axis] for axis in fused_arguments.permutation(axes, x.ndim)])


def _keep_inverse(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, axes, ctx.threads = inputs
    order = fused_arguments.permutation(axes, x.ndim)
    ctx.inverse = [order.index(axis) for axis in range(x.ndim)]


def _transpose_back(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return ops.transpose(gradient, ctx.inverse, ctx.threads), None, None


def _transpose_fused(*flat: Any) -> Tensor:
    (program, inputs, dtype), (axes, threads) = _Expression.of(*flat[:4]), flat[4:]
    return bq.transpose_fused(program, inputs, axes, dtype=dtype, threads=threads)


def _transpose_fused_shape(*flat: Any) -> Tensor:
    return _transpose_shape(_Expression.of(*flat[:4]).stand_in(), *flat[4:])


define(
    "quantize_fused", f"({_FUSED}, {OPTIONS}) -> Tensor[]", _quantize_fused, _quantize_fused_shapes
)
define(
    "quantize_fused_into",
    f"(Tensor(a!)[] out, {_FUSED}, {OPTIONS}) -> ()",
    _quantize_fused_into,
    lambda *_: None,
)
define(
    "quantize_fused_grouped",
    f"({_FUSED}, {GROUPS}, {OPTIONS}) -> Tensor[]",
    _quantize_fused_grouped,
    _zeroed_fused_group,
)
define(
    "quantize_fused_grouped_into",
    f"(Tensor(a!)[] out, {_FUSED}, {GROUPS}, {OPTIONS}) -> ()",
    _quantize_fused_grouped_into,
    lambda *_: None,
)
define(
    "transpose", "(Tensor x, int[] axes, int? threads) -> Tensor", _transpose, _transpose_shape
).register_autograd(_transpose_back, setup_context=_keep_inverse)
define(
    "transpose_fused",
    f"({_EXPRESSION}, int[] axes, int? threads) -> Tensor",
    _transpose_fused,
    _transpose_fused_shape,
)

ops = torch.ops.blockquant
