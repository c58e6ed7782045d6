"""`matmul` as an operator, with a gradient for x and the bias."""

import itertools
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import blockquant as bq
from blockquant_spec import Int4Weights, Quantized
from blockquant_spec._support import matmul_arguments
from blockquant_spec._support.cast_arguments import Sizes
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec._support.floats import FloatType, float_name
from blockquant_spec.products.matmul_recipes import MatmulRecipeName
from blockquant_spec.records.description import Record

from .._graph.arguments import FlatActivations, FlatStorage, FlatWeights, flatten_storage
from .._graph.weights import product_shape, weights_arrays, weights_from, weights_storage
from ..prepacking import PackedWeights, already_packed
from .casts import checked_tensor, to_tensor
from .eager import skips_operator
from .operators import ops
from .schema import define


@skips_operator(has_gradient=True)
@shares_arguments_with(bq.matmul)
def matmul(
    x: Tensor | Quantized,
    w: PackedWeights | Record,
    bias: Tensor | None = None,
    dtype: FloatType | None = None,
    recipe: MatmulRecipeName | None = None,
    group_rows: Sizes = None,
    cumulative: bool = False,
    *,
    threads: int | None = None,
) -> Tensor:
    """Do `blockquant.matmul` as an operator.

    Gradients reach a float x and the bias. That of x is torch's product with the decoded weights.

    Returns:
        The product, of shape [..., N].
    """
    if isinstance(w, PackedWeights):
        weights = packed_operand(torch.as_tensor(w._data), w._storage)
    else:
        storage, (data, scales, third) = weights_storage(w), weights_arrays(w)
        third = None if third is None else torch.as_tensor(third, dtype=torch.float32)
        weights = (torch.as_tensor(data), torch.as_tensor(scales), third, *storage)
    return product(x, weights, bias, dtype, recipe, group_rows, cumulative, threads)


def packed_operand(packed: Tensor, storage: FlatStorage) -> tuple[Any, ...]:
    """Return the operators' arguments for the bytes of `PackedWeights`."""
    return packed, None, None, *storage


def product(
    x: Tensor | Quantized,
    weights: tuple[Any, ...],
    bias: Tensor | None,
    dtype: FloatType | None,
    recipe: str | None,
    group_rows: Sizes,
    cumulative: bool,
    threads: int | None,
) -> Tensor:
    """Call the operator, with weights that are already its arguments."""
    if isinstance(x, Quantized):
        scale = x.tensor_scale
        scale = None if scale is None else torch.as_tensor(scale, dtype=torch.float32)
        arrays = checked_tensor("x.data", x.data), checked_tensor("x.scales", x.scales), scale
        flat = (*arrays, *flatten_storage(x.shape, x))
    else:
        flat = (checked_tensor("x", x), None, None, [], "", "", "", None)
    if dtype is None:
        dtype = torch.bfloat16 if isinstance(x, Quantized) else x.dtype
    else:
        dtype = getattr(torch, float_name(dtype, "dtype"))
    bias = None if bias is None else checked_tensor("bias", bias)
    counts = to_tensor(group_rows, None)
    if counts is None and group_rows is not None:
        raise TypeError(f"group_rows is {group_rows!r}; expected a list or a tensor")
    return ops.matmul(*flat, *weights, bias, counts, cumulative, dtype, recipe, threads)


@lru_cache(maxsize=4096)
def _slot(address: int, size: int, device: torch.device, storage: FlatStorage) -> list[Any]:
    """Return the place for the `PackedWeights` of these bytes, which are slow to describe."""
    return []


def _weights(w: FlatWeights, storage: FlatStorage) -> PackedWeights | Record:
    if w.w_scales is not None:
        return weights_from(storage, *w)
    storage, packed = storage._replace(shape=tuple(storage.shape)), w.w_data
    slot = _slot(packed.data_ptr(), packed.nbytes, packed.device, storage)
    if not slot:
        weights = already_packed(weights_from(storage), packed)
        weights._data = None  # A cache must not keep a model's memory alive.
        slot.append(weights)
    return slot[0]


def _matmul(
    x: FlatActivations, w: FlatWeights, storage: FlatStorage, arithmetic: Any, **options: Any
) -> Tensor:
    return bq.matmul(x.read(), _weights(w, storage), recipe=arithmetic, **options)


