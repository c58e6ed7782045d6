"""An account of how some bytes came about: a named recipe, and departures from it."""

import dataclasses
from typing import NamedTuple

from ..casts.recipes import RECIPES, Recipe

# The name of the departure that a change of each Recipe field is.
_DEPARTURES = {
    "scale_rule": "scale_rule",
    "square": "scale_rule",
    "min_scale": "scale_rule",
    "zero_scale": "scale_rule",
    "tensor_rule": "tensor_scale",
    "apply": "operation_order",
    "work_dtype": "operation_order",
    "ties": "ties",
    "zero_sign": "zero_sign",
    "candidates": "scale_choice",
    "norm": "scale_choice",
    "bound": "tensor_scale",
    "per_line": "tensor_scale",
}


class Hypothesis(NamedTuple):
    """A named recipe with changes to its arithmetic, and to how its result is stored."""

    base: Recipe
    recipe: Recipe  # the base, with the fields that depart
    tensor_source: str = "own"  # the blocks follow x's "own" scale, the "stored" one, or "one"
    weighted: bool = True  # a search uses the importance, if one was given
    inverted: bool = False  # the stored scale is the multiplier, not its reciprocal
    layout: str = "linear"
    offset: int = 0  # added to a scale's byte, or to a float32 scale's exponent
    rescaled: bool = False  # the codes follow the scale with its offset
    zero_block: int | None = None  # the bits stored for an all-zero block
    order: str = "low_first"
    signed_amax: bool = False  # a block's amax is its largest value, with no magnitude taken
    unrounded: bool = False  # the codes follow an E4M3 scale as it was before it was rounded
    truncates: bool = False  # elements are rounded toward zero

    def changed_fields(self) -> list[str]:
        recipe, base = self.recipe, self.base
        fields = [field for field in _DEPARTURES if getattr(recipe, field) != getattr(base, field)]
        have_norms = "one" not in (recipe.candidates, base.candidates)
        return [field for field in fields if have_norms or field != "norm"]


def departure_of(field: str, recipe: Recipe) -> str:
    """Return the name under which a change of this field of the recipe is reported."""
    # The rules for E4M3 scales are one formula, bracketed in different ways.
    if field == "scale_rule" and recipe.scale_format == "e4m3":
        return "operation_order"
    return _DEPARTURES[field]


def family(recipe: Recipe) -> list[Recipe]:
    """Return the recipe, then every other named one whose output has the same form."""

    def form(candidate: Recipe) -> tuple[object, ...]:
        has_tile_scales = candidate.square and candidate.scale_format == "float32"
        return candidate.element, candidate.block, candidate.scale_format, has_tile_scales

    others = (
        other for other in RECIPES.values() if other != recipe and form(other) == form(recipe)
    )
    return [recipe, *others]


def arithmetic(recipe: Recipe) -> Recipe:
    """Return the recipe without its name, so that two names of one recipe compare equal."""
    return dataclasses.replace(recipe, name="")


def without_choice(recipe: Recipe) -> Recipe:
    """Return the recipe with the scale rule's scale as each block's only candidate."""
    return dataclasses.replace(recipe, candidates="one", norm="squared")
