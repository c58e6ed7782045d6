"""What `explain` and `check` answer."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..casts.geometry import Geometry
from .evidence import Mismatches
from .reproducer import Reproducer

JSON_VERSION = 1
AGREES = "agrees"


class Departure(NamedTuple):
    """One way in which the bytes leave a recipe: its kind, and a sentence about it."""

    name: str
    detail: str


class MismatchMap(NamedTuple):
    """Which blocks of one tensor differ, for drawing."""

    case: str
    geometry: Geometry
    mismatches: Mismatches


@dataclasses.dataclass(repr=False)
class Report:
    """What `explain` and `check` found. `str(report)` puts it into words.

    Attributes:
        recipe: The name of the recipe that was asked for.
        recipes: Every recipe that gives exactly these bytes.
        nearest: The recipe that the departures, counts and reproducer are relative to. It is the
            one that was asked for whenever any recipe gives the bytes.
        scale_layout: The layout in which the scales were found.
        codes: How many codes were compared.
        scales: How many scales were compared.
        map: The mismatches of the reproducer's tensor, or else of the first tensor.
        differing_codes: How many codes differ.
        differing_scales: How many scales differ.
        departures: The fewest changes that account for the bytes.
        clusters: Where the mismatches lie that no departure explains.
        reproducer: One wrong block, worked through, or None.
        edge_cases: The outcome of each input with a partial block or an extreme value.
        refusals: The error of each input that the function refused.
        notes: Other remarks.
    """

    recipe: str
    recipes: list[str]
    nearest: str
    scale_layout: str
    codes: int
    scales: int
    map: MismatchMap
    differing_codes: int = 0
    differing_scales: int = 0
    departures: list[Departure] = dataclasses.field(default_factory=list)
    clusters: list[str] = dataclasses.field(default_factory=list)
    reproducer: Reproducer | None = None
    edge_cases: dict[str, str] = dataclasses.field(default_factory=dict)
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def differences(self) -> list[str]:
        """The names of the departures, if no recipe gives these bytes."""
        return [] if self.recipes else list(dict.fromkeys(name for name, _ in self.departures))

    @property
    def matches(self) -> bool:
        """Whether the recipe that was asked for gives these bytes."""
        return self.recipe in self.recipes

    @property
    def is_complete(self) -> bool:
        """Whether no input was refused and every edge case agrees."""
        return not self.refusals and all(outcome == AGREES for outcome in self.edge_cases.values())

    def as_dict(self) -> dict[str, Any]:
        """Return the report in JSON's types. NaN and the infinities become strings."""
        result = {"version": JSON_VERSION, "matches": self.matches, "differences": self.differences}
        result |= {name: value for name, value in vars(self).items() if name != "map"}
        result["departures"] = [departure._asdict() for departure in self.departures]
        result["reproducer"] = self.reproducer and _finite(dataclasses.asdict(self.reproducer))
        return result

    def __repr__(self) -> str:
        return f"Report(recipes={self.recipes}, differences={self.differences})"

    def __str__(self) -> str:
        codes = _share(self.differing_codes, self.codes)
        scales = _share(self.differing_scales, self.scales)
        counts = f"Against {self.nearest}, {codes} codes and {scales} scales differ:"
        parts = [
            self._verdict(),
            _listing(counts, (f"{name}: {detail}" for name, detail in self.departures)),
            _listing("The unexplained mismatches lie:", self.clusters),
            str(self.reproducer or ""),
            _listing("Edge cases, which only a strict check counts:", _grouped(self.edge_cases)),
            _listing("Not answered:", _grouped(self.refusals)),
            _listing("Notes:", self.notes),
        ]
        return "\n\n".join(filter(None, parts))

    def _verdict(self) -> str:
        if not self.recipes:
            return f"No recipe gives these bytes. The nearest is {self.nearest}."
        other = "" if self.matches else f", not of {self.recipe}"
        return _wrapped(
            f"These are the bytes of {', '.join(self.recipes)}{other} ({self.codes:,} codes, "
            f"{self.scales:,} scales in layout {self.scale_layout!r})."
        )


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,}" + (f" ({100 * count / total:.3g}%)" if count else "")


def _grouped(outcomes: dict[str, str]) -> list[str]:
    return [
        ", ".join(case for case in outcomes if outcomes[case] == outcome) + f": {outcome}"
        for outcome in dict.fromkeys(outcomes.values())
    ]


def _listing(title: str, items: Iterable[str]) -> str:
    lines = [_wrapped(item, "  ") for item in items]
    return "\n".join([title, *lines]) if lines else ""


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 100, initial_indent=indent, subsequent_indent=indent * 2, break_on_hyphens=False
    )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
