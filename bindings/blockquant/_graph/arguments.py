"""A call's arguments as what an operator can take: arrays, numbers and strings.

Saved graphs hold these fields by position. Where a field's type in an operator's schema is not its
Python type, the annotation gives it. A newer field comes last and has a default, so that older
graphs still load.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

from blockquant_spec import Grouped, Program, Quantized, trace
from blockquant_spec._support import cast_arguments, checks, importance
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import CastOptions, GivenScale, Sizes
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.recipe_text import recipe_from, recipe_text
from blockquant_spec.casts.stochastic import MEMBER_LIMIT, OFFSET_LIMIT, POSITION_LIMIT, SEED_LIMIT
from blockquant_spec.fusion.program_text import program_from

SymInt: TypeAlias = Annotated[int, "SymInt"]
OptionalSymInt: TypeAlias = Annotated[int | None, "SymInt?"]
OptionalInt: TypeAlias = Annotated[int | None, "int?"]
OptionalFloat: TypeAlias = Annotated[float | None, "float?"]
OptionalArray: TypeAlias = Annotated[Array, "Tensor?"]

# Returns one of the framework's arrays as it is, and makes one on the host of a sequence or another
# framework's array, with the named dtype or else its own. For anything else it returns None.
ToArray: TypeAlias = Callable[[Any, str | None], Array]


class FlatOptions(NamedTuple):
    """A `CastOptions`. An array takes the place of the number before it."""

    recipe: str
    direction: str  # a pair is joined by a comma
    scale_layout: str
    hadamard: str  # like `direction`, or empty
    hadamard_signs: int
    scale_argument: str  # "amax", "encode_scale" or "decode_scale"
    scale: OptionalFloat
    scale_tensor: OptionalArray
    second_scale: OptionalFloat
    second_scale_tensor: OptionalArray
    rounding: str
    seed: SymInt  # in two's complement, since a schema's integers are signed
    seed_tensor: OptionalArray
    offset: SymInt
    offset_tensor: OptionalArray
    origin_row: SymInt
    origin_col: SymInt
    member: SymInt
    noop: OptionalArray
    threads: OptionalInt
    importance: OptionalArray = None
    second_importance: OptionalArray = None

    def keywords(self) -> dict[str, Any]:
        """Return the options as the keywords of `blockquant.quantize` or of `CastOptions`."""
        first = _either(self.scale_tensor, self.scale)
        second = _either(self.second_scale_tensor, self.second_scale)
        return {
            "recipe": recipe_from(self.recipe),
            "direction": _directions(self.direction),
            "scale_layout": self.scale_layout,
            "hadamard": _directions(self.hadamard),
            "hadamard_signs": self.hadamard_signs,
            self.scale_argument: self._by_direction(first, second),
            "importance": self._by_direction(self.importance, self.second_importance),
            "rounding": self.rounding,
            "seed": _either(self.seed_tensor, self.seed % SEED_LIMIT),
            "offset": _either(self.offset_tensor, self.offset),
            "origin": (self.origin_row, self.origin_col),
            "member": self.member,
            "noop": self.noop,
            "threads": self.threads,
        }

    def _by_direction(self, first: Any, second: Any) -> Any:
        is_pair = "," in self.direction and (first is not None or second is not None)
        return (first, second) if is_pair else first


class FlatGroups(NamedTuple):
    """The sizes of a group. Along each axis they are an array, one number, or not given."""

    group_rows: OptionalArray
    group_cols: OptionalArray
    fixed_rows: OptionalSymInt
    fixed_cols: OptionalSymInt
    cumulative: bool

    def sizes(self) -> tuple[Sizes, Sizes]:
        """Return the arguments `group_rows` and `group_cols`."""
        return _either(self.group_rows, self.fixed_rows), _either(self.group_cols, self.fixed_cols)


class FlatExpression(NamedTuple):
    """A program and its inputs. Each None among the tensors stands for the next of the numbers."""

    program: str
    tensors: Annotated[list[Array], "Tensor?[]"]
    numbers: Annotated[list[float], "float[]"]
    dtype: Annotated[Any, "ScalarType"]

    def read(self) -> tuple[Program, list[Any]]:
        """Return the program and its inputs, as blockquant's fused calls take them."""
        gaps, count = sum(tensor is None for tensor in self.tensors), len(self.numbers)
        if gaps != count:
            raise ValueError(f"there are {count} numbers; the tensors leave room for {gaps}")
        rest = iter(self.numbers)
        inputs = [next(rest) if tensor is None else tensor for tensor in self.tensors]
        return trace(program_from(self.program), len(inputs)), inputs


class FlatStorage(NamedTuple):
    """How a quantized tensor is stored."""

    shape: Annotated[Sequence[int], "SymInt[]"]
    recipe: str
    direction: str
    scale_layout: str
    hadamard_signs: OptionalInt

    def geometry(self, is_group: bool = False) -> Geometry:
        rows, cols = (0, 0) if is_group else cast_arguments.matrix_shape(self.shape)
        recipe = recipe_from(self.recipe)
        return Geometry(recipe, rows, cols, self.direction, self.scale_layout, self.hadamard_signs)


