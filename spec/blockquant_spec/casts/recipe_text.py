"""A recipe as a string, which a saved graph or a file can hold."""

from functools import lru_cache

from .._support import checks
from . import recipes
from .recipes import RECIPES, Recipe

_VERSION = "1"


def recipe_text(recipe: Recipe) -> str:
    """Return a named recipe's name, or spell a composed one out, so that the text stands alone.

    The long form is `version;field=value,...;name`.
    """
    named = RECIPES[recipe.name] if recipe.name in RECIPES else None  # noqa: SIM401
    if named is recipe or (named is not None and _listing(named) == _listing(recipe)):
        return recipe.name
    return ";".join([_VERSION, _listing(recipe), recipe.name])


def _listing(recipe: Recipe) -> str:
    fields = [f"element={recipe.element.name.upper()}"]
    fields += [f"{name}={getattr(recipe, name)}" for name in recipes.CHOICES if name != "element"]
    return ",".join(fields)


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
