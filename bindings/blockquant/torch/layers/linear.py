"""Linear layers: one that trains master weights, and one that holds only quantized weights."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from blockquant_spec import Grouped, Recipe
from blockquant_spec.records.description import Record

from .lazy_weight import LazyWeight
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
        _add_products(self, recipe, seed)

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

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            input: [..., K] floats.

        Returns:
            input @ weight.T + bias, in the input's dtype or autocast's.
        """
        weight = self.weight.T if self.outputs_last else self.weight
        return self.products(autocast_input(input), weight, self.bias)


class PackedLinear(Linear):
    """A `Linear` that holds only packed weights. Gradients reach its input and its bias."""

    packed: PackedProduct
    like_weight: Tensor  # It has no elements, and follows the model's dtype and device.

    @property
    def weight(self) -> Tensor:
        """The weights as a read-only tensor, which is decoded for each use of its values."""
        if torch.compiler.is_compiling():
            return self.decoded()
        shape = self.packed.shape[::-1] if self.outputs_last else self.packed.shape
        return LazyWeight(self.decoded, shape, self.like_weight)

    def decoded(self) -> Tensor:
        """Return a dense copy of the weights."""
        values = self.packed.decoded(self.like_weight.dtype)
        return values.T.contiguous() if self.outputs_last else values

    def forward(self, input: Tensor) -> Tensor:
        """Return input @ weight.T + bias, in the input's dtype or autocast's."""
        packed, bias = self._modules["packed"], self._parameters["bias"]
        if not is_dynamo_compiling() and (y := packed.directly(input, bias)) is not None:
            return y
        return packed.forward(autocast_input(input), bias)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Add an empty `weight`, which a dense model refuses. It would make up a missing one."""
        destination[f"{prefix}weight"] = self.like_weight.clone()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        others = dict(state)
        if others.pop(f"{prefix}weight", self.like_weight).numel():
            rest[-1].append(f"{prefix}weight is dense, but the layer holds only packed weights")
        super()._load_from_state_dict(others, prefix, *rest)


def outputs_last(module: nn.Module) -> bool | None:
    """Tell whether a module that is only a linear map has its weight as [K, N], or else None."""
    weight = module._parameters.get("weight")
    if weight is None or isinstance(weight, nn.UninitializedParameter):
        return None
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        return None  # Its forward was replaced, and not by one of accelerate's hooks.
    if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
        return True
    if type(module) is Linear:
        return module.outputs_last
    if not isinstance(module, nn.Linear):
        return None
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None  # MultiheadAttention uses its weight without calling it.
    return False if type(module).forward is nn.Linear.forward or _acts_as_linear(module) else None


def _acts_as_linear(module: nn.Linear) -> bool:
    """Try a subclass's own `forward` in training mode, in place of its parameters.

    The numbers are large, so that a clamp shows, and their sums are exact in bfloat16.
    """
    generator, options = torch.Generator(), {"dtype": torch.bfloat16, "device": "cpu"}
    x, weight, bias = (
        torch.randint(-3, 4, shape, generator=generator, **options) * 2.0**exponent
        for shape, exponent in (((256, 8), 20), ((24, 8), 20), ((24,), 40))
    )
    bias = None if module.bias is None else bias
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), training=True)
    stand_in._parameters = {"weight": weight, "bias": bias}
    try:
        with torch.random.fork_rng([]):
            y = type(module).forward(stand_in, x)
    except Exception:  # It may need other arguments, or sizes of its own.
        return False
    if module._modules or not isinstance(y, Tensor) or y.dtype != x.dtype:
        return False
    return bool(torch.equal(y, nn.functional.linear(x, weight, bias)))


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Change a module's class, so that its parents, hooks and parameters all stay as they are."""
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hooks call this.
        module._old_forward = MethodType(kind.forward, module)


def _become(module: nn.Module, kind: type[Linear], shape: tuple[int, ...]) -> None:
    module.outputs_last = getattr(module, "outputs_last", not isinstance(module, nn.Linear))
    change_class(module, kind)
    module.out_features, module.in_features = shape


def _must_be_called(module: nn.Module, inputs: Any) -> None:
    """Do nothing, as a hook. Pickles name this function, so it keeps its name and its place.

    In evaluation, `nn.TransformerEncoderLayer` multiplies by its layers' master weights itself,
    unless one of its modules has a hook.
    """


def _add_products(module: nn.Module, recipe: str | Recipe, seed: int) -> None:
    module.products = TrainedProduct(recipe, seed, module.weight.device)
    module.products.register_forward_pre_hook(_must_be_called)


def make_trained(module: nn.Module, recipe: str | Recipe, seed: int) -> None:
    """Turn a linear module into a `Linear`, with the parameters that it has."""
    weight = module.weight
    _add_products(module, recipe, seed)
    _become(module, Linear, weight.shape[::-1] if outputs_last(module) else weight.shape)


def make_packed(module: nn.Module, packed: PackedProduct, dtype: torch.dtype) -> PackedLinear:
    """Turn a linear module into a `PackedLinear`, and drop its own weight."""
    del module.weight
    module._modules.pop("products", None)
    _become(module, PackedLinear, packed.shape)
    module.packed = packed
    like_weight = packed[0].packed.new_empty(0, dtype=dtype)
    module.register_buffer("like_weight", like_weight, persistent=False)
    return module
