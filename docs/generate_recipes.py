"""Rewrites the tables of recipes.md from the spec."""

import dataclasses
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from generated_pages import Page, listing, table

import blockquant_spec as spec
from blockquant_spec.oracle.hypotheses import arithmetic

# Unlike numpy's newer generators, this one gives the same numbers in every release.
X = np.random.RandomState(0).standard_normal((512, 1024)).astype(ml_dtypes.bfloat16)

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(spec.Recipe)}


def tables() -> Iterator[str]:
    formats: dict[str, list[spec.Recipe]] = {}
    for recipe in spec.RECIPES.values():
        name = recipe.name.partition(":")[0].removesuffix("_2d").removesuffix("_per_row")
        formats.setdefault(name, []).append(recipe)
    for name, recipes in formats.items():
        first = spec.recipe(name)
        yield (
            f"### {name}\n\n{first.element!r} elements in blocks of {first.block}, with "
            f"{first.scale_format.upper().replace('FLOAT', 'float')} scales."
        )
        yield comparison(first, recipes)


def comparison(first: spec.Recipe, recipes: list[spec.Recipe]) -> str:
    fields = ["scale_rule", "tensor_rule", "apply"] if first.tensor_rule else ["scale_rule"]
    others = [field for field in _DEFAULTS if field not in (*fields, "name", "element", "block")]
    head = ["Recipe", *(f"`{field}`" for field in fields), "Other fields", "Scales", "Codes", "SNR"]
    rows = []
    names: dict[spec.Recipe, list[str]] = {}
    for recipe in recipes:
        names.setdefault(arithmetic(recipe), []).append(recipe.name)
    reference, exact = spec.quantize(X, first), X.astype(np.float64)
    for recipe, listed in names.items():
        q = spec.quantize(X, recipe)
        noise = np.square(spec.dequantize(q) - exact).sum()
        changed = [field for field in others if getattr(recipe, field) != _DEFAULTS[field]]
        rows.append(
            [
                listing(listed),
                *(f"`{getattr(recipe, field)}`" for field in fields),
                listing(f"{field}={getattr(recipe, field)}" for field in changed),
                f"{np.mean(q.scales != reference.scales):.2%}",
                f"{np.mean(q.codes() != reference.codes()):.2%}",
                f"{10 * np.log10(np.square(exact).sum() / noise):.2f}",
            ]
        )
    return table(head, rows, numbers=3)


PAGE = Page("recipes.md", tables)

if __name__ == "__main__":
    PAGE.rewrite()
