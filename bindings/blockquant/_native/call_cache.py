"""Repeats a `quantize` into the same `out`, without checking and building everything again.

A small GPU call is all host time, most of which would go on arguments that have not changed. So
each `out` remembers the structs of its last call. They are used again only if nothing that they
were made from has changed, other than x's address and the current stream.
"""

from itertools import compress, starmap
from operator import attrgetter, is_, is_not
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from blockquant_spec import Quantized, Recipe
from blockquant_spec._support.arrays import Array
from blockquant_spec._support.cast_arguments import CastOptions

from .._arrays import backend_of
from ..plans import Plan
from .call import Call, overrides
from .library import CData, check, lib
from .quantization import Quantization

_IMMUTABLE = (type(None), str, int, float, np.integer, Recipe, Plan)
_attributes = attrgetter(
    "geometry", "shape", "data", "scales", "tensor_scale", "unquantized", "dbias"
)


class _LastCall:
    """A call that succeeded, and all that its structs were made from.

    It owns no device memory, since a captured graph would go on using that after it was freed.
    """

    def __init__(
        self, call: Call, job: Quantization, matrix: CData, x: Array, options: CastOptions
    ) -> None:
        self.context, self.matrix, self.c_options = call.context, matrix, job.options
        self.structs = call.context, job.recipe, matrix, job.options, job.first, job.second
        self.workspace_shape = (job.options.workspace_bytes // 8,) if job.measures_amax else None
        self.backend, self.options, self.overrides = call.backend, options, call.overrides
        self.x_type, self.x_layout = type(x), call.backend.layout(x)
        self.attributes = sum(map(_attributes, job.results), ())
        self.outputs, self.watched = job.arrays, job.arrays + _arrays_among(options)
        self.fingerprints = call.backend.fingerprints(self.watched)


# Both are keyed by a result, or by the first of a pair.
_last_calls: WeakKeyDictionary[Quantized, _LastCall] = WeakKeyDictionary()
_last_options: WeakKeyDictionary[Quantized, CastOptions] = WeakKeyDictionary()


def repeat(x: Array, options: CastOptions, out: Any) -> bool:
    """Repeat the last call into `out`, on x. Return False, having done nothing, if it differs."""
    if type(out) is Quantized:
        last, attributes = _last_calls.get(out), _attributes(out)
    elif type(out) is tuple and len(out) == 2 and type(out[0]) is type(out[1]) is Quantized:
        last, attributes = _last_calls.get(out[0]), _attributes(out[0]) + _attributes(out[1])
    else:
        return False
    if last is None or not (
        (all(map(is_, options, last.options)) or _is_same(options, last.options))
        and overrides.get() is last.overrides
        and len(attributes) == len(last.attributes)
        and all(map(is_, attributes, last.attributes))
        and type(x) is last.x_type
        and (backend := last.backend).layout(x) == last.x_layout
        and backend.fingerprints(last.watched) == last.fingerprints
    ):
        return False
    last.matrix.data, last.context.stream = backend.address(x), backend.stream()
    if last.workspace_shape:
        workspace = backend.empty(last.workspace_shape, "int64")
        last.c_options.workspace = backend.address(workspace)
    check(lib.bq_quantize(*last.structs))
    backend.mark_written(last.outputs)
    return True


def remember(call: Call, job: Quantization, matrix: CData, x: Array, options: CastOptions) -> None:
    """Keep a call for `repeat`, if its options are those of the one before.

    A caller that changes an option every time thus pays for no record. A call is kept only if the
    kernel read every mutable argument in place, and read no copy or temporary.
    """
    key = job.results[0]
    if options.importance is not None:  # Its values need checking each time.
        return
    if call.overrides.card or not _is_same(options, _last_options.get(key)):
        _last_options[key] = options
        return
    arrays = _arrays_among(options)
    is_in_place = {*map(id, call.inputs)} == {id(x), *map(id, arrays)}
    if is_in_place and {*map(backend_of, arrays + job.arrays)} == {type(call.backend)}:
        _last_calls[key] = _LastCall(call, job, matrix, x, options)


def _arrays_among(options: CastOptions) -> list[Array]:
    """Return every mutable value but the stream, including those within a pair."""
    values = [item for value in options for item in (value if type(value) is tuple else (value,))]
    return [item for item in values if not (isinstance(item, _IMMUTABLE) or item is options.stream)]


def _is_same(new: Any, old: Any) -> bool:
    """Compare immutable values by type and value, and anything else by identity.

    Comparing device arrays by value would launch a kernel.
    """
    if type(new) is not type(old):
        return False
    if isinstance(new, tuple) and len(new) == len(old):
        changed = compress(zip(new, old, strict=True), map(is_not, new, old))
        return all(starmap(_is_same, changed))
    return isinstance(new, _IMMUTABLE) and bool(new == old)
