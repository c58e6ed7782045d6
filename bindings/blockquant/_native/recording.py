"""What one call of a public function allocated, and what it asked of the library."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from blockquant_spec._support.arrays import Array

from .._arrays.base import ArrayBackend
from .library import CData, ffi, lib

_ADDRESS = ffi.typeof("uintptr_t")  # how library.py declares pointers to array data
_OPTIONS = ffi.typeof("bq_options *")


class Allocation(NamedTuple):
    array: Array
    backend: ArrayBackend
    zeroed: bool


class Recording:
    """Holds every array that the call used, so that no two of them have had one address.

    Attributes:
        is_repeatable: False if the call did something that its C calls would not do again.
        allocations: The arrays that it made, but for those in `scratch`.
        scratch: Its small workspaces on the host, which are cheaper to keep than to make again.
        inputs: The arrays that its kernels read.
        written: The caller's arrays that they wrote, by framework.
        windows: Each address inside an array that a kernel got, as the array's and an offset.
        steps: Each C function, with copies of its arguments.
        streams: Each context on a GPU among those copies, with what gives its stream.
        places: Each address among them, as a sequence and an index that can be assigned to.
        stochastic: Each bq_options among them that has a seed and an offset.
        structs: The C memory that they point to.
    """

    def __init__(self) -> None:
        self.is_repeatable = True
        self.allocations: list[Allocation] = []
        self.scratch: list[Array] = []
        self.inputs: list[Array] = []
        self.written: list[tuple[type[ArrayBackend], list[Array]]] = []
        self.windows: set[tuple[int, int]] = set()
        self.steps: list[tuple[Callable[..., int], list[Any]]] = []
        self.streams: list[tuple[CData, Callable[[], int]]] = []
        self.places: list[tuple[Any, int]] = []
        self.stochastic: list[CData] = []
        self.structs: list[CData] = []

    def add_step(self, backend: ArrayBackend, function: Any, arguments: Sequence[Any]) -> None:
        """Note a C call, whose first argument is its context."""
        copies = list(arguments)
        for index, kind in enumerate(ffi.typeof(function).args):
            if kind is _ADDRESS and copies[index]:
                self.places.append((copies, index))
            elif _is_versioned(kind) and copies[index]:
                copies[index] = self._copy(copies[index])
        self.steps.append((function, copies))
        if backend.on_gpu:
            self.streams.append((copies[0], backend.stream_getter()))

    def _copy(self, pointer: CData) -> CData:
        """Copy a struct and those that it points to, since other calls may share them."""
        copy = ffi.new(ffi.typeof(pointer), pointer[0])
        self.structs.append(copy)
        if ffi.typeof(copy) is _OPTIONS and copy.rounding == lib.BQ_STOCHASTIC:
            self.stochastic.append(copy)
        self._follow(copy[0])
        return copy

    def _follow(self, struct: CData) -> None:
        for name, kind in _links(ffi.typeof(struct)):
            if not (value := getattr(struct, name)):
                continue
            if kind is _ADDRESS:
                self.places.append((ffi.addressof(struct, name), 0))
            elif kind.kind == "array":
                for item in value:
                    self._follow(item)
            else:
                setattr(struct, name, self._copy(value))


@cache
def _is_versioned(kind: Any) -> bool:
    """Tell whether a C type points to one struct that begins with its size."""
    return (
        kind.kind == "pointer" and kind.item.kind == "struct" and "size" in dict(kind.item.fields)
    )


@cache
def _links(struct_type: Any) -> list[tuple[str, Any]]:
    """Return the names and types of the fields that hold an array's address, or may lead to one."""
    return [
        (name, kind)
        for name, field in struct_type.fields
        if ((kind := field.type) is _ADDRESS and name != "stream")
        or _is_versioned(kind)
        or (kind.kind == "array" and kind.item.kind == "struct")
    ]
