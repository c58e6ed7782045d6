"""A recipe as a string, which a saved graph can hold."""

from functools import lru_cache

from blockquant_spec import RECIPES, Recipe
from blockquant_spec._support import checks
from blockquant_spec.casts import recipes

_VERSION = "1"


def recipe_text(recipe: Recipe) -> str:
    """Return a named recipe's name, or spell a composed one out, so that a graph stands alone.

    The long form is `version;field=value,...;name`.
    """
    if recipe.name in RECIPES and RECIPES[recipe.name] is recipe:
        return recipe.name
    fields = [f"element={recipe.element.name.upper()}"]
    fields += [f"{name}={getattr(recipe, name)}" for name in recipes.CHOICES if name != "element"]
    return ";".join([_VERSION, ",".join(fields), recipe.name])


@lru_cache(maxsize=256)
def recipe_from(text: str) -> Recipe:
    """Undo `recipe_text`. A field that is newer than the text takes its default."""
    if text.count(";") < 2:
        return recipes.recipe(text)
    version, listing, name = text.split(";", 2)
    checks.choice("the recipe's version", version, (_VERSION,))
    fields = {}
    for setting in listing.split(","):
        field, _, value = setting.partition("=")
        accepted = checks.lookup("the recipe's field", field, recipes.CHOICES)
        fields[field] = checks.lookup(field, value, {str(choice): choice for choice in accepted})
    return Recipe(name, **fields)
