"""The three products of a training step, each with both operands quantized."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import blockquant as bq
from blockquant_spec import Quantized, Recipe
from blockquant_spec._support import checks
from blockquant_spec.casts.geometry import RUN, Geometry

from .. import casts, products


class TrainingRecipe(NamedTuple):
    """The recipes of a step's operands, and what keeps four-bit gradients accurate."""

    activations: str  # of inputs and gradients
    weights: str
    columns: str  # the direction of the operands that are summed down their columns
    # Whether gradients are rounded stochastically, and the weight gradient's operands transformed.
    is_four_bit: bool = False


TRAINING_RECIPES: Mapping[str, TrainingRecipe] = {
    "nvfp4": TrainingRecipe("nvfp4", "nvfp4_2d", "transpose", is_four_bit=True),
    "mxfp8": TrainingRecipe("mxfp8", "mxfp8", "col"),
    "mxfp4": TrainingRecipe("mxfp4", "mxfp4", "transpose", is_four_bit=True),
    "fp8_128x128": TrainingRecipe("fp8_1x128", "fp8_128x128", "transpose"),
}

_OPERATORS = SimpleNamespace(quantize=casts.quantize, matmul=products.matmul)


def training_recipe(recipe: str | Recipe) -> str:
    """Return the name of a recipe for training, or refuse one that is not for it."""
    if isinstance(recipe, Recipe) and bq.RECIPES.get(recipe.name) == recipe:
        recipe = recipe.name
    checks.choice("the recipe for training", recipe, TRAINING_RECIPES)
    return str(recipe)


def _kernels() -> Any:
    """Return the functions to call. Outside a compiler, the plain ones cost less host time."""
    return _OPERATORS if torch.compiler.is_compiling() else bq


def _quantized(
    x: Tensor, recipe: TrainingRecipe, needs_rows: bool, needs_columns: bool, **options: Any
) -> tuple[Any, Any]:
    """Quantize inputs or gradients in the directions that are needed, from one read."""
    quantize = _kernels().quantize
    if not needs_columns:
        return quantize(x, recipe.activations, **options) if needs_rows else None, None
    options["hadamard"] = recipe.columns if recipe.is_four_bit else None
    if not needs_rows:
        return None, quantize(x, recipe.activations, direction=recipe.columns, **options)
    return quantize(x, recipe.activations, direction=("row", recipe.columns), **options)


def _nan_unless_finite(x: Tensor) -> Tensor:
    """Return NaN if x holds NaN or Inf, and otherwise -0, whose addition changes nothing.

    These recipes saturate, so without this a diverged run or an overflow would pass for numbers.
    """
    if not x.numel():
        return x.new_full((), -0.0, dtype=torch.float32)
    return torch.stack(torch.aminmax(x)).abs().amax().float() * -0.0


class _Step(torch.autograd.Function):  # type: ignore[misc]
    """Saves the input's quantized columns and the master weights, which are quantized again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        random_state: Tensor | None,
        name: str,
        needs_dweight: bool,
    ) -> Tensor:
        kernels, recipe = _kernels(), TRAINING_RECIPES[name]
        rows, columns = _quantized(x, recipe, True, needs_dweight)
        saved = (None,) * 3
        if needs_dweight:
            saved = columns.data, columns.scales, columns.tensor_scale
            ctx.signs = columns.hadamard_signs
        ctx.save_for_backward(weight, *saved)
        ctx.name, ctx.random_state = name, random_state
        flag = _nan_unless_finite(x) + _nan_unless_finite(weight)
        bias = flag.repeat(weight.shape[0]) if bias is None else flag + bias.float()
        return kernels.matmul(rows, kernels.quantize(weight, recipe.weights), bias, x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kernels, recipe, state = _kernels(), TRAINING_RECIPES[ctx.name], ctx.random_state
        weight, *saved = ctx.saved_tensors
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad[:3]
        rounding = {}
        if state is not None:
            seed, offset = state.clone()
            rounding = {"rounding": "stochastic", "seed": seed, "offset": offset}
            # Only backward passes count, since checkpointing repeats the forward pass.
            state[1:].add_(1)
        rows, columns = _quantized(dy, recipe, needs_dx, needs_dweight, **rounding)
        dx = dweight = None
        flags = _nan_unless_finite(dy).repeat(weight.shape[1])
        if needs_dx:
            transposed = kernels.quantize(weight, recipe.weights, direction=recipe.columns)
            dx = kernels.matmul(rows, transposed, flags, dy.dtype)
        if needs_dweight:
            geometry = Geometry(
                columns.recipe, dy.shape[0], weight.shape[1], recipe.columns, "linear", ctx.signs
            )
            x = Quantized.of(geometry, (dy.shape[0], weight.shape[1]), *saved)
            dweight = kernels.matmul(columns, x, flags, weight.dtype)
        dbias = dy.sum(0, dtype=torch.float32) if needs_dbias else None
        return dx, dweight, dbias, None, None, None


class TrainedProduct(nn.Module):  # type: ignore[misc]
    """x @ weight.T + bias on master weights, with the forward and both backward products quantized.

    Args:
        recipe: A key of `TRAINING_RECIPES`.
        seed: The seed of the gradients' stochastic rounding.
        device: Where the weights are.

    Attributes:
        random_state: The seed and the number of backward passes so far, or None if the recipe
            rounds only to nearest. It is in the state dict, so a resumed run keeps its bits.
    """

    random_state: Tensor | None

    def __init__(self, recipe: str | Recipe, seed: int, device: Any) -> None:
        super().__init__()
        self.recipe, self._seed = training_recipe(recipe), checks.integer("seed", seed, 1 << 63)
        is_stochastic = TRAINING_RECIPES[self.recipe].is_four_bit
        self.register_buffer("random_state", self._first_state(device) if is_stochastic else None)

    def _first_state(self, device: Any) -> Tensor:
        return torch.tensor([self._seed, 0], device=device)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the product in x's dtype."""
        needs_dweight = weight.requires_grad and torch.is_grad_enabled()
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        count = rows.shape[0]
        if needs_dweight and TRAINING_RECIPES[self.recipe].is_four_bit and count % RUN:
            rows = F.pad(rows, (0, 0, 0, -count % RUN))  # The transform takes whole runs of tokens.
        y = _Step.apply(rows, weight, bias, self.random_state, self.recipe, needs_dweight)
        y = y if y.shape[0] == count else y[:count]
        return y.reshape(*x.shape[:-1], weight.shape[0])

    def extra_repr(self) -> str:
        return self.recipe

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Give a value to a state that `to_empty` brings from the meta device."""
        was_meta = self.random_state is not None and self.random_state.is_meta
        super()._apply(fn, recurse)
        if was_meta and self.random_state is not None:
            self.random_state = self._first_state(self.random_state.device)
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Take the state dict of the unquantized model too, which has no random state."""
        own = {} if self.random_state is None else {f"{prefix}random_state": self.random_state}
        super()._load_from_state_dict(own | state, prefix, *rest)
