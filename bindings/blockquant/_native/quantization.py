"""What the plain, grouped and fused quantizations share: all but the C function and its input."""

from functools import lru_cache
from typing import Any

from blockquant_spec._support import cast_arguments, checks
from blockquant_spec._support.cast_arguments import CastOptions
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec.casts import recipes
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.stochastic import MEMBER_LIMIT

from .._arrays import is_on_gpu
from .._graph.outputs import GROUP_ARRAYS, ArraySpec, Outputs
from ..plans import plan_struct
from . import operands
from .call import Call, Shape
from .library import CData, ffi
from .operands import Group, Storage


class Quantization:
    """The checked options of one call, its results, and the structs that describe them."""

    @in_default_float_mode
    def __init__(
        self,
        call: Call,
        options: CastOptions,
        out: Any,
        shape: Shape,
        group: Group | None = None,
        extras: tuple[str | None, bool] = (None, False),
    ) -> None:
        """Check every option, and only then allocate the results, unless `out` holds them.

        `extras` are a fused call's `unquantized` and `dbias`, as `Outputs` takes them.
        """
        parts, members = (group.parts, group.parts.members) if group else (None, None)
        # A tensor hashes by its identity, so the signs must be an int before they go in a key.
        signs = cast_arguments.checked_signs(options.hadamard, options.hadamard_signs)
        stored_as: Any = options.direction, options.scale_layout, options.hadamard, signs
        try:
            layout = _cached_layout(options.recipe, stored_as, shape, parts, extras)
        except TypeError:  # An option is a list, or is wrong and will say so again.
            layout = None
        outputs, specs, storage = layout or _layout(options.recipe, stored_as, shape, parts, extras)
        self.recipe, self.plan = storage[0].recipe, plan_struct(options.plan)

        given = options.given_scales(outputs.geometries)
        self.measures_amax = None in given and outputs.geometries[0].recipe.tensor_rule is not None
        structs = [operands.new_quantized.copy(stored.template) for stored in storage]
        self.first, self.second = structs if len(structs) == 2 else (structs[0], ffi.NULL)
        for index, scale in enumerate(given):
            if scale is not None:
                operands.set_given_scale(structs[index], call, scale, members)
        self.options = operands.new_options()
        if not options.has_default_rounding() and (
            stream := operands.set_rounding(self.options, call, options)
        ):
            checks.integer("member", stream.member, MEMBER_LIMIT + 1 - (members or 1))
            for geometry in outputs.geometries:
                stream.check_covers(geometry)
        if options.noop is not None:
            operands.set_noop(self.options, call, options.noop)
        self.groups = _groups_struct(call, group, outputs) if group else ffi.NULL

        # Bytes that the kernel may leave alone must not show what the memory held before.
        may_skip, has_spare = options.noop is not None, parts and None in (parts.rows, parts.cols)
        self.results = () if out is None else outputs.checked_out(out, _is_stored_as)
        arrays, backend = [] if out is None else outputs.arrays_of(self.results), call.backend
        self.extra_addresses: dict[str, int] = {}
        for position, (owner, name, own_shape, dtype) in enumerate(specs):
            if out is None:
                zeroed = may_skip or bool(has_spare and name == "unquantized")
                arrays.append(backend.empty(own_shape, dtype, zeroed))
                address = backend.address(arrays[-1])
            else:
                address = call.output_address(f"out.{name}", arrays[position], own_shape, dtype)
            if name in ("unquantized", "dbias"):
                self.extra_addresses[name] = address
            else:  # The C structs name these arrays as the results do.
                setattr(self.groups if name in GROUP_ARRAYS else structs[owner], name, address)
        self.arrays, self._outputs = arrays, outputs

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
    recipe: Any, stored_as: Any, shape: Shape, parts: Any, extras: Any
) -> tuple[Outputs, list[ArraySpec], list[Storage]]:
    """Check the options that decide how results are stored, and work out all that follows."""
    wanted = cast_arguments.geometries(
        recipes.recipe(recipe), (0, 0) if parts else shape, *stored_as
    )
    outputs = Outputs(wanted, shape, parts, *extras)
    storage = [Storage(geometry, parts and parts.buffer_sizes(geometry)) for geometry in wanted]
    return outputs, outputs.specs(), storage


_cached_layout = lru_cache(maxsize=1024)(_layout)


def _is_stored_as(result: Any, geometry: Geometry) -> bool:
    return result.geometry is geometry or result.geometry == geometry


def _groups_struct(call: Call, group: Group, outputs: Outputs) -> CData:
    if not (is_on_gpu("group_rows", group.rows) or is_on_gpu("group_cols", group.cols)):
        # Sizes that the host can read get an error now, rather than a status later.
        shapes = group.parts.member_shapes(group.rows, group.cols, group.cumulative)
        for geometry in outputs.geometries:
            for shape in set(shapes) if geometry.hadamard_signs is not None else ():
                geometry.resized(*shape)
    return operands.groups_struct(call, group)
