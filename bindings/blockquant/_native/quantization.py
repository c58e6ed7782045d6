"""What the plain, grouped and fused quantizations share: all but the C function and its input."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from blockquant_spec._support import cast_arguments, importance
from blockquant_spec._support.cast_arguments import CastOptions
from blockquant_spec.casts import recipes
from blockquant_spec.casts.geometry import Geometry

from .._arrays import is_on_gpu
from .._graph.outputs import GROUP_ARRAYS, OFFSET_ARRAYS, ArraySpec, Outputs
from ..plans import plan_struct
from . import operands
from .call import Call, Shape
from .library import CData, ffi
from .operands import Group, Storage

_EXTRA_FIELDS = {"unquantized": "result", "dbias": "dbias"}


class Quantization:
    """The checked options of one call, its results, and the structs that describe them.

    Every option is checked before any result is allocated. `unquantized` and `dbias` are a fused
    call's, as `Outputs` takes them.
    """

    def __init__(
        self,
        call: Call,
        options: CastOptions,
        out: Any,
        shape: Shape,
        group: Group | None = None,
        unquantized: str | None = None,
        dbias: bool = False,
    ) -> None:
        parts, members = (group.parts, group.parts.members) if group else (None, None)
        # A tensor hashes by its identity, so the signs must be an int before they go in a key.
        signs = operands.checked_signs(call, options.hadamard, options.hadamard_signs)
        key: Any = (options.recipe, shape, parts, unquantized, dbias)
        key += (options.direction, options.scale_layout, options.hadamard, signs)
        try:
            self._outputs, specs, storage = _cached_layout(*key)
        except TypeError:  # An option is a list, or is wrong and will say so again.
            self._outputs, specs, storage = _layout(*key)
        geometries, self.recipe = self._outputs.geometries, storage[0].recipe

        given = options.given_scales(geometries)
        recipe = geometries[0].recipe
        self.measures_amax = None in given and bool(recipe.tensor_rule) and not recipe.per_line
        structs = [operands.new_quantized.copy(stored.template) for stored in storage]
        self.first, self.second = structs if len(structs) == 2 else (structs[0], ffi.NULL)
        for index, scale in enumerate(given):
            if scale is not None:
                operands.set_given_scale(structs[index], call, scale, members)
        if options.importance is not None:
            weights = importance.by_direction(recipe, len(structs), options.importance)
            for struct, geometry, own in zip(structs, geometries, weights, strict=True):
                if own is not None:
                    shapes = importance.accepted_shapes(geometry, parts)
                    operands.set_importance(struct, call, own, shapes)
        self.options, self.plan = operands.new_options(), plan_struct(options.plan)
        if not options.has_default_rounding():
            operands.set_rounding(self.options, call, options, geometries, members)
        if options.noop is not None:
            operands.set_noop(self.options, call, options.noop)
        self.groups = _groups_struct(call, group, geometries) if group else ffi.NULL
        self._bind_outputs(call, specs, structs, out, options.noop)

    def _bind_outputs(
        self, call: Call, specs: list[ArraySpec], structs: list[CData], out: Any, noop: Any
    ) -> None:
        """Allocate the results' arrays, or check those of `out`, and give C their addresses."""
        outputs, parts, backend = self._outputs, self._outputs.parts, call.backend
        self.results = () if out is None else outputs.checked_out(out, _is_stored_as)
        self.arrays = arrays = [] if out is None else outputs.arrays_of(self.results)
        self.extras: dict[str, int] = {}  # the fields of a fused call's bq_fused_outputs
        has_spare = parts is not None and None in (parts.rows, parts.cols)
        whole: list[str] = []  # the arrays of which the call is sure to write every byte
        if noop is False and out is None and parts is not None:
            self.groups.zeroes_spare = 1
            whole = [*GROUP_ARRAYS, *OFFSET_ARRAYS, "data", "scales"]
            whole += [] if outputs.geometries[0].recipe.per_line else ["tensor_scale"]
        for position, (owner, name, shape, dtype) in enumerate(specs):
            if out is None:
                # Bytes that the kernel may leave alone must not show what the memory held before.
                may_skip = noop is not None and name not in whole
                zeroed = may_skip or (has_spare and name == "unquantized")
                arrays.append(call.empty(shape, dtype, zeroed))
                address = backend.address(arrays[position])
            else:
                address = call.output_address(f"out.{name}", arrays[position], shape, dtype)
            if field := _EXTRA_FIELDS.get(name):
                self.extras |= {field: address, f"{field}_bytes": arrays[position].nbytes}
            else:  # The C structs name these arrays as the results do.
                setattr(self.groups if name in GROUP_ARRAYS else structs[owner], name, address)

    def add_workspace(self, call: Call, size: int) -> None:
        self.options.workspace, self.options.workspace_bytes = call.workspace(size), size

    def finish(self) -> Any:
        """Return the result, or the pair of results, of a call that has run."""
        if not self.results:
            return self._outputs.results_from(self.arrays)
        for q in () if self._outputs.parts else self.results:
            q.shape = self._outputs.shape  # The last input may have had other leading axes.
        return cast_arguments.one_or_pair(self.results)


def _layout(
    recipe: Any, shape: Shape, parts: Any, unquantized: str | None, dbias: bool, *stored_as: Any
) -> tuple[Outputs, list[ArraySpec], list[Storage]]:
    """Check the options that decide how results are stored, and work out all that follows.

    `stored_as` are the last arguments of `cast_arguments.geometries`. The result depends on nothing
    but the arguments, so a cache of it cannot go stale.
    """
    member_shape = (0, 0) if parts else shape
    wanted = cast_arguments.geometries(recipes.recipe(recipe), member_shape, *stored_as)
    outputs = Outputs(wanted, shape, parts, unquantized, dbias)
    storage = [Storage(geometry, parts and parts.buffer_sizes(geometry)) for geometry in wanted]
    return outputs, outputs.specs(), storage


_cached_layout = lru_cache(maxsize=1024)(_layout)


def _is_stored_as(result: Any, geometry: Geometry) -> bool:
    return result.geometry is geometry or result.geometry == geometry


def _groups_struct(call: Call, group: Group, geometries: Sequence[Geometry]) -> CData:
    if not (is_on_gpu("group_rows", group.rows) or is_on_gpu("group_cols", group.cols)):
        # Sizes that the host can read get an error now, rather than a status later.
        shapes = group.parts.member_shapes(group.rows, group.cols, group.cumulative)
        for geometry in geometries:
            for shape in set(shapes) if geometry.hadamard_signs is not None else ():
                geometry.resized(*shape)
    return operands.groups_struct(call, group)
