"""`quantize_model`: quantized layers in place of the dense ones of a model in memory."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import blockquant as bq
from blockquant_spec import Recipe
from blockquant_spec._support import checks
from blockquant_spec._support.floats import float_name
from blockquant_spec.records.int4_weights import GROUP_SIZES

from ..layers import linear
from ..layers.training import training_recipe
from .packing import Part, Rows, packed_experts, packed_matrix
from .selection import DENSE, Weight, chosen_weights, transformers_models_in

_Model = TypeVar("_Model", bound=nn.Module)

_INT4_GROUPS = {"int4": 128} | {f"int4_g{size}": size for size in GROUP_SIZES}
_INT4_OPTIONS: dict[Any, dict[str, Any]] = {
    name + suffix: {"group_size": size, "search": bool(suffix)}
    for name, size in _INT4_GROUPS.items()
    for suffix in ("", ":search")
}


def quantize_model(
    model: _Model,
    recipe: str | Recipe = "nvfp4",
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    rules: Mapping[str, str | Recipe] | None = None,
    training: bool = False,
) -> _Model:
    """Make a model's linear layers and experts run on `matmul`, in place.

    Adapters, and weights that are tied to another layer's, stay dense. So do a transformers model's
    routers, and unless `include` names them, its output head and its vision or audio towers.
    Weights that RWKV rescales in place are not packed.

    Args:
        model: Any torch module. If an argument or a weight is refused, it is left as it was.
        recipe: A recipe, or "int4" for groups of 128, or one such as "int4_g32:search". Training
            takes "nvfp4", "mxfp8", "mxfp4" or "fp8_128x128".
        include: Patterns of the only layers to quantize. A glob matches whole dotted parts
            anywhere in a name, and a regex follows "re:".
        exclude: Patterns of layers to leave dense.
        rules: A recipe, or "dense", for each of some patterns. The first match wins.
        training: Whether the layers keep their parameters as master weights, and quantize the
            forward and both backward products. Otherwise they keep only packed weights.

    Returns:
        The model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    if not isinstance(rules, Mapping | None):
        raise TypeError(f"rules is {rules!r}; expected a mapping from patterns to recipes")
    for wanted in (recipe, *(rules or {}).values()):
        _check_recipe(wanted, training)
    chosen = chosen_weights(model, recipe, include or (), exclude or (), rules or {}, training)
    if not chosen:
        raise ValueError("the model has no dense linear layer or experts that can be quantized")
    for weight, _ in chosen:
        _check_weight(weight, training)
    for weight, own in chosen:
        (_make_trained if training else _make_packed)(weight, own)
    _keep_inputs_padded(model)
    for part in [] if training else transformers_models_in(model):
        from .quantizer import mark_quantized

        mark_quantized(part)
    return model


def _keep_inputs_padded(model: nn.Module) -> None:
    """Stop torch's encoders from giving our layers nested tensors, which they do not take."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(
            isinstance(part, linear.Linear) for part in module.modules()
        ):
            module.use_nested_tensor = False


def _check_recipe(recipe: Any, training: bool) -> None:
    if recipe == DENSE:
        return
    if training:
        training_recipe(recipe)
    elif not isinstance(recipe, Recipe):
        checks.choice("recipe", recipe, [*bq.RECIPES, *_INT4_OPTIONS])


def _check_weight(weight: Weight, training: bool) -> None:
    values = weight.values
    float_name(values.dtype, f"the dtype of {weight.name}")
    if training:
        return
    if type(values) is not Tensor or not (values.is_cpu or values.is_cuda):
        raise ValueError(
            f"{weight.name} is a {type(values).__name__} on {values.device}; expected a plain "
            "tensor on the CPU or a CUDA device"
        )
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError(f"{weight.name} holds NaN or Inf")


def _make_trained(weight: Weight, recipe: str | Recipe) -> None:
    seed = zlib.crc32(weight.name.encode())
    if weight.attribute == "weight":
        linear.make_trained(weight.module, recipe, seed)
    else:
        from ..layers import experts

        experts.make_trained(weight.module, weight.attribute, recipe, seed)


def _make_packed(weight: Weight, recipe: str | Recipe) -> None:
    def quantized(matrix: Tensor) -> Rows:
        if recipe in _INT4_OPTIONS:
            return Rows([Part(bq.quantize_int4(matrix.cpu(), **_INT4_OPTIONS[recipe]))])
        return Rows([Part(bq.quantize(matrix, recipe))])

    values = weight.values
    where = values.shape[-1], values.device
    if weight.attribute == "weight":
        linear.make_packed(weight.module, packed_matrix(quantized(values), *where), values.dtype)
    else:
        from ..layers import experts

        packed = packed_experts([quantized(matrix) for matrix in values], *where)
        experts.make_packed(weight.module, weight.attribute, packed)
