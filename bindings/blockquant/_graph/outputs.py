"""The arrays that a quantization writes, for every front end: plain, grouped and fused."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from blockquant_spec import Grouped, Quantized
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import as_sequence, one_or_pair
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.partition import Partition

OFFSET_ARRAYS = ["data_offsets", "scale_offsets"]
GROUP_ARRAYS = ["member_rows", "member_cols", "status"]


class ArraySpec(NamedTuple):
    owner: int  # the first result that holds the array
    name: str  # the attribute that holds it
    shape: tuple[int, ...]
    dtype: str


def check_result(argument: str, result: object, *kinds: type) -> None:
    """Refuse an argument that is not a result of one of these classes."""
    if not isinstance(result, kinds):
        expected = " or ".join([f"a {kind.__name__}" for kind in kinds])
        raise TypeError(f"{argument} is a {type(result).__name__}; expected {expected}")


class Outputs:
    """The results of one call.

    Their arrays are listed in one order, which saved graphs rely on: each direction's own, and then
    those that a pair of results shares.

    Args:
        geometries: One for each direction. In a group, they are those of an empty member.
        shape: The input's shape.
        parts: The input's members, or None if it is not a group.
        unquantized: The dtype of the array of that name, if a fused call asks for it.
        dbias: Whether a fused call asks for that array.
    """

    def __init__(
        self,
        geometries: Sequence[Geometry],
        shape: Sequence[int],
        parts: Partition | None = None,
        unquantized: str | None = None,
        dbias: bool = False,
    ) -> None:
        self.geometries, self.shape, self.parts = geometries, tuple(shape), parts
        self.unquantized, self.dbias = unquantized, dbias
        own = ["data", "scales"] + ["tensor_scale"] * (geometries[0].recipe.tensor_rule is not None)
        shared = ["unquantized"] * bool(unquantized) + ["dbias"] * dbias
        if parts is not None:
            own, shared = own + OFFSET_ARRAYS, GROUP_ARRAYS + shared
        # For each array, the results that hold it and its name in them.
        every = list(range(len(geometries)))
        self._slots = [([index], name) for index in every for name in own]
        self._slots += [(every, name) for name in shared]

    def specs(self) -> list[ArraySpec]:
        """Return the shape and dtype of every array. The sizes may be symbolic."""
        known = [self._shapes_and_dtypes(geometry) for geometry in self.geometries]
        return [ArraySpec(first, name, *known[first][name]) for (first, *_), name in self._slots]

    def _shapes_and_dtypes(self, geometry: Geometry) -> dict[str, tuple[tuple[int, ...], Any]]:
        parts, members = self.parts, self.parts.members if self.parts else 0
        data, scales = parts.buffer_sizes(geometry) if parts else (0, 0)
        tensor_shape = (
            (parts.tensor_scale_count(geometry),) if parts else geometry.tensor_scale_shape
        )
        return {
            "data": ((data,) if parts else geometry.data_shape, "uint8"),
            "scales": ((scales,) if parts else geometry.scales_shape, geometry.scales_dtype),
            "tensor_scale": (tensor_shape, "float32"),
            **dict.fromkeys(OFFSET_ARRAYS, ((members + 1,), "int64")),
            **dict.fromkeys(("member_rows", "member_cols"), ((members,), "int64")),
            "status": ((), "int32"),
            "unquantized": (self.shape, self.unquantized),
            "dbias": ((members, parts.cols or 0) if parts else self.shape[-1:], "float32"),
        }

    def results_from(self, arrays: Sequence[Array]) -> Any:
        """Wrap the arrays as the call's result, or as its pair of results."""
        if self.parts is None:
            results = [Quantized.of(g, self.shape, None, None, None) for g in self.geometries]
            for position, (owners, name) in enumerate(self._slots):
                for index in owners:
                    setattr(results[index], name, arrays[position])
            return one_or_pair(results)
        groups = []
        for index, geometry in enumerate(self.geometries):
            slots = enumerate(self._slots)
            held = {name: arrays[at] for at, (owners, name) in slots if index in owners}
            groups.append(
                Grouped(geometry, self.shape, self.parts, **{"tensor_scale": None, **held})
            )
        return one_or_pair(groups)

    def arrays_of(self, results: Sequence[Any]) -> list[Array]:
        """Return the arrays of the call's results. This undoes `results_from`."""
        return [getattr(results[owners[0]], name) for owners, name in self._slots]

    def checked_out(self, out: Any, is_stored_as: Callable[[Any, Geometry], bool]) -> Sequence[Any]:
        """Return the results in `out`, or refuse it if it is not from such a call.

        `is_stored_as` compares a result with a geometry, in a way that suits the front end.
        """
        results, parts, kind = as_sequence(out), self.parts, Grouped if self.parts else Quantized
        if len(results) != len(self.geometries):
            raise TypeError(f"out is {out!r}; expected a {kind.__name__} for each direction")
        for index, q in enumerate(results):
            check_result("out", q, kind)
            if not is_stored_as(q, self.geometries[index]):
                raise ValueError(
                    f"out is {q!r}; expected the result of a call with this shape, recipe, "
                    "direction, scale_layout and hadamard"
                )
            if parts and (q.shape != self.shape or tuple(q.partition) != tuple(parts)):
                raise ValueError(
                    f"out is {q!r}; expected the result for {parts.members} {parts.arrangement} "
                    f"members in shape {self.shape}"
                )
            if parts and q.status is not results[0].status:
                raise ValueError("out holds results of two calls; expected the pair from one call")
            # An array that this call does not write would go stale beside the new codes.
            if (q.unquantized is None) != (self.unquantized is None):
                raise ValueError(
                    f"out is not from a call with unquantized={bool(self.unquantized)}"
                )
            if (q.dbias is None) == self.dbias:
                raise ValueError(f"out is not from a call with dbias={self.dbias}")
        return results
