"""A record as plain values and named arrays, which is how files, pickles and pytrees hold it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._support import checks
from .._support.arrays import Array
from .._support.cast_arguments import matrix_shape
from .._support.floats import type_name
from ..casts.geometry import Geometry
from ..casts.partition import MAX_MEMBERS, Partition
from ..casts.recipe_text import recipe_from, recipe_text
from .grouped import Grouped
from .int4_weights import Int4Weights, array_layouts, checked_group_size, weights_shape
from .quantized import Quantized

VERSION = 1

Record = Quantized | Grouped | Int4Weights
KINDS: Mapping[str, Any] = {kind.__name__: kind for kind in (Quantized, Grouped, Int4Weights)}

_FUSED_RESULTS = ("unquantized", "dbias")
_OFFSETS_OF = {"data": "data_offsets", "scales": "scale_offsets"}


class Description(NamedTuple):
    """All of a record but its arrays. A field that its kind does not have is None."""

    kind: str
    shape: tuple[int, ...]
    arrays: tuple[str, ...]  # the names of those that it has
    recipe: str | None = None
    direction: str | None = None
    scale_layout: str | None = None
    hadamard_signs: int | None = None
    partition: tuple[Any, ...] | None = None
    group_size: int | None = None

    def text(self) -> str:
        """Return the description as JSON, with its version."""
        known = {name: value for name, value in self._asdict().items() if value is not None}
        return json.dumps({"version": VERSION, **known}, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Description":
        """Undo `text`. Anything else raises ValueError."""
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"its version is {version!r}; this release reads {VERSION}")
            fields |= {name: tuple(own) for name, own in fields.items() if isinstance(own, list)}
            return cls(**fields)
        except (KeyError, AttributeError, TypeError, RecursionError, json.JSONDecodeError):
            raise ValueError(f"its description, {text[:200]!r}, is not one of ours") from None

    def geometry(self) -> Geometry:
        """Return the geometry of a Quantized, or that of a Grouped's empty member."""
        rows, cols = (0, 0) if self.kind == "Grouped" else matrix_shape(self.shape)
        storage = str(self.direction), str(self.scale_layout), self.hadamard_signs
        return Geometry(recipe_from(str(self.recipe)), rows, cols, *storage)

    def layouts(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and dtype of each array of such a record, at a group's full capacity."""
        if self.kind == "Int4Weights":
            shape, size = weights_shape("shape", self.shape), checked_group_size(self.group_size)
            return dict(zip(Int4Weights._ARRAYS, array_layouts(shape, size), strict=True))
        geometry = self.geometry()
        if self.kind == "Quantized":
            layouts = {
                "data": (geometry.data_shape, "uint8"),
                "scales": (geometry.scales_shape, geometry.scales_dtype),
                "tensor_scale": (geometry.tensor_scale_shape, "float32"),
            }
        else:
            parts = Partition(*self.partition or ())
            members = checks.integer("the number of members", parts.members, MAX_MEMBERS + 1)
            data, scales = parts.buffer_sizes(geometry)
            layouts = {
                "data": ((data,), "uint8"),
                "scales": ((scales,), geometry.scales_dtype),
                "tensor_scale": ((parts.tensor_scale_count(geometry),), "float32"),
                **dict.fromkeys(("data_offsets", "scale_offsets"), ((members + 1,), "int64")),
                **dict.fromkeys(("member_rows", "member_cols"), ((members,), "int64")),
                "status": ((), "int32"),
            }
        if geometry.recipe.tensor_rule is None:
            del layouts["tensor_scale"]
        return layouts


def taken_apart(record: Record) -> tuple[Description, list[Array]]:
    """Return a record's description, and the arrays that it names."""
    names = tuple([name for name in record._ARRAYS if getattr(record, name) is not None])
    arrays, shape = [getattr(record, name) for name in names], tuple(record.shape)
    if isinstance(record, Int4Weights):
        return Description("Int4Weights", shape, names, group_size=record.group_size), arrays
    signs = record.hadamard_signs
    storage = recipe_text(record.recipe), record.direction, record.scale_layout, signs
    if isinstance(record, Grouped):
        return Description("Grouped", shape, names, *storage, tuple(record.partition)), arrays
    return Description("Quantized", shape, names, *storage), arrays


def put_together(description: Description, arrays: list[Array]) -> Record:
    """Undo `taken_apart`. Nothing is checked, since a pytree's leaves may be anything."""
    held = dict(zip(description.arrays, arrays, strict=True))
    shape = description.shape
    if description.kind == "Int4Weights":
        weights = Int4Weights.__new__(Int4Weights)
        vars(weights).update(shape=shape, group_size=description.group_size, **held)
        return weights
    held.setdefault("tensor_scale", None)
    if description.kind == "Grouped":
        parts = Partition(*description.partition or ())
        return Grouped(description.geometry(), shape, parts, **held)
    q = Quantized.of(description.geometry(), shape, None, None, None)
    for name, array in held.items():
        setattr(q, name, array)
    return q


def restored(description: Description, arrays: Mapping[str, Array]) -> Record:
    """Return a record that was stored, or raise ValueError if its parts do not fit each other."""
    try:
        checks.choice("its kind", description.kind, KINDS)
        checks.element_count("it", [checks.integer("shape", n, 1 << 63) for n in description.shape])
        layouts = description.layouts()
        optional = _FUSED_RESULTS if description.kind != "Int4Weights" else ()
        for name in description.arrays:
            checks.choice("an array's name", name, (*layouts, *optional))
    except TypeError as error:
        raise ValueError(f"its description is not one of ours: {error}") from None
    held = {}
    for name in dict.fromkeys([*layouts, *description.arrays]):
        if name not in arrays:
            raise ValueError(f"its array {name!r} is missing")
        held[name] = array = arrays[name]
        shape, dtype = tuple(array.shape), type_name(array.dtype)
        if name == "tensor_scale" and layouts[name][0] == () and set(shape) == {1}:
            shape = ()  # The constructor takes one float32 in any shape.
        if description.kind == "Grouped" and name in _OFFSETS_OF and len(shape) == 1:
            shape = layouts[name][0]  # It need not have the full capacity; see below.
        if name in layouts and (shape, dtype) != layouts[name]:
            wanted = "{1} of shape {0}".format(*layouts[name])
            found = f"{dtype} of shape {tuple(array.shape)}"
            raise ValueError(f"its array {name!r} is {found}; expected {wanted}")
    for name, offsets in _OFFSETS_OF.items() if description.kind == "Grouped" else ():
        # The offsets may be on a GPU, so they are read only where the capacity leaves a doubt.
        if (size := len(held[name])) < layouts[name][0][0] and size < (
            end := int(held[offsets][-1])
        ):
            raise ValueError(f"its array {name!r} has {size} elements, but its members take {end}")
    record = put_together(description._replace(arrays=tuple(held)), list(held.values()))
    # Moving int4 weights to where they are gives them the arrays that the kernels need.
    return record.to(record.device) if isinstance(record, Int4Weights) else record
