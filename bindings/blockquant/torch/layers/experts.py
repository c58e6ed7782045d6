"""Runs transformers' stacked experts on `matmul`, through its interface for experts."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from blockquant_spec import Recipe

from .linear import autocast_input, change_class
from .packed import expert_by_expert
from .training import TrainedProduct

_IMPLEMENTATION = "blockquant"


def stacks_of(module: nn.Module) -> tuple[str, ...]:
    """Name the parameters that stack a module's experts, if we can run it."""
    if isinstance(module, Llama4TextExperts):
        return "gate_up_proj", "down_proj"
    if hasattr(module, "has_gate") and hasattr(module, "_apply_gate"):
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return ()


def has_outputs_last(module: nn.Module) -> bool:
    """Tell whether a module's stacks are [experts, K, N]."""
    return isinstance(module, Llama4TextExperts) or bool(module.is_transposed)


def make_packed(module: nn.Module, stack: str, packed: nn.Module) -> None:
    """Put packed weights in the place of one of a module's stacks."""
    delattr(module, stack)
    module._modules.pop(f"{stack}_products", None)
    setattr(module, stack, packed)
    _redirect(module)


def make_trained(module: nn.Module, stack: str, recipe: str | Recipe, seed: int) -> None:
    """Quantize the products of one of a module's stacks, which stays as the master weights."""
    products = TrainedProduct(recipe, seed, getattr(module, stack).device)
    setattr(module, f"{stack}_products", products)
    _redirect(module)


def _redirect(module: nn.Module) -> None:
    if isinstance(module, Llama4TextExperts):
        change_class(module, EvenlySplitExperts)
    else:
        # The config is the whole model's, whose other experts may have stayed dense.
        module.config = copy.copy(module.config)
        module.config._experts_implementation = _IMPLEMENTATION
        module.implementation = _routed  # Unpickling then imports this file, which registers it.


def _project(module: nn.Module, stack: str, x: Tensor, ends: Tensor) -> Tensor:
    """Multiply rows that are sorted by expert. `ends` has the end of each expert's rows."""
    weights, bias = getattr(module, stack), getattr(module, f"{stack}_bias", None)
    x = autocast_input(x)
    if isinstance(weights, nn.Module):
        return weights(x, bias, ends)
    multiply = getattr(module, f"{stack}_products", F.linear)
    matrices = (weights.mT if has_outputs_last(module) else weights).unbind()
    biases = [None] * len(matrices) if bias is None else bias.unbind()
    return expert_by_expert(x, ends, lambda n, rows: multiply(rows, matrices[n], biases[n]))


def _routed(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Send each token to its experts, and add up their results. Nothing waits for the host."""
    tokens, choices = top_k_index.shape
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(module.num_experts, dtype=experts.dtype, device=experts.device)
    ends = torch.searchsorted(experts, numbers, right=True)
    first, second = stacks_of(module)
    y = _project(module, first, hidden_states[order // choices], ends)
    y = _project(
        module, second, module._apply_gate(y) if module.has_gate else module.act_fn(y), ends
    )
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts.clamp(max=module.num_experts - 1))
    y = y[order.argsort()].view(tokens, choices, y.shape[-1])
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _routed)


class EvenlySplitExperts(Llama4TextExperts):  # type: ignore[misc]
    """Llama 4's experts, which do not use that interface: each takes an equal share of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.reshape(-1, self.hidden_size)
        ends = torch.arange(1, self.num_experts + 1, device=x.device) * (len(x) // self.num_experts)
        gate, up = _project(self, "gate_up_proj", x, ends).chunk(2, -1)
        return _project(self, "down_proj", up * self.act_fn(gate), ends)
