"""Repeats a quantize call into the same `out` without checking and building everything again.

A small GPU call is all host time, most of which would go on arguments that have not changed.
"""

from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

from blockquant_spec import Quantized

from .._arrays.base import Place, View, is_on_gpu
from ..dispatch import forced_kernels
from .library import check, lib

_IMMUTABLE = (str, int, float, type(None))


class Call:
    """The structs of one successful bq_quantize call, and all that they were made from.

    `options` are compared by value. `scalars` may be device arrays, whose comparison would launch
    a kernel, so they are compared by identity.

    It owns no device memory. A captured graph would go on using that after the call was forgotten.
    """

    def __init__(
        self,
        structs: tuple[Any, ...],
        x: Any,
        view: View,
        place: Place,
        options: tuple[Any, ...],
        scalars: tuple[Any, ...],
        results: list[Quantized],
    ) -> None:
        self._structs = structs
        self._workspace_words = structs[3].workspace_bytes // 8 if structs[3] else 0
        self._context, self._matrix = structs[0], structs[2]
        self._x_type, self._layout = type(x), view[1:]
        self._place, self._options, self._scalars = place, options, scalars
        self._forced = forced_kernels()
        self._shape = results[0].shape
        self._geometries = [q.geometry for q in results]
        self._outputs = _arrays_of(results)
        arrays = (*self._outputs, *_flat(scalars))
        self._watched = list({id(each): each for each in arrays if type(each) is type(x)}.values())
        self._address = place.address
        self._addresses = list(map(self._address, self._watched))

    def repeat(
        self, x: Any, options: tuple[Any, ...], scalars: tuple[Any, ...], results: Any
    ) -> bool:
        """Make the call again on x, unless anything else has changed."""
        place = self._place
        if type(x) is not self._x_type or place.plain(x) is not x:
            return False
        view = place.view(x)
        if not (
            view[1:] == self._layout
            and all(map(is_, scalars, self._scalars))
            and options == self._options
            and forced_kernels() is self._forced
            and len(results) == len(self._geometries)
            and results[0].shape is self._shape
            and results[-1].geometry is self._geometries[-1]
            and all(map(is_, _arrays_of(results), self._outputs))
            and list(map(self._address, self._watched)) == self._addresses
        ):
            return False
        self._matrix.data = view.address
        self._context.stream = place.stream_now()
        if self._workspace_words:
            workspace = place.empty((self._workspace_words,), "int64")
            self._structs[3].workspace = self._address(workspace)
        check(lib.bq_quantize(*self._structs))
        return True


_last_calls: WeakKeyDictionary[Quantized, Call] = WeakKeyDictionary()


def repeat(x: Any, options: tuple[Any, ...], scalars: tuple[Any, ...], out: Any) -> bool:
    results = out if type(out) is tuple else (out,)
    if not results or type(results[0]) is not Quantized or type(results[-1]) is not Quantized:
        return False
    call = _last_calls.get(results[0])
    return call is not None and call.repeat(x, options, scalars, results)


def remember(
    structs: tuple[Any, ...],
    keep: list[Any],
    x: Any,
    view: View,
    place: Place,
    options: tuple[Any, ...],
    scalars: tuple[Any, ...],
    results: list[Quantized],
) -> None:
    """Keep a GPU call whose every argument is immutable or is read by the kernel itself.

    The first option is the recipe, and the last scalar is the stream.
    """
    if not place.on_gpu or structs[2].data != view.address:
        return
    arrays = [each for each in _flat(scalars[:-1]) if not isinstance(each, _IMMUTABLE)]
    held = {structs[3].workspace if structs[3] else 0}
    held.update(place.address(each) for each in arrays if type(each) is type(x))
    if any(type(each) is not type(x) or place.address(each) not in held for each in keep):
        return  # The call reads a temporary copy of an argument.
    arrays += [each for each in _arrays_of(results) if each is not None]
    if all(type(each) is type(x) and is_on_gpu(each) for each in arrays) and all(
        isinstance(each, _IMMUTABLE) for each in _flat(options[1:])
    ):
        call = Call(structs, x, view, place, options, scalars, results)
        _last_calls[results[0]] = call


def _arrays_of(results: Any) -> tuple[Any, ...]:
    first, last = results[0], results[-1]
    return first.data, first.scales, first.tensor_scale, last.data, last.scales, last.tensor_scale


def _flat(values: tuple[Any, ...]) -> list[Any]:
    return [item for each in values for item in (each if type(each) is tuple else (each,))]
