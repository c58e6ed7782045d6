"""Sorts quantized layers into the kinds that `--rule` can tell apart, and suggests rules."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._io.tensor_files import FLOAT_DTYPES
from ..checkpoints.choices import DEFAULT_TARGET
from ..checkpoints.dialects import DENSE, DIALECTS, QuantizedLayer
from ..checkpoints.experts import block_of
from ..checkpoints.patterns import Patterns
from ..checkpoints.plans import dtype_of
from ..checkpoints.roles import fused_groups, module_of
from ..checkpoints.sources import Checkpoint

_WIDER = "mxfp8"
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_SHARE_TO_REMOVE = 0.5


@dataclass(frozen=True)
class KindCost:
    """What quantizing one kind of layer costs. Layers that a server joins are of one kind.

    Attributes:
        patterns: The patterns of `--rule` that together take the kind.
        formats: The formats that its layers have.
        count: The number of its layers.
        nbytes: Their size.
        kl: The KL divergence if only these layers are quantized.
        kl_error: Its standard error.
        share: Its part of the sum over all kinds, from 0 to 1.
        wider: The next recipe that the dialect has for them: "mxfp8" or "dense".
        added_bytes: What that would add to the size.
    """

    patterns: list[str]
    formats: list[str]
    count: int
    nbytes: int
    kl: float
    kl_error: float
    share: float
    wider: str
    added_bytes: int


@dataclass(frozen=True)
class Suggestion:
    """Rules that would remove half of the divergence or more, cheapest in bytes first.

    Attributes:
        rules: The recipe for each pattern, as `convert` takes them.
        share: The sum of those kinds' shares, which estimates the part of the divergence removed.
        added_bytes: What the rules add to the size.
    """

    rules: dict[str, str]
    share: float
    added_bytes: int


class Kind(NamedTuple):
    patterns: list[str]
    layers: list[QuantizedLayer]
    dtype: str  # of the layers if they were dense, as a safetensors header spells it

    def cost(self, kl: float, kl_error: float, total: float) -> KindCost:
        layers, share = self.layers, kl / total if total else 0.0
        formats = sorted({layer.format for layer in layers})
        nbytes = sum(part.nbytes for layer in layers for part in layer.parts)
        wider, size = self._wider()
        return KindCost(
            self.patterns, formats, len(layers), nbytes, kl, kl_error, share, wider, size - nbytes
        )

    def _wider(self) -> tuple[str, int]:
        """Return the next recipe, and the layers' size in it."""
        layers = self.layers
        for layout in DIALECTS[layers[0].dialect].layouts or DIALECTS[DEFAULT_TARGET].layouts:
            is_narrower = not any("fp8" in x.format or layout.refusal(x) for x in layers)
            if layout.format == _WIDER and is_narrower:
                entries = (entry for x in layers for entry in layout.entries(x, self.dtype, False))
                return _WIDER, sum(entry.nbytes for entry in entries)
        weights = sum(math.prod(layer.shape) for layer in layers)
        return DENSE, weights * FLOAT_DTYPES[self.dtype].itemsize


def kinds_of(checkpoint: Checkpoint, layers: Sequence[QuantizedLayer]) -> list[Kind]:
    """Layers are of one kind if their names differ only in numbers, or a server joins them."""
    families = defaultdict(list)
    for layer in layers:
        families[_family(layer.module)].append(layer)
    groups = fused_groups(families)
    groups += [[name] for name in families if not any(name in group for group in groups)]
    parts = {part.name for layer in layers for part in layer.parts}
    others = (name for name in checkpoint.tensors if name.endswith(".weight") and name not in parts)
    names = {
        _NUMBER.sub("0", name) for name in [*(x.module for x in layers), *map(module_of, others)]
    }
    return [
        Kind(
            [_pattern(family, names) for family in group],
            [layer for family in group for layer in families[family]],
            dtype_of(checkpoint, None),
        )
        for group in groups
    ]


def suggestion(costs: Sequence[KindCost]) -> Suggestion:
    rules: dict[str, str] = {}
    share, added = 0.0, 0
    for cost in sorted(costs, key=lambda cost: -cost.kl / max(cost.added_bytes, 1)):
        if share < _SHARE_TO_REMOVE and cost.kl:
            rules |= dict.fromkeys(cost.patterns, cost.wider)
            share, added = share + cost.share, added + cost.added_bytes
    return Suggestion(rules, share, added)


def _family(module: str) -> str:
    """Name a module, or its block of experts, with 0 for every number."""
    return _NUMBER.sub("0", block_of(module) or module)


def _pattern(family: str, modules: Collection[str]) -> str:
    """Return the shortest end of a name that takes no other family, or else a regex."""
    parts = family.split(".")
    for count in range(1, len(parts) + 1):
        end = ".".join(parts[-count:])
        if re.fullmatch(r"[A-Za-z_][\w.]*", end):
            pattern = _NUMBER.sub("*", end)
            if set(map(_family, filter(Patterns([pattern], ()).asks_for, modules))) == {family}:
                return pattern
    exact = r"\.".join(r"\d+" if part == "0" else re.escape(part) for part in parts)
    return rf"re:^{exact}(\.|$)"
