"""Quantized weights as modules, which stay packed on the device where they are."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, is_grad_enabled

import blockquant as bq
from blockquant_spec.records.description import Description, Record, restored, taken_apart

from ..._graph.weights import product_shape, weights_from, weights_storage
from ...dispatch import share_openmp_threads
from ...prepacking import PackedWeights, already_packed
from ..eager import has_tracer
from ..operators import ops
from ..products import packed_operand, product
from ..records import tensor_of, with_tensors

_DESCRIPTION = "description"


class PackedMatrix(nn.Module):  # type: ignore[misc]
    """One `PackedWeights`. Its state dict holds the unpacked arrays and their description.

    Args:
        q: A matrix, or experts, on the device where they will run.
        input_order: The input that each column of q meets, or None if they are in order.
    """

    packed: Tensor
    input_order: Tensor | None

    def __init__(self, q: Record, input_order: Tensor | None = None) -> None:
        super().__init__()
        self._pack(q)
        self.register_buffer("input_order", input_order)

    def _pack(self, q: Record) -> None:
        weights = bq.prepack(with_tensors(q))
        self.register_buffer("packed", tensor_of(weights._data), persistent=False)
        self.storage, self._is_for_gpu = weights._storage, self.packed.is_cuda
        self._weights: PackedWeights | None = None
        if not self._is_for_gpu:
            share_openmp_threads()

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, K), or (experts, N, K)."""
        return product_shape(self.storage)

    def _checked_bytes(self) -> Tensor:
        if self.packed.is_cuda != self._is_for_gpu:
            raise RuntimeError(
                f"weights that were packed for another kind of device are on {self.packed.device}; "
                "move a model with its own to(), not buffer by buffer"
            )
        return self.packed

    def weights(self) -> PackedWeights:
        """Return the weights, as `blockquant.matmul` takes them."""
        weights, data = self._weights, self._buffers["packed"]
        # Even the same tensor gets a new address from share_memory_, or from setting its data.
        if weights is None or weights._data is not data or weights._struct.data != data.data_ptr():
            weights = already_packed(weights_from(self.storage), self._checked_bytes())
            self._weights = weights
        return weights

    def forward(self, x: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
        """Return x @ weights.T + bias. `ends` has the end of each expert's rows of x."""
        if (order := self._buffers["input_order"]) is not None:
            x = x.index_select(-1, order)
        needs_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
        if _is_traced(x) or (needs_gradient and torch.is_grad_enabled()):
            weights = packed_operand(self._checked_bytes(), self.storage)
            return product(x, weights, bias, None, None, ends, ends is not None, None)
        # The operator would cost more host time than a small product takes.
        return bq.matmul(x, self.weights(), bias, None, None, ends, ends is not None)

    def decoded(self, dtype: torch.dtype, inputs: int) -> Tensor:
        """Return the dense weights, with this many inputs in their own order."""
        operand = packed_operand(self._checked_bytes(), self.storage)
        values = ops.decode_weights(*operand, dtype)
        if self.input_order is None:
            return values
        # Columns of padding hold zeros, so adding them to any input's column does no harm.
        return values.new_zeros(*values.shape[:-1], inputs).index_add(-1, self.input_order, values)

    def extra_repr(self) -> str:
        return f"{self.storage.recipe.rpartition(';')[2]}, shape={self.shape}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow `to`. CPUs and GPUs pack differently, so a move between them packs again."""
        target = fn(self.packed.new_empty(0)).device
        if {target.type, self.packed.device.type} == {"cpu", "cuda"}:
            self._pack(self.weights().unpack().to(target))
        self._weights = None
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        description, arrays = taken_apart(self.weights().unpack())
        text = list(description.text().encode())
        destination[prefix + _DESCRIPTION] = self.packed.new_tensor(text)
        for name, array in zip(description.arrays, arrays, strict=True):
            destination[prefix + name] = tensor_of(array)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        others = dict(state)
        if prefix + _DESCRIPTION not in state:
            missing.append(prefix + _DESCRIPTION)
        else:
            try:
                text = bytes(others.pop(prefix + _DESCRIPTION).tolist()).decode()
                description = Description.from_text(text)
                names = [name for name in description.arrays if prefix + name in state]
                q = restored(description, {name: others.pop(prefix + name) for name in names})
                self._replace(q)
            except (ValueError, TypeError) as error:
                errors.append(f"{prefix[:-1]} cannot be loaded: {error}")
        super()._load_from_state_dict(others, prefix, *rest)

    def _replace(self, q: Record) -> None:
        if (shape := product_shape(weights_storage(q))) != self.shape:
            raise ValueError(f"it has shape {shape}; expected {self.shape}")
        packed, old_storage = self.packed, self.storage
        self._pack(q.to(packed.device))
        if self.storage == old_storage:
            self.packed = packed.copy_(self.packed)  # A captured graph goes on reading these bytes.

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the unpacked weights, since the packed layout may change."""
        state = super().__getstate__() | {"_weights": self.weights().unpack()}
        return state | {"_buffers": {"input_order": self.input_order}, "storage": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack(state["_weights"])


class PackedProduct(nn.ModuleList):  # type: ignore[misc]
    """A product whose outputs come from one or more packed matrices, side by side.

    A model may join layers that the checkpoint keeps apart, each with its own tensor scale.

    Args:
        parts: The matrices, or the stacks of experts.
        inputs: K.
        output_order: For each output, its place among the parts' outputs, unless they are in order.
    """

    output_order: Tensor | None

    def __init__(
        self, parts: Sequence[PackedMatrix], inputs: int, output_order: Tensor | None = None
    ) -> None:
        super().__init__(parts)
        self.widths = [part.shape[-2] for part in parts]
        outputs = sum(self.widths) if output_order is None else len(output_order)
        self.shape = (*parts[0].shape[:-2], outputs, inputs)
        self.register_buffer("output_order", output_order)
        self._is_plain = len(parts) == 1 and output_order is None and parts[0].input_order is None

    def directly(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """Return the product if it is of one matrix and torch need not see it, or else None.

        A small model makes hundreds of products for each token, so every step of Python counts.
        """
        if not self._is_plain or type(x) is not Tensor:
            return None
        if is_grad_enabled() or _is_any_autocast_enabled() or has_tracer():
            return None
        return bq.matmul(x, self._modules["0"].weights(), bias)

    def forward(self, x: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
        """Return x @ weights.T + bias. `ends` has the end of each expert's rows of x."""
        order = self._buffers["output_order"]
        if len(self.widths) == 1 and order is None:
            return self._modules["0"].forward(x, bias, ends)
        if bias is not None and order is not None:
            bias = bias.new_zeros(*bias.shape[:-1], sum(self.widths)).index_copy(-1, order, bias)
        biases = [None] * len(self) if bias is None else bias.split(self.widths, -1)
        y = torch.cat([part(x, own, ends) for part, own in zip(self, biases, strict=True)], -1)
        return y if order is None else y.index_select(-1, order)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """Return the dense weights, with the outputs as rows."""
        values = torch.cat([part.decoded(dtype, self.shape[-1]) for part in self], -2)
        return values if self.output_order is None else values.index_select(-2, self.output_order)


class SeparateExperts(nn.ModuleList):  # type: ignore[misc]
    """Experts that no `Grouped` can hold, such as int4's. Each is a `PackedProduct` of its own."""

    def forward(self, x: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
        """Multiply each expert's rows of x, which waits for `ends` to reach the host."""
        return expert_by_expert(x, ends, lambda n, rows: self[n](rows, _row(bias, n)))


def expert_by_expert(x: Tensor, ends: Tensor, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Join the experts' products. Rows past the last expert's give zeros."""
    edges = [0, *ends.tolist(), len(x)]
    *members, spare = x.split([bottom - top for top, bottom in itertools.pairwise(edges)])
    results = [multiply(expert, rows) for expert, rows in enumerate(members)]
    return torch.cat([*results, results[0].new_zeros(len(spare), results[0].shape[1])])


def _is_traced(x: Tensor) -> bool:
    """Tell whether something needs to see the product as an operator."""
    return bool(torch.compiler.is_compiling() or type(x) is not Tensor or has_tracer())


def _row(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert]
