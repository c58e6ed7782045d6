"""The operators in torch.ops.blockquant. Each has a kernel, and a fake that only gives shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Grouped, Quantized
from blockquant_spec._support import checks, fused_arguments
from blockquant_spec._support.cast_arguments import CastOptions, as_sequence
from blockquant_spec._support.floats import type_name
from blockquant_spec.casts.partition import Partition, partition

from .._graph.arguments import FlatExpression, FlatGroups, FlatOptions, FlatStorage
from .._graph.outputs import Outputs
from .schema import define

ops = torch.ops.blockquant


def _stand_in(expression: FlatExpression) -> Tensor:
    """Return a tensor with the shape, dtype and device of a value, in one element of memory."""
    program, inputs = expression.read()
    shapes = [tuple(getattr(value, "shape", ())) for value in inputs]
    shape = fused_arguments.result_shape(program.leaves, shapes)
    if not shape:
        raise ValueError("the expression reads no array; expected a result with an axis")
    if all(type(size) is int for size in shape):
        checks.element_count("the result", shape)
    first = next(value for value, own in zip(inputs, shapes, strict=True) if own)
    return first.new_empty((), dtype=expression.dtype).expand(shape)


class _Quantization(NamedTuple):
    """The arguments of any of the eight quantizing operators. It has `x` or `expression`."""

    options: FlatOptions
    x: Tensor = None
    expression: FlatExpression | None = None
    unquantized: bool = False
    dbias: bool = False
    groups: FlatGroups | None = None

    def run(self, **keywords: Any) -> Any:
        """Make the call of `blockquant` that these arguments stand for."""
        keywords = self.options.keywords() | keywords
        if self.groups is not None:
            keywords["group_rows"], keywords["group_cols"] = self.groups.sizes()
            keywords["cumulative"] = self.groups.cumulative
        if self.expression is None:
            return (bq.quantize_grouped if self.groups else bq.quantize)(self.x, **keywords)
        keywords |= {"dtype": self.expression.dtype, "grouped": self.groups is not None}
        keywords |= {"unquantized": self.unquantized, "dbias": self.dbias}
        return bq.quantize_fused(*self.expression.read(), **keywords)

    def outputs(self) -> tuple[Outputs, Tensor]:
        """Describe the results without running anything, and return a tensor on their device."""
        x, parts = self.x if self.expression is None else _stand_in(self.expression), None
        if self.groups is not None:
            # A symbolic size that all members share becomes a constant.
            sizes = (int(n) if isinstance(n, torch.SymInt) else n for n in self.groups.sizes())
            parts = partition(x.shape, *sizes)
        options = CastOptions(**self.options.keywords())
        wanted = options.cached_geometries((0, 0) if parts else x.shape)
        dtype = type_name(x.dtype) if self.unquantized else None
        return Outputs(wanted, x.shape, parts, dtype, self.dbias), x


def _quantize(**arguments: Any) -> list[Tensor]:
    job = _Quantization(**arguments)
    # Kernels leave a group's spare capacity alone, but an operator's result must follow from its
    # inputs. A call with any `noop` zeroes what it does not write.
    zeroing = {"noop": False} if job.groups and job.options.noop is None else {}
    results = as_sequence(job.run(**zeroing))
    first, geometries = results[0], [q.geometry for q in results]
    parts = first.partition if job.groups else None
    dtype = type_name(first.unquantized.dtype) if job.unquantized else None
    return Outputs(geometries, first.shape, parts, dtype, job.dbias).arrays_of(results)


def _quantize_fake(**arguments: Any) -> list[Tensor]:
    outputs, x = _Quantization(**arguments).outputs()
    return [x.new_empty(shape, dtype=getattr(torch, dtype)) for *_, shape, dtype in outputs.specs()]


def _quantize_into(out: list[Tensor], **arguments: Any) -> None:
    job = _Quantization(**arguments)
    job.run(out=job.outputs()[0].results_from(out))


def _fake_quantize(x: Tensor, options: FlatOptions) -> Tensor:
    keywords = options.keywords()
    del keywords["noop"]  # The schema has it, as every cast's does, but it is never given.
    return bq.fake_quantize(x, **keywords)


def _dequantize(
    dtype: torch.dtype, threads: int | None, storage: FlatStorage, **held: Any
) -> Tensor:
    q = Quantized.of(storage.geometry(), tuple(storage.shape), **held)
    return bq.dequantize(q, dtype, threads=threads)


def _dequantize_grouped(
    dtype: torch.dtype, threads: int | None, storage: FlatStorage, **held: Any
) -> Tensor:
    parts = Partition(**{field: held.pop(field) for field in Partition._fields})
    held |= dict.fromkeys(("data_offsets", "scale_offsets", "status"))  # Decoding reads none.
    g = Grouped(storage.geometry(is_group=True), tuple(storage.shape), parts, **held)
    return bq.dequantize(g, dtype, threads=threads)


def _dequantize_fake(data: Tensor, dtype: torch.dtype, storage: FlatStorage, **_: Any) -> Tensor:
    return data.new_empty(storage.shape, dtype=dtype)


def _convert_scales(scales: Tensor, new_layout: Any, old: FlatStorage, **options: Any) -> Tensor:
    q = Quantized.of(old.geometry(), tuple(old.shape), None, scales, None)
    return bq.convert_scales(q, new_layout, **options).scales


def _convert_scales_fake(scales: Tensor, new_layout: str, old: FlatStorage, **_: Any) -> Tensor:
    geometry = old._replace(scale_layout=new_layout).geometry()
    return scales.new_empty(geometry.scales_shape, dtype=getattr(torch, geometry.scales_dtype))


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
    return _transpose_fake(_stand_in(expression), **options)


_FUSED = "FlatExpression expression, bool unquantized, bool dbias"
for _name, _source in {
    "quantize": "Tensor x",
    "quantize_grouped": "Tensor x, FlatGroups groups",
    "quantize_fused": _FUSED,
    "quantize_fused_grouped": f"{_FUSED}, FlatGroups groups",
}.items():
    _inputs = f"{_source}, FlatOptions options"
    define(f"{_name}({_inputs}) -> Tensor[]", _quantize, _quantize_fake)
    define(f"{_name}_into(Tensor(a!)[] out, {_inputs}) -> ()", _quantize_into, lambda **_: None)
define(
    "fake_quantize(Tensor x, FlatOptions options) -> Tensor",
    _fake_quantize,
    lambda x, **_: x.new_empty(x.shape),
).register_autograd(lambda _, gradient: (gradient, *[None] * len(FlatOptions._fields)))

_STORED = "Tensor data, Tensor scales, Tensor? tensor_scale"
_DECODING = f"{_STORED}, ScalarType dtype, int? threads, FlatStorage storage"
define(f"dequantize({_DECODING}) -> Tensor", _dequantize, _dequantize_fake)
define(
    f"dequantize_grouped({_DECODING}, Tensor member_rows, Tensor member_cols, str arrangement, "
    "SymInt members, SymInt? rows, SymInt? cols, SymInt capacity) -> Tensor",
    _dequantize_grouped,
    _dequantize_fake,
)
define(
    "convert_scales(Tensor scales, str new_layout, int? threads, FlatStorage old) -> Tensor",
    _convert_scales,
    _convert_scales_fake,
)
define(
    "amax(Tensor x, str? hadamard, int hadamard_signs, int? threads) -> Tensor",
    bq.amax,
    lambda x, **_: x.new_empty((), dtype=torch.float32),
)
define(
    "transpose(Tensor x, int[] axes, int? threads) -> Tensor", bq.transpose, _transpose_fake
).register_autograd(_transpose_back, setup_context=_keep_inverse)
define(
    "transpose_fused(FlatExpression expression, int[] axes, int? threads) -> Tensor",
    _transpose_fused,
    _transpose_fused_fake,
)