def _traced_shape(w: FlatWeights, storage: FlatStorage) -> tuple[int, ...]:
    if w.w_scales is None and torch.compiler.is_exporting():
        raise TypeError(
            "packed weights are a cache whose layout may change, so an exported program cannot "
            "hold them; give bt.matmul the weights that were packed"
        )
    return product_shape(storage)


def _matmul_fake(
    x: FlatActivations, w: FlatWeights, storage: FlatStorage, dtype: torch.dtype, **_: Any
) -> Tensor:
    value = x.read()
    is_quantized = isinstance(value, Quantized)
    lines = matmul_arguments.line_axes(value) if is_quantized else value.shape[:-1]
    return x.x.new_empty((*lines, _traced_shape(w, storage)[-2]), dtype=dtype)


def _decode_weights(w: FlatWeights, storage: FlatStorage, dtype: torch.dtype) -> Tensor:
    if w.w_scales is None:
        q = already_packed(weights_from(storage), w.w_data).unpack()
    else:
        q = weights_from(storage, *w)
    if isinstance(q, Int4Weights):
        return torch.as_tensor(bq.dequantize_int4(q.to("cpu"))).to(w.w_data.device, dtype)
    values = bq.dequantize(q, dtype)
    return values if q.direction == "row" else values.mT.contiguous()


def _experts_gradients(dy: Tensor, weights: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    dx = dy.new_zeros(len(dy), weights.shape[2])
    dbias = dy.new_empty(weights.shape[:2], dtype=torch.float32)
    for expert, (top, bottom) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        dx[top:bottom] = dy[top:bottom] @ weights[expert]
        dbias[expert] = dy[top:bottom].sum(0, dtype=torch.float32)
    return dx, dbias


def _experts_gradients_fake(dy: Tensor, weights: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    dbias = dy.new_empty(weights.shape[:2], dtype=torch.float32)
    return dy.new_empty(dy.shape[0], weights.shape[2]), dbias


# Where `matmul`'s arguments start.
_WEIGHTS = len(FlatActivations._fields)
_STORAGE = _WEIGHTS + len(FlatWeights._fields)
_BIAS = _STORAGE + len(FlatStorage._fields)


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[_WEIGHTS:_STORAGE], inputs[_BIAS + 1])
    ctx.storage, ctx.cumulative = inputs[_STORAGE:_BIAS], inputs[_BIAS + 2]


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *arrays, group_rows = ctx.saved_tensors
    needs_dx, needs_dbias = ctx.needs_input_grad[0], ctx.needs_input_grad[_BIAS]
    rows = dy.reshape(-1, dy.shape[-1])
    if group_rows is None:
        dx = dy @ ops.decode_weights(*arrays, *ctx.storage, dy.dtype) if needs_dx else None
        dbias = rows.sum(0, dtype=torch.float32)
    else:
        weights = ops.decode_weights(*arrays, *ctx.storage, dy.dtype)
        ends = group_rows if ctx.cumulative else group_rows.cumsum(0)
        dx, dbias = ops.experts_gradients(rows, weights, ends)
        dx = dx.reshape(*dy.shape[:-1], weights.shape[2])
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    gradients[0], gradients[_BIAS] = dx if needs_dx else None, dbias if needs_dbias else None
    return tuple(gradients)


_OPERAND = "FlatWeights w, FlatStorage storage"
define(
    f"matmul(FlatActivations x, {_OPERAND}, Tensor? bias, Tensor? group_rows, bool cumulative, "
    "ScalarType dtype, str? arithmetic, int? threads) -> Tensor",
    _matmul,
    _matmul_fake,
).register_autograd(_gradients, setup_context=_keep_weights)
define(
    f"decode_weights({_OPERAND}, ScalarType dtype) -> Tensor",
    _decode_weights,
    lambda w, storage, dtype: w.w_data.new_empty(_traced_shape(w, storage), dtype=dtype),
)
define(
    "experts_gradients(Tensor dy, Tensor weights, Tensor ends) -> (Tensor, Tensor)",
    _experts_gradients,
    _experts_gradients_fake,
)
