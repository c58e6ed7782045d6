"""Linear layers: one that trains master weights, and one that holds only quantized weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from blockquant_spec import Grouped, Recipe
from blockquant_spec.records.description import Record

from .packed import PackedMatrix, PackedProduct
from .training import TrainedProduct


def autocast_input(x: Tensor) -> Tensor:
    """Cast an input as autocast would for a linear layer."""
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class Linear(nn.Linear):  # type: ignore[misc]
    """A linear layer that keeps master weights, and quantizes all three products of a step.

    `Linear.from_quantized` makes a layer for inference instead.

    Args:
        in_features: K.
        out_features: N.
        bias: Whether it has a bias.
        device: Where its parameters are.
        dtype: Their type.
        recipe: "nvfp4", "mxfp8", "mxfp4" or "fp8_128x128".
        seed: The seed of the gradients' stochastic rounding. By default torch draws one.
    """

    outputs_last = False  # whether `weight` is [K, N], as in GPT-2

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "nvfp4",
        seed: int | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if seed is None else seed
        self.products = TrainedProduct(recipe, seed, self.weight.device)

    @staticmethod
    def from_quantized(
        q: Record, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> "PackedLinear":
        """Make a layer that holds only packed weights.

        Args:
            q: The [N, K] weights, as a `Quantized` or `Int4Weights`. The layer is on their device.
            bias: [N] floats.
            dtype: The type that its `weight` decodes to. The default is the bias's, or torch's.

        Returns:
            The layer.
        """
        if isinstance(q, Grouped):
            raise TypeError("q is a Grouped; expected one matrix, as a Quantized or Int4Weights")
        matrix = PackedMatrix(q)
        outputs, inputs = matrix.shape
        if bias is not None and tuple(bias.shape) != (outputs,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected {(outputs,)}")
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(matrix.packed.device), bias.requires_grad)
        dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        return make_packed(layer, PackedProduct([matrix], inputs), dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: [..., K] floats.

        Returns:
            x @ weight.T + bias, in x's dtype or autocast's.
        """
        weight = self.weight.T if self.outputs_last else self.weight
        return self.products(autocast_input(x), weight, self.bias)


class PackedLinear(Linear):
    """A `Linear` that holds only packed weights. Gradients reach its input and its bias."""

    packed: PackedProduct
    like_weight: Tensor  # It has no elements, and follows the model's dtype and device.

    @property
    def weight(self) -> Tensor:
        """The weights as a read-only tensor, which is decoded for each use of its values."""
        return self.decoded() if torch.compiler.is_compiling() else _LazyWeight(self)

    def decoded(self) -> Tensor:
        """Return a dense copy of the weights."""
        values = self.packed.decoded(self.like_weight.dtype)
        return values.T.contiguous() if self.outputs_last else values

    def forward(self, x: Tensor) -> Tensor:
        """Return x @ weight.T + bias, in x's dtype or autocast's."""
        return self._modules["packed"].forward(autocast_input(x), self._parameters["bias"])


class _LazyWeight(Tensor):  # type: ignore[misc]
    """Models and adapters read a weight's dtype or shape on every call, which must cost nothing."""

    _is_hf_initialized = True  # transformers then does not try to fill it
    layer: PackedLinear

    def __new__(cls, layer: PackedLinear) -> Any:
        like, shape = layer.like_weight, layer.packed.shape
        shape = shape[::-1] if layer.outputs_last else shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight.layer = layer
        return weight

    def __repr__(self) -> str:
        return repr(self.layer.decoded())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].layer)
        parameters = operator._schema.arguments
        given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
        for parameter in parameters:
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            if is_written and isinstance(given.get(parameter.name), cls):
                raise RuntimeError(f"{operator} would write to quantized weights, which are frozen")
        args, kwargs = tree_map_only(cls, lambda weight: weight.layer.decoded(), (args, kwargs))
        return operator(*args, **kwargs)


def outputs_last(module: nn.Module) -> bool | None:
    """Tell whether a module that is only a linear map has its weight as [K, N], or else None."""
    if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        return True
    if not isinstance(module, nn.Linear) or isinstance(module, Linear):
        return None
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None  # MultiheadAttention uses its weight without calling it.
    if "weight" not in module._parameters or isinstance(module.weight, nn.UninitializedParameter):
        return None
    return False if type(module).forward is nn.Linear.forward or _acts_as_linear(module) else None


def _acts_as_linear(module: nn.Linear) -> bool:
    """Try a subclass's own `forward` on small integers, in place of its parameters."""
    weight, x, bias = torch.arange(-9.0, 12.0, device="cpu").split([12, 6, 3])
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module))
    bias = None if module.bias is None else torch.cat([bias, bias[:1]])
    stand_in._parameters = {"weight": weight.view(4, 3), "bias": bias}
    try:
        y = stand_in.forward(x.view(2, 3))
    except Exception:  # It may need other arguments, or sizes of its own.
        return False
    want = nn.functional.linear(x.view(2, 3), stand_in.weight, bias)
    return isinstance(y, Tensor) and torch.equal(y, want) and not module._modules


def _become(module: nn.Module, kind: type[Linear], shape: tuple[int, ...]) -> None:
    """Change a module's class, so that its parents, hooks and parameters all stay as they are."""
    is_transposed = not isinstance(module, nn.Linear)
    module.__class__, module.outputs_last = kind, is_transposed
    module.out_features, module.in_features = shape


def make_trained(module: nn.Module, recipe: str | Recipe, seed: int) -> None:
    """Turn a linear module into a `Linear`, with the parameters that it has."""
    weight = module.weight
    module.products = TrainedProduct(recipe, seed, weight.device)
    _become(module, Linear, weight.shape[::-1] if outputs_last(module) else weight.shape)


def make_packed(module: nn.Module, packed: PackedProduct, dtype: torch.dtype) -> PackedLinear:
    """Turn a linear module into a `PackedLinear`, and drop its own weight."""
    del module.weight
    _become(module, PackedLinear, packed.shape)
    module.packed = packed
    like_weight = packed[0].packed.new_empty(0, dtype=dtype)
    module.register_buffer("like_weight", like_weight, persistent=False)
    return module
