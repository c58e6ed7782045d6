"""The operators in torch.ops.blockquant. Each has a kernel, and a fake that only gives shapes."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Grouped, Program, Quantized, trace
from blockquant_spec._support import checks, fused_arguments
from blockquant_spec._support.cast_arguments import CastOptions, as_sequence
from blockquant_spec._support.floats import type_name
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.partition import Partition, partition
from blockquant_spec.fusion.program_text import program_from

from .._graph.arguments import (
    FlatGroups,
    FlatOptions,
    FlatStorage,
    OptionalArray,
    OptionalInt,
    OptionalSymInt,
    SymInt,
)
from .._graph.outputs import Outputs
from .schema import MUTATED_TENSORS, define

ops = torch.ops.blockquant


class FlatExpression(NamedTuple):
    """A program and its inputs. Each None among the tensors stands for the next of the numbers."""

    program: str
    tensors: Annotated[list[Tensor | None], "Tensor?[]"]
    numbers: Annotated[list[float], "float[]"]
    dtype: Annotated[torch.dtype, "ScalarType"]

    def read(self) -> tuple[Program, list[Any]]:
        """Return the program and its inputs, as blockquant's fused calls take them."""
        gaps, count = sum(tensor is None for tensor in self.tensors), len(self.numbers)
        if gaps != count:
            raise ValueError(f"there are {count} numbers; the tensors leave room for {gaps}")
        rest = iter(self.numbers)
        inputs = [next(rest) if tensor is None else tensor for tensor in self.tensors]
        return trace(program_from(self.program), len(inputs)), inputs

    def stand_in(self) -> Tensor:
        """Return a tensor with the value's shape, dtype and device, in one element of memory."""
        program, inputs = self.read()
        shapes = [tuple(getattr(value, "shape", ())) for value in inputs]
        shape = fused_arguments.result_shape(program.leaves, shapes)
        if not shape:
            raise ValueError("the expression reads no array; expected a result with an axis")
        if all(type(size) is int for size in shape):
            checks.element_count("the result", shape)
        first = next(value for value, own in zip(inputs, shapes, strict=True) if own)
        return first.new_empty((), dtype=self.dtype).expand(shape)


class _Quantization(NamedTuple):
    """The arguments of any of the eight quantizing operators. It has `x` or `expression`."""

    options: FlatOptions
    x: Tensor = None
    expression: FlatExpression | None = None
    unquantized: bool = False
    dbias: bool = False
    groups: FlatGroups | None = None

    def run(self, **keywords: Any) -> Any:
        keywords = self.options.keywords() | keywords
        if self.groups is not None:
            rows, cols = self.groups.sizes()
            keywords |= {
                "group_rows": rows,
                "group_cols": cols,
                "cumulative": self.groups.cumulative,
            }
        if self.expression is None:
            return (bq.quantize_grouped if self.groups else bq.quantize)(self.x, **keywords)
        keywords |= {"dtype": self.expression.dtype, "grouped": self.groups is not None}
        keywords |= {"unquantized": self.unquantized, "dbias": self.dbias}
        return bq.quantize_fused(*self.expression.read(), **keywords)

    def outputs(self) -> tuple[Outputs, Tensor]:
        """Return the description of the results, and a tensor on their device."""
        x, parts = self.x if self.expression is None else self.expression.stand_in(), None
        if self.groups is not None:
            # A symbolic size that all members share becomes a constant.
            sizes = (
                int(size) if isinstance(size, torch.SymInt) else size
                for size in self.groups.sizes()
            )
            parts = partition(x.shape, *sizes)
        wanted = CastOptions(**self.options.keywords()).geometries((0, 0) if parts else x.shape)
        return self.described(wanted, x.shape, parts), x

    def described(
        self, geometries: Sequence[Geometry], shape: Sequence[int], parts: Partition | None
    ) -> Outputs:
        dtype = type_name(self.expression.dtype) if self.expression and self.unquantized else None
        return Outputs(geometries, shape, parts, dtype, self.dbias)


def _quantize(**arguments: Any) -> list[Tensor]:
    job = _Quantization(**arguments)
    # Kernels leave a group's spare capacity alone, but an operator's result must follow from its
    # inputs. A call with any `noop` zeroes its buffers first.
    zeroing = {"noop": False} if job.groups and job.options.noop is None else {}
    results = as_sequence(job.run(**zeroing))
    geometries, parts = [q.geometry for q in results], getattr(results[0], "partition", None)
    return job.described(geometries, results[0].shape, parts).arrays_of(results)


def _quantize_fake(**arguments: Any) -> list[Tensor]:
    outputs, x = _Quantization(**arguments).outputs()
    return [x.new_empty(shape, dtype=getattr(torch, dtype)) for *_, shape, dtype in outputs.specs()]


def _quantize_into(out: list[Tensor], **arguments: Any) -> None:
    job = _Quantization(**arguments)
    job.run(out=job.outputs()[0].results_from(out))


