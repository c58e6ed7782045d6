"""The user's choices for a conversion. They are checked at once, so a slip costs no download."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from blockquant_spec import Recipe
from blockquant_spec._support import checks
from blockquant_spec._support.floats import float_type

from .dialects import DENSE, DIALECTS, Layout, layout_for
from .patterns import Patterns

DEFAULT_TARGET = "compressed-tensors"
TARGETS = (*(name for name, dialect in DIALECTS.items() if dialect.layouts), DENSE)
ACTIVATIONS = ("dynamic", "static")


class Rule(NamedTuple):
    pattern: str
    matcher: Patterns
    layout: Layout | None  # None leaves the layers dense

    def __str__(self) -> str:
        return repr(f"{self.pattern}={self.layout.name if self.layout else DENSE}")


class Choices:
    """The arguments are `convert`'s. A layer's `names` are its own, and any stack's it is in."""

    def __init__(
        self,
        to: str,
        recipe: str | Recipe | None,
        rules: Mapping[str, str | Recipe] | None,
        include: Sequence[str],
        exclude: Sequence[str],
        quantize_head: bool,
        activations: str | None,
        dtype: Any,
    ) -> None:
        checks.choice("to", to, TARGETS)
        checks.choice("activations", activations, (None, *ACTIVATIONS))
        if rules is not None and not (
            isinstance(rules, Mapping) and all(isinstance(pattern, str) for pattern in rules)
        ):
            raise TypeError(f"rules is {rules!r}; expected a mapping from patterns to recipes")
        self.dialect = DIALECTS.get(to)
        self.patterns = Patterns(include, exclude)
        self._included, self._not_excluded = Patterns(include, ()), Patterns((), exclude)
        self.quantize_head, self.dynamic_inputs = quantize_head, activations == "dynamic"
        self.static_inputs = activations == "static"
        self.dtype = None if dtype is None else float_type(dtype, "dtype").name
        self.layout: Layout | None = None
        self.rules: list[Rule] = []
        if self.dialect is None:
            given = {
                "a recipe": recipe is not None,
                "a rule": rules,
                "a pattern": self.patterns,
                "--quantize-head": quantize_head,
                "--activations": activations,
            }
            for what in filter(given.get, given):
                raise ValueError(
                    f"{what} was given, but {DENSE!r} decodes whatever the source holds"
                )
            return
        if dtype is not None:
            raise ValueError(f"a dtype was given, but only {DENSE!r} takes one")
        if recipe is not None:
            self.layout = layout_for(self.dialect, recipe)
        for pattern, wanted in (rules or {}).items():
            layout = None if wanted == DENSE else layout_for(self.dialect, wanted)
            self.rules.append(Rule(pattern, Patterns([pattern], ()), layout))

    def check_each_matches(self, names: Collection[str]) -> None:
        for patterns in (self.patterns, *(rule.matcher for rule in self.rules)):
            patterns.check_each_matches(names)

    def refusal(self, names: Sequence[str]) -> str | None:
        """Say why the patterns leave a layer out, or return None if they take it."""
        exclusion = next(filter(None, map(self._not_excluded.refusal, names)), None)
        if exclusion or not self._included or self.includes(names):
            return exclusion
        return self._included.refusal(names[0])

    def includes(self, names: Sequence[str]) -> bool:
        """Tell whether `include` names a layer."""
        return bool(self._included) and _takes(self._included, names)

    def rule_for(self, names: Sequence[str]) -> Rule | None:
        return next((rule for rule in self.rules if _takes(rule.matcher, names)), None)


def _takes(patterns: Patterns, names: Sequence[str]) -> bool:
    return any(patterns.refusal(name) is None for name in names)
