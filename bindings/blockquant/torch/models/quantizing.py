"""`quantize_model`: quantized layers in place of the dense ones of a model in memory."""

import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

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

_Model = TypeVar("_Model", bound=nn.Module)

_DENSE = "dense"
_INT4_GROUPS = {"int4": 128} | {f"int4_g{size}": size for size in GROUP_SIZES}


class _Weight(NamedTuple):
    """The weight of a linear layer, or a stack of experts."""

    name: str
    module: nn.Module
    attribute: str
    outputs_last: bool

    @property
    def values(self) -> Tensor:
        """The weights, with the outputs as rows."""
        parameter = getattr(self.module, self.attribute).detach()
        return parameter.mT if self.outputs_last else parameter


def quantize_model(
    model: _Model,
    recipe: str | Recipe = "nvfp4",
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    rules: Mapping[str, str | Recipe] | None = None,
    training: bool = False,
) -> _Model:
    """Make a model's linear layers and experts run on `matmul`, in place.

    Weights that are tied to another layer's stay dense. So do a transformers model's routers, and
    unless `include` names them, its output head and its vision or audio towers.

    Args:
        model: Any torch module. If an argument or a weight is refused, it is left as it was.
        recipe: A recipe, or "int4" for groups of 128, or one such as "int4_g32". Training takes
            "nvfp4", "mxfp8", "mxfp4" or "fp8_128x128".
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
    chosen = list(_chosen(model, recipe, include or (), exclude or (), rules or {}))
    if not chosen:
        raise ValueError("the model has no dense linear layer or experts that can be quantized")
    for weight, _ in chosen:
        _check_weight(weight, training)
    for weight, own in chosen:
        (_make_trained if training else _make_packed)(weight, own)
    if _is_of_transformers(model) and not training:
        from .quantizer import mark_quantized

        mark_quantized(model)
    return model


def _is_of_transformers(model: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def _weights(model: nn.Module) -> Iterator[_Weight]:
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if (outputs_last := linear.outputs_last(module)) is not None:
            yield _Weight(f"{prefix}weight", module, "weight", outputs_last)
        if "transformers.integrations.moe" in sys.modules:
            from ..layers import experts

            for stack in experts.dense_stacks_of(module):
                yield _Weight(prefix + stack, module, stack, experts.has_outputs_last(module))


def _chosen(
    model: nn.Module,
    recipe: str | Recipe,
    include: Sequence[str],
    exclude: Sequence[str],
    rules: Mapping[str, str | Recipe],
) -> Iterator[tuple[_Weight, str | Recipe]]:
    from ...checkpoints import roles
    from ...checkpoints.loaders.meta_model import towers_of
    from ...checkpoints.patterns import Patterns

    weights, patterns = list(_weights(model)), Patterns(include, exclude)
    matchers = [(Patterns([pattern], ()), wanted) for pattern, wanted in rules.items()]
    for each in (patterns, *(matcher for matcher, _ in matchers)):
        each.check_each_matches([weight.name for weight in weights])
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    spared, is_known = set(), _is_of_transformers(model)
    if is_known:
        spared = {model.get_output_embeddings(), *map(model.get_submodule, towers_of(model))}
    for weight in weights:
        is_tied = owners[id(getattr(weight.module, weight.attribute))] > 1
        if is_tied or patterns.refusal(weight.name) or (is_known and roles.is_router(weight.name)):
            continue
        own = next((wanted for rule, wanted in matchers if rule.asks_for(weight.name)), recipe)
        if own != _DENSE and (weight.module not in spared or patterns.asks_for(weight.name)):
            yield weight, own


def _check_recipe(recipe: Any, training: bool) -> None:
    if recipe == _DENSE:
        return
    if training:
        training_recipe(recipe)
    elif not isinstance(recipe, Recipe):
        checks.choice("recipe", recipe, [*bq.RECIPES, *_INT4_GROUPS])


def _check_weight(weight: _Weight, training: bool) -> None:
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


def _make_trained(weight: _Weight, recipe: str | Recipe) -> None:
    seed = zlib.crc32(weight.name.encode())
    if weight.attribute == "weight":
        linear.make_trained(weight.module, recipe, seed)
    else:
        from ..layers import experts

        experts.make_trained(weight.module, weight.attribute, recipe, seed)


def _make_packed(weight: _Weight, recipe: str | Recipe) -> None:
    def quantized(matrix: Tensor) -> Rows:
        if isinstance(recipe, str) and recipe in _INT4_GROUPS:
            return Rows([Part(bq.quantize_int4(matrix.cpu(), group_size=_INT4_GROUPS[recipe]))])
        return Rows([Part(bq.quantize(matrix, recipe))])

    values = weight.values
    where = values.shape[-1], values.device
    if weight.attribute == "weight":
        linear.make_packed(weight.module, packed_matrix(quantized(values), *where), values.dtype)
    else:
        from ..layers import experts

        packed = packed_experts([quantized(matrix) for matrix in values], *where)
        experts.make_packed(weight.module, weight.attribute, packed)