_FUSED: dict[str, Any] = {"expression": FlatExpression, "unquantized": "bool", "dbias": "bool"}
_SOURCES: dict[str, dict[str, Any]] = {
    "quantize": {"x": "Tensor"},
    "quantize_grouped": {"x": "Tensor", "groups": FlatGroups},
    "quantize_fused": _FUSED,
    "quantize_fused_grouped": _FUSED | {"groups": FlatGroups},
}
for _name, _source in _SOURCES.items():
    define(_name, "Tensor[]", _quantize, _quantize_fake, **_source, options=FlatOptions)
    define(
        f"{_name}_into",
        "()",
        _quantize_into,
        lambda **_: None,
        out=MUTATED_TENSORS,
        **_source,
        options=FlatOptions,
    )


def _fake_quantize(x: Tensor, options: FlatOptions) -> Tensor:
    return bq.dequantize(bq.quantize(x, **options.keywords()), x.dtype, threads=options.threads)


define(
    "fake_quantize",
    "Tensor",
    _fake_quantize,
    lambda x, **_: x.new_empty(x.shape),
    x="Tensor",
    options=FlatOptions,
).register_autograd(lambda _, gradient: (gradient, *[None] * len(FlatOptions._fields)))


class _Decoding(NamedTuple):
    data: Annotated[Tensor, "Tensor"]
    scales: Annotated[Tensor, "Tensor"]
    tensor_scale: OptionalArray
    dtype: Annotated[torch.dtype, "ScalarType"]
    threads: OptionalInt


class _Members(NamedTuple):
    member_rows: Annotated[Tensor, "Tensor"]
    member_cols: Annotated[Tensor, "Tensor"]
    arrangement: Annotated[Any, "str"]
    members: SymInt
    rows: OptionalSymInt
    cols: OptionalSymInt
    capacity: SymInt


def _dequantize(job: _Decoding, storage: FlatStorage, group: _Members | None = None) -> Tensor:
    geometry, shape = storage.geometry(group is not None), tuple(storage.shape)
    q: Quantized | Grouped
    if group is None:
        q = Quantized.of(geometry, shape, job.data, job.scales, job.tensor_scale)
    else:
        parts = Partition(group.arrangement, group.members, group.rows, group.cols, group.capacity)
        sizes = {"member_rows": group.member_rows, "member_cols": group.member_cols}
        unused = dict.fromkeys(("data_offsets", "scale_offsets", "status"))
        q = Grouped(
            geometry, shape, parts, job.data, job.scales, job.tensor_scale, **sizes, **unused
        )
    return bq.dequantize(q, job.dtype, threads=job.threads)


def _dequantize_fake(job: _Decoding, storage: FlatStorage, **_: Any) -> Tensor:
    return job.data.new_empty(storage.shape, dtype=job.dtype)


for _name, _group in {"dequantize": {}, "dequantize_grouped": {"group": _Members}}.items():
    define(
        _name, "Tensor", _dequantize, _dequantize_fake, job=_Decoding, storage=FlatStorage, **_group
    )


def _convert_scales(
    scales: Tensor, new_layout: Any, threads: int | None, old: FlatStorage
) -> Tensor:
    q = Quantized.of(old.geometry(), tuple(old.shape), None, scales, None)
    return bq.convert_scales(q, new_layout, threads=threads).scales


def _convert_scales_fake(scales: Tensor, new_layout: str, old: FlatStorage, **_: Any) -> Tensor:
    geometry = old._replace(scale_layout=new_layout).geometry()
    return scales.new_empty(geometry.scales_shape, dtype=getattr(torch, geometry.scales_dtype))


def _amax_fake(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


_THREADS, _AXES = {"threads": "int?"}, {"axes": "int[]", "threads": "int?"}
_CONVERSION = {"scales": "Tensor", "new_layout": "str", **_THREADS, "old": FlatStorage}
define("convert_scales", "Tensor", _convert_scales, _convert_scales_fake, **_CONVERSION)
define(
    "amax",
    "Tensor",
    bq.amax,
    _amax_fake,
    x="Tensor",
    hadamard="str?",
    hadamard_signs="int",
    **_THREADS,
)


def _transpose_fake(x: Tensor, axes: Sequence[int], **_: Any) -> Tensor:
    return x.new_empty([x.shape[axis] for axis in fused_arguments.permutation(axes, x.ndim)])


def _keep_inverse(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, axes, ctx.threads = inputs
    order = fused_arguments.permutation(axes, x.ndim)
    ctx.inverse = [order.index(axis) for axis in range(x.ndim)]


def _transpose_back(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return ops.transpose(gradient, ctx.inverse, ctx.threads), None, None


def _transpose_fused(expression: FlatExpression, **options: Any) -> Tensor:
    return bq.transpose_fused(*expression.read(), dtype=expression.dtype, **options)


def _transpose_fused_fake(expression: FlatExpression, **options: Any) -> Tensor:
    return _transpose_fake(expression.stand_in(), **options)


_transpose = define("transpose", "Tensor", bq.transpose, _transpose_fake, x="Tensor", **_AXES)
_transpose.register_autograd(_transpose_back, setup_context=_keep_inverse)
define(
    "transpose_fused",
    "Tensor",
    _transpose_fused,
    _transpose_fused_fake,
    expression=FlatExpression,
    **_AXES,
)
