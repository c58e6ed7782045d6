"""The signature of a call: all that the bindings may look at, except where its arrays are.

Two calls with equal signatures pass the same checks and fill the same structs, but for addresses
and the counters of stochastic rounding, which change with each step of training. Whatever is not
known to be immutable, or to be an array, has no signature.
"""

import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blockquant_spec import Grouped, Program, Quantized, Recipe
from blockquant_spec.casts.stochastic import OFFSET_LIMIT, SEED_LIMIT

from .._arrays import backend_of
from .._arrays.base import stream_handle
from ..plans import MatmulPlan, Plan
from .call import overrides
from .function_writer import FunctionWriter
from .library import lib

# An address counts modulo this, since that decides whether a GPU's product needs a workspace.
_ALIGNMENT = 16
_MOST_ITEMS = lib.BQ_MAX_INPUTS + lib.BQ_MAX_SCALARS  # A longer list is data, not an option.
_IMMUTABLE = (str, int, bool, type, Recipe, Plan, MatmulPlan)
_GEOMETRY = "{0}.recipe, {0}.rows, {0}.cols, {0}.direction, {0}.scale_layout, {0}.hadamard_signs"
_COUNTER_LIMITS = {"seed": SEED_LIMIT, "offset": OFFSET_LIMIT}
_float_bits = struct.Struct("d").pack

RECORDS = (Quantized, Grouped)
# For another class that owns memory, the expressions for its layout and for its address.
BUFFERS: dict[type, tuple[str, str]] = {}


class NoSignatureError(Exception):
    """A value may change in ways that no signature would show."""


class Form:
    """The types of a call's arguments, and of their parts.

    Attributes:
        read: Takes arguments, and keywords of the same names, and returns None if they have another
            form. Otherwise it returns their signature, the arrays and records among them, and the
            address of each, which is 0 for a record or a pair of them.
        bare: The positions there of the arrays that are not in a record.
        counters: The keywords whose values count only as being zero, in range or out of range.
    """

    def __init__(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.bare: list[int] = []
        self.counters: list[str] = []
        self._code = code = FunctionWriter("arguments, keywords")
        self._items = [code.constant(self), f"{code.constant(overrides.get)}()"]
        self._held: list[str] = []
        self._addresses: list[str] = []
        self._add_items("arguments", arguments)
        for name, value in keywords.items():
            self._add(f"keywords[{code.constant(name)}]", value)
            if name in _COUNTER_LIMITS and type(value) is int:
                number = self._items.pop()
                self._items.append(f"None if 0 < {number} < {_COUNTER_LIMITS[name]} else {number}")
                self.counters.append(name)
        lists = (", ".join(names) for names in (self._items, self._held, self._addresses))
        code.line("return ({}), [{}], [{}]".format(*lists))
        self.read = code.finish()

    def _add_items(self, name: str, values: Sequence[Any]) -> None:
        self._code.line(f"if len({name}) != {len(values)}: return None")
        for index, value in enumerate(values):
            self._add(f"{name}[{index}]", value)

    def _add(self, expression: str, value: Any, is_bare: bool = True) -> None:
        code, kind = self._code, type(value)
        if value is None:
            code.line(f"if {expression} is not None: return None")
            return
        name = code.variable(expression)
        code.line(f"if type({name}) is not {code.constant(kind)}: return None")
        if kind in (tuple, list) and len(value) <= _MOST_ITEMS:
            if value and type(value[0]) in RECORDS:  # A pair in `out` is returned as it is.
                self._hold(name, "0")
            self._add_items(name, value)
        elif kind in RECORDS:
            self._hold(name, "0")
            self._items += [f"{name}.shape", _GEOMETRY.format(code.variable(f"{name}.geometry"))]
            self._items += [f"{name}.partition"] * (kind is Grouped)
            for field in kind._ARRAYS:
                self._add(f"{name}.{field}", getattr(value, field), is_bare=False)
        elif buffer := self._buffer(name, value):
            self._items.append(buffer[0])
            address = code.variable(buffer[1])
            if is_bare:
                self.bare.append(len(self._held))
                self._items.append(f"{address} % {_ALIGNMENT}")
            self._hold(name, address)
        else:
            self._items.append(self._summary(name, value))

    def _buffer(self, name: str, value: Any) -> list[str]:
        """Return the expressions for the layout and the address of a value, if it has memory."""
        backend = backend_of(value)
        if backend and backend.is_ordinary(type(value)):
            return [backend.layout_source.format(name), self._code.address(backend, name)]
        return [source.format(name) for source in BUFFERS.get(type(value), ())]

    def _hold(self, name: str, address: str) -> None:
        self._held.append(name)
        self._addresses.append(address)

    def _summary(self, name: str, value: Any) -> str:
        """Return an expression that stands for an option. A float's is its bits, as for -0.0."""
        dtypes = np.dtype, getattr(sys.modules.get("torch"), "dtype", ())
        if type(value) in _IMMUTABLE or isinstance(value, dtypes):
            return name
        if type(value) is float:
            return f"{self._code.constant(_float_bits)}({name})"
        if isinstance(value, (np.integer, np.floating, np.bool_)):
            return f"{name}.tobytes()"
        if type(value) is Program:
            return f"{name}.text"
        if type(value).__name__.endswith("Stream"):
            return f"{self._code.constant(stream_handle)}({name})"
        raise NoSignatureError
