"""Options and results as what an operator's schema can hold: tensors, numbers and strings.

torch.compile traces the functions that the wrappers call, so those keep to plain Python.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockquant_spec import RECIPES, Grouped, Quantized, Recipe
from blockquant_spec._support import cast_arguments, checks
from blockquant_spec.casts import recipes
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.hadamard import DEFAULT_SIGNS
from blockquant_spec.casts.partition import Partition
from blockquant_spec.casts.stochastic import MEMBER_LIMIT, OFFSET_LIMIT, POSITION_LIMIT, SEED_LIMIT

_FIELDS = tuple(recipes.CHOICES)
_RECIPE_TEXT_VERSION = "1"

OPTIONS = (
    "str recipe, str direction, str scale_layout, str hadamard, int hadamard_signs, "
    "str scale_argument, float? scale, Tensor? scale_tensor, float? second_scale, "
    "Tensor? second_scale_tensor, str rounding, SymInt seed, Tensor? seed_tensor, SymInt offset, "
    "Tensor? offset_tensor, SymInt origin_row, SymInt origin_col, SymInt member, Tensor? noop, "
    "int? threads"
)
GROUPS = (
    "Tensor? group_rows, Tensor? group_cols, SymInt? fixed_rows, SymInt? fixed_cols, "
    "bool cumulative"
)


class Options(NamedTuple):
    """The arguments in OPTIONS. A tensor takes the place of the number before it."""

    recipe: str
    direction: str  # a pair is joined by a comma
    scale_layout: str
    hadamard: str  # the same, or empty
    hadamard_signs: int
    scale_argument: str  # "amax", "encode_scale" or "decode_scale"
    scale: float | None
    scale_tensor: Tensor | None
    second_scale: float | None
    second_scale_tensor: Tensor | None
    rounding: str
    seed: int  # in two's complement, since a schema's integers are signed
    seed_tensor: Tensor | None
    offset: int
    offset_tensor: Tensor | None
    origin_row: int
    origin_col: int
    member: int
    noop: Tensor | None
    threads: int | None

    def keywords(self) -> dict[str, Any]:
        """As blockquant.quantize takes them."""
        first = _either(self.scale_tensor, self.scale)
        second = _either(self.second_scale_tensor, self.second_scale)
        is_per_direction = "," in self.direction and (first is not None or second is not None)
        return {
            "recipe": recipe_from(self.recipe),
            "direction": _directions(self.direction),
            "scale_layout": self.scale_layout,
            "hadamard": _directions(self.hadamard),
            "hadamard_signs": self.hadamard_signs,
            self.scale_argument: (first, second) if is_per_direction else first,
            "rounding": self.rounding,
            "seed": _either(self.seed_tensor, self.seed % SEED_LIMIT),
            "offset": _either(self.offset_tensor, self.offset),
            "origin": (self.origin_row, self.origin_col),
            "member": self.member,
            "noop": self.noop,
            "threads": self.threads,
        }

    def geometries(self, shape: Sequence[int]) -> tuple[Geometry, ...]:
        return cast_arguments.geometries(
            recipe_from(self.recipe),
            shape,
            _directions(self.direction),
            self.scale_layout,
            _directions(self.hadamard),
            self.hadamard_signs,
        )


def flatten_options(
    shape: Sequence[int],
    device: torch.device,
    recipe: str | Recipe,
    *,
    direction: Any = "row",
    scale_layout: str = "linear",
    amax: Any = None,
    encode_scale: Any = None,
    decode_scale: Any = None,
    rounding: str = "nearest",
    seed: Any = 0,
    offset: Any = 0,
    origin: tuple[int, int] = (0, 0),
    member: int = 0,
    hadamard: Any = None,
    hadamard_signs: int = DEFAULT_SIGNS,
    noop: Any = None,
    threads: int | None = None,
) -> tuple[tuple[Geometry, ...], tuple[Any, ...]]:
    """The geometry of each result for an input of this shape, and the arguments in OPTIONS."""
    recipe = recipes.recipe(recipe)
    wanted = cast_arguments.geometries(
        recipe, shape, direction, scale_layout, hadamard, hadamard_signs
    )
    given = cast_arguments.given_scales(recipe, len(wanted), amax, encode_scale, decode_scale)
    names = [each.argument for each in given if each is not None]
    checks.choice("rounding", rounding, ("nearest", "stochastic"))
    if not cast_arguments.is_pair(origin) or len(origin) != 2:
        raise TypeError(f"origin is {origin!r}; expected (row, column)")
    seed, seed_tensor = _counter("seed", seed, SEED_LIMIT)
    if noop is not None and not isinstance(noop, Tensor):
        noop = torch.ones((), dtype=torch.uint8, device=device) if noop else None
    return wanted, (
        recipe_text(recipe),
        ",".join([each.direction for each in wanted]),
        scale_layout,
        ",".join([each.direction for each in wanted if each.hadamard_signs is not None]),
        hadamard_signs,
        names[0] if names else "amax",
        *_scale(given[0]),
        *_scale(given[1] if len(given) == 2 else None),
        rounding,
        seed if seed < SEED_LIMIT // 2 else seed - SEED_LIMIT,
        seed_tensor,
        *_counter("offset", offset, OFFSET_LIMIT),
        *[checks.integer("origin", each, POSITION_LIMIT) for each in origin],
        checks.integer("member", member, MEMBER_LIMIT),
        noop,
        threads,
    )


def flatten_groups(rows: Any, cols: Any, cumulative: bool) -> tuple[Any, ...]:
    """The arguments in GROUPS."""
    (rows, fixed_rows), (cols, fixed_cols) = _sizes(rows), _sizes(cols)
    return rows, cols, fixed_rows, fixed_cols, cumulative


def group_sizes(
    rows: Tensor | None, cols: Tensor | None, fixed_rows: int | None, fixed_cols: int | None
) -> tuple[Any, Any]:
    """group_rows and group_cols again, from the first arguments in GROUPS."""
    return (
        rows if fixed_rows is None else fixed_rows,
        cols if fixed_cols is None else fixed_cols,
    )


def recipe_text(recipe: Recipe) -> str:
    """A named recipe's name. A composed one is spelled out, so that a saved graph stands alone.

    That is `version;field=value,...;name`. A field that is newer than the text takes its default.
    """
    if recipe.name in RECIPES and RECIPES[recipe.name] is recipe:
        return recipe.name
    fields = [f"element={recipe.element.name.upper()}"]
    fields += [f"{field}={getattr(recipe, field)}" for field in _FIELDS[1:]]
    return ";".join([_RECIPE_TEXT_VERSION, ",".join(fields), recipe.name])


@lru_cache(maxsize=256)
def recipe_from(text: str) -> Recipe:
    if text.count(";") < 2:
        return recipes.recipe(text)
    version, listing, name = text.split(";", 2)
    checks.choice("the recipe's version", version, (_RECIPE_TEXT_VERSION,))
    fields = {}
    for each in listing.split(","):
        field, _, value = each.partition("=")
        checks.choice("the recipe's field", field, _FIELDS)
        accepted = {str(each): each for each in recipes.CHOICES[field]}
        checks.choice(field, value, accepted)
        fields[field] = accepted[value]
    return Recipe(name, **fields)


def arrays_of(
    results: Sequence[Any], has_unquantized: bool = False, has_dbias: bool = False
) -> list[Tensor]:
    """An operator's list of results. Each direction has data, scales and any tensor scale.

    A group adds each direction's offsets, and at the end the sizes and status that a pair shares.
    Last come a fused call's `unquantized` and `dbias`, if it has them.
    """
    arrays = []
    for q in results:
        arrays += [q.data, q.scales]
        if q.tensor_scale is not None:
            arrays.append(q.tensor_scale)
        if isinstance(q, Grouped):
            arrays += [q.data_offsets, q.scale_offsets]
    if isinstance(results[0], Grouped):
        arrays += [results[0].member_rows, results[0].member_cols, results[0].status]
    return arrays + [results[0].unquantized] * has_unquantized + [results[0].dbias] * has_dbias


def results_from(
    arrays: Sequence[Tensor],
    geometries: Sequence[Geometry],
    shape: Sequence[int],
    parts: Partition | None = None,
    has_unquantized: bool = False,
    has_dbias: bool = False,
) -> Any:
    """The inverse of `arrays_of`: one result, or a pair."""
    arrays = list(arrays)
    dbias = arrays.pop() if has_dbias else None
    unquantized = arrays.pop() if has_unquantized else None
    count = (len(arrays) - (0 if parts is None else 3)) // len(geometries)
    results: list[Any] = []
    for index, geometry in enumerate(geometries):
        own = arrays[index * count : (index + 1) * count]
        first = (own[0], own[1], None if geometry.recipe.tensor_rule is None else own[2])
        if parts is None:
            results.append(Quantized.of(geometry, tuple(shape), *first))
            results[-1].unquantized, results[-1].dbias = unquantized, dbias
        else:
            rest = (own[-2], own[-1], arrays[-3], arrays[-2], arrays[-1], unquantized, dbias)
            results.append(Grouped(geometry, tuple(shape), parts, *first, *rest))
    return results[0] if len(results) == 1 else tuple(results)


def each_of(results: Any) -> Sequence[Any]:
    return results if cast_arguments.is_pair(results) else (results,)


def _scale(given: cast_arguments.GivenScale | None) -> tuple[float | None, Tensor | None]:
    if given is None:
        return None, None
    value = given.value
    if isinstance(value, Tensor):
        return None, value.detach()
    if cast_arguments.is_pair(value) or getattr(value, "size", 1) != 1:  # one for each member
        return None, torch.tensor(value, dtype=torch.float64, device="cpu")
    return float(value) if isinstance(value, float) else cast_arguments.scale_number(given), None


def _sizes(sizes: Any) -> tuple[Tensor | None, int | None]:
    """One axis's sizes as a tensor, or the size that all members have."""
    if sizes is None or isinstance(sizes, Tensor):
        return sizes, None
    if cast_arguments.is_pair(sizes) or getattr(sizes, "ndim", 0) > 0:
        return torch.tensor(sizes, dtype=None if len(sizes) else torch.int64, device="cpu"), None
    return None, sizes


def _counter(argument: str, value: Any, limit: int) -> tuple[int, Tensor | None]:
    if isinstance(value, Tensor):
        return 0, value
    return checks.integer(argument, value, limit), None


def _either(tensor: Tensor | None, number: Any) -> Any:
    return number if tensor is None else tensor


def _directions(text: str) -> Any:
    return tuple(text.split(",")) if "," in text else text or None
