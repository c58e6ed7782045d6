"""The recipes that give some bytes exactly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..casts import rules
from ..casts.recipes import Recipe
from .evidence import Evidence, Sample
from .hypotheses import Hypothesis, arithmetic, family
from .storage import STRAY_LAYOUTS

_FIRST_BLOCKS = 64  # They refute most recipes, before any has searched a whole chunk's scales.


def candidates(evidence: Sequence[Evidence]) -> list[Recipe]:
    """The recipes that could have been asked for these bytes, the caller's own first."""
    recipes = family(evidence[0].geometry.recipe)
    for case in evidence:
        if given := case.options.given:
            recipes = [r for r in recipes if not r.per_line]
        if given and given.argument != "amax":
            recipes = [r for r in recipes if f"{r.tensor_scale_kind}_scale" == given.argument]
    return recipes


def common_layouts(evidence: Sequence[Evidence]) -> list[str]:
    """The layouts that fit every tensor's scales, the claimed one first."""
    fitting = [case.scales.layouts for case in evidence]
    layouts = [layout for layout in fitting[0] if all(layout in others for others in fitting)]
    if not layouts:
        sizes = "; ".join(f"{case.name}: {', '.join(case.scales.layouts)}" for case in evidence)
        raise ValueError(f"the scales' sizes fit no single layout ({sizes}); expected one for all")
    return sorted(layouts, key=lambda layout: layout != evidence[0].options.scale_layout)


def is_accepted(layout: str, evidence: Evidence) -> bool:
    """Return whether the layout is a real one, and is the caller's if the caller named one."""
    return layout not in STRAY_LAYOUTS and evidence.options.scale_layout in (None, layout)


def exact_recipes(evidence: Sequence[Evidence]) -> list[Hypothesis]:
    """Every candidate that gives all of these bytes, with the layout under which it does."""
    if any(case.codes.dirty_padding("low_first") for case in evidence):
        return []
    layouts = [
        layout
        for layout in common_layouts(evidence)
        if is_accepted(layout, evidence[0])
        and not any(case.scales.dirty_padding(layout) for case in evidence)
    ]
    recipes = candidates(evidence)
    for case in evidence:
        recipes = [recipe for recipe in recipes if not case.tensor_scale_differs(recipe)]
    alive = {arithmetic(recipe): layouts for recipe in recipes if layouts}
    alive = _survivors(Sample(evidence[0], slice(0, min(_FIRST_BLOCKS, len(evidence[0].x)))), alive)
    for case in evidence:
        for span in case.chunks():
            alive = _survivors(Sample(case, span), alive)
            if not alive:
                return []
    return [
        Hypothesis(recipe, recipe, layout=alive[arithmetic(recipe)][0])
        for recipe in recipes
        if arithmetic(recipe) in alive
    ]


def _survivors(sample: Sample, alive: dict[Recipe, list[str]]) -> dict[Recipe, list[str]]:
    """Return the recipes that give this sample's bytes, each with the layouts in which it does."""
    survivors = {}
    codes_agree: dict[tuple[Any, ...], bool] = {}
    for recipe, layouts in alive.items():
        bits, factor = sample.expected_scales(Hypothesis(recipe, recipe))
        layouts = [
            layout for layout in layouts if np.array_equal(bits, sample.observed_scales(layout))
        ]
        if not layouts:
            continue
        key = (factor.tobytes(), *rounding_fields(recipe), sample.statistics(recipe)[1].tobytes())
        if key not in codes_agree:
            codes = sample.expected_codes(recipe, factor)
            codes_agree[key] = np.array_equal(codes, sample.observed_codes("low_first"))
        if codes_agree[key]:
            survivors[recipe] = layouts
    return survivors


def rounding_fields(recipe: Recipe) -> tuple[Any, ...]:
    """Return the fields that, with the factors, decide the codes of finite blocks."""
    work_dtype = recipe.work_dtype if recipe.scale_format == "e8m0" else None
    return rules.APPLY[recipe.apply].divides, work_dtype, recipe.ties, recipe.zero_sign
