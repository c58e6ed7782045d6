"""Chooses the weights of a model in memory that are to be quantized, and each one's recipe."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from blockquant_spec import Recipe

from ..layers import linear

DENSE = "dense"


class Weight(NamedTuple):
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


def transformers_models_in(model: nn.Module) -> list[Any]:
    """List the model and those of its parts that are transformers' models."""
    transformers = sys.modules.get("transformers")
    kind = transformers.PreTrainedModel if transformers else ()
    return [module for module in model.modules() if isinstance(module, kind)]


def rewritten_weights(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that a model changes in place when it runs.

    Packed weights are read-only. RWKV divides two of each block's by a power of two for inference.
    """
    return {
        id(layer._parameters.get("weight"))
        for part in transformers_models_in(model)
        if type(part).__name__ == "RwkvModel" and part.config.rescale_every > 0
        for block in part.blocks
        for layer in (block.attention.output, block.feed_forward.value)
    }


def chosen_weights(
    model: nn.Module,
    recipe: str | Recipe,
    include: Sequence[str],
    exclude: Sequence[str],
    rules: Mapping[str, str | Recipe],
    training: bool,
) -> list[tuple[Weight, str | Recipe]]:
    """Apply `quantize_model`'s arguments to the weights that are not packed yet."""
    from ...checkpoints import roles
    from ...checkpoints.loaders.meta_model import towers_of
    from ...checkpoints.patterns import Patterns

    weights, patterns = list(_weights(model)), Patterns(include, exclude)
    matchers = {pattern: Patterns([pattern], ()) for pattern in rules}
    for each in (patterns, *matchers.values()):
        each.check_each_matches([weight.name for weight in weights])
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    rewritten = set() if training else rewritten_weights(model)
    known, spared = set(), set()
    for part in transformers_models_in(model):
        known.update(part.modules())
        spared.update([part.get_output_embeddings(), *map(part.get_submodule, towers_of(part))])

    chosen, used = [], set()
    for weight in weights:
        name, module = weight.name, weight.module
        identity = id(getattr(module, weight.attribute))
        is_needed_dense = owners[identity] > 1 or identity in rewritten
        has_role = roles.is_adapter(name) or (module in known and roles.is_router(name))
        is_spared = module in spared and not patterns.asks_for(name)
        if is_needed_dense or has_role or is_spared or patterns.refusal(name):
            continue
        used.add(rule := next((key for key, own in matchers.items() if own.asks_for(name)), None))
        if (wanted := recipe if rule is None else rules[rule]) != DENSE:
            chosen.append((weight, wanted))
    for pattern, wanted in rules.items():
        if pattern not in used and wanted != DENSE:
            warnings.warn(f"the rule {pattern!r} took none of the layers", stacklevel=3)
    return chosen


def _weights(model: nn.Module) -> Iterator[Weight]:
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if (outputs_last := linear.outputs_last(module)) is not None:
            yield Weight(f"{prefix}weight", module, "weight", outputs_last)
        if "transformers.integrations.moe" in sys.modules:
            from ..layers import experts

            for stack in experts.stacks_of(module):
                if stack in module._parameters:
                    yield Weight(prefix + stack, module, stack, experts.has_outputs_last(module))