class FlatActivations(NamedTuple):
    """The x of a product: floats, or else a `Quantized`'s arrays and its `FlatStorage`."""

    x: Annotated[Array, "Tensor"]
    x_scales: OptionalArray
    x_tensor_scale: OptionalArray
    x_shape: Annotated[Sequence[int], "SymInt[]"]
    x_recipe: str
    x_direction: str
    x_scale_layout: str
    x_hadamard_signs: OptionalInt

    def read(self) -> Array | Quantized:
        """Return x, as `matmul` takes it."""
        if self.x_scales is None:
            return self.x
        return Quantized.of(FlatStorage(*self[3:]).geometry(), tuple(self.x_shape), *self[:3])


class FlatWeights(NamedTuple):
    """The arrays of a product's weights. Without scales, the data are those of `PackedWeights`."""

    w_data: Annotated[Array, "Tensor"]
    w_scales: OptionalArray
    w_tensor_scale_or_zeros: OptionalArray


def flatten_storage(shape: Sequence[int], stored: Geometry | Quantized | Grouped) -> FlatStorage:
    recipe, signs = recipe_text(stored.recipe), stored.hadamard_signs
    return FlatStorage(list(shape), recipe, stored.direction, stored.scale_layout, signs)


def flatten_groups(rows: Sizes, cols: Sizes, cumulative: bool, to_array: ToArray) -> FlatGroups:
    row_array, col_array = to_array(rows, None), to_array(cols, None)
    fixed: list[Any] = [rows if row_array is None else None, cols if col_array is None else None]
    return FlatGroups(row_array, col_array, fixed[0], fixed[1], cumulative)


def flatten_options(
    options: CastOptions, wanted: Sequence[Geometry], array_type: type, to_array: ToArray
) -> FlatOptions:
    """Check and flatten options whose geometries are `wanted`, and whose `noop` is an array."""
    given = options.given_scales(wanted)
    names = [scale.argument for scale in given if scale is not None]
    scale, scale_tensor = _scale(given[0], array_type, to_array)
    second, second_tensor = _scale(given[1] if len(given) == 2 else None, array_type, to_array)
    checks.choice("rounding", options.rounding, ("nearest", "stochastic"))
    if not cast_arguments.is_pair(options.origin) or len(options.origin) != 2:
        raise TypeError(f"origin is {options.origin!r}; expected (row, column)")
    seed, seed_tensor = _counter("seed", options.seed, SEED_LIMIT, array_type)
    offset, offset_tensor = _counter("offset", options.offset, OFFSET_LIMIT, array_type)
    weights = importance.by_direction(wanted[0].recipe, len(wanted), options.importance)
    transformed = [geometry for geometry in wanted if geometry.hadamard_signs is not None]
    return FlatOptions(
        recipe=recipe_text(wanted[0].recipe),
        direction=",".join([geometry.direction for geometry in wanted]),
        scale_layout=options.scale_layout,
        hadamard=",".join([geometry.direction for geometry in transformed]),
        hadamard_signs=options.hadamard_signs,
        scale_argument=names[0] if names else "amax",
        scale=scale,
        scale_tensor=scale_tensor,
        second_scale=second,
        second_scale_tensor=second_tensor,
        rounding=options.rounding,
        seed=seed if seed < SEED_LIMIT // 2 else seed - SEED_LIMIT,
        seed_tensor=seed_tensor,
        offset=offset,
        offset_tensor=offset_tensor,
        origin_row=checks.integer("origin", options.origin[0], POSITION_LIMIT),
        origin_col=checks.integer("origin", options.origin[1], POSITION_LIMIT),
        member=checks.integer("member", options.member, MEMBER_LIMIT),
        noop=options.noop,
        threads=options.threads,
        importance=_importance(weights[0], to_array),
        second_importance=_importance(weights[1], to_array) if len(weights) == 2 else None,
    )


def _importance(given: Any, to_array: ToArray) -> Array:
    array = to_array(given, "float64")
    if array is None and given is not None:
        raise ValueError(
            f"importance is {given!r}; expected one weight for each position along the block axis"
        )
    return array


def _scale(given: GivenScale | None, array_type: type, to_array: ToArray) -> tuple[Any, Array]:
    if given is None:
        return None, None
    value = given.value
    if isinstance(value, (array_type, tuple, list)) or getattr(value, "size", 1) != 1:
        return None, to_array(value, "float64")  # A sequence has one scale for each member.
    return float(value) if isinstance(value, float) else cast_arguments.scale_number(given), None


def _counter(argument: str, value: Any, limit: int, array_type: type) -> tuple[int, Array]:
    if isinstance(value, array_type):
        return 0, value
    return checks.integer(argument, value, limit), None


def _either(array: Array, number: Any) -> Any:
    return number if array is None else array


def _directions(text: str) -> Any:
    return tuple(text.split(",")) if "," in text else text or None
