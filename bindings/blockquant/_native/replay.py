"""Turns a recording into a function that does the same for other arrays.

That is possible only if each address in the recording is that of an argument or an allocation, and
if the kernels got each array that the caller passed. So a call that copies or uploads an array, or
reads one on the host, cannot be replayed.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, TypeAlias

from .call import NUMPY
from .function_writer import FunctionWriter
from .library import check
from .recording import Recording
from .signatures import RECORDS, Form

# This takes the arrays and addresses that `Form.read` lists, and the call's keywords. It returns
# the result, or does nothing and returns None if arrays that were one in the recording are two.
Replay: TypeAlias = Callable[[list[Any], list[int], dict[str, Any]], Any]


class UnrepeatableError(Exception):
    """The recording does not say all that the call did."""


class _Names(dict[int, str]):
    """The expression for each of the recorded call's objects, or addresses, in a later call."""

    def add(self, key: int, name: str) -> None:
        if key in self:
            raise UnrepeatableError
        self[key] = name

    def __missing__(self, key: int) -> str:
        raise UnrepeatableError


def replay_of(
    recording: Recording, form: Form, held: Sequence[Any], addresses: Sequence[int], result: Any
) -> Replay:
    """Return the replay. It holds no device memory, which a captured graph could outlive."""
    code = FunctionWriter("held, addresses, keywords")
    objects = _Names()  # each array or record, by its id
    arrays, sources = _Names(), _Names()  # each array and its address, by the recorded address
    shared = set()

    def name(item: Any, address: int, expression: str, address_expression: str) -> None:
        objects.add(id(item), expression)
        if address:
            arrays.add(address, expression)
            sources.add(address, address_expression)

    for position, (item, address) in enumerate(zip(held, addresses, strict=True)):
        if id(item) in objects:  # The results of a pair share some arrays.
            code.line(f"if held[{position}] is not {objects[id(item)]}: return None")
            shared.add(address)
        else:
            name(item, address, f"held[{position}]", f"addresses[{position}]")
    for array, backend, zeroed in recording.allocations:
        made = code.variable(f"{code.constant(backend.allocator(array, zeroed))}()")
        name(array, backend.address(array), made, code.address(backend, made))
    for address, offset in recording.windows:
        sources.add(address + offset, f"{sources[address]} + {offset}")

    given = {place[index] for place, index in recording.places}
    given |= {address for address, _ in recording.windows}
    if not {addresses[position] for position in form.bare} <= given - shared:
        raise UnrepeatableError
    scratch = set(map(NUMPY.address, recording.scratch))
    for place, index in recording.places:
        if place[index] not in scratch:
            code.line(f"{code.constant(place)}[{index}] = {sources[place[index]]}")
    for options, counter in product(recording.stochastic, form.counters):
        code.line(f"{code.constant(options)}.{counter} = keywords[{code.constant(counter)}]")
    for context, current_stream in recording.streams:
        code.line(f"{code.constant(context)}.stream = {code.constant(current_stream)}()")
    for function, arguments in recording.steps:
        status = code.variable(f"{code.constant(function)}(*{code.constant(arguments)})")
        code.line(f"if {status}: {code.constant(check)}({status})")
    for framework, written in recording.written:
        listing = ", ".join(arrays[framework.address(array)] for array in written)
        code.line(f"{code.constant(framework.write_marker())}([{listing}])")
    code.line(f"return {_rebuilt(code, result, objects)}")
    code.constant((recording.structs, recording.scratch))  # The steps point into these.
    return code.finish()


def _rebuilt(code: FunctionWriter, result: Any, objects: _Names) -> str:
    """Return an expression for a result like this one, made of a later call's arrays."""
    if type(result) is tuple and id(result) not in objects:
        return f"({', '.join(_rebuilt(code, part, objects) for part in result)})"
    if id(result) in objects or type(result) not in RECORDS:
        return objects[id(result)]
    record = code.variable(f"{code.constant(object.__new__)}({code.constant(type(result))})")
    fields = code.variable(f"{record}.__dict__")
    for field, value in vars(result).items():
        is_array = field in result._ARRAYS and value is not None
        expression = objects[id(value)] if is_array else code.constant(value)
        code.line(f"{fields}[{code.constant(field)}] = {expression}")
    return record
